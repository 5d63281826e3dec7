"""The pass that labels all rows under given offsets, and samples those that a change of the offsets would move.

A row is kept with a probability that is inversely proportional to the rank of its margin within its cluster. The rows
next to a boundary are all kept, which makes small corrections exact, and the others estimate large ones.
"""

import math
from typing import NamedTuple

import numpy as np

from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.candidates import Candidates, MovedRows
from daskmeans.assignment.centers import Centers
from daskmeans.kernels.balancing.candidates import rank_margins
from daskmeans.kernels.random import draw_uniforms
from daskmeans.points.base import Points, Reduction
from daskmeans.points.scans import RowValues, Scan, encode_labels
from daskmeans.points.segment import Segment

# The expected count, at 72 bytes each. Of 2**26 rows in 64 clusters it is three times the sample's standard error.
BOUNDARY_ROWS = 3 * 2**19
_MIN_ROWS_PER_CLUSTER = 32  # With very many clusters, the boundary grows with their number.
_LIMIT_FACTOR = 1.25  # of the expected rows; outdated quantiles can select more
_LEVEL_COUNT = 24  # quantiles per cluster, down to the fraction 2**-24
_THRESHOLD_STEP = 0.75  # lowers a threshold that selects too many rows


class BoundaryRows(NamedTuple):
    indices: np.ndarray
    weights: np.ndarray
    ranks: np.ndarray
    priorities: np.ndarray  # the rank times a uniform draw
    labels: np.ndarray
    scores: np.ndarray

    @property
    def candidates(self) -> Candidates:
        return Candidates(self.labels, self.scores)

    def select(self, selection: np.ndarray) -> BoundaryRows:
        return BoundaryRows(*(array[selection] for array in self))


class Boundary(NamedTuple):
    """The rows with a priority below `threshold`, which falls until at most `limit` remain, in any order of merging."""

    pieces: list[BoundaryRows]
    threshold: float
    limit: int

    def merge(self, other: Boundary) -> Boundary:
        threshold = min(self.threshold, other.threshold)
        return Boundary(self._filter(threshold) + other._filter(threshold), threshold, self.limit).shrink()

    def shrink(self) -> Boundary:
        boundary = self
        while sum(len(piece.indices) for piece in boundary.pieces) > self.limit:
            threshold = boundary.threshold * _THRESHOLD_STEP
            boundary = Boundary(boundary._filter(threshold), threshold, self.limit)
        return boundary

    def _filter(self, threshold: float) -> list[BoundaryRows]:
        if threshold == self.threshold:
            return self.pieces
        return [piece.select(piece.priorities < np.float64(threshold)) for piece in self.pieces]

    def join_rows(self) -> tuple[BoundaryRows, np.ndarray]:
        """Return the rows in index order, and the count of rows that each stands for. It empties `pieces`."""
        fields = list(zip(*self.pieces, strict=True))
        self.pieces.clear()
        order = np.concatenate(fields[0]).argsort(kind="stable")
        rows = BoundaryRows(*(np.concatenate(fields.pop(0))[order] for _ in BoundaryRows._fields))
        return rows, np.maximum(np.rint(rows.ranks / np.float64(self.threshold)), 1).astype(np.int32)


class Labeling(NamedTuple):
    """The labels of a pass, from `centers` with offsets, and an estimate of the `quantiles` of their margins."""

    centers: Centers
    moved_rows: MovedRows
    quantiles: np.ndarray
    demands: np.ndarray  # per cluster: in proportion to these, rows draw a random candidate


def estimate_quantiles(candidates: Candidates, multiplicities: np.ndarray, n_clusters: int) -> np.ndarray:
    """Return each cluster's margins at the fractions 1/2, 1/4 and so on of its rows, and infinity if it has none."""
    labels, margins = candidates.labels[:, 0], candidates.scores[:, 1] - candidates.scores[:, 0]
    order = labels.argsort(kind="stable")
    quantiles, fractions = np.full((n_clusters, _LEVEL_COUNT), np.inf), np.ldexp(0.5, -np.arange(_LEVEL_COUNT))
    for cluster, rows in enumerate(np.split(order, np.bincount(labels, minlength=n_clusters).cumsum()[:-1])):
        if len(rows):
            rows = rows[margins[rows].argsort(kind="stable")]
            counts = np.append(0, multiplicities[rows].cumsum())
            quantiles[cluster] = np.interp(fractions * counts[-1], counts, np.append(0, margins[rows]))
    return quantiles


def count_boundary_rows(n_clusters: int) -> int:
    return max(BOUNDARY_ROWS, _MIN_ROWS_PER_CLUSTER * n_clusters)


def _choose_threshold(fraction: float) -> float:
    """Return the priority below which about `fraction` of the rows lie."""
    threshold = 1.0
    while threshold * (1 - math.log2(threshold) / 2) > fraction:  # Each halving of the rank adds threshold / 2.
        threshold *= 0.9
    return threshold


def _scan_segment(segment: Segment, request: tuple[Labeling, Boundary, int, bool]) -> Scan:
    (centers, moved_rows, quantiles, demands), boundary, seed, with_labels = request
    indices, candidates = segment.get_indices(), Candidates.allocate(len(segment), len(centers))
    # A random candidate connects the clusters between which no row is undecided.
    table = demands.cumsum().searchsorted(np.linspace(0, demands.sum(), 16 * len(centers), endpoint=False), "right")
    random_labels = table.astype(np.int32)[(draw_uniforms(derive_seed(seed), indices) * len(table)).astype(np.intp)]
    candidates.fill(segment.rows, indices, centers, random_labels)
    labels, ranks = candidates.labels[:, 0].copy(), rank_margins(*candidates, np.require(quantiles, None, "W"))
    ranks[moved_rows.relabel_rows(indices, labels)] = np.inf
    statistics = segment.accumulate(labels, centers, with_totals=True).statistics
    priorities = (ranks * draw_uniforms(seed, indices)).astype(np.float32)
    weights = segment.weights if len(segment.weights) else np.broadcast_to(1.0, len(segment))
    rows = BoundaryRows(indices, weights, ranks.astype(np.float32), priorities, *candidates)
    rows = rows.select(np.flatnonzero(priorities < np.float64(boundary.threshold)))
    codes = [RowValues(segment.origin, segment.positions, encode_labels(labels, len(centers)))] if with_labels else []
    return Scan(statistics, codes, boundary._replace(pieces=[rows]).shrink())


def scan_boundary(points: Points, labeling: Labeling, row_count: int, seed: int) -> Scan:
    """Return the statistics, the ``Boundary`` and, if `points` keep them, the labels of `row_count` valid rows."""
    expected_count = count_boundary_rows(len(labeling.centers))
    # The initial threshold of 2 keeps all rows, whatever the rounding of their priorities.
    threshold = 2.0 if row_count <= expected_count else _choose_threshold(expected_count / row_count)
    request = labeling, Boundary([], threshold, int(_LIMIT_FACTOR * expected_count)), seed, points.keeps_labels
    return points.map_reduce(Reduction("balancing", _scan_segment, Scan.merge, request, True, Scan.detach))
