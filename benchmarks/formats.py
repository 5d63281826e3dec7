"""Time one pass over each storage format against the kernel's time plus a plain read with the format's library.

    python benchmarks/formats.py [--mib 512] [--directory PATH] [FORMAT ...]

The cluster has two single-threaded workers on loopback, and the page cache is warm. "plain" reads half of the data
on each worker with the format's own library, and "reader" does the same with daskmeans' reader. "kernel" scores the
same rows in memory on two threads. "pass" scores the opened source on the cluster. Each time is the least of three.
The exit status is 0 if every pass takes at most 1.2 times plain + kernel.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import zarr
from distributed import Client, LocalCluster
from scipy import sparse

import daskmeans
from daskmeans.io.opening import open_source

FEATURE_COUNT, CLUSTER_COUNT, WORKER_COUNT = 32, 64, 2
BLOCK_ROWS = 131_072
FILE_COUNT = 2000
MAX_RATIO = 1.2


class Case(NamedTuple):
    """`read(path, worker_index)` reads one worker's share. `fraction` scales down formats that are slow to write."""

    file_name: str
    write: Callable[[Path, Any], None]
    read: Callable[[Path, int], None]
    fraction: float = 1


def list_row_ranges(row_count: int, worker_index: int) -> list[slice]:
    return [slice(start, start + BLOCK_ROWS) for start in range(0, row_count, BLOCK_ROWS)][worker_index::WORKER_COUNT]


def read_row_ranges(array: Any, worker_index: int) -> None:
    for rows in list_row_ranges(array.shape[0], worker_index):
        array[rows]


def write_zarr(path: Path, values: np.ndarray, **options: Any) -> None:
    with zarr.config.set({"codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline"}):
        zarr.create_array(path, shape=values.shape, dtype=values.dtype, **options)[...] = values


def read_zarr(path: Path, worker_index: int) -> None:
    read_row_ranges(zarr.open_array(path, mode="r"), worker_index)


def write_hdf5(path: Path, values: np.ndarray, **options: Any) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)


def read_hdf5(path: Path, worker_index: int) -> None:
    with h5py.File(path) as file:
        read_row_ranges(file["x"], worker_index)


def write_hdf5_files(pattern: Path, values: np.ndarray) -> None:
    for index, part in enumerate(np.array_split(values, FILE_COUNT)):
        write_hdf5(pattern.with_name(f"part-{index}.h5"), part)


def read_hdf5_files(pattern: Path, worker_index: int) -> None:
    for index in range(worker_index, FILE_COUNT, WORKER_COUNT):
        with h5py.File(pattern.with_name(f"part-{index}.h5")) as file:
            file["x"][...]


def read_npy(path: Path, worker_index: int) -> None:
    for rows in list_row_ranges(len(np.load(path, mmap_mode="r")), worker_index):
        np.array(np.load(path, mmap_mode="r")[rows])


def build_table(values: np.ndarray) -> pa.Table:
    return pa.table({f"x{index}": column for index, column in enumerate(values.T)})


def write_parquet_columns(path: Path, values: np.ndarray) -> None:
    pq.write_table(build_table(values), path, row_group_size=BLOCK_ROWS, use_dictionary=False)


def write_parquet_lists(path: Path, values: np.ndarray) -> None:
    table = pa.table({"embedding": pa.FixedSizeListArray.from_arrays(values.ravel(), FEATURE_COUNT)})
    pq.write_table(table, path, row_group_size=BLOCK_ROWS, use_dictionary=False)


def read_parquet(path: Path, worker_index: int) -> None:
    with pq.ParquetFile(path) as file:
        for index in range(worker_index, file.num_row_groups, WORKER_COUNT):
            file.read_row_group(index, use_threads=False)


def write_csv_files(pattern: Path, values: np.ndarray) -> None:
    for index, part in enumerate(np.array_split(values, WORKER_COUNT)):
        pyarrow.csv.write_csv(build_table(part), pattern.with_name(f"part-{index}.csv"))


def read_csv_files(pattern: Path, worker_index: int) -> None:
    for _ in pyarrow.csv.open_csv(
        pattern.with_name(f"part-{worker_index}.csv"), pyarrow.csv.ReadOptions(use_threads=False)
    ):
        pass


def write_h5ad(path: Path, values: sparse.csr_array) -> None:
    anndata.AnnData(values).write_h5ad(path, compression="gzip", compression_opts=1)


def read_h5ad(path: Path, worker_index: int) -> None:
    with h5py.File(path) as file:
        read_row_ranges(anndata.io.sparse_dataset(file["X"]), worker_index)


write_gzip_hdf5 = partial(write_hdf5, chunks=(8192, FEATURE_COUNT), compression="gzip", compression_opts=1)
CASES = {
    "zarr": Case("x.zarr", partial(write_zarr, chunks=(BLOCK_ROWS, FEATURE_COUNT)), read_zarr),
    "zarr-small": Case("x.zarr", partial(write_zarr, chunks=(128, FEATURE_COUNT)), read_zarr, 0.25),
    "zarr-sharded": Case(
        "x.zarr", partial(write_zarr, chunks=(512, FEATURE_COUNT), shards=(BLOCK_ROWS, FEATURE_COUNT)), read_zarr
    ),
    "zarr-columns": Case("x.zarr", partial(write_zarr, chunks=(BLOCK_ROWS, 1)), read_zarr),
    "hdf5": Case("x.h5", write_hdf5, read_hdf5),
    "hdf5-gzip": Case("x.h5", write_gzip_hdf5, read_hdf5, 0.5),
    "hdf5-shuffle": Case("x.h5", partial(write_gzip_hdf5, shuffle=True), read_hdf5, 0.5),
    "hdf5-files": Case("part-*.h5", write_hdf5_files, read_hdf5_files),
    "npy": Case("x.npy", np.save, read_npy),
    "parquet-columns": Case("x.parquet", write_parquet_columns, read_parquet),
    "parquet-lists": Case("x.parquet", write_parquet_lists, read_parquet),
    "csv": Case("part-*.csv", write_csv_files, read_csv_files, 0.25),
    "h5ad-csr": Case("x.h5ad", write_h5ad, read_h5ad, 0.25),
}


def make_rows(name: str, mib: float) -> Any:
    row_count, random = int(mib * 2**20) // (FEATURE_COUNT * 4), np.random.default_rng(0)
    values = random.standard_normal((row_count, FEATURE_COUNT), np.float32)
    values += random.normal(0, 3, (CLUSTER_COUNT, FEATURE_COUNT)).astype("f4")[random.choice(CLUSTER_COUNT, row_count)]
    if name != "h5ad-csr":
        return values
    indices = random.integers(64, size=values.shape, dtype="i4") + np.arange(FEATURE_COUNT, dtype="i4") * 64
    return sparse.csr_array((values.ravel(), indices.ravel(), np.arange(row_count + 1, dtype="i4") * FEATURE_COUNT))


def read_blocks(source: Any, worker_index: int) -> None:
    for start, stop in list(pairwise([0, *accumulate(source.row_chunks[0])]))[worker_index::WORKER_COUNT]:
        source.read((slice(start, stop),))


def measure_seconds(function: Callable[[], Any]) -> float:
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def run_on_workers(client: Client, function: Callable[[Any, int], None], argument: Any) -> None:
    workers = enumerate(client.nthreads())
    client.gather([client.submit(function, argument, index, workers=worker, pure=False) for index, worker in workers])


def run_case(client: Client, name: str, directory: Path, mib: float) -> float:
    """Print the times of one format, and return its ratio."""
    case = CASES[name]
    mib *= case.fraction
    values, path = make_rows(name, mib), directory / f"{name}-{mib:g}" / case.file_name
    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        case.write(path, values)
        os.sync()
    open_seconds = measure_seconds(lambda: open_source(path))
    source = open_source(path)
    plain_seconds = measure_seconds(lambda: run_on_workers(client, case.read, path))
    reader_seconds = measure_seconds(lambda: run_on_workers(client, read_blocks, source))
    model = daskmeans.KMeans(CLUSTER_COUNT, algorithm="lloyd", max_iter=2, random_state=0).fit(values[:10_000])
    kernel_seconds = measure_seconds(partial(model.score, values.astype(source.dtype, copy=False)))
    pass_seconds = measure_seconds(lambda: model.score(source))
    ratio = pass_seconds / (plain_seconds + kernel_seconds)
    times = (open_seconds, plain_seconds, reader_seconds, kernel_seconds, pass_seconds, ratio)
    print(f"{name:16}{mib:8g}" + "".join(f"{value:8.2f}" for value in times), flush=True)
    return ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("formats", nargs="*", choices=CASES)
    parser.add_argument("--mib", type=float, default=512, help="decoded size of the data")
    parser.add_argument("--directory", type=Path, help="keeps the generated files for later runs")
    arguments = parser.parse_args()
    cluster = LocalCluster(
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        n_workers=WORKER_COUNT,
        threads_per_worker=1,
        memory_limit="768MiB",
    )
    with cluster, Client(cluster) as client, tempfile.TemporaryDirectory() as temporary_directory:
        directory = (arguments.directory or Path(temporary_directory)).absolute()
        print(
            f"{'format':16}"
            + "".join(f"{name:>8}" for name in ("MiB", "open", "plain", "reader", "kernel", "pass", "ratio"))
        )
        ratios = [run_case(client, name, directory, arguments.mib) for name in arguments.formats or CASES]
    return int(max(ratios) > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
