"""Time select_n_clusters, partial_fit and XMeans beside scikit-learn.

    python benchmarks/family.py {select,partial-fit,xmeans} [--features 16] [--rows 1000000]

The rows are float32 Gaussian clusters of unequal sizes that overlap, in memory.
"""

import argparse
from functools import partial
from typing import Any

import numpy as np
from sklearn import cluster, metrics
from workloads import time_call

from daskmeans import KMeans, XMeans, select_n_clusters

CANDIDATES = range(2, 32)
SILHOUETTE_SAMPLE_SIZE = 3000


def make_mixture(row_count: int, feature_count: int, cluster_count: int) -> np.ndarray:
    generator = np.random.default_rng(0)
    centers = generator.normal(scale=10 / feature_count**0.5, size=(cluster_count, feature_count)).astype(np.float32)
    labels = generator.choice(cluster_count, row_count, p=generator.dirichlet(np.full(cluster_count, 4)))
    return centers[labels] + generator.standard_normal((row_count, feature_count), np.float32)


def score_labels(rows: np.ndarray, labels: np.ndarray) -> None:
    metrics.calinski_harabasz_score(rows, labels)
    metrics.davies_bouldin_score(rows, labels)
    metrics.silhouette_score(rows, labels, sample_size=SILHOUETTE_SAMPLE_SIZE, random_state=0)


def compare_selection(row_count: int, feature_count: int) -> None:
    rows = make_mixture(row_count, feature_count, 12)
    select = partial(select_n_clusters, silhouette_sample_size=SILHOUETTE_SAMPLE_SIZE, random_state=0)
    select(rows[:50_000], [2, 3])  # loads the kernels
    seconds, selection = time_call(select, rows, CANDIDATES)
    print(f"select_n_clusters: {seconds:.2f} s, {selection.model.n_passes_:.3f} passes, k={selection.n_clusters}")
    ratios = selection.inertia / [KMeans(count, random_state=0).fit(rows).inertia_ for count in CANDIDATES] - 1
    print(f"  inertia against KMeans(k): mean {ratios.mean():+.2%}, worst {ratios.max():+.2%}", flush=True)
    fit_seconds, score_seconds, inertias = 0.0, 0.0, []
    for count in CANDIDATES:
        elapsed, model = time_call(cluster.KMeans(count, random_state=0).fit, rows)
        fit_seconds += elapsed
        score_seconds += time_call(score_labels, rows, model.labels_)[0]
        inertias.append(np.square(rows - model.cluster_centers_[model.labels_]).sum(dtype=np.float64))
    ratios = selection.inertia / inertias - 1
    print(f"  inertia against scikit-learn: mean {ratios.mean():+.2%}, worst {ratios.max():+.2%}")
    for name, total in ("fits and scores", fit_seconds + score_seconds), ("fits alone", fit_seconds):
        print(f"scikit-learn, {name}: {total:.1f} s ({total / seconds:.1f}x)")


def stream_batches(model: Any, batches: np.ndarray) -> Any:
    for batch in batches:
        model.partial_fit(batch)
    return model


def compare_partial_fit(row_count: int, feature_count: int) -> None:
    """Each time is that of a whole stream, with its first batch, and the least of three."""
    rows = make_mixture(row_count, feature_count, 100)
    print("    k  batch rows  batches  daskmeans  scikit-learn  speedup  inertia")
    for count in (8, 64, 256):
        for batch_rows in (256, 1024, row_count // 20):
            batch_count = min(row_count // batch_rows, 900)
            batches = rows[: batch_count * batch_rows].reshape(batch_count, batch_rows, -1)
            results = []
            for estimator in KMeans, cluster.MiniBatchKMeans:
                runs = [time_call(stream_batches, estimator(count, random_state=seed), batches) for seed in range(3)]
                results.append((min(each[0] for each in runs), np.mean([each[1].score(rows) for each in runs])))
            (seconds, score), (peer_seconds, peer_score) = results
            print(
                f"{count:5} {batch_rows:11} {batch_count:8} {seconds:8.3f} s {peer_seconds:11.3f} s "
                f"{peer_seconds / seconds:7.1f}x {score / peer_score - 1:+8.1%}"
            )


def compare_xmeans(row_count: int, feature_count: int) -> None:
    rows = make_mixture(row_count, feature_count, 30)
    XMeans(random_state=0).fit(rows[:50_000])  # loads the kernels
    seconds, model = time_call(XMeans(random_state=0).fit, rows)
    print(f"XMeans: {seconds:.2f} s, {model.n_passes_:.2f} passes, k={model.n_clusters_} of 30")
    seconds, peer = time_call(cluster.KMeans(30, random_state=0).fit, rows)
    print(f"scikit-learn, given k=30: {seconds:.2f} s, inertia {peer.inertia_ / model.inertia_ - 1:+.1%}")


def main() -> None:
    cases = {"select": compare_selection, "partial-fit": compare_partial_fit, "xmeans": compare_xmeans}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--features", type=int, default=16)
    arguments = parser.parse_args()
    cases[arguments.case](arguments.rows, arguments.features)


if __name__ == "__main__":
    main()
