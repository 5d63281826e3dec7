"""Priority sampling (Duffield, Lund and Thorup 2007): one pass, bounded size and unbiased weights.

A row's priority is its score divided by a uniform draw. The sample holds the rows whose priority exceeds a
threshold, which rises as far as needed to keep at most a limit. Unlike sampling in proportion to the score, it
spends one slot on an outlier however large its score is.

Each row has two scores, and the sample is the union of both: ``weight * cost`` finds the rows that dominate the
inertia, and ``weight * coverage[label]`` represents every cluster however tight it is.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from daskmeans.assignment.centers import Centers
from daskmeans.kernels.random import draw_uniforms, select_rows
from daskmeans.points.base import NO_ROWS_MESSAGE, Points, Reduction
from daskmeans.points.segment import Segment
from daskmeans.rows import RowSet, drain_row_sets

# Of a merged sample's rows to the limit per score. Two scores can keep twice the limit, and shrinking should be rare.
_MAX_MERGED_RATIO = 2.5


class Request(NamedTuple):
    seed: int
    coverage: np.ndarray  # per center
    thresholds: np.ndarray  # per score: the initial threshold; infinity disables a score
    limit: int  # per score


def _raise_thresholds(table: np.ndarray, thresholds: np.ndarray, limit: int) -> np.ndarray:
    """Return the lowest thresholds, not below the given ones, that at most `limit` rows exceed."""
    thresholds = thresholds.copy()
    for score in (0, 1):
        if np.count_nonzero(table[score] > thresholds[score]) > limit:
            rank = table.shape[1] - limit - 1
            thresholds[score] = np.partition(table[score], rank)[rank]
    return thresholds


def _find_kept_rows(table: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return np.flatnonzero((table[0] > thresholds[0]) | (table[1] > thresholds[1]))


@dataclass(frozen=True, eq=False)
class PrioritySample:
    """Pieces of a sample, each with its (priority, priority, uniform) table. The order of merging has no effect."""

    pieces: list[tuple[RowSet, np.ndarray]]
    thresholds: np.ndarray
    limit: int

    def __len__(self) -> int:
        return sum(table.shape[1] for _, table in self.pieces)

    def __sizeof__(self) -> int:
        return sum(getattr(rows.rows, "nbytes", 0) + 2 * table.nbytes for rows, table in self.pieces)

    def merge(self, other: PrioritySample) -> PrioritySample:
        merged = PrioritySample(self.pieces + other.pieces, np.maximum(self.thresholds, other.thresholds), self.limit)
        return merged.shrink(self.limit) if len(merged) > _MAX_MERGED_RATIO * self.limit else merged

    def shrink(self, limit: int) -> PrioritySample:
        """Return the sample that a pass with this `limit` would draw."""
        return replace(self, pieces=list(self.pieces)).drain(limit)

    def drain(self, limit: int) -> PrioritySample:
        """Return ``shrink(limit)``, and empty this sample meanwhile, so that no row is held twice."""
        thresholds, pieces = _raise_thresholds(self._join_tables(), self.thresholds, limit), []
        self.pieces.reverse()
        while self.pieces:
            rows, table = self.pieces.pop()
            kept = _find_kept_rows(table, thresholds)
            pieces.append(
                (rows, table) if len(kept) == table.shape[1] else (rows.select(kept), table.take(kept, axis=1))
            )
        return PrioritySample([piece for piece in pieces if piece[1].size] or pieces[:1], thresholds, limit)

    def _join_tables(self) -> np.ndarray:
        return (
            self.pieces[0][1] if len(self.pieces) == 1 else np.concatenate([table for _, table in self.pieces], axis=1)
        )

    def compact(self) -> PrioritySample:
        """Join the pieces in index order, in place, which frees their memory."""
        self.pieces.sort(key=lambda piece: piece[0].indices[:1].tolist())
        indices, table = np.concatenate([rows.indices for rows, _ in self.pieces]), self._join_tables()
        if (indices[1:] < indices[:-1]).any():
            table = table.take(np.argsort(indices), axis=1)
        row_sets = [rows for rows, _ in self.pieces]
        self.pieces.clear()
        self.pieces.append((drain_row_sets(row_sets), table))
        return self

    def get_rows(self) -> RowSet:
        """Return the rows in index order, each weight divided by the row's probability of inclusion."""
        ((rows, table),) = self.pieces if len(self.pieces) == 1 else self.compact().pieces
        with np.errstate(divide="ignore", invalid="ignore"):
            probabilities = table[2] * np.fmax(table[0] / self.thresholds[0], table[1] / self.thresholds[1])
        return rows._replace(weights=rows.weights / np.minimum(probabilities, 1))


def sample_segment(segment: Segment, labels: np.ndarray, costs: np.ndarray, request: Request) -> PrioritySample:
    indices = segment.get_indices()
    uniforms = draw_uniforms(request.seed, indices)
    positions, table = select_rows(uniforms, labels, costs, segment.weights, request.coverage, request.thresholds)
    thresholds = request.thresholds
    if len(positions) > request.limit:
        kept = _find_kept_rows(table, thresholds := _raise_thresholds(table, thresholds, request.limit))
        positions, table = positions[kept], table.take(kept, axis=1)
    return PrioritySample([(RowSet(indices[positions], *segment.take(positions)), table)], thresholds, request.limit)


def rank_rows(rows: RowSet, labels: np.ndarray, costs: np.ndarray, coverage: np.ndarray, seed: int) -> PrioritySample:
    """Return all of the valid `rows`, uncopied, as a sample that can shrink."""
    uniforms = draw_uniforms(seed, rows.indices)
    table = np.stack([costs, coverage[labels], uniforms])
    table[:2] *= rows.weights / uniforms
    return PrioritySample([(rows, table)], np.zeros(2), len(uniforms))


def _assign_and_sample(segment: Segment, argument: tuple[Centers, Request]) -> PrioritySample:
    centers, request = argument
    labels, costs, _ = segment.assign(centers, with_costs=True)
    return sample_segment(segment, labels, costs, request)


def draw_priority_sample(points: Points, centers: Centers, request: Request) -> PrioritySample:
    reduction = Reduction("sample", _assign_and_sample, PrioritySample.merge, (centers, request), is_gathered=True)
    return points.map_reduce(reduction).drain(request.limit)


def draw_rows(points: Points, count: int, seed: int) -> RowSet:
    """Draw up to `count` distinct valid rows of positive weight, favoring the heavy ones, in one pass."""
    request = Request(seed, np.ones(1), np.array([np.inf, 0.0]), count)
    rows = draw_priority_sample(points, points.build_unit_centers(1), request).get_rows()
    if not len(rows.indices):
        raise ValueError(NO_ROWS_MESSAGE)
    return rows
