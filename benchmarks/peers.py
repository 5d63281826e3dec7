"""Time fits of in-memory data, from rows to labels, beside scikit-learn, oneDAL, faiss, e-means and rabitqlib.

    python benchmarks/peers.py {default,lloyd,large-k} [WORKLOAD ...] [--peers NAME ...] [--data DIRECTORY] [--runs 3]

"default" gives every solver its default parameters, and so does "large-k", whose workloads are real vectors. "lloyd"
runs 20 exact iterations from the same centers. Each fit has its own process, and every solver has the same warm-up.
Figures are medians over the seeds. "large-k" also times an exact assignment of a fifth of the rows beside faiss.
"""

import argparse
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
from workloads import (
    CLUSTER_COUNTS,
    LARGE_CLUSTER_COUNTS,
    compute_inertia,
    load_workload,
    select_blas_kernels,
    time_call,
)

ESTIMATOR_MODULES = {"daskmeans": "daskmeans", "scikit-learn": "sklearn.cluster", "oneDAL": "sklearnex.cluster"}
ITERATION_COUNT = 20
PEERS = {
    "default": ["scikit-learn", "oneDAL", "faiss", "e-means"],
    "lloyd": ["scikit-learn", "oneDAL", "faiss"],
    "large-k": ["QGEMeans"],
}

type Results = dict[str, np.ndarray]  # seconds and inertia by solver


def fit_centers(solver: str, rows: np.ndarray, n_clusters: int, seed: int, init: np.ndarray | None) -> np.ndarray:
    if solver in ESTIMATOR_MODULES:
        options = {} if init is None else {"init": init, "algorithm": "lloyd", "tol": 0, "max_iter": ITERATION_COUNT}
        estimator = import_module(ESTIMATOR_MODULES[solver]).KMeans(n_clusters, random_state=seed, **options)
        return estimator.fit(rows).cluster_centers_
    import faiss

    rows = rows.astype(np.float32, copy=False)
    if solver == "QGEMeans":
        model = import_module("rabitqlib").QGEMeans(rows.shape[1], n_clusters, seed=seed, final_assignment="exact")
        model.train(rows)
        return np.array(model.centroids)
    if solver == "e-means":
        centers = (
            import_module("faiss.contrib.e_means").NumpyEmeans(rows.shape[1], n_clusters, seed=seed).train(rows)[0]
        )
    else:
        options = {} if init is None else {"niter": ITERATION_COUNT, "max_points_per_centroid": len(rows)}
        model = faiss.Kmeans(rows.shape[1], n_clusters, seed=seed, **options)
        model.train(rows, init_centroids=None if init is None else init.astype(np.float32))
        centers = model.centroids
    faiss.knn(rows, centers, 1)  # the labels
    return centers


def compare_assignments(name: str, rows: np.ndarray, centers: np.ndarray) -> None:
    """Time ``predict`` of a new model, with its set-up, and faiss's exhaustive search."""
    import faiss

    from daskmeans import KMeans

    seconds, _ = time_call(KMeans.from_centers(centers).predict, rows)
    peer_seconds, _ = time_call(faiss.knn, rows, centers.astype(np.float32), 1)
    print(f"{name}: predict {peer_seconds / seconds:.1f}x | {seconds:.2f} s | faiss {peer_seconds:.2f} s", flush=True)


def measure_fit(solver: str, mode: str, name: str, data_directory: Path, seed: int) -> tuple[float, float]:
    from sklearn.cluster import kmeans_plusplus

    warnings.simplefilter("ignore")
    rows, n_clusters, init = load_workload(name, data_directory), (CLUSTER_COUNTS | LARGE_CLUSTER_COUNTS)[name], None
    if mode == "lloyd":
        subset = np.random.default_rng(seed).choice(len(rows), 20 * n_clusters + 2000, replace=False)
        init = kmeans_plusplus(rows[subset], n_clusters, random_state=seed, n_local_trials=1)[0]
    # Libraries load their code on first use, and only large inputs use all of it.
    stride, warm_up_clusters = (16, 2048) if mode == "large-k" else (4, n_clusters)
    fit_centers(solver, rows[::stride].copy(), warm_up_clusters, seed, init)
    seconds, centers = time_call(fit_centers, solver, rows, n_clusters, seed, init)
    if mode != "large-k":
        return seconds, compute_inertia(rows, centers)
    if solver == "daskmeans":
        compare_assignments(name, rows[::5].copy(), centers)
    # A float64 brute force would take longer than the fits, and ``score`` is exact.
    return seconds, -import_module("daskmeans").KMeans.from_centers(centers).score(rows)


def print_results(name: str, results: Results) -> None:
    peers = {solver: result for solver, result in results.items() if solver != "daskmeans"}
    lowest = min(inertia for _, inertia in peers.values())
    baseline = min(seconds for seconds, inertia in peers.values() if inertia <= 1.01 * lowest)
    cells = [f"{solver} {seconds:.2f} s {inertia / lowest - 1:+.2%}" for solver, (seconds, inertia) in results.items()]
    print(f"{name}: {baseline / results['daskmeans'][0]:.1f}x", *cells, sep=" | ", flush=True)


def plot_results(all_results: dict[str, Results], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((2.6 * len(all_results), 3), layout="constrained")
    panels = figure.subplots(1, len(all_results), squeeze=False)[0]
    for panel, (name, results) in zip(panels, all_results.items(), strict=True):
        lowest = min(inertia for _, inertia in results.values())
        for (solver, (seconds, inertia)), marker in zip(results.items(), "*osD^", strict=False):
            panel.plot(
                seconds, 100 * (inertia / lowest - 1), marker, label=solver, markersize=13 if marker == "*" else 7
            )
        panel.set_yscale("symlog", linthresh=1)
        panel.set(title=name, xscale="log", xlabel="seconds", xlim=(0.1, 200))
        panel.margins(y=0.1)
        panel.set_ylim(bottom=-0.2)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("inertia above the lowest (%)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=PEERS)
    parser.add_argument("workloads", nargs="*", choices=CLUSTER_COUNTS | LARGE_CLUSTER_COUNTS)
    parser.add_argument("--peers", nargs="+", choices=[*PEERS["default"], *PEERS["large-k"]])
    parser.add_argument("--data", type=Path, default=Path("data"), help="the directory of kddcup99_10pct.npz")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    select_blas_kernels()
    solvers = ["daskmeans", *(arguments.peers or PEERS[arguments.mode])]
    all_results = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in arguments.workloads or (LARGE_CLUSTER_COUNTS if arguments.mode == "large-k" else CLUSTER_COUNTS):
            runs = [
                [
                    pool.submit(measure_fit, solver, arguments.mode, name, arguments.data, seed).result()
                    for solver in solvers
                ]
                for seed in range(1, arguments.runs + 1)
            ]
            all_results[name] = dict(zip(solvers, np.median(runs, axis=0), strict=True))
            print_results(name, all_results[name])
    if arguments.plot:
        plot_results(all_results, arguments.plot)


if __name__ == "__main__":
    main()
