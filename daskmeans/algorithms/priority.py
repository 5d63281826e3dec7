"""Priority sampling (Duffield, Lund and Thorup 2007): one pass, bounded size and unbiased weights.

A row's priority is its score divided by a uniform draw. The sample holds the rows whose priority exceeds a
threshold, which rises as far as needed to keep at most a limit. Unlike sampling in proportion to the score, it
spends one slot on an outlier however large its score is.

Each row has two scores, and the sample is the union of both: ``weight * cost`` finds the rows that dominate the
inertia, and ``weight * coverage[label]`` represents every cluster however tight it is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskmeans.kernels.random import select_rows
from daskmeans.points.base import NO_ROWS_MESSAGE, Points, Reduction, RowSet, concatenate_row_sets
from daskmeans.points.centers import Centers
from daskmeans.points.segment import Segment


class Request(NamedTuple):
    seed: int
    coverage: np.ndarray  # per center
    thresholds: np.ndarray  # per score: the initial threshold; infinity disables a score
    limit: int  # per score


def _raise_thresholds(table: np.ndarray, thresholds: np.ndarray, limit: int) -> np.ndarray:
    thresholds = thresholds.copy()
    for score in (0, 1) if len(table) > limit else ():
        priorities = table[:, score] / table[:, 2]
        priorities = priorities[priorities > thresholds[score]]
        if (rank := len(priorities) - limit - 1) >= 0:
            thresholds[score] = np.partition(priorities, rank)[rank]
    return thresholds


def _find_kept_rows(table: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return (table[:, 0] / table[:, 2] > thresholds[0]) | (table[:, 1] / table[:, 2] > thresholds[1])


@dataclass(frozen=True, eq=False)
class PrioritySample:
    """Pieces of a sample, each with its rows' (score, score, uniform) table. Merging in any order gives one result."""

    pieces: list[tuple[RowSet, np.ndarray]]
    thresholds: np.ndarray
    limit: int

    def __len__(self) -> int:
        return sum(len(table) for _, table in self.pieces)

    def __sizeof__(self) -> int:
        return sum(getattr(rows.rows, "nbytes", 0) + 2 * table.nbytes for rows, table in self.pieces)

    def merge(self, other: PrioritySample) -> PrioritySample:
        merged = PrioritySample(self.pieces + other.pieces, np.maximum(self.thresholds, other.thresholds), self.limit)
        return merged.shrink(self.limit) if len(merged) > 2.5 * self.limit else merged

    def shrink(self, limit: int) -> PrioritySample:
        """Return the sample that a pass with this `limit` would draw."""
        thresholds = _raise_thresholds(np.concatenate([table for _, table in self.pieces]), self.thresholds, limit)
        pieces = []
        for rows, table in self.pieces:
            is_kept = _find_kept_rows(table, thresholds)
            pieces.append(
                (rows, table)
                if is_kept.all()
                else (rows.select(kept := np.flatnonzero(is_kept)), table.take(kept, axis=0))
            )
        return PrioritySample([piece for piece in pieces if len(piece[1])] or pieces[:1], thresholds, limit)

    def compact(self) -> PrioritySample:
        """Return the sample as one piece in index order. This sample loses its pieces, to free their memory."""
        indices = np.concatenate([rows.indices for rows, _ in self.pieces])
        table = np.concatenate([table for _, table in self.pieces])[np.argsort(indices, kind="stable")]
        rows = concatenate_row_sets([rows for rows, _ in self.pieces])
        self.pieces.clear()
        return PrioritySample([(rows, table)], self.thresholds, self.limit)

    def get_rows(self) -> RowSet:
        """Return the rows in index order, each weight divided by the row's probability of inclusion."""
        ((rows, table),) = self.pieces if len(self.pieces) == 1 else self.compact().pieces
        with np.errstate(divide="ignore", invalid="ignore"):
            probabilities = np.fmax(table[:, 0] / self.thresholds[0], table[:, 1] / self.thresholds[1])
        return rows._replace(weights=rows.weights / np.minimum(probabilities, 1))


def sample_segment(segment: Segment, labels: np.ndarray, costs: np.ndarray, request: Request) -> PrioritySample:
    indices = segment.get_indices()
    positions, table = select_rows(
        request.seed, indices, labels, costs, segment.weights, request.coverage, request.thresholds
    )
    thresholds = _raise_thresholds(table, request.thresholds, request.limit)
    is_kept = _find_kept_rows(table, thresholds)
    positions = positions[is_kept]
    return PrioritySample(
        [(RowSet(indices[positions], *segment.take(positions)), table[is_kept])], thresholds, request.limit
    )


def _assign_and_sample(segment: Segment, argument: tuple[Centers, Request]) -> PrioritySample:
    centers, request = argument
    labels, costs, _ = segment.assign(centers, with_costs=True)
    return sample_segment(segment, labels, costs, request)


def draw_priority_sample(points: Points, centers: Centers, request: Request) -> PrioritySample:
    reduction = Reduction("sample", _assign_and_sample, PrioritySample.merge, (centers, request), is_gathered=True)
    return points.map_reduce(reduction).shrink(request.limit)


def draw_rows(points: Points, count: int, seed: int) -> RowSet:
    """Draw up to `count` distinct valid rows of positive weight, favoring the heavy ones, in one pass."""
    request = Request(seed, np.ones(1), np.array([np.inf, 0.0]), count)
    rows = draw_priority_sample(points, points.build_unit_centers(1), request).get_rows()
    if not len(rows.indices):
        raise ValueError(NO_ROWS_MESSAGE)
    return rows
