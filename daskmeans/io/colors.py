"""The color of each cluster, which is the same in reports and in rasters."""

import colorsys
import math

import numpy as np

# The Tableau palette, which is also matplotlib's default cycle.
_FIRST_COLORS = "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 7f7f7f bcbd22 17becf"
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # As a step of the hue, it keeps any number of consecutive colors apart.
_SHADES = ((0.35, 1.0), (0.9, 0.5), (0.65, 0.85))  # Saturations and values, which separate colors of similar hue.


def build_cluster_colors(n_clusters: int) -> np.ndarray:
    """Return uint8 RGB colors of shape (`n_clusters`, 3). A cluster's color does not depend on `n_clusters`."""
    first = np.frombuffer(bytes.fromhex(_FIRST_COLORS), np.uint8).reshape(-1, 3)[:n_clusters]
    labels = range(len(first), n_clusters)
    others = [colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, *_SHADES[label % len(_SHADES)]) for label in labels]
    return np.vstack([first, (255 * np.reshape(others, (-1, 3))).round().astype(np.uint8)])
