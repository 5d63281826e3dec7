"""How much work each stage of ``algorithm="auto"`` does.

Work is counted in seconds on a nominal two-core machine, computed from shapes. No clock affects a result.
The coefficients in the ``estimate_`` functions are fitted to measured times; the named constants are choices.
"""

import math
from typing import NamedTuple

from daskmeans.points.blocks import estimate_row_seconds
from daskmeans.rows import RowShape

MAX_GATHERED_BYTES = 512 * 2**20

# Centers that are fitted to m sampled rows exceed the optimum by about k / m of the inertia, and a Lloyd pass over
# all rows gains as much. With 1.5 * k / tol rows, the first pass therefore meets the tolerance.
_SAMPLE_FACTOR = 1.5
_MIN_TOLERANCE = 1e-4
# A sample repays its drawing if it is at most this fraction of the rows; one that meets `tol`, half of that.
_MAX_SAMPLE_FRACTION = 1 / 4
_MIN_SAMPLE_ROWS_PER_CENTER = 400  # Where a sample would have fewer, the search uses all rows.
_CHEAP_PASS_SECONDS = 0.005  # Below this, only a sample that is large enough for the refinement saves time.
_SMALL_PASS_SECONDS = 0.001  # Below this, the passes to a fixed point take a few milliseconds.
REFINEMENT_ROWS_PER_CENTER = 2000  # enough to converge to within 0.05%
_SEARCH_ROWS_PER_CENTER = 300  # enough to rank local minima that differ by about 0.1%
# Time beyond this many passes buys more rows, up to a limit: further trials would only fit the subset's noise.
_AMPLE_TRIAL_PASSES, _MAX_SEARCH_ROWS_PER_CENTER = 80, 1000
_MIN_SEARCH_ROWS = 4096  # A pass over fewer is mostly overhead.
_FREE_SEARCH_FRACTION = 1 / 500  # Beside a pass over all rows, a search on this fraction costs nothing.
_NOISY_FEATURE_COUNT, _FEATURES_PER_ROW_FACTOR = 768, 256  # see scale_rows

# The search takes a base time, and a share of one pass over all rows. Plain implementations take far longer per sparse
# pass, and sparse rows make poor initial centers, so these get more.
_DENSE_BASE_SECONDS, _DENSE_PASS_SHARE = 0.03, 0.2
_SPARSE_BASE_SECONDS, _SPARSE_PASS_SHARE = 0.06, 6
# A small input instead gets what remains of a plain implementation's time and an unnoticeable extra, after the passes
# that the fit takes anyway: more on all rows than after a sample.
_EXTRA_SECONDS, _FIXED_PASSES, _FIXED_SAMPLED_PASSES = 0.008, 12, 5
# Without annealing, trials alone must find the small clusters, so they get these passes, within this share of a pass.
_UNANNEALED_PASSES, _MAX_UNANNEALED_SHARE = 36, 2.5

# Trials need this many rows per center and passes to be of use, and gain nothing more after the upper limit. They get
# them if that takes at most this multiple of the search's time, or the given seconds. Otherwise the centers are grown.
_MIN_TRIAL_ROWS_PER_CENTER, _MIN_TRIAL_PASSES, _MAX_TRIAL_PASSES = 64, 24, 160
_MAX_TRIAL_OVERRUN, _AFFORDABLE_TRIAL_SECONDS = 1.8, 0.1

_MIN_BATCH_ROWS_PER_CENTER, _MAX_BATCH_ROWS_PER_CENTER = 12, 32  # Larger batches have too little noise.
_MIN_BATCH_SECONDS = 2.5e-3  # ten times the overhead of a batch
_MIN_BATCHES_PER_EPOCH = 4  # With fewer, annealing is no more than Lloyd's algorithm.
_ANNEALING_BASE_SECONDS, _ANNEALING_PASS_SHARE = 0.11, 0.75
_MAX_BATCH_COUNT, _MAX_ANNEALING_EPOCHS = 200, 6  # More only fit the sample's noise.

# Single-row moves matter where one row shifts its center noticeably. They are sequential, so must be cheap: a sweep
# costs several passes, and all get a share of the search's time.
_MAX_HARTIGAN_ROWS_PER_CENTER, _HARTIGAN_SWEEP_PASSES, _HARTIGAN_SHARE, _MAX_HARTIGAN_SWEEPS = 128, 5, 0.3, 8

_PARALLEL_SPEEDUP, _THREAD_SECONDS = 1.8, 1.5e-4  # of two cores, and the cost of waking the second
_SPLIT_STEP_COUNT = 3  # the passes of ``propose_splits`` in a trial


class Budget(NamedTuple):
    sample_rows: int  # the row count of the source if no sample is drawn
    search_rows: int
    trial_passes: int  # 0 where passes are too costly for trial moves, and the centers are grown instead
    batch_rows: int
    batch_count: int
    hartigan_sweeps: int
    seconds: float  # the nominal time of the search
    is_small: bool  # whether to aim for a fixed point, at which the centers are exactly the cluster means


def scale_rows(rows_per_center: int, shape: RowShape) -> int:
    """Return more rows for very wide dense data, where the noise of a mean hides the structure."""
    return (
        rows_per_center
        if shape.is_sparse
        else int(rows_per_center * (1 + max(shape.feature_count - _NOISY_FEATURE_COUNT, 0) / _FEATURES_PER_ROW_FACTOR))
    )


def _share_between_cores(seconds: float) -> float:
    return min(seconds, seconds / _PARALLEL_SPEEDUP + _THREAD_SECONDS)


def estimate_pass_seconds(shape: RowShape, row_count: int, n_clusters: int) -> float:
    serial_seconds = 1e-4 + n_clusters * (1e-7 + 6e-9 * shape.feature_count)
    return _share_between_cores(row_count * estimate_row_seconds(shape, n_clusters)) + serial_seconds


def estimate_move_passes(shape: RowShape, n_clusters: int) -> tuple[float, float]:
    """Return the work of proposing splits, and of proposing merges, in passes over `shape`."""
    split_seconds = _SPLIT_STEP_COUNT * (
        estimate_pass_seconds(shape, shape.row_count, 2) + 1e-8 * n_clusters * shape.feature_count
    )
    merge_seconds = 2e-4 + _share_between_cores(n_clusters**2 * (3e-9 + 1.5e-10 * shape.feature_count))
    pass_seconds = estimate_pass_seconds(shape, shape.row_count, n_clusters)
    return split_seconds / pass_seconds, merge_seconds / pass_seconds


def _estimate_plain_seconds(shape: RowShape, n_clusters: int) -> float:
    """Return the time of greedy k-means++ and eight Lloyd iterations that are built on BLAS."""
    values = shape.row_bytes / 8 if shape.is_sparse else shape.row_bytes / 4
    pair_seconds = (10 + math.log(n_clusters)) * (1e-9 + (2e-10 if shape.is_sparse else 2e-11) * values)
    return 1e-3 + 4e-5 * n_clusters + shape.row_count * (1e-7 + 8e-9 * values + n_clusters * pair_seconds)


def _choose_sample_rows(shape: RowShape, n_clusters: int, tol: float) -> int:
    """Return the rows of a sample that repays its pass, or else the row count."""
    row_count, sample_rows = shape.row_count, int(_SAMPLE_FACTOR * n_clusters / max(tol, _MIN_TOLERANCE))
    refinement_rows = min(
        max(REFINEMENT_ROWS_PER_CENTER * n_clusters, 2 * _MIN_SEARCH_ROWS), int(_MAX_SAMPLE_FRACTION * row_count)
    )
    sample_rows = (
        max(sample_rows, refinement_rows) if sample_rows <= _MAX_SAMPLE_FRACTION / 2 * row_count else refinement_rows
    )
    is_cheap = estimate_pass_seconds(shape, row_count, n_clusters) < _CHEAP_PASS_SECONDS
    rows_per_center = REFINEMENT_ROWS_PER_CENTER if is_cheap else _MIN_SAMPLE_ROWS_PER_CENTER
    if sample_rows >= max(rows_per_center * n_clusters, (2 if is_cheap else 1) * _MIN_SEARCH_ROWS):
        return sample_rows
    if row_count * shape.row_bytes <= MAX_GATHERED_BYTES:
        return row_count
    return min(_MIN_SAMPLE_ROWS_PER_CENTER * n_clusters, row_count // 2)


def _plan_annealing(shape: RowShape, n_clusters: int, sample_rows: int) -> tuple[int, int]:
    """Return the rows of a batch and the count of batches, which is 0 where small batches would be all overhead."""
    min_rows = int(_MIN_BATCH_SECONDS / estimate_row_seconds(shape, n_clusters))
    batch_rows = max(scale_rows(_MIN_BATCH_ROWS_PER_CENTER, shape) * n_clusters, min_rows)
    if shape.is_sparse or batch_rows > min(
        _MAX_BATCH_ROWS_PER_CENTER * n_clusters, sample_rows / _MIN_BATCHES_PER_EPOCH
    ):
        return batch_rows, 0
    seconds = _ANNEALING_BASE_SECONDS + _ANNEALING_PASS_SHARE * estimate_pass_seconds(
        shape, shape.row_count, n_clusters
    )
    affordable_count = seconds / estimate_pass_seconds(shape, batch_rows, n_clusters)
    return batch_rows, int(min(affordable_count, _MAX_BATCH_COUNT, _MAX_ANNEALING_EPOCHS * sample_rows / batch_rows))


def _plan_search_seconds(
    shape: RowShape, n_clusters: int, search_rows: int, is_sampled: bool, is_annealed: bool
) -> float:
    pass_seconds = estimate_pass_seconds(shape, shape.row_count, n_clusters)
    if shape.is_sparse:
        seconds = _SPARSE_BASE_SECONDS + _SPARSE_PASS_SHARE * pass_seconds
    else:
        seconds = _DENSE_BASE_SECONDS + _DENSE_PASS_SHARE * pass_seconds
    if not is_annealed:
        trial_seconds = _UNANNEALED_PASSES * estimate_pass_seconds(shape, search_rows, n_clusters)
        seconds = max(seconds, min(trial_seconds, _MAX_UNANNEALED_SHARE * pass_seconds))
    fixed_seconds = (_FIXED_SAMPLED_PASSES if is_sampled else _FIXED_PASSES) * pass_seconds
    return max(min(seconds, _EXTRA_SECONDS + _estimate_plain_seconds(shape, n_clusters) - fixed_seconds), 0)


def _count_trial_passes(shape: RowShape, row_count: int, n_clusters: int, seconds: float) -> int:
    return min(max(int(seconds / estimate_pass_seconds(shape, row_count, n_clusters)), 1), _MAX_TRIAL_PASSES)


def plan_budget(shape: RowShape, n_clusters: int, tol: float, sample_rows: int | None = None) -> Budget:
    """Plan the search on a sample of `sample_rows` rows, by default as many as `tol` needs."""
    row_count, row_seconds = shape.row_count, estimate_row_seconds(shape, n_clusters)
    sample_rows = sample_rows or _choose_sample_rows(shape, n_clusters, tol)
    is_sampled = sample_rows < row_count
    batch_rows, batch_count = _plan_annealing(shape, n_clusters, sample_rows)

    free_rows = min(int(_FREE_SEARCH_FRACTION * row_count), REFINEMENT_ROWS_PER_CENTER * n_clusters)
    search_rows = min(max(_SEARCH_ROWS_PER_CENTER * n_clusters, _MIN_SEARCH_ROWS, free_rows), sample_rows)
    seconds = _plan_search_seconds(shape, n_clusters, search_rows, is_sampled, batch_count > 0)
    ample_rows = int(_PARALLEL_SPEEDUP * seconds / _AMPLE_TRIAL_PASSES / row_seconds) * (not batch_count)
    search_rows = min(max(search_rows, min(ample_rows, _MAX_SEARCH_ROWS_PER_CENTER * n_clusters)), sample_rows)
    affordable_rows = int(
        max(_MAX_TRIAL_OVERRUN * seconds, _AFFORDABLE_TRIAL_SECONDS) / _MIN_TRIAL_PASSES / row_seconds
    )
    has_trials = affordable_rows >= min(scale_rows(_MIN_TRIAL_ROWS_PER_CENTER, shape) * n_clusters, search_rows)
    search_rows = min(search_rows, affordable_rows) if has_trials else search_rows
    search_rows = sample_rows if 2 * search_rows >= sample_rows else search_rows
    # Annealing finds the small gains that the second half of the trials would.
    trial_passes = _count_trial_passes(shape, search_rows, n_clusters, seconds / 2 if batch_count else seconds)

    hartigan_sweeps = 0
    if not (is_sampled or shape.is_sparse) and row_count <= _MAX_HARTIGAN_ROWS_PER_CENTER * n_clusters:
        sweep_seconds = _HARTIGAN_SWEEP_PASSES * row_count * row_seconds
        hartigan_sweeps = min(int(_HARTIGAN_SHARE * seconds / sweep_seconds), _MAX_HARTIGAN_SWEEPS)
    is_small = not is_sampled and estimate_pass_seconds(shape, row_count, n_clusters) < _SMALL_PASS_SECONDS
    return Budget(
        sample_rows, search_rows, trial_passes * has_trials, batch_rows, batch_count, hartigan_sweeps, seconds, is_small
    )


def plan_narrow_budget(budget: Budget, narrow: RowShape, n_clusters: int) -> Budget:
    """Return the budget for a search on `narrow`, which has the search rows of `budget` but fewer features."""
    seconds = budget.seconds if narrow.is_sparse else min(budget.seconds, _DENSE_BASE_SECONDS)
    pass_count = _count_trial_passes(narrow, narrow.row_count, n_clusters, seconds)
    return budget._replace(search_rows=narrow.row_count, trial_passes=pass_count, batch_count=0)
