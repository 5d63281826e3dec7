"""Each row's candidate centers under size bounds, and the rule that gives the training rows their bounded labels."""

import copy
from typing import Any, NamedTuple

import numpy as np

from daskmeans.assignment.base import NO_VECTOR
from daskmeans.assignment.centers import Centers
from daskmeans.kernels.balancing.candidates import CANDIDATE_COUNT, score_candidates, select_candidates
from daskmeans.rows import Rows, slice_rows, take_rows

_TILE_COSTS = 2**16  # This many float64 costs stay in the L2 cache.
_MIN_TILE_ROWS = 64  # enough to amortize reading the centers
# From this k, and this k * (d + 8), the assigner's pruned search is faster than exact costs to all centers.
_MIN_SEARCHED_CENTERS, _MIN_SEARCHED_WORK = 256, 2**15


class Candidates(NamedTuple):
    """Each row's few centers of lowest score, the lowest first. ``kernels.balancing.candidates`` defines the score."""

    labels: np.ndarray
    scores: np.ndarray

    @classmethod
    def allocate(cls, row_count: int, n_clusters: int) -> Candidates:
        shape = row_count, min(CANDIDATE_COUNT, n_clusters)
        return cls(np.empty(shape, np.int32), np.empty(shape))

    def select(self, selection: slice | np.ndarray) -> Candidates:
        return Candidates(self.labels[selection], self.scores[selection])

    def fill(self, rows: Rows, indices: np.ndarray, centers: Centers, required_labels: np.ndarray) -> None:
        """List the candidates of the `rows` at the global `indices`. Those of a row include its required label.

        The method depends on the shape of `centers` alone, because the two round their costs differently.
        """
        n_clusters, feature_count = centers.values.shape
        is_large = n_clusters >= _MIN_SEARCHED_CENTERS and n_clusters * (feature_count + 8) >= _MIN_SEARCHED_WORK
        if not (is_large and centers.metric.is_geometric and isinstance(rows, np.ndarray)):
            self._scan_centers(rows, indices, centers, required_labels)
            return
        assigner = centers.get_assigner(rows)
        assigner.find_nearest(rows, *self)
        required = assigner.allocate_output(required_labels.copy(), with_costs=True, with_totals=False)
        assigner.accumulate(rows, NO_VECTOR, required)
        is_undecided = score_candidates(np.array(centers.offsets), indices, required_labels, required.costs, *self)
        if len(selection := np.flatnonzero(is_undecided)):
            part = Candidates.allocate(len(selection), n_clusters)
            part._scan_centers(take_rows(rows, selection), indices[selection], centers, required_labels[selection])
            self.labels[selection], self.scores[selection] = part

    def _scan_centers(self, rows: Rows, indices: np.ndarray, centers: Centers, required_labels: np.ndarray) -> None:
        assigner, tile_rows = centers.get_assigner(rows), max(_TILE_COSTS // len(centers), _MIN_TILE_ROWS)
        buffer, offsets = np.empty((min(tile_rows, len(indices)), len(centers))), np.array(centers.offsets)
        for start in range(0, len(indices), tile_rows):
            tile = slice(start, min(start + tile_rows, len(indices)))
            costs = buffer[: tile.stop - start]
            assigner.compute_costs(slice_rows(rows, start, tile.stop), False, costs)
            select_candidates(costs, offsets, indices[tile], required_labels[tile], *self.select(tile))


class MovedRows(NamedTuple):
    """The sorted indices and the labels of the rows whose label is not their first candidate."""

    indices: np.ndarray
    labels: np.ndarray

    def merge(self, other: MovedRows) -> MovedRows:
        indices, labels = map(np.concatenate, zip(self, other, strict=True))
        order = indices.argsort()
        return MovedRows(indices[order], labels[order])

    def relabel_rows(self, indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Overwrite the `labels` of the moved rows among the sorted `indices`, and return their positions."""
        part = slice(self.indices.searchsorted(indices[0]), self.indices.searchsorted(indices[-1], "right"))
        positions = indices.searchsorted(self.indices[part])
        is_present = indices[positions] == self.indices[part]
        labels[positions[is_present]] = self.labels[part][is_present]
        return positions[is_present]


NO_MOVED_ROWS = MovedRows(np.empty(0, np.int64), np.empty(0, np.int32))


class BalancedCenters(Centers):
    """Centers that give the rows of one input, by their indices, labels within size bounds.

    A label is the first candidate under the offsets of `labeling`, except in `moved_rows`. `offsets` serve other rows.
    """

    def __init__(self, labeling: Centers, offsets: np.ndarray, moved_rows: MovedRows, token: bytes = b"") -> None:
        super().__init__(labeling.values, labeling.metric, token=token, offsets=offsets)
        self.labeling, self.moved_rows = copy.copy(labeling), moved_rows  # The copy holds no packed centers.

    def __reduce__(self) -> tuple:
        return BalancedCenters, (self.labeling, self.offsets, self.moved_rows, self.token)

    def __sizeof__(self) -> int:
        return super().__sizeof__() + sum(array.nbytes for array in self.moved_rows)

    def pack(self) -> dict[str, Any]:
        """Return the arrays for a checkpoint that ordinary centers lack."""
        return {"offsets": self.offsets, "label_offsets": self.labeling.offsets, **self.moved_rows._asdict()}

    @classmethod
    def unpack(cls, arrays: dict[str, np.ndarray], centers: Centers) -> Centers:
        """Return `centers` with what ``pack`` added to `arrays`, if anything."""
        if "label_offsets" not in arrays:
            return centers
        moved_rows = MovedRows(arrays["indices"], arrays["labels"])
        return cls(centers.apply_offsets(arrays["label_offsets"]), arrays["offsets"], moved_rows)

    def compute_labels(self, rows: Rows, indices: np.ndarray) -> np.ndarray:
        """Return the labels of the `rows` at the sorted global `indices`, and -1 for invalid rows."""
        candidates = Candidates.allocate(len(indices), len(self))
        candidates.fill(rows, indices, self.labeling, np.zeros(len(indices), np.int32))
        labels = candidates.labels[:, 0].copy()
        self.moved_rows.relabel_rows(indices, labels)
        return labels


def promote_labels(labels: np.ndarray, costs: np.ndarray, own_labels: np.ndarray, own_costs: np.ndarray) -> None:
    """Put each row's own label and cost first among its ranked `labels` and `costs`. The others keep their order."""
    rows = np.flatnonzero(labels[:, 0] != own_labels)
    is_dropped = labels[rows] == own_labels[rows, None]
    is_dropped[:, -1] |= ~is_dropped.any(axis=1)
    for ranked, own in (labels, own_labels), (costs, own_costs):
        ranked[rows, 1:] = ranked[rows][~is_dropped].reshape(len(rows), labels.shape[1] - 1)
        ranked[rows, 0] = own[rows]
