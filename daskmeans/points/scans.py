"""What a pass that assigns rows computes for each segment: totals, labels, checksums and other results."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from daskmeans.assignment.centers import Centers
from daskmeans.assignment.statistics import CompactStatistics, Statistics
from daskmeans.points.segment import Origin, Segment

type Checksums = dict[int, int]
"""The sum of the checksums of each block's segments, by the index of the block's first row."""

type Collector = Callable[[Segment, np.ndarray, np.ndarray], Any]


def merge_checksums(left: Checksums, right: Checksums) -> Checksums:
    return left | {start: left.get(start, 0) + checksum for start, checksum in right.items()}


def compute_checksums(segments: Iterable[Segment]) -> Checksums:
    return reduce(merge_checksums, ({each.origin.get_first_index(): each.get_checksum()} for each in segments))


class RowValues(NamedTuple):
    """One element for each row of a segment."""

    origin: Origin
    positions: range
    values: np.ndarray


def fill_segment(segment: Segment, request: tuple[Callable, Any, Any, tuple[int, ...]]) -> list[RowValues]:
    fill, argument, dtype, width = request
    fill(segment, argument, output := np.empty((len(segment), *width), dtype))
    return [RowValues(segment.origin, segment.positions, output)]


def sum_segment(segment: Segment, centers: Centers) -> Statistics:
    return segment.assign(centers, with_totals=True).statistics


def encode_labels(labels: np.ndarray, n_clusters: int) -> np.ndarray:
    """Return ``labels + 1`` in the narrowest unsigned type."""
    return (labels + 1).astype(np.min_scalar_type(n_clusters))


def decode_labels(codes: np.ndarray) -> np.ndarray:
    return codes.astype(np.int32) - 1


def _merge_optional(left: Any, right: Any) -> Any:
    if left is None or right is None:
        return right if left is None else left
    return left.merge(right)


class Scan(NamedTuple):
    """The result of an assignment pass. `labels` are encoded."""

    statistics: Statistics | CompactStatistics | None
    labels: list[RowValues]
    collected: Any

    def merge(self, other: Scan) -> Scan:
        statistics = _merge_optional(self.statistics, other.statistics)
        return Scan(statistics, self.labels + other.labels, _merge_optional(self.collected, other.collected))

    def detach(self) -> tuple[Scan, Scan]:
        return Scan(self.statistics, [], None), Scan(None, self.labels, self.collected)

    def get_statistics(self) -> Statistics:
        assert self.statistics is not None
        return self.statistics.expand() if isinstance(self.statistics, CompactStatistics) else self.statistics


class ScanRequest(NamedTuple):
    centers: Centers
    is_compact: bool
    with_labels: bool
    collect: Collector | None


def _sum_used_clusters(segment: Segment, centers: Centers, labels: np.ndarray) -> CompactStatistics:
    clusters, positions = np.unique(np.maximum(labels, 0), return_inverse=True)  # Omitted rows are found again.
    used = Centers(centers.values[clusters], centers.metric)
    statistics = segment.accumulate(positions.astype(np.int32), used, with_totals=True).statistics
    return CompactStatistics(len(centers), None, [(clusters, statistics)])


def scan_segment(segment: Segment, request: ScanRequest) -> Scan:
    centers, is_compact, with_labels, collect = request
    labels, costs, statistics = segment.assign(centers, with_costs=collect is not None, with_totals=not is_compact)
    return Scan(
        _sum_used_clusters(segment, centers, labels) if is_compact else statistics,
        [RowValues(segment.origin, segment.positions, encode_labels(labels, len(centers)))] if with_labels else [],
        None if collect is None else collect(segment, labels, costs),
    )
