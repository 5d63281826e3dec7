"""Time `partition_by_label` with the vectors kept, on two 1 GiB workers, against a plain read and Parquet write.

    python benchmarks/partitions.py [--gib 1] [--clusters 256] [--features 384]

The input is Parquet shards of an identifier and a float32 vector. The plain job reads each shard with pyarrow and
writes it with pyarrow's defaults. The time of the assignment, a pass that computes labels and distances, is
subtracted from that of the partitioning. The exit status is 0 if the remainder is at most 1.5 times the plain job.
"""

import argparse
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client, LocalCluster
from workloads import make_mixture, time_call

from daskmeans import KMeans

MAX_RATIO = 1.5
SHARD_BYTES, ROW_GROUP_BYTES = 64 * 2**20, 16 * 2**20
COMPONENT_COUNT = 256


def write_shard(index: int, directory: Path, feature_count: int) -> None:
    row_count = SHARD_BYTES // (4 * feature_count)
    rows = make_mixture(row_count, feature_count, COMPONENT_COUNT, part=index)
    vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), feature_count)
    table = pa.table({"id": index * row_count + np.arange(row_count), "embedding": vectors})
    pq.write_table(table, directory / f"{index:05}.parquet", row_group_size=row_count * ROW_GROUP_BYTES // SHARD_BYTES)


def copy_shard(path: Path, directory: Path) -> None:
    pq.write_table(pq.read_table(path, use_threads=False), directory / path.name)


def write_partitions(model: KMeans, source: Path, destination: Path) -> None:
    model.write_labels(source, destination, keep_columns=["id", "embedding"], partition_by_label=True)


def check_partitions(directory: Path, row_count: int) -> None:
    tables = [pq.read_table(path, columns=["id", "distance"]) for path in directory.iterdir()]
    assert all((np.diff(table["distance"]) >= 0).all() for table in tables)
    assert np.array_equal(np.sort(np.concatenate([table["id"] for table in tables])), np.arange(row_count))


def get_peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def measure_job(client: Client, name: str, job: Callable[[], Any]) -> float:
    """Print the job's wall time and the CPU time of all processes, and return the wall time."""

    def get_cpu_seconds() -> float:
        return time.process_time() + sum(client.run(time.process_time).values())

    start = get_cpu_seconds()
    seconds, _ = time_call(job)
    peaks = sorted(client.run(get_peak_mib).values())
    print(f"{name}: {seconds:.1f} s, CPU {get_cpu_seconds() - start:.1f} s, workers' peak MiB so far {peaks}")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gib", type=float, default=1)
    parser.add_argument("--clusters", type=int, default=256)
    parser.add_argument("--features", type=int, default=384)
    arguments = parser.parse_args()
    centers = make_mixture(arguments.clusters, arguments.features, COMPONENT_COUNT, part=10**6)
    model = KMeans.from_centers(centers)
    options: dict[str, Any] = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "1GiB"}
    with (
        tempfile.TemporaryDirectory() as name,
        LocalCluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", **options) as cluster,
        Client(cluster) as client,
    ):
        source, output, workers = Path(name, "input"), Path(name, "output"), set(client.nthreads())
        source.mkdir()
        indices = range(max(2, round(arguments.gib * 2**30 / SHARD_BYTES)))
        client.gather(client.map(write_shard, indices, directory=source, feature_count=arguments.features))
        shards = sorted(source.iterdir())
        write_partitions(model, shards[0], output)  # Loads the kernels and libraries.
        shutil.rmtree(output)

        assignment = measure_job(client, "assignment", lambda: dask.compute(*map(np.sum, model.assign(source))))
        total = measure_job(client, "partitions", lambda: write_partitions(model, source, output))
        check_partitions(output, sum(pq.read_metadata(shard).num_rows for shard in shards))
        shutil.rmtree(output)
        output.mkdir()
        plain = measure_job(client, "plain", lambda: client.gather(client.map(copy_shard, shards, directory=output)))
        restart_count = len(workers - set(client.nthreads()))
    ratio = (total - assignment) / plain
    print(f"{ratio:.2f} plain jobs (target {MAX_RATIO}); client {get_peak_mib()} MiB; {restart_count} worker restarts")
    return int(ratio > MAX_RATIO or restart_count > 0)


if __name__ == "__main__":
    sys.exit(main())
