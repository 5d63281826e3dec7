"""A bounded number of each cluster's rows, from one pass: the nearest ones, or a uniform sample.

Both keep the rows with the lowest keys, which are costs or counter-based draws. Ties go to the lowest row index, so
neither the blocks nor the order of merging affects the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from daskmeans.assignment.centers import Centers
from daskmeans.kernels.members import select_lowest
from daskmeans.kernels.random import draw_uniforms
from daskmeans.points.base import Points, Reduction
from daskmeans.points.segment import Segment

# Merging selects again once the rows exceed the result's size by this factor, which makes its cost per row constant.
_SLACK_FACTOR = 2
# Fewer rows than this are cheaper to keep than to select from, whatever the result's size.
_MIN_SELECTED_ROWS = 4096


class _Candidates(NamedTuple):
    labels: np.ndarray
    keys: np.ndarray
    indices: np.ndarray


@dataclass(frozen=True, eq=False)
class Members:
    """Rows among which are the `limit` of lowest key in each cluster. No key above its `thresholds` entry can be."""

    pieces: list[_Candidates]
    row_count: int
    thresholds: np.ndarray
    limit: int

    @classmethod
    def from_rows(cls, candidates: _Candidates, thresholds: np.ndarray, limit: int) -> Self:
        """Keep only the selected rows of `candidates`. `thresholds` is modified."""
        positions = select_lowest(*candidates, thresholds, limit)
        return cls([_Candidates(*(array[positions] for array in candidates))], len(positions), thresholds, limit)

    def __sizeof__(self) -> int:
        return self.thresholds.nbytes + self.row_count * sum(array.itemsize for array in self.pieces[0])

    def merge(self, other: Members) -> Members:
        thresholds = np.minimum(self.thresholds, other.thresholds)
        merged = Members(self.pieces + other.pieces, self.row_count + other.row_count, thresholds, self.limit)
        capacity = max(_SLACK_FACTOR * self.limit * len(thresholds), _MIN_SELECTED_ROWS)
        return merged._select() if merged.row_count > capacity else merged

    def _select(self) -> Members:
        candidates = _Candidates(*map(np.concatenate, zip(*self.pieces, strict=True)))
        return Members.from_rows(candidates, self.thresholds.copy(), self.limit)

    def list_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted row indices of all clusters, and their labels."""
        labels, _, indices = self._select().pieces[0]
        order = np.argsort(indices)
        return indices[order], labels[order]

    def to_table(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the row indices and the keys with shape (clusters, `limit`), lowest key first; then -1 and NaN."""
        labels, keys, indices = self._select().pieces[0]
        order = np.lexsort((indices, keys, labels))
        labels, shape = labels[order], (len(self.thresholds), self.limit)
        cells = labels, np.arange(len(labels)) - np.searchsorted(labels, labels)
        index_table, key_table = np.full(shape, -1, np.int64), np.full(shape, np.nan)
        index_table[cells], key_table[cells] = indices[order], keys[order]
        return index_table, key_table


def find_segment_exemplars(
    segment: Segment, labels: np.ndarray, costs: np.ndarray, n_clusters: int, n_rows: int
) -> Members:
    """Return the `n_rows` rows of lowest cost in each cluster of an assigned `segment`."""
    return Members.from_rows(_Candidates(labels, costs, segment.get_indices()), np.full(n_clusters, np.inf), n_rows)


def _find_nearest_members(segment: Segment, argument: tuple[Centers, int]) -> Members:
    centers, n_rows = argument
    labels, costs, _ = segment.assign(centers, with_costs=True)
    return find_segment_exemplars(segment, labels, costs, len(centers), n_rows)


def _draw_members(segment: Segment, argument: tuple[Centers, int, int]) -> Members:
    centers, limit, seed = argument
    indices = segment.get_indices()
    candidates = _Candidates(segment.get_labels(centers), draw_uniforms(seed, indices), indices)
    return Members.from_rows(candidates, np.full(len(centers), np.inf), limit)


def _collect_members(points: Points, name: str, select: Callable[..., Members], argument: tuple) -> Members:
    """Merge ``select(segment, argument)`` of all segments. `argument` starts with the centers and the limit."""
    if points.row_count:
        return points.map_reduce(Reduction(name, select, Members.merge, argument, is_gathered=True))
    no_rows = _Candidates(np.empty(0, np.int32), np.empty(0), np.empty(0, np.int64))
    return Members.from_rows(no_rows, np.full(len(argument[0]), np.inf), argument[1])


def find_exemplars(points: Points, centers: Centers, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and the distances of each cluster's `n_rows` nearest rows; see ``Members.to_table``."""
    indices, costs = _collect_members(points, "exemplars", _find_nearest_members, (centers, n_rows)).to_table()
    return indices, centers.metric.convert_to_distances(costs)


def sample_clusters(
    points: Points, centers: Centers, rows_per_cluster: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted indices and the labels of a uniform sample, without replacement, of each cluster's rows."""
    argument = centers, min(rows_per_cluster, points.row_count), seed
    return _collect_members(points, "cluster sample", _draw_members, argument).list_rows()
