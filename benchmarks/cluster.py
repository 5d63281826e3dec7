"""Measure passes on a cluster, and compare them with the cost model of docs/operations.md.

    python benchmarks/cluster.py [--directory PATH] [overhead] [large-chunks] [small-chunks] [many-rows] [latency]

Workers have one thread and 1 GiB each, on loopback, and the page cache is warm. The scheduler runs in the client's
process. The exit status is 0 if every target is met.
"""

import argparse
import math
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cluster_inputs as inputs
import numpy as np
import zarr
from distributed import Client, LocalCluster

from daskmeans import KMeans
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Euclidean
from daskmeans.io.opening import open_source
from daskmeans.io.source import ReadableSource, Source
from daskmeans.points.factory import plan_blocks

N_CLUSTERS = 64
MIN_LATENCY_SPEEDUP = 12
MAX_PEAK_GROWTH = 1.1

# The model's constants, from the "overhead" case.
PASS_SECONDS, TASK_SECONDS = 0.02, 0.002


def time_call(function: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_block(source: Source, center_values: np.ndarray) -> float:
    """Return the median time to read and assign one block in this thread."""
    plan = plan_blocks(source, len(center_values))
    centers = Centers(center_values, Euclidean())

    def process_block(index: int) -> None:
        region = plan.get_region(index)
        if isinstance(source, ReadableSource):
            rows = source.read(region)
        else:
            rows = source.to_dask().blocks[index].compute(scheduler="sync")
        for segment in plan.build_block(region, rows):
            segment.assign(centers, with_totals=True)

    return float(np.median([time_call(partial(process_block, index % plan.block_count)) for index in range(7)]))


def measure_pass(client: Client, model: KMeans, source: Source, title: str) -> float:
    """Print a pass's measured and modeled costs, and return its time."""

    def read_counters() -> np.ndarray:
        sent_bytes = sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())
        return np.array([client.cluster.scheduler.n_tasks, sent_bytes, time.thread_time(), time.process_time()])

    # All workers are timed at once, because they share caches and memory bandwidth.
    workers = list(client.nthreads())
    timings = [client.submit(time_block, source, model.cluster_centers_, workers=each, pure=False) for each in workers]
    block_seconds = np.mean(client.gather(timings))
    start_counters = read_counters()
    seconds = time_call(lambda: model.score(source))
    task_count, sent_bytes, client_seconds, process_seconds = read_counters() - start_counters
    block_count, worker_count = len(source.row_chunks[0]), len(workers)
    worker_seconds = math.ceil(block_count / worker_count) * block_seconds
    modeled_seconds = PASS_SECONDS + worker_seconds + task_count * TASK_SECONDS
    print(
        f"{title}: {worker_count} workers, {block_count} blocks of {block_seconds * 1e3:.2f} ms, {task_count:.0f} "
        f"tasks, {sent_bytes / 2**20:.2f} MiB sent, CPU of the client {client_seconds:.2f} s and of the scheduler "
        f"{process_seconds - client_seconds:.2f} s; pass {seconds:.2f} s, model {modeled_seconds:.2f} s",
        flush=True,
    )
    return seconds


def prepare_model(client: Client, worker_count: int) -> KMeans:
    """Start the workers, and return a fitted model whose kernels they have loaded."""
    client.cluster.scale(worker_count)
    client.wait_for_workers(worker_count)
    rows = np.random.default_rng(0).standard_normal((10_000, inputs.FEATURE_COUNT), np.float32)
    model = KMeans(N_CLUSTERS, random_state=0).fit(rows)
    client.run(time_block, inputs.open_tiny_blocks(1), model.cluster_centers_)
    model.score(inputs.open_tiny_blocks(64 * worker_count))
    return model


def run_overhead(client: Client, _: Path) -> bool:
    model = prepare_model(client, 2)
    for block_count in (2, 2**16):  # 2**16 blocks of 16 MiB are 1 TiB.
        measure_pass(client, model, inputs.open_tiny_blocks(block_count), "blocks of one row")
    return True


def run_large_chunks(client: Client, directory: Path) -> bool:
    source = open_source(inputs.build_store(directory, 128, 2**17))
    measure_pass(client, prepare_model(client, 2), source, "128 chunks of 16 MiB")
    return True


def read_with_zarr(path: Path, part: int) -> None:
    array = zarr.open_array(path, mode="r")
    step = 1000 * array.chunks[0]
    for start in range(part * step, array.shape[0], 2 * step):
        array[start : start + step]


def run_small_chunks(client: Client, directory: Path) -> bool:
    path, model = inputs.build_store(directory, 100_000, 128), prepare_model(client, 2)
    workers = list(client.nthreads())
    read_seconds = time_call(
        lambda: client.gather([client.submit(read_with_zarr, path, part, workers=workers[part]) for part in range(2)])
    )
    opening_seconds = time_call(lambda: open_source(path))
    seconds = measure_pass(client, model, open_source(path), "100,000 chunks of 16 KiB")
    print(f"  opening the store {opening_seconds:.2f} s; zarr's default read on two processes {read_seconds:.2f} s")
    return opening_seconds + seconds < read_seconds


def get_peak_mib() -> float:
    """Return the process's peak resident size. ``ru_maxrss`` would include that of its parent."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def run_many_rows(client: Client, _: Path) -> bool:
    prepare_model(client, 2)
    is_correct, peaks = True, []
    for pattern_rows in (2**27, 2**31 + 2**26):  # Both exceed what the workers cache.
        row_count = pattern_rows + inputs.OUTLIER_COUNT
        X, model = inputs.generate_rows(row_count), KMeans(3, random_state=0)
        seconds = time_call(partial(model.fit, X))
        sizes = model.cluster_sizes_[model.cluster_centers_[:, 0].argsort()].tolist()
        last_labels = model.labels_[-inputs.OUTLIER_COUNT :].compute()
        is_correct &= sizes == [pattern_rows // 2, pattern_rows // 2, inputs.OUTLIER_COUNT]
        is_correct &= bool((last_labels == model.cluster_centers_.argmax()).all())
        peaks.append(np.array([max(client.run(get_peak_mib).values()), get_peak_mib()]))
        print(
            f"{row_count:,} generated rows: fit {seconds:.1f} s, {model.n_passes_:.2f} passes, cluster sizes {sizes}, "
            f"peak of a worker {peaks[-1][0]:.0f} MiB and of the client {peaks[-1][1]:.0f} MiB"
        )
    measure_pass(client, model, open_source(X), "generated rows")
    return is_correct and bool((peaks[1] <= MAX_PEAK_GROWTH * peaks[0]).all())


def run_latency(client: Client, directory: Path) -> bool:
    source = open_source(inputs.open_slow_array(inputs.build_store(directory, 4000, 128)))
    title = "4,000 chunks of 16 KiB that wait 100 ms"
    one, sixteen = (measure_pass(client, prepare_model(client, count), source, title) for count in (1, 16))
    print(f"  speedup {one / sixteen:.1f} (target {MIN_LATENCY_SPEEDUP})")
    return one / sixteen >= MIN_LATENCY_SPEEDUP


CASES = {
    "overhead": run_overhead,
    "large-chunks": run_large_chunks,
    "small-chunks": run_small_chunks,
    "many-rows": run_many_rows,
    "latency": run_latency,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--directory", type=Path, default=Path(tempfile.gettempdir()) / "daskmeans-cluster-benchmark")
    arguments, results = parser.parse_args(), []
    for name in arguments.cases or CASES:
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
        with LocalCluster(n_workers=1, memory_limit="1GiB", **options) as cluster, Client(cluster) as client:
            results.append(CASES[name](client, arguments.directory))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
