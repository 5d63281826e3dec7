"""Measure size bounds: in memory against k-means-constrained, and on a Zarr store with equal sizes.

    python benchmarks/balanced.py memory [--scale 1] [--no-peer]
    python benchmarks/balanced.py store [--gib 0.5] [--n-clusters 64] [--n-features 32] [--threads]

The peer runs once (``n_init=1``). Bounds and inertias are checked with NumPy.
"""

import argparse
import resource
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import zarr
from distributed import Client, LocalCluster
from workloads import make_mixture

from daskmeans import KMeans

CHUNK_BYTES = 16 * 2**20
# The rows, features, components and clusters, and the bounds as fractions of the mean size.
CASES = {
    "equal sizes": (20_000, 16, 12, 20, 1, 1),
    "upper bound": (14_000, 48, 80, 50, 0, 1.5),
    "both bounds": (20_000, 2, 100, 30, 0.9, 1.05),
    "two clusters": (20_000, 8, 5, 2, 1, 1),
    "small clusters": (4_000, 8, 30, 500, 1, 1),
}


def measure_fit(model, X: np.ndarray, min_size: int, max_size: int) -> tuple[float, float]:
    """Return the seconds and the inertia."""
    start = time.perf_counter()
    labels = model.fit(X).labels_
    seconds, sizes = time.perf_counter() - start, np.bincount(labels, minlength=model.n_clusters)
    assert min_size <= sizes.min() <= sizes.max() <= max_size
    return seconds, float(((X - model.cluster_centers_.astype(np.float64)[labels]) ** 2).sum())


def measure_in_memory(scale: int, has_peer: bool) -> None:
    for seed, (name, (row_count, feature_count, component_count, n_clusters, *fractions)) in enumerate(CASES.items()):
        X = make_mixture(scale * row_count, feature_count, component_count, seed)
        min_size, max_size = limits = [int(fraction * len(X) / n_clusters) for fraction in fractions]
        model = KMeans(n_clusters, min_cluster_size=min_size, max_cluster_size=max_size)
        runs = [measure_fit(model.set_params(random_state=run), X, *limits) for run in range(3)]
        seconds, inertia = np.median(runs, axis=0)  # The median leaves out the compilation.
        line = f"{name}, {X.shape[0]:,} x {X.shape[1]}, k={n_clusters}: {seconds:.3f} s"
        if has_peer:
            from k_means_constrained import KMeansConstrained

            peer = KMeansConstrained(n_clusters, size_min=min_size, size_max=max_size, n_init=1, random_state=0)
            peer_seconds, peer_inertia = measure_fit(peer, X, *limits)
            line += f", peer {peer_seconds:.1f} s, {peer_seconds / seconds:.0f}x at {inertia / peer_inertia - 1:+.2%}"
        print(line, flush=True)


def measure_store(directory: Path, gib: float, n_clusters: int, feature_count: int, uses_threads: bool) -> None:
    chunk_rows, chunk_count = CHUNK_BYTES // (4 * feature_count), round(gib * 2**30 / CHUNK_BYTES)
    row_count, path = chunk_rows * chunk_count, directory / "rows.zarr"
    array = zarr.create_array(path, shape=(row_count, feature_count), chunks=(chunk_rows, feature_count), dtype="f4")
    for index in range(chunk_count):
        array.blocks[index] = make_mixture(chunk_rows, feature_count, n_clusters, 0, part=index)
    min_size, max_size = row_count // n_clusters, -(-row_count // n_clusters)
    model = KMeans(n_clusters, min_cluster_size=min_size, max_cluster_size=max_size, random_state=0)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        nullcontext() if uses_threads else LocalCluster(n_workers=2, memory_limit="768MiB", **options) as cluster,
        nullcontext() if uses_threads else Client(cluster),
    ):
        start = time.perf_counter()
        labels = model.fit(path).labels_
        zarr_labels = labels.to_zarr(directory / "labels.zarr", return_stored=True)
        seconds, peak_mib = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        sizes = sum(np.bincount(block.compute(), minlength=n_clusters) for block in zarr_labels.blocks)
    assert min_size <= sizes.min() <= sizes.max() <= max_size
    is_kept = labels.name.startswith("daskmeans-labels") and len(labels.dask) == labels.npartitions
    pass_count = model.n_passes_ + (not is_kept)
    print(
        f"{row_count:,} x {feature_count}, k={n_clusters}: {seconds:.1f} s, {pass_count:.2f} passes "
        f"with labels, client {peak_mib:.0f} MiB, {len(model.moved_rows_):,} moved rows, inertia {model.inertia_:.6g}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["memory", "store"])
    parser.add_argument("--scale", type=int, default=1, help="multiplies the rows in memory")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--gib", type=float, default=0.5)
    parser.add_argument("--n-clusters", type=int, default=64)
    parser.add_argument("--n-features", type=int, default=32)
    parser.add_argument("--threads", action="store_true", help="use no cluster")
    arguments = parser.parse_args()
    if arguments.mode == "memory":
        measure_in_memory(arguments.scale, not arguments.no_peer)
        return
    with tempfile.TemporaryDirectory() as directory:
        measure_store(Path(directory), arguments.gib, arguments.n_clusters, arguments.n_features, arguments.threads)


if __name__ == "__main__":
    main()
