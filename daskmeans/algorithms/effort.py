"""How much work each stage of ``algorithm="auto"`` does.

Effort is counted in nominal core-seconds, which are computed from shapes. No clock affects a result.
"""

from typing import NamedTuple

from daskmeans.io.source import Source
from daskmeans.points.blocks import estimate_row_seconds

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

_MIN_BATCH_ROWS_PER_CENTER, _MAX_BATCH_ROWS_PER_CENTER = 12, 64  # Larger batches have too little noise.
_MIN_BATCH_SECONDS = 5e-3
_MAX_BATCH_COUNT = 200


class Effort(NamedTuple):
    sample_rows: int  # the row count of the source if no sample is drawn
    search_rows: int
    breathing_passes: int  # 0 where passes are too costly for trial moves, and the centers are grown instead
    batch_rows: int
    batch_count: int
    hartigan_sweeps: int
    is_small: bool


def estimate_pass_seconds(source: Source, row_count: int, n_clusters: int) -> float:
    """Include the serial work between passes twice, because it idles a second core."""
    return row_count * estimate_row_seconds(source, n_clusters) + 1.5e-4 + 1e-8 * n_clusters * source.feature_count


def plan_effort(source: Source, n_clusters: int, tol: float) -> Effort:
    row_count, row_seconds = source.row_count, estimate_row_seconds(source, n_clusters)
    # A sample must be much smaller than the data to repay its pass.
    sample_rows = int(_SAMPLE_FACTOR * n_clusters / max(tol, _MIN_TOLERANCE))
    refinement_rows = min(REFINEMENT_ROWS_PER_CENTER * n_clusters, row_count // 4)
    sample_rows = max(sample_rows, refinement_rows) if sample_rows <= row_count / 8 else refinement_rows
    sample_rows = max(sample_rows, min(2 * _MIN_SEARCH_ROWS, row_count // 4))
    is_sample_useful = sample_rows >= max(_MIN_SAMPLE_ROWS_PER_CENTER * n_clusters, 2 * _MIN_SEARCH_ROWS)
    if not is_sample_useful:
        is_gathered = row_count * source.row_bytes <= MAX_GATHERED_BYTES
        sample_rows = row_count if is_gathered else min(_MIN_SAMPLE_ROWS_PER_CENTER * n_clusters, row_count // 2)

    # Small inputs get a few milliseconds and what a plain Lloyd run would take; large ones a share of one pass.
    pass_seconds = row_count * row_seconds
    budget = 0.009 + min(45 * pass_seconds, 0.12 + 0.5 * pass_seconds)
    search_rows = min(max(_SEARCH_ROWS_PER_CENTER * n_clusters, _MIN_SEARCH_ROWS), sample_rows)
    affordable_rows = int(budget / _MIN_BREATHING_PASSES / row_seconds)
    breathing_passes = 0
    if affordable_rows >= min(_MIN_BREATHING_ROWS_PER_CENTER * n_clusters, search_rows):
        search_rows = min(search_rows, affordable_rows)
        breathing_passes = min(
            int(budget / estimate_pass_seconds(source, search_rows, n_clusters)), _MAX_BREATHING_PASSES
        )
    if 2 * search_rows >= sample_rows:
        search_rows = sample_rows

    batch_rows, batch_count = max(_MIN_BATCH_ROWS_PER_CENTER * n_clusters, int(_MIN_BATCH_SECONDS / row_seconds)), 0
    if batch_rows <= min(_MAX_BATCH_ROWS_PER_CENTER * n_clusters, sample_rows / 4):
        affordable_count = (0.3 + 0.75 * pass_seconds) / estimate_pass_seconds(source, batch_rows, n_clusters)
        batch_count = int(min(affordable_count, _MAX_BATCH_COUNT, 6 * sample_rows / batch_rows))

    # Single-row moves matter where one row shifts its center noticeably. They are sequential, so must be cheap.
    has_small_clusters = row_count == sample_rows and row_count <= 128 * n_clusters and not source.is_sparse
    hartigan_sweeps = min(int(0.25 * budget / (5 * pass_seconds)), 8) if has_small_clusters else 0
    is_small = row_count == sample_rows and pass_seconds < 1e-3
    return Effort(sample_rows, search_rows, breathing_passes, batch_rows, batch_count, hartigan_sweeps, is_small)
