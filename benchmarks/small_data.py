"""Compare default fits of small public data sets with scikit-learn's ten restarts and with breathing k-means.

    python benchmarks/small_data.py DIRECTORY [--seeds 10] [--cases NAME:K ...]

DIRECTORY holds NAME.npz with the rows as "X"; docs/performance.md lists the sources. A NAME without a file is one of
scikit-learn's bundled tables, such as wine. Figures are medians, and the inertia of the worst seed.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from bkmeans import BKMeans
from sklearn import cluster, datasets
from workloads import compute_inertia, time_call

from daskmeans import KMeans

CASES = "ruspini:8 glass:6 cloud:10 cloud:50 spambase:20 spambase:100 s1:15 a3:50 unbalance:8 birch1:100"
SOLVERS = {"daskmeans": KMeans, "scikit-learn": partial(cluster.KMeans, n_init=10), "bkmeans": BKMeans}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--cases", nargs="+", default=CASES.split(), metavar="NAME:K")
    arguments, total_seconds = parser.parse_args(), np.zeros(len(SOLVERS))
    for case in arguments.cases:
        name, count = case.split(":")
        path, runs = arguments.directory / f"{name}.npz", []
        rows = np.load(path)["X"] if path.exists() else getattr(datasets, f"load_{name}")().data
        for solver in SOLVERS.values():
            fits = [
                time_call(solver(n_clusters=int(count), random_state=seed).fit, rows) for seed in range(arguments.seeds)
            ]
            runs.append([(seconds, compute_inertia(rows, model.cluster_centers_)) for seconds, model in fits])
        seconds, inertias = np.median(runs, axis=1).T
        total_seconds += seconds
        excesses = np.array(runs[0])[:, 1] / inertias[1:].min() - 1
        times = (f"{solver} {1000 * each:.0f} ms" for solver, each in zip(SOLVERS, seconds, strict=True))
        print(case, f"median {np.median(excesses):+.2%}, worst {excesses.max():+.2%}", *times, sep=" | ")
    print(f"{total_seconds[1:].min() / total_seconds[0]:.1f}x the faster peer in total")


if __name__ == "__main__":
    main()
