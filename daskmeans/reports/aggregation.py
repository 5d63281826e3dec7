"""The one pass that a report makes: cluster totals, exemplars, a uniform sample and the pixels of a label map."""

import math
from typing import NamedTuple, Self

import numpy as np

from daskmeans.algorithms.members import Members, find_segment_exemplars
from daskmeans.algorithms.priority import PrioritySample, Request, sample_segment
from daskmeans.assignment.centers import Centers
from daskmeans.points.base import NO_ROWS_MESSAGE, Points, Reduction
from daskmeans.points.segment import Segment
from daskmeans.rows import RowSet

# More rows only saturate a scatter plot. Wide rows meet the limit in bytes first.
MAX_SAMPLE_ROWS, MIN_SAMPLE_ROWS, SAMPLE_BYTES = 5000, 50, 16 * 2**20
MAX_MAP_LENGTH = 1024  # cells per side: about the pixels that the page gives a map
EXEMPLAR_COUNT = 5  # per cluster, the default of find_exemplars


class MapGrid(NamedTuple):
    """Every `stride`-th row along the two row axes `axes`, at index 0 of the other row axes."""

    axes: tuple[int, int]
    lengths: tuple[int, int]
    strides: tuple[int, int]

    @classmethod
    def from_row_shape(cls, row_shape: tuple[int, ...]) -> Self | None:
        """Choose the last two axes that are longer than 1. Without them, the rows are no raster."""
        if len(axes := [axis for axis, length in enumerate(row_shape) if length > 1]) < 2:
            return None
        height, width = row_shape[axes[-2]], row_shape[axes[-1]]
        strides = math.ceil(height / MAX_MAP_LENGTH), math.ceil(width / MAX_MAP_LENGTH)
        return cls((axes[-2], axes[-1]), (height, width), strides)

    def select_pixels(self, indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the (y, x, label) table of those rows at the global `indices` that are on the grid."""
        y, x = np.divmod(indices, self.lengths[1])
        is_kept = (y < self.lengths[0]) & (y % self.strides[0] == 0) & (x % self.strides[1] == 0)
        return np.array([y[is_kept] // self.strides[0], x[is_kept] // self.strides[1], labels[is_kept]], np.int32)

    def assemble_image(self, tables: list[np.ndarray]) -> np.ndarray:
        y, x, labels = np.concatenate(tables, axis=1)
        image = np.empty((y.max() + 1, x.max() + 1), np.int32)
        image[y, x] = labels
        return image


class _Totals(NamedTuple):
    sizes: np.ndarray
    costs: np.ndarray
    partly_missing_count: int
    exemplars: Members
    sample: PrioritySample
    pixels: list[np.ndarray]

    def __sizeof__(self) -> int:
        array_bytes = sum(array.nbytes for array in (self.sizes, self.costs, *self.pixels))
        return self.exemplars.__sizeof__() + self.sample.__sizeof__() + array_bytes

    def merge(self, other: _Totals) -> _Totals:
        return _Totals(
            self.sizes + other.sizes,
            self.costs + other.costs,
            self.partly_missing_count + other.partly_missing_count,
            self.exemplars.merge(other.exemplars),
            self.sample.merge(other.sample),
            self.pixels + other.pixels,
        )


class Aggregates(NamedTuple):
    """`sizes` and `costs` are unweighted totals per cluster. `label_map` holds the labels on `grid`."""

    sizes: np.ndarray
    costs: np.ndarray
    partly_missing_count: int
    exemplar_indices: np.ndarray
    exemplar_costs: np.ndarray
    sample: RowSet
    grid: MapGrid | None
    label_map: np.ndarray | None


def _aggregate_segment(segment: Segment, argument: tuple[Centers, Request, MapGrid | None]) -> _Totals:
    centers, request, grid = argument
    labels, costs, statistics = segment.assign(centers, with_costs=True)
    sizes, total_costs = (np.bincount(labels + 1, weights, len(centers) + 1)[1:] for weights in (None, costs))
    pixels = []
    if grid is not None and (indices := segment.get_indices())[0] < math.prod(grid.lengths):
        pixels.append(grid.select_pixels(indices, labels))
    sample = sample_segment(segment, labels, costs, request)
    exemplars = find_segment_exemplars(segment, labels, costs, len(centers), EXEMPLAR_COUNT)
    return _Totals(sizes, total_costs, statistics.partly_missing_count, exemplars, sample, pixels)


def aggregate_points(points: Points, centers: Centers, seed: int) -> Aggregates:
    limit = int(np.clip(SAMPLE_BYTES // max(points.shape.row_bytes, 1), MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS))
    request = Request(seed, np.ones(len(centers)), np.array([np.inf, 0.0]), limit)
    grid = MapGrid.from_row_shape(points.plan.row_shape)
    totals = points.map_reduce(Reduction("report", _aggregate_segment, _Totals.merge, (centers, request, grid)))
    if not totals.sizes.any():
        raise ValueError(NO_ROWS_MESSAGE)
    sample, label_map = totals.sample.shrink(limit).get_rows(), grid and grid.assemble_image(totals.pixels)
    return Aggregates(
        totals.sizes, totals.costs, totals.partly_missing_count, *totals.exemplars.to_table(), sample, grid, label_map
    )
