"""Time nearest centers and one-row queries beside faiss, and exemplars and samples beside predict.

    python benchmarks/outputs.py [nearest one-row members] [--scale 10]

The rows are photograph patches (real vectors) and a Gaussian mixture (isotropic). The centers are random rows. Each
time is a median after a warm-up.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from workloads import make_mixture, make_patches, select_blas_kernels, time_call

from daskmeans import KMeans

LARGE_CLUSTER_COUNT, NEAREST_COUNT = 16_384, 8


def time_median(function: Callable[[], Any], count: int = 3) -> float:
    time.sleep(0.15)  # The other library's threads stop spinning.
    function()
    return float(np.median([time_call(function)[0] for _ in range(count)]))


def iterate_workloads(row_count: int, n_clusters: int) -> Iterator[tuple[str, np.ndarray, KMeans]]:
    """Yield a title, `row_count` rows, and a model whose centers are other rows."""
    generator = np.random.default_rng(0)
    for name, rows in ("patches", make_patches()), ("mixture", make_mixture(n_clusters + row_count, 128, 256)):
        centers, rows = np.split(generator.permutation(rows.astype(np.float32)), [n_clusters])
        rows = np.resize(rows, (row_count, rows.shape[1]))
        yield f"{name} {row_count:,} x {rows.shape[1]}, k={n_clusters:,}", rows, KMeans.from_centers(centers)


def compare_nearest(scale: float) -> None:
    import faiss

    for title, rows, model in iterate_workloads(int(20_000 * scale), LARGE_CLUSTER_COUNT):
        centers = model.cluster_centers_.astype(np.float32)
        seconds = time_median(partial(model.assign, rows, NEAREST_COUNT))
        peer_seconds = time_median(partial(faiss.knn, rows, centers, NEAREST_COUNT))
        print(
            f"n_nearest={NEAREST_COUNT}, {title}: {seconds:.2f} s, {peer_seconds / seconds:.1f}x faiss.knn (target 4x)"
        )


def compare_one_row(_: float) -> None:
    import faiss

    for title, rows, model in iterate_workloads(200, LARGE_CLUSTER_COUNT):
        index = faiss.IndexFlatL2(rows.shape[1])
        index.add(model.cluster_centers_.astype(np.float32))
        seconds, peer_seconds = (
            time_median(lambda query=query, rows=rows: [query(row) for row in rows[:, None]]) / len(rows)
            for query in (model.predict, partial(index.search, k=1))
        )
        print(f"one-row predict, {title}: {1e6 * seconds:.0f} us, {peer_seconds / seconds:.1f}x faiss (target 1x)")


def compare_members(scale: float) -> None:
    for row_count, n_clusters in (400_000, 256), (50_000, LARGE_CLUSTER_COUNT):
        for title, rows, model in iterate_workloads(int(row_count * scale), n_clusters):
            seconds = time_median(partial(model.predict, rows))
            exemplar_ratio = time_median(partial(model.find_exemplars, rows)) / seconds
            sample_ratio = time_median(partial(model.sample_clusters, rows, 100)) / seconds
            ratios = f"exemplars {exemplar_ratio:.2f}, samples of 100 {sample_ratio:.2f} times that (target 1.2)"
            print(f"{title}: predict {seconds:.2f} s; {ratios}")


def main() -> None:
    sections = {"nearest": compare_nearest, "one-row": compare_one_row, "members": compare_members}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", choices=list(sections))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rows")
    arguments = parser.parse_args()
    select_blas_kernels()
    for name in arguments.sections or sections:
        sections[name](arguments.scale)


if __name__ == "__main__":
    main()
