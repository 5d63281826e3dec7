"""The swap search on dense rows that are packed for one kernel, which runs hundreds of trials without Python."""

from functools import partial

import numpy as np

from daskmeans.algorithms.seeds import derive_seed
from daskmeans.assignment.centers import Centers
from daskmeans.kernels.partition import BATCH_ROWS, PackedRows, Partition, Workspace, compute_sort_keys
from daskmeans.kernels.swaps import Proposals, search_swaps
from daskmeans.points.pool import map_threads
from daskmeans.rows import RowSet, RowShape

_CYCLES_PER_SECOND = 2.8e9  # nominal
_CHAIN_COUNT = 2  # independent searches, on a thread each; fixed, so that the cores do not affect the result
_PHASE_COUNT = 2  # Each phase sorts the rows again, and continues all chains from the best one.
# Consecutive failures that indicate a minimum: several for each cluster's merge and split.
_MIN_FAILURES, _FAILURES_PER_CENTER = 20, 5
_SAME_MINIMUM_TOLERANCE = 1e-4  # Chains whose inertias differ by more have found different minima.
_MAX_FEATURES = 256  # Wider rows make a single-row move cost as much as a row's assignment.
_MAX_PACKED_VALUES = 2**21  # 16 MiB in float64, of which sorting holds three copies
_MAX_ROW_CENTER_PAIRS = 2**25  # 32 MiB of gaps in all chains
_MIN_TRIALS_PER_CENTER = 0.3  # With fewer, the simultaneous swaps of breathing gain more in the same time.
# Scores in float32 cannot resolve an inertia below this fraction of the squares about the origin.
_MIN_RESOLVED_INERTIA = 1e-10
_KEY_FRACTION_BITS, _KEY_INDEX_BITS = 8, 24


def _count_search_cycles(shape: RowShape, n_clusters: int, seconds: float) -> float:
    """Return the cycles of `seconds` that remain after the measured cost of copying and sorting the rows."""
    row_cycles = 150 + 20 * shape.feature_count + n_clusters * (25 + 3 * shape.feature_count) / BATCH_ROWS
    return seconds * _CYCLES_PER_SECOND - _PHASE_COUNT * shape.row_count * row_cycles


def is_packing_worthwhile(shape: RowShape, n_clusters: int, seconds: float) -> bool:
    """Return whether ``search_packed_rows`` can hold dense rows of `shape`, and make enough trials in `seconds`."""
    row_count, feature_count = shape.row_count, shape.feature_count
    is_too_large = row_count * feature_count > _MAX_PACKED_VALUES or row_count * n_clusters > _MAX_ROW_CENTER_PAIRS
    if is_too_large or feature_count > _MAX_FEATURES:
        return False
    # Fitted to the kernel's counts: a trial scans all labels, and sweeps the rows of about 16 clusters.
    trial_cycles = row_count * (8 + min(16 / n_clusters, 1) * (50 + 10 * feature_count))
    return _count_search_cycles(shape, n_clusters, seconds) >= _MIN_TRIALS_PER_CENTER * n_clusters * trial_cycles


def _transpose_batches(values: np.ndarray, feature_count: int) -> np.ndarray:
    """Return the `batches` of ``PackedRows``, whose features are padded to an even count."""
    batches = values.reshape(-1, BATCH_ROWS, values.shape[1])[:, :, : feature_count + feature_count % 2]
    return batches.transpose(0, 2, 1).astype(np.float32, order="C")


def _sort_rows(rows: PackedRows, means: np.ndarray) -> tuple[PackedRows, np.ndarray]:
    """Return `rows` ordered by their two nearest `means`, so that a batch has few rival centers, and their labels."""
    compute_sort_keys(rows.batches, means.astype(np.float32), keys := np.empty(len(rows.weights)))
    # Distinct keys make the order independent of the sorting algorithm, which NumPy chooses by the CPU.
    keys = np.sort((keys * 2**_KEY_FRACTION_BITS).astype(np.int64) << _KEY_INDEX_BITS | np.arange(len(keys)))
    order, labels = keys & (2**_KEY_INDEX_BITS - 1), (keys >> (_KEY_INDEX_BITS + _KEY_FRACTION_BITS)) // len(means)
    values = rows.values.take(order, axis=0)
    batches = _transpose_batches(values, rows.batches.shape[1])
    return PackedRows(values, rows.weights[order], batches), labels.astype(np.int32)


def _allocate_partition(labels: np.ndarray, means: np.ndarray) -> Partition:
    gaps = np.full((len(labels) // BATCH_ROWS, -(-len(means) // 8) * 8), np.inf, np.float32)
    gaps[:, : len(means)] = -1
    weights, costs = np.zeros((2, len(means)))
    return Partition(labels.copy(), gaps, means.copy(), weights, costs, np.zeros(len(means), np.int64))


def _run_chain(
    rows: PackedRows, labels: np.ndarray, means: np.ndarray, work: float, seed: int
) -> tuple[Partition, bool]:
    """Return the best partition that one search finds, and whether more `work` could improve it."""
    (n_clusters, width), state, best = (
        means.shape,
        _allocate_partition(labels, means),
        _allocate_partition(labels, means),
    )
    space = Workspace(
        centers=means.astype(np.float32),
        bound_means=means.copy(),
        drifts=np.zeros(state.gaps.shape[1], np.float32),
        lanes=np.empty(BATCH_ROWS, np.float32),
        batches=np.arange(len(state.gaps)),
        work=np.zeros(1),
    )
    proposals = Proposals(
        merge_costs=np.zeros(n_clusters),
        split_gains=np.zeros(n_clusters),
        split_seeds=np.zeros(n_clusters, np.int64),
        failures=np.zeros((2, n_clusters)),
        squares=np.empty(n_clusters),
        is_active=np.empty(n_clusters, np.uint8),
        members=np.empty(len(labels) + 1, np.int32),
        sides=np.empty(len(labels), bool),
        vectors=np.empty((2, width)),
    )
    max_failures = _MIN_FAILURES + _FAILURES_PER_CENTER * n_clusters
    return best, search_swaps(rows, state, best, space, proposals, seed, work, max_failures)


def search_packed_rows(
    row_set: RowSet, centers: Centers, seconds: float, seed: int
) -> tuple[Centers, tuple[float, ...]] | None:
    """Improve two or more Euclidean `centers` for a nominal time of `seconds`, and return them with the inertias.

    Returns None if the clusters are too tight, relative to their distances, for scores in float32.
    """
    (row_count, feature_count), n_clusters = row_set.rows.shape, len(centers)
    origin, scale = np.sort(centers.values, axis=0)[n_clusters // 2], centers.metric.scale
    values = np.zeros((-(-row_count // BATCH_ROWS) * BATCH_ROWS, -(-feature_count // 4) * 4))
    weights, means = np.zeros(len(values)), np.zeros((n_clusters, values.shape[1]))
    for source, target in ((row_set.rows, values[:row_count]), (centers.values, means)):
        np.subtract(source, origin, out=target[:, :feature_count])
        if scale is not None:
            target[:, :feature_count] *= scale
    # In these units, no value overflows float32.
    unit, weight_unit = max(values.max(), -values.min(), np.abs(means).max()) or 1.0, row_set.weights.max()
    values /= unit
    means /= unit
    weights[:row_count] = row_set.weights / weight_unit
    rows, inertias = PackedRows(values, weights, _transpose_batches(values, feature_count)), []
    work = _count_search_cycles(RowShape.from_rows(row_set.rows), n_clusters, seconds) / _PHASE_COUNT
    for phase in range(_PHASE_COUNT):
        rows, labels = _sort_rows(rows, means)
        run_chain = partial(_run_chain, rows, labels, means, work)
        chains = list(map_threads(run_chain, [derive_seed(seed, phase, chain) // 2 for chain in range(_CHAIN_COUNT)]))
        best, can_improve = min(chains, key=lambda chain: chain[0].costs.sum())
        if best.costs.sum() < _MIN_RESOLVED_INERTIA * (best.weights * np.square(best.means).sum(axis=1)).sum():
            return None
        means = best.means
        inertias.append(float(best.costs.sum() * unit * unit * weight_unit))
        highest_inertia = max(partition.costs.sum() for partition, _ in chains)
        if not can_improve and highest_inertia <= (1 + _SAME_MINIMUM_TOLERANCE) * best.costs.sum():
            break
    means = means[:, :feature_count] * unit
    return centers.derive((means if scale is None else means / scale) + origin), tuple(inertias)
