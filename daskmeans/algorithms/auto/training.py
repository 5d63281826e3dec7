"""The rows in the client's memory on which ``algorithm="auto"`` searches: a weighted sample, or all rows."""

from collections import deque

import numpy as np

from daskmeans.algorithms.checkpoint import Checkpoint
from daskmeans.algorithms.priority import PrioritySample
from daskmeans.algorithms.sampling import ROWS_PER_SCORE, collect_rows, draw_sample
from daskmeans.assignment.centers import Centers
from daskmeans.points.base import Points
from daskmeans.points.local import MemoryPoints
from daskmeans.rows import RowSet, pack_row_set, unpack_row_set

_MIN_SUBSET_SAVING = 4096  # rows; drawing a subset costs about as much as seeding on this many
_MAX_KEPT_SUBSETS = 4  # A search needs about this many sizes, but a sweep over k requests many.
_MAX_JOINED_BYTES = 16 * 2**20  # Copying this much into one block costs less than the extra segments of many passes.


class TrainingSet:
    """`points`, and nested priority samples of them for the stages that need fewer rows."""

    def __init__(self, points: MemoryPoints, sample: PrioritySample | None, n_clusters: int, seed: int) -> None:
        self.points, self.is_complete = points, sample is None
        self._sample, self._n_clusters, self._seed = sample, n_clusters, seed
        self._latest: tuple[int, MemoryPoints] | None = None
        self._subsets: deque[PrioritySample] = deque(maxlen=_MAX_KEPT_SUBSETS)

    def _is_whole(self, row_count: int) -> bool:
        return self.points.row_count <= max(2 * row_count, row_count + _MIN_SUBSET_SAVING * self.is_complete)

    def get_rows(self, row_count: int) -> RowSet:
        """Return about `row_count` valid rows, whose weights stand for all rows."""
        if self._is_whole(row_count):
            if self.is_complete:
                return collect_rows(self.points, self._n_clusters, self.points.row_count, self._seed)
            row_count = 2 * self.points.row_count
        if self._sample is None:
            self._sample = draw_sample(self.points, self._n_clusters, row_count, self._seed).compact()
        limit = int(ROWS_PER_SCORE * row_count)
        parent = min((each for each in self._subsets if each.limit >= limit), key=len, default=self._sample)
        self._subsets.append(parent.shrink(limit))
        return self._subsets[-1].get_rows()

    def get_points(self, row_count: int) -> MemoryPoints:
        """Return about `row_count` rows. Without a sample, the first request for a subset must be the largest."""
        if self._is_whole(row_count):
            return self.points
        if self._latest is None or self._latest[0] != row_count:
            self._latest = row_count, _hold_rows(self.get_rows(row_count), self.points, self._n_clusters)
        return self._latest[1]


def _hold_rows(rows: RowSet, points: Points, n_clusters: int) -> MemoryPoints:
    return MemoryPoints.from_rows(rows.rows, rows.weights, points.metric, n_clusters)


def hold_sample(sample: PrioritySample, points: Points, n_clusters: int, seed: int) -> TrainingSet:
    return TrainingSet(_hold_rows(sample.get_rows(), points, n_clusters), sample, n_clusters, seed)


def save_sample(sample: PrioritySample, checkpoint: Checkpoint) -> None:
    ((rows, table),) = sample.compact().pieces
    checkpoint.save(table=table, thresholds=sample.thresholds, limit=sample.limit, **pack_row_set(rows))


def open_training_set(
    points: Points,
    n_clusters: int,
    row_count: int,
    seed: int,
    centers: Centers | None,
    checkpoint: Checkpoint,
    pilot: RowSet | None = None,
) -> TrainingSet:
    """Read all rows or, if there are more than `row_count`, a sample that favors those far from `centers`."""
    if row_count >= points.row_count:
        gathered = points.gather()
        if len(gathered.blocks) > 1 and points.row_count * points.shape.row_bytes <= _MAX_JOINED_BYTES:
            gathered = _hold_rows(gathered.take(np.arange(points.row_count)), points, n_clusters)
        return TrainingSet(gathered, None, n_clusters, seed)
    if state := checkpoint.restore():
        sample = PrioritySample([(unpack_row_set(state), state["table"])], state["thresholds"], int(state["limit"]))
    else:
        save_sample(sample := draw_sample(points, n_clusters, row_count, seed, centers, pilot), checkpoint)
    return hold_sample(sample, points, n_clusters, seed)
