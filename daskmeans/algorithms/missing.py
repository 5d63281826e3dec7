"""The features that are missing in every row."""

import numpy as np

from daskmeans.points.base import Points, Reduction
from daskmeans.points.segment import Segment


def find_missing_values(rows: np.ndarray) -> np.ndarray:
    """Return whether each value of dense `rows` is masked or NaN."""
    return np.ma.getmask(rows) | np.isnan(np.ma.getdata(rows))


def _find_in_segment(segment: Segment, _: None) -> np.ndarray:
    return find_missing_values(segment.rows).all(axis=0)


def find_missing_features(points: Points) -> np.ndarray:
    """Return whether each feature of dense `points` is missing in every row."""
    return points.map_reduce(Reduction("missing features", _find_in_segment, np.logical_and, None, is_gathered=True))
