"""Time the default fit of a Zarr store on two 768 MiB workers, against one plain read of it.

    python benchmarks/out_of_core.py [--gib 8] [--repeat 1]

The store holds float32 rows of 32 features in zstd chunks of 16 MiB, and k is 64. `--repeat N` reads it N times
over as one source, to show how time and memory grow with the rows without N times the disk space.
"""

import argparse
import resource
from pathlib import Path

import numpy as np
import zarr
from distributed import Client, LocalCluster
from workloads import CACHE_DIRECTORY, compute_inertia, make_mixture, time_call

from daskmeans import KMeans

CHUNK_SHAPE, N_CLUSTERS, SEED = (2**17, 32), 64, 4


def make_rows(row_count: int, part: int) -> np.ndarray:
    return make_mixture(row_count, CHUNK_SHAPE[1], N_CLUSTERS, SEED, part)


def build_store(chunk_count: int, repeat_count: int) -> Path:
    """Return the store. Its repeated chunks are hard links."""
    path = CACHE_DIRECTORY / f"mixture-{chunk_count}x{repeat_count}.zarr"
    if not path.exists():
        shape, partial_path = (
            (repeat_count * chunk_count * CHUNK_SHAPE[0], CHUNK_SHAPE[1]),
            path.with_suffix(".partial"),
        )
        array = zarr.create_array(partial_path, shape=shape, chunks=CHUNK_SHAPE, dtype="f4", overwrite=True)
        for index in range(repeat_count * chunk_count):
            if repeat_count == 1:
                array.blocks[index] = make_rows(CHUNK_SHAPE[0], index)
            else:
                (partial_path / f"c/{index}").mkdir(parents=True)
                (partial_path / f"c/{index}/0").hardlink_to(build_store(chunk_count, 1) / f"c/{index % chunk_count}/0")
        partial_path.rename(path)
    return path


def read_half(offset: int, path: Path) -> None:
    array = zarr.open_array(path, mode="r")
    for index in range(offset, array.nchunks, 2):
        array.blocks[index]


def get_peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gib", type=int, default=8)
    parser.add_argument("--repeat", type=int, default=1)
    arguments = parser.parse_args()
    path, options = (
        build_store(64 * arguments.gib, arguments.repeat),
        {"threads_per_worker": 1, "memory_limit": "768MiB"},
    )
    with (
        LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None, **options) as cluster,
        Client(cluster) as client,
    ):
        workers = set(client.nthreads())
        KMeans(N_CLUSTERS).fit(build_store(64, 1))  # loads the kernels
        read_seconds = min(
            time_call(lambda: client.gather(client.map(read_half, [0, 1], path=path, pure=False)))[0] for _ in range(2)
        )
        seconds, model = time_call(KMeans(N_CLUSTERS, random_state=0).fit, path)
        print(f"read {read_seconds:.1f} s; fit {seconds:.1f} s; {model.n_passes_:.2f} passes")
        print(f"peak MiB: client {get_peak_mib()}, workers {sorted(client.run(get_peak_mib).values())}")
        print(f"worker restarts: {len(workers - set(client.nthreads()))}")
    from faiss.contrib.e_means import NumpyEmeans

    reference, held_out = (
        NumpyEmeans(CHUNK_SHAPE[1], N_CLUSTERS).train(make_rows(2 * 10**6, 10**6))[0],
        make_rows(10**6, 10**6 + 1),
    )
    excess = compute_inertia(held_out, model.cluster_centers_) / compute_inertia(held_out, reference) - 1
    print(f"held-out inertia against e-means on 2M rows: {excess:+.2%}")


if __name__ == "__main__":
    main()
