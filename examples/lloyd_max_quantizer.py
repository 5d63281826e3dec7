"""Design scalar quantizers for a Gaussian signal, and check them against Max's table.

J. Max, "Quantizing for minimum distortion", IRE Transactions on Information Theory 6(1), 1960, Table I.
"""

from pathlib import Path

import numpy as np
import typer
from matplotlib.figure import Figure
from scipy.stats import norm

from daskmeans import KMeans

# By number of levels: the positive output levels and the mean squared error, for unit variance.
MAX_TABLE = {
    2: ([0.7980], 0.3634),
    4: ([0.4528, 1.510], 0.1175),
    8: ([0.2451, 0.7560, 1.344, 2.152], 0.03454),
    16: ([0.1284, 0.3881, 0.6568, 0.9424, 1.256, 1.618, 2.069, 2.733], 0.009497),
}


def main(output_directory: Path = Path("output")) -> None:
    # A fine grid weighted by the density stands for the distribution, without sampling noise.
    grid = np.linspace(-6, 6, 240_000)
    weights = norm.pdf(grid) * (grid[1] - grid[0])

    axes = (figure := Figure((6, 3.4), layout="constrained")).subplots()
    print("levels  error     Max's error  largest level difference")
    for row, (level_count, (positive_levels, expected_error)) in enumerate(MAX_TABLE.items()):
        uniform_levels = np.linspace(-2, 2, level_count)[:, None]
        model = KMeans(level_count, init=uniform_levels, algorithm="lloyd", tol=0, max_iter=2000)
        model.fit(grid[:, None], sample_weight=weights)
        levels = np.sort(model.cluster_centers_.ravel())
        expected_levels = np.sort([*positive_levels, *np.negative(positive_levels)])
        difference = np.abs(levels - expected_levels).max()
        print(f"{level_count:6}  {model.inertia_:.6f}  {expected_error:<11}  {difference:.4f}")
        np.testing.assert_allclose(levels, expected_levels, atol=0.002)
        np.testing.assert_allclose(model.inertia_, expected_error, rtol=0.001)
        axes.plot(expected_levels, [row] * level_count, "o", color="C1", markersize=10, fillstyle="none")
        axes.plot(levels, [row] * level_count, ".", color="C0")
    axes.set_yticks(range(len(MAX_TABLE)), map(str, MAX_TABLE))
    axes.set(title="Lloyd-Max quantizers of a unit Gaussian", xlabel="output level", ylabel="number of levels")
    axes.legend(["Max (1960)", "daskmeans"], loc="lower right")
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / "lloyd_max_quantizer.png")


if __name__ == "__main__":
    typer.run(main)
