"""Time the default job from a Zarr store to labels on disk, on two 768 MiB workers, against one plain read.

    python benchmarks/out_of_core.py [--gib 8] [--repeat 1] [--grouped]

The store holds float32 rows of 32 features in zstd chunks of 16 MiB, and k is 64. `--repeat N` reads it N times
over as one source, to show how time and memory grow with the rows without N times the disk space. With `--grouped`,
each sixteenth of the chunks has its own four clusters. Reads are the bytes that all processes read, divided by the
size of the store.
"""

import argparse
import resource
import tempfile
from pathlib import Path

import numpy as np
import psutil
import zarr
from distributed import Client, LocalCluster
from workloads import CACHE_DIRECTORY, compute_inertia, make_mixture, time_call

from daskmeans import KMeans, write_array

CHUNK_SHAPE, N_CLUSTERS, GROUP_COUNT, SEED = (2**17, 32), 64, 16, 4


def make_rows(row_count: int, part: int, group: int | None) -> np.ndarray:
    if group is None:
        return make_mixture(row_count, CHUNK_SHAPE[1], N_CLUSTERS, SEED, part)
    return make_mixture(row_count, CHUNK_SHAPE[1], N_CLUSTERS // GROUP_COUNT, SEED + group, part)


def make_new_rows(row_count: int, part: int, is_grouped: bool) -> np.ndarray:
    """Return rows with the distribution of the whole store that are not in it."""
    groups = range(GROUP_COUNT) if is_grouped else [None]
    return np.concatenate([make_rows(row_count // len(groups), 10**6 + part, group) for group in groups])


def build_store(chunk_count: int, repeat_count: int, is_grouped: bool) -> Path:
    """Return the store. Its repeated chunks are hard links."""
    path = CACHE_DIRECTORY / f"{'grouped' if is_grouped else 'mixture'}-{chunk_count}x{repeat_count}.zarr"
    if not path.exists():
        shape, partial_path = (
            (repeat_count * chunk_count * CHUNK_SHAPE[0], CHUNK_SHAPE[1]),
            path.with_suffix(".partial"),
        )
        array = zarr.create_array(partial_path, shape=shape, chunks=CHUNK_SHAPE, dtype="f4", overwrite=True)
        for index in range(repeat_count * chunk_count):
            if repeat_count == 1:
                group = index * GROUP_COUNT // chunk_count if is_grouped else None
                array.blocks[index] = make_rows(CHUNK_SHAPE[0], index, group)
            else:
                (partial_path / f"c/{index}").mkdir(parents=True)
                chunk_path = build_store(chunk_count, 1, is_grouped) / f"c/{index % chunk_count}/0"
                (partial_path / f"c/{index}/0").hardlink_to(chunk_path)
        partial_path.rename(path)
    return path


def read_half(offset: int, path: Path) -> None:
    array = zarr.open_array(path, mode="r")
    for index in range(offset, array.nchunks, 2):
        array.blocks[index]


def get_peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def count_bytes_read() -> int:
    process = psutil.Process()
    return sum(each.io_counters().read_chars for each in (process, *process.children(recursive=True)))


def run_job(path: Path) -> tuple[KMeans, float, float]:
    """Return the model, and the seconds of the fit and of writing its labels."""
    fit_seconds, model = time_call(KMeans(N_CLUSTERS, random_state=0).fit, path)
    with tempfile.TemporaryDirectory() as directory:
        return model, fit_seconds, time_call(write_array, model.labels_, Path(directory, "labels.zarr"))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gib", type=int, default=8)
    parser.add_argument("--repeat", type=int, default=1)
    parser.add_argument("--grouped", action="store_true")
    arguments = parser.parse_args()
    path = build_store(64 * arguments.gib, arguments.repeat, arguments.grouped)
    options = {"threads_per_worker": 1, "memory_limit": "768MiB"}
    with (
        LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None, **options) as cluster,
        Client(cluster) as client,
    ):
        workers = set(client.nthreads())
        run_job(build_store(64, 1, arguments.grouped))  # loads the kernels
        read_seconds = min(
            time_call(lambda: client.gather(client.map(read_half, [0, 1], path=path, pure=False)))[0] for _ in range(2)
        )
        start_bytes = count_bytes_read()
        model, fit_seconds, write_seconds = run_job(path)
        read_count = (count_bytes_read() - start_bytes) / zarr.open_array(path, mode="r").nbytes_stored()
        print(f"read {read_seconds:.1f} s; fit {fit_seconds:.1f} s; labels {write_seconds:.1f} s")
        print(f"job: {(fit_seconds + write_seconds) / read_seconds:.2f} times a plain read")
        print(f"{model.n_passes_:.2f} passes; {read_count:.2f} reads")
        print(f"peak MiB: client and scheduler {get_peak_mib()}, workers {sorted(client.run(get_peak_mib).values())}")
        print(f"worker restarts: {len(workers - set(client.nthreads()))}")
    from faiss.contrib.e_means import NumpyEmeans

    reference = NumpyEmeans(CHUNK_SHAPE[1], N_CLUSTERS).train(make_new_rows(2 * 10**6, 0, arguments.grouped))[0]
    held_out = make_new_rows(10**6, 1, arguments.grouped)
    excess = compute_inertia(held_out, model.cluster_centers_) / compute_inertia(held_out, reference) - 1
    print(f"held-out inertia against e-means on 2M rows: {excess:+.2%}")


if __name__ == "__main__":
    main()
