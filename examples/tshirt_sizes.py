"""Derive the T-shirt sizes S, M and L from body measurements. The measurements are synthetic: nobody was measured."""

from pathlib import Path

import numpy as np
import typer
from matplotlib.figure import Figure

from daskmeans import KMeans


def generate_measurements(count: int) -> np.ndarray:
    """Return synthetic rows of height in cm, weight in kg and chest girth in cm."""
    generator = np.random.default_rng(0)
    height = generator.normal(172, 9, count)
    weight = generator.lognormal(np.log(24), 0.12, count) * (height / 100) ** 2
    return np.column_stack([height, weight, 55 + 0.57 * weight + generator.normal(0, 3, count)])


def main(output_directory: Path = Path("output")) -> None:
    measurements = generate_measurements(3000)
    # The columns have different units, so each is scaled to unit variance. The centers stay in cm and kg.
    model = KMeans(3, standardize=True, random_state=0).fit(measurements)

    axes = (figure := Figure((6, 4), layout="constrained")).subplots()
    print("Sizes from synthetic measurements:")
    for size, cluster in zip("SML", model.cluster_centers_[:, 2].argsort(), strict=True):
        height, weight, chest = model.cluster_centers_[cluster]
        share = model.cluster_sizes_[cluster] / len(measurements)
        print(f"{size}: height {height:.0f} cm, weight {weight:.0f} kg, chest {chest:.0f} cm, {share:.0%} of rows")
        members = measurements[model.labels_ == cluster]
        axes.scatter(members[:, 0], members[:, 1], s=6, linewidths=0)
        axes.text(height, weight, size, ha="center", va="center", bbox={"boxstyle": "circle", "facecolor": "white"})
    axes.set(title="T-shirt sizes (synthetic measurements)", xlabel="height (cm)", ylabel="weight (kg)")
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / "tshirt_sizes.png")


if __name__ == "__main__":
    typer.run(main)
