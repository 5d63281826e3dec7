"""Fit 131,072 centers to 4 million SIFT descriptors from Zarr on two workers, and write the labels.

    python benchmarks/huge_k.py [--rows 4000000] [--n-clusters 131072]

The reference is one exhaustive assignment by faiss, extrapolated from a slice of the rows.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import zarr
from distributed import LocalCluster
from vectors import make_descriptors
from workloads import CACHE_DIRECTORY, read_photographs, select_blas_kernels, time_call

SLICE_ROWS = 20_000


def measure_cpu_seconds() -> tuple[float, float]:
    """Return the CPU time of the processes that have exited, and that of the scheduler and the workers."""
    usage, processes = resource.getrusage(resource.RUSAGE_CHILDREN), [psutil.Process()]
    running = sum(sum(each.cpu_times()[:2]) for each in processes + processes[0].children(recursive=True))
    return usage.ru_utime + usage.ru_stime, running


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--n-clusters", type=int, default=131_072)
    arguments = parser.parse_args()
    if not (path := CACHE_DIRECTORY / f"descriptors-{arguments.rows}.zarr").exists():
        rows, partial_path = make_descriptors(read_photographs(), arguments.rows), path.with_suffix(".partial")
        zarr.create_array(partial_path, data=rows, chunks=(2**15, rows.shape[1]), overwrite=True)
        partial_path.rename(path)
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1, "memory_limit": "4GiB"}
    with tempfile.TemporaryDirectory() as directory, LocalCluster(n_workers=2, **options) as cluster:
        model_path, labels_path = Path(directory, "model.npz"), Path(directory, "labels.zarr")
        command = [sys.executable, "-m", "daskmeans", "fit", path, "-k", str(arguments.n_clusters), "--json"]
        command += ["--model", model_path, "--labels", labels_path, "--scheduler", cluster.scheduler_address]
        start_seconds = measure_cpu_seconds()
        seconds, output = time_call(subprocess.check_output, [*command, "--random-state", "0"])
        client_seconds, cluster_seconds = np.subtract(measure_cpu_seconds(), start_seconds)
        centers, summary = np.load(model_path)["cluster_centers_"].astype(np.float32), json.loads(output)
    print(f"job {seconds:.0f} s, {summary['n_passes']:.1f} passes, inertia {summary['inertia']:.6g}")
    print(f"client: {client_seconds / (client_seconds + cluster_seconds):.0%} of the CPU time")
    print(f"{seconds / time_faiss(path, centers):.2f} times one assignment by faiss")


def time_faiss(path: Path, centers: np.ndarray) -> float:
    select_blas_kernels()
    for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":  # LocalCluster has set them to 1.
        os.environ.pop(name, None)
    import faiss

    array = zarr.open_array(path, mode="r")
    return time_call(faiss.knn, array[:SLICE_ROWS], centers, 1)[0] * array.shape[0] / SLICE_ROWS


if __name__ == "__main__":
    main()
