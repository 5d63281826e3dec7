"""Time each interface, input type and shape beside scikit-learn.

    python benchmarks/interfaces.py [shapes types methods metrics sparse startup]

The rows are overlapping Gaussian clusters. Each time is a median of a few runs, after a warm-up.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from scipy import sparse
from sklearn import cluster
from sklearn.preprocessing import normalize
from workloads import make_mixture, time_call

from daskmeans import KMeans

SHAPES = [
    (100, 2, 2),
    (100, 1536, 8),
    (1000, 16, 8),
    (1000, 1536, 4),
    (2000, 4, 500),
    (10_000, 1, 4),
    (10_000, 64, 32),
    (10_000, 512, 10),
    (100_000, 3, 2),
    (100_000, 32, 200),
    (30_000, 1536, 64),
    (1_000_000, 1, 16),
    (40_000, 8, 16_384),
]


def time_median(function: Callable[[], Any], seconds: float = 0.3) -> tuple[float, Any]:
    """Repeat `function` for about `seconds`. The pause lets the other library's threads stop spinning."""
    time.sleep(0.15)
    runs = [time_call(function)]
    while sum(each for each, _ in runs) < seconds:
        runs.append((time_call(function)[0], None))
    return float(np.median([each for each, _ in runs[len(runs) > 1 :]])), runs[0][1]


def compare_fits(label: str, rows: Any, n_clusters: int, weights: np.ndarray | None = None) -> None:
    (seconds, model), (peer_seconds, peer) = (
        time_median(partial(estimator(n_clusters, random_state=0).fit, rows, sample_weight=weights))
        for estimator in (KMeans, cluster.KMeans)
    )
    times = f"{1000 * seconds:.1f} ms against {1000 * peer_seconds:.1f} ms ({peer_seconds / seconds:.1f}x)"
    print(f"{label}: {times}, inertia {model.inertia_ / peer.inertia_ - 1:+.2%}", flush=True)


def compare_shapes() -> None:
    for shape in SHAPES:
        compare_fits("n={} d={} k={}".format(*shape), make_mixture(*shape), shape[2])


def compare_types() -> None:
    rows = make_mixture(500_000, 64, 32)
    for dtype in ("uint8", "float16", "float32", "float64"):
        compare_fits(dtype, (20 * rows + 128).clip(0, 255).astype(dtype), 32)
    compare_fits("weights", rows, 32, np.random.default_rng(0).exponential(size=len(rows)))
    lazy = da.from_array(rows, chunks=(50_000, -1)).persist()
    for algorithm in ("auto", "lloyd"):
        fit = KMeans(32, algorithm=algorithm, random_state=0).fit
        seconds = [time_median(partial(fit, each), 1)[0] for each in (lazy, rows)]
        print(f"Dask array of {rows.nbytes // 10**6} MB, {algorithm}: {seconds[0] / seconds[1]:.2f} times NumPy's time")


def compare_methods() -> None:
    for shape in [
        (1, 16, 8),
        (1, 384, 1024),
        (1000, 16, 64),
        (1_000_000, 3, 8),
        (200_000, 32, 64),
        (10_000, 384, 1024),
    ]:
        row_count, feature_count, n_clusters = shape
        rows = make_mixture(max(row_count, 2 * n_clusters), feature_count, n_clusters)
        options = {"init": rows[:n_clusters], "max_iter": 1, "algorithm": "lloyd"}
        models = [estimator(n_clusters, **options).fit(rows[:4096]) for estimator in (KMeans, cluster.KMeans)]
        cells = []
        for method in ("predict", "transform", "score"):
            seconds, peer_seconds = (
                time_median(partial(getattr(each, method), rows[:row_count]), 0.15)[0] for each in models
            )
            cells.append(f"{method} {1000 * seconds:.3g} ms ({peer_seconds / seconds:.1f}x)")
        print("n={} d={} k={}".format(*shape), *cells, sep=" | ", flush=True)


def compare_metrics() -> None:
    for shape in [(1_000_000, 16, 64), (200_000, 128, 32), (50_000, 384, 1024)]:
        rows, seconds = np.abs(make_mixture(*shape)), []
        for metric in ("euclidean", "cosine", "kl"):
            model = KMeans(shape[2], init=rows[: shape[2]], metric=metric, algorithm="lloyd", max_iter=2).fit(rows)
            seconds.append(time_median(partial(model.score, rows), 0.5)[0])
        ratios = f"cosine {seconds[1] / seconds[0]:.2f}, KL {seconds[2] / seconds[0]:.2f} times a Euclidean pass"
        print("n={} d={} k={}: ".format(*shape) + ratios, flush=True)


def make_documents(row_count: int, term_count: int = 50_000) -> sparse.csr_array:
    """Return synthetic unit TF-IDF rows of 60 terms, half from a Zipf vocabulary and half from one of 100 topics."""
    generator, ranks = np.random.default_rng(0), np.arange(1, term_count + 1)
    columns = generator.choice(term_count, (row_count, 60), p=1 / ranks / (1 / ranks).sum()).astype(np.int32)
    columns[:, 30:] = (columns[:, 30:] % 400 + 400 * generator.integers(1, 101, (row_count, 1))) % term_count
    offsets = np.arange(0, columns.size + 1, 60, dtype=np.int32)
    counts = sparse.csr_array((np.ones(columns.size, np.float32), columns.ravel(), offsets), (row_count, term_count))
    counts.sum_duplicates()
    counts.data *= np.log(row_count / (1 + np.bincount(counts.indices, minlength=term_count)))[counts.indices]
    return normalize(counts)


def compare_sparse() -> None:
    for row_count, n_clusters in [(20_000, 20), (200_000, 100)]:
        compare_fits(f"TF-IDF n={row_count} k={n_clusters}", make_documents(row_count), n_clusters)


def measure_startup() -> None:
    script = "import daskmeans, numpy; daskmeans.KMeans(8).fit(numpy.random.default_rng(0).random((1000, 8)))"
    with tempfile.TemporaryDirectory() as directory:
        run = partial(subprocess.run, check=True, capture_output=True, env=os.environ | {"NUMBA_CACHE_DIR": directory})
        print(f"first fit, empty cache: {time_call(run, [sys.executable, '-c', script])[0]:.1f} s")
        print(f"fit in a new process: {time_median(partial(run, [sys.executable, '-c', script]), 5)[0]:.2f} s")
        print(f"--help: {time_median(partial(run, [sys.executable, '-m', 'daskmeans', '--help']), 1)[0]:.2f} s")


CASES = {
    "shapes": compare_shapes,
    "types": compare_types,
    "methods": compare_methods,
    "metrics": compare_metrics,
    "sparse": compare_sparse,
    "startup": measure_startup,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES)
    cases = parser.parse_args().cases or CASES
    for warm_up_rows in (make_mixture(500, 20, 8), make_mixture(200_000, 20, 8), make_documents(2000)):
        KMeans(8).fit(warm_up_rows)
    for case in cases:
        CASES[case]()
