"""Compare random seeding with k-means++ and k-means|| by the inertia at which Lloyd's algorithm ends."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from matplotlib.figure import Figure
from sklearn.datasets import make_blobs

from daskmeans import KMeans

CLUSTER_COUNT = 25
METHODS = ("random", "k-means++", "k-means||")


def main(seed_count: Annotated[int, typer.Option(min=1)] = 30, output_directory: Path = Path("output")) -> None:
    X, _, true_centers = make_blobs(10_000, 8, centers=CLUSTER_COUNT, return_centers=True, random_state=0)
    reference = KMeans(CLUSTER_COUNT, init=true_centers, algorithm="lloyd").fit(X).inertia_

    axes = (figure := Figure((6, 3.4), layout="constrained")).subplots()
    print("init       median inertia  worst inertia  median iterations")
    for position, init in enumerate(METHODS):
        # The default, algorithm="auto", repairs a poor seeding and would hide the differences.
        models = [
            KMeans(CLUSTER_COUNT, init=init, algorithm="lloyd", n_init=1, random_state=seed).fit(X)
            for seed in range(seed_count)
        ]
        ratios = np.array([model.inertia_ for model in models]) / reference
        iterations = np.median([model.n_iter_ for model in models])
        print(f"{init:9}  {np.median(ratios):14.2f}  {ratios.max():13.2f}  {iterations:17.0f}")
        axes.plot(position + np.linspace(-0.3, 0.3, seed_count), np.sort(ratios), "o", markersize=4)
    print("Inertia is relative to a fit that starts from the true centers.")
    axes.set_xticks(range(len(METHODS)), METHODS)
    axes.set(title=f"Lloyd's algorithm from {seed_count} seeds per method", ylabel="inertia / reference inertia")
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / "compare_seeding.png")


if __name__ == "__main__":
    typer.run(main)
