"""The cheapest assignment of rows to their candidates within size limits, and the offsets that express it."""

from typing import NamedTuple

import numpy as np

from daskmeans.assignment.candidates import Candidates
from daskmeans.kernels.balancing.transport import EDGE_DTYPE, MOVE_DTYPE, Flow, Graph, route_rows

_MAX_FLOAT = float(np.finfo(np.float64).max)  # Candidates with an infinite score are always ignored.
_SEPARATION_SWEEPS = 32  # A sweep resolves one more tie at each end of a chain of tied clusters.


class Duals(NamedTuple):
    """The dual variables. A cluster has the maximum size if its offset is above `level`, and the minimum if below."""

    offsets: np.ndarray
    level: float = 0.0


class Routing(NamedTuple):
    """`counts` has the copies of each row that each candidate holds. `shifts` are the changes of the offsets."""

    counts: np.ndarray
    sizes: np.ndarray
    duals: Duals
    shifts: np.ndarray
    is_optimal: bool
    is_limited: bool  # by the maximum shift

    def get_labels(self, candidates: Candidates) -> np.ndarray:
        """Return the label of each row, which must have one copy."""
        return np.einsum("ij,ij->i", self.counts, candidates.labels)


def _allocate_graph(flow: Flow) -> Graph:
    n_clusters = len(flow.sizes)
    # Every held entry has a move to each other candidate. The remainder is for rows that move.
    move_count = (int(np.count_nonzero(flow.counts)) * 3 // 2 + 2 * n_clusters + 256) * flow.candidate_count
    edge_count = min(n_clusters**2, move_count)
    return Graph(
        np.empty(move_count, MOVE_DTYPE),
        np.empty(edge_count, EDGE_DTYPE),
        np.empty((edge_count, 2), np.int32),
        np.empty((edge_count, 2), np.int32),
        np.full(2 << edge_count.bit_length(), -1, np.int32),
        np.full((n_clusters, 2), -1, np.int32),
        np.zeros(2, np.int64),
    )


def solve_transport(
    candidates: Candidates,
    multiplicities: np.ndarray | int,
    sizes: np.ndarray,
    duals: Duals,
    limits: tuple[int, int],
    max_margin: float = np.inf,
    max_shift: float = np.inf,
) -> Routing:
    """Move rows from their first candidates under `duals` until the cluster `sizes` are within `limits`.

    A row stands for its multiplicity of copies, and `sizes` may count further rows that cannot move. Candidates more
    than `max_margin` above the first are ignored, which saves time if the result is optimal without them.
    No offset changes by more than `max_shift`, even if sizes then stay outside the limits.
    """
    (labels, scores), prices = candidates, duals.offsets - duals.level
    counts, shifts, sizes = np.zeros(labels.shape, np.int32), np.zeros(len(sizes)), sizes.copy()
    counts[:, 0] = multiplicities
    targets = np.where(prices > 0, limits[1], np.where(prices < 0, limits[0], sizes.clip(*limits)))
    entries = labels.ravel(), scores.ravel(), counts.ravel()
    flow = Flow(
        labels.shape[1],
        *entries,
        min(max_margin, _MAX_FLOAT),
        float(max_shift),
        *limits,
        sizes,
        targets,
        prices,
        shifts,
    )
    while not route_rows(flow, _allocate_graph(flow)):
        pass
    # Rounding must not move an offset across the level, which would change its target in the next problem.
    offsets, is_inside = duals.offsets + shifts, np.abs(shifts) <= max_shift * (1 - 1e-9)
    offsets[is_inside & np.where(offsets < duals.level, targets > limits[0], targets < limits[1])] = duals.level
    # Small offsets keep the precision of the costs to which they are added.
    median = float(np.partition(offsets, len(offsets) // 2)[len(offsets) // 2])
    is_limited = not is_inside.all()
    is_optimal = bool((sizes == targets).all() and np.ptp(shifts) <= max_margin and not is_limited)
    return Routing(counts, sizes, Duals(offsets - median, duals.level - median), shifts, is_optimal, is_limited)


def separate_offsets(candidates: Candidates, labels: np.ndarray, offsets: np.ndarray, max_gap: float) -> np.ndarray:
    """Return offsets near the optimal `offsets` under which rows prefer their `labels` strictly, by up to `max_gap`.

    The shortest paths leave up to k - 1 rows tied between two centers, which a prediction would resolve arbitrarily.
    """
    is_own = candidates.labels == labels[:, None]
    gaps = candidates.scores - candidates.scores[is_own][:, None]
    rows, slots = np.nonzero((gaps < max_gap) & ~is_own)
    sources, targets, gaps = labels[rows], candidates.labels[rows, slots], gaps[rows, slots]
    shifts = np.zeros(len(offsets))
    for _ in range(_SEPARATION_SWEEPS):
        current_gaps, room = gaps + shifts[targets] - shifts[sources], np.full((2, len(offsets)), max_gap)
        np.minimum.at(room[0], sources, current_gaps)
        np.minimum.at(room[1], targets, current_gaps)
        shifts += (room[0] - room[1]) / 3  # Both ends of a gap move at once, so each takes less than half of it.
    return offsets + shifts
