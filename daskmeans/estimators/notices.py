"""Findings of a fit that the user should act on."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from daskmeans.algorithms.lloyd import Clustering
from daskmeans.algorithms.moments import estimate_variances
from daskmeans.assignment.statistics import Statistics
from daskmeans.estimators.features import describe_feature, probe_missing_features
from daskmeans.io.features import get_vector_column
from daskmeans.io.source import Source
from daskmeans.points.base import NO_ROWS_MESSAGE, Points

# One feature with this share of the variance decides the clusters almost alone.
_DOMINANT_SHARE = 0.9
# More named features than this are measurements of one kind, such as genes, and not columns with their own units.
_MAX_COMPARED_FEATURES = 256
_MIN_SAMPLED_BLOCKS = 400  # The sample reads eight blocks of a streamed source, which is then 2% of a pass.
_LISTED_FEATURE_COUNT = 5

logger = logging.getLogger("daskmeans")


def warn_of_dominant_feature(source: Source, points: Points) -> None:
    """Warn, from a sample of rows, if one named feature would decide the clusters."""
    names = source.feature_names or ()
    if not 2 <= len(names) <= _MAX_COMPARED_FEATURES or source.is_sparse or get_vector_column(names):
        return
    if not points.is_cached and points.plan.block_count < _MIN_SAMPLED_BLOCKS:
        return
    rows_read, variances = points.log.rows_read, estimate_variances(points)
    points.log.rows_read = rows_read  # ``n_passes_`` is the same under any memory limit.
    if variances.max() > _DOMINANT_SHARE * variances.sum():
        logger.warning(
            "Column %r holds about %.0f%% of the variance, so the other columns hardly affect the clusters. "
            "Pass standardize=True (--standardize) to weight all columns equally, or leave it out with exclude "
            "(--exclude).",
            names[variances.argmax()],
            100 * variances.max() / variances.sum(),
        )


def _list_features(source: Source, indices: np.ndarray) -> str:
    names = [describe_feature(source, index) for index in indices[:_LISTED_FEATURE_COUNT]]
    return ", ".join(names) + (f" and {len(indices) - len(names):,} more" if len(indices) > len(names) else "")


def report_missing_features(source: Source, kept_indices: np.ndarray) -> None:
    """Name the features of `source` that are left out because every row lacks them."""
    features = _list_features(source, np.delete(np.arange(source.feature_count), kept_indices))
    level = logging.INFO if len(source.feature_shape) > 1 else logging.WARNING  # Grids usually have a mask.
    logger.log(level, "Left out %s, which no row has; the centers are NaN there.", features)


def describe_missing_counts(source: Source, counts: np.ndarray) -> str:
    """Return the features that are missing most often, each with its number of rows."""
    if (column := get_vector_column(source.feature_names)) is not None:
        return f"elements of {column!r}"
    indices = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    listed = [
        f"{describe_feature(source, index)} ({counts[index]:,} rows)" for index in indices[:_LISTED_FEATURE_COUNT]
    ]
    return ", ".join(listed) + (f" and {len(indices) - len(listed):,} more" if len(indices) > len(listed) else "")


def check_omitted_rows(source: Source, statistics: Statistics, may_lose_most: bool) -> None:
    """Report the rows that were omitted although they have values. Unless `may_lose_most`, most is an error."""
    lost_count, used_count = statistics.partly_missing_count, int(statistics.sizes.sum())
    if not lost_count:
        if statistics.omitted_count:
            level = logging.INFO if len(source.row_shape) > 1 else logging.WARNING  # Grids usually have a mask.
            logger.log(level, "Omitted %d rows that have no value; their label is -1.", statistics.omitted_count)
        return
    counts = statistics.missing_counts
    features = "some features" if counts is None else describe_missing_counts(source, counts)
    if lost_count > used_count and not may_lose_most:
        raise ValueError(
            f"{lost_count:,} of the {lost_count + used_count:,} rows of {source.name} that have values would be "
            f"omitted, because they lack {features}. Leave out those features with exclude (--exclude), or pass "
            'nan_policy="omit" (--nan-policy omit) to cluster the complete rows.'
        )
    logger.warning(
        "Omitted %d rows, of which %d are partly missing: they lack %s.", statistics.omitted_count, lost_count, features
    )


@contextmanager
def explain_lack_of_rows(source: Source) -> Iterator[None]:
    """If the enclosed fit finds no complete row, name the features that a few rows all lack."""
    try:
        yield
    except ValueError as error:
        if error.args != (NO_ROWS_MESSAGE,) or source.is_sparse:
            raise
        indices = np.flatnonzero(probe_missing_features(source))
        if not 0 < len(indices) < source.feature_count:
            raise
        features = _list_features(source, indices)
        raise ValueError(
            f"{error} The rows lack {features}; leave such features out with exclude (--exclude)."
        ) from None


def check_cluster_sizes(clustering: Clustering) -> None:
    """Refuse a clustering of fewer rows than clusters, and warn of empty clusters."""
    sizes = clustering.statistics.sizes
    if sizes.sum() < len(sizes):
        omitted_count = clustering.statistics.omitted_count
        raise ValueError(
            f"n_samples={sizes.sum()} (after omitting {omitted_count}) should be >= n_clusters={len(sizes)}."
        )
    if not sizes.all():
        message = (
            f"Number of distinct clusters ({np.count_nonzero(sizes)}) found smaller than n_clusters ({len(sizes)})."
        )
        warnings.warn(f"{message} Possibly due to duplicate rows in X.", ConvergenceWarning, stacklevel=4)
