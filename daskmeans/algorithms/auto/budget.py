"""How much work each stage of ``algorithm="auto"`` does.

Work is counted in seconds on a nominal two-core machine, computed from shapes. No clock affects a result.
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
_MIN_SAMPLE_ROWS_PER_CENTER = 400  # Where a sample would have fewer, the search uses all rows.
REFINEMENT_ROWS_PER_CENTER = 2000  # enough to converge to within 0.05%
_SEARCH_ROWS_PER_CENTER = 300  # enough to rank local minima that differ by about 0.1%
_MIN_BREATHING_ROWS_PER_CENTER = 64
_MIN_BREATHING_PASSES, _MAX_BREATHING_PASSES = 24, 160
_MIN_SEARCH_ROWS = 4096
_MIN_BUDGET_SECONDS = 0.008

_MIN_BATCH_ROWS_PER_CENTER, _MAX_BATCH_ROWS_PER_CENTER = 12, 32  # Larger batches have too little noise.
_MIN_BATCH_SECONDS = 2.5e-3
_MAX_BATCH_COUNT = 200


class Budget(NamedTuple):
    sample_rows: int  # the row count of the source if no sample is drawn
    search_rows: int
    breathing_passes: int  # 0 where passes are too costly for trial moves, and the centers are grown instead
    batch_rows: int
    batch_count: int
    hartigan_sweeps: int
    seconds: float  # the nominal time of the search
    is_small: bool  # whether to aim for a fixed point, at which the centers are exactly the cluster means


def scale_rows(rows_per_center: int, shape: RowShape) -> int:
    """Return more rows beyond 768 features, where the noise of a mean hides the structure."""
    return rows_per_center if shape.is_sparse else int(rows_per_center * max(shape.feature_count / 256 - 2, 1))


def _share_between_cores(seconds: float) -> float:
    return min(seconds, seconds / 1.8 + 1.5e-4)


def estimate_pass_seconds(shape: RowShape, row_count: int, n_clusters: int) -> float:
    serial_seconds = 1e-4 + n_clusters * (1e-7 + 6e-9 * shape.feature_count)
    return _share_between_cores(row_count * estimate_row_seconds(shape, n_clusters)) + serial_seconds


def estimate_move_passes(shape: RowShape, n_clusters: int) -> tuple[float, float]:
    """Return the work of proposing splits, and of proposing merges, in passes over `shape`."""
    split_seconds = 3 * (estimate_pass_seconds(shape, shape.row_count, 2) + 1e-8 * n_clusters * shape.feature_count)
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
    refinement_rows = min(max(REFINEMENT_ROWS_PER_CENTER * n_clusters, 2 * _MIN_SEARCH_ROWS), row_count // 4)
    sample_rows = max(sample_rows, refinement_rows) if sample_rows <= row_count / 8 else refinement_rows
    is_cheap = estimate_pass_seconds(shape, row_count, n_clusters) < 0.005
    rows_per_center = REFINEMENT_ROWS_PER_CENTER if is_cheap else _MIN_SAMPLE_ROWS_PER_CENTER
    if sample_rows >= max(rows_per_center * n_clusters, (2 if is_cheap else 1) * _MIN_SEARCH_ROWS):
        return sample_rows
    if row_count * shape.row_bytes <= MAX_GATHERED_BYTES:
        return row_count
    return min(_MIN_SAMPLE_ROWS_PER_CENTER * n_clusters, row_count // 2)


def plan_budget(shape: RowShape, n_clusters: int, tol: float, sample_rows: int | None = None) -> Budget:
    row_count, row_seconds = shape.row_count, estimate_row_seconds(shape, n_clusters)
    sample_rows = sample_rows or _choose_sample_rows(shape, n_clusters, tol)
    pass_seconds = estimate_pass_seconds(shape, row_count, n_clusters)
    batch_rows = max(scale_rows(_MIN_BATCH_ROWS_PER_CENTER, shape) * n_clusters, int(_MIN_BATCH_SECONDS / row_seconds))
    batch_count = 0
    if batch_rows <= min(_MAX_BATCH_ROWS_PER_CENTER * n_clusters, sample_rows / 4) and not shape.is_sparse:
        affordable_count = (0.11 + 0.75 * pass_seconds) / estimate_pass_seconds(shape, batch_rows, n_clusters)
        batch_count = int(min(affordable_count, _MAX_BATCH_COUNT, 6 * sample_rows / batch_rows))

    # Small inputs get what remains of the time of a plain implementation; large ones get a share of one pass.
    fixed_seconds = (12 if sample_rows == row_count else 5) * pass_seconds
    remaining_seconds = _MIN_BUDGET_SECONDS + _estimate_plain_seconds(shape, n_clusters) - fixed_seconds
    # Beside a pass over very many rows, a larger search costs nothing, and it misses fewer small clusters.
    free_rows = min(row_count // 500, REFINEMENT_ROWS_PER_CENTER * n_clusters)
    search_rows = min(max(_SEARCH_ROWS_PER_CENTER * n_clusters, _MIN_SEARCH_ROWS, free_rows), sample_rows)
    # Plain implementations take far longer per sparse pass, and sparse rows make poor initial centers.
    share = 0.06 + (6 if shape.is_sparse else 0.5) * pass_seconds
    if not batch_count:  # Without annealing, the trials alone must find the small clusters.
        trial_seconds = 1.5 * _MIN_BREATHING_PASSES * estimate_pass_seconds(shape, search_rows, n_clusters)
        share = max(share, min(trial_seconds, 2.5 * pass_seconds))
    search_seconds = max(min(remaining_seconds, share), 0)

    affordable_rows = int(max(1.8 * search_seconds, 0.1) / _MIN_BREATHING_PASSES / row_seconds)
    has_trials = affordable_rows >= min(scale_rows(_MIN_BREATHING_ROWS_PER_CENTER, shape) * n_clusters, search_rows)
    search_rows = min(search_rows, affordable_rows) if has_trials else search_rows
    search_rows = sample_rows if 2 * search_rows >= sample_rows else search_rows
    # Annealing finds the small gains that later trials would.
    pass_count = int(search_seconds / (2 if batch_count else 1) / estimate_pass_seconds(shape, search_rows, n_clusters))
    breathing_passes = min(max(pass_count, 1), _MAX_BREATHING_PASSES) if has_trials else 0

    # Single-row moves matter where one row shifts its center noticeably. They are sequential, so must be cheap.
    has_small_clusters = row_count == sample_rows and row_count <= 128 * n_clusters and not shape.is_sparse
    hartigan_sweeps = min(int(0.3 * search_seconds / (5 * row_count * row_seconds)), 8) if has_small_clusters else 0
    is_small = row_count == sample_rows and pass_seconds < 1e-3
    return Budget(
        sample_rows, search_rows, breathing_passes, batch_rows, batch_count, hartigan_sweeps, search_seconds, is_small
    )


def plan_narrow_budget(budget: Budget, shape: RowShape, narrow: RowShape, n_clusters: int) -> Budget:
    """Return the budget for a search on `narrow`, which has the search rows of `shape` but fewer features."""
    # Dense data of few effective dimensions converge slowly in any implementation, and have many close minima.
    seconds = budget.seconds * (1 if shape.is_sparse else 2.5)
    pass_count = int(seconds / estimate_pass_seconds(narrow, narrow.row_count, n_clusters))
    pass_count = min(max(pass_count, 1), _MAX_BREATHING_PASSES)
    return budget._replace(search_rows=narrow.row_count, breathing_passes=pass_count, batch_count=0)
