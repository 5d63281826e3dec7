"""Validation of estimator parameters."""

import math
import os
from collections.abc import Collection
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from daskmeans.assignment.metrics import METRICS
from daskmeans.assignment.statistics import Statistics
from daskmeans.io.source import Source
from daskmeans.points.memory_plan import format_bytes, plan_memory

INIT_METHODS = ("k-means||", "k-means++", "random", "random-partition")
SCORED_METRICS = tuple(
    name for name, metric in METRICS.items() if metric.is_geometric
)  # The BIC and the other scores need distances.
MAX_CENTER_VALUES = 2**30  # n_clusters * n_features: 8 GiB of float64. The memory plan usually binds first.

# Tuples of concrete types: ``partial_fit`` checks on every call, and abstract types and unions cost microseconds.
_INTEGER_TYPES = int, np.integer
_REAL_TYPES = float, np.floating, *_INTEGER_TYPES
_AXIS_TYPES = type(None), str, *_INTEGER_TYPES
_PATH_TYPES = type(None), str, os.PathLike
_GENERATOR_TYPES = type(None), np.random.RandomState, np.random.Generator


def _reject(name: str, value: Any, accepted: str) -> ValueError:
    return ValueError(f"The {name!r} parameter must be {accepted}; got {value!r}.")


def check_integer(name: str, value: Any, minimum: int) -> int:
    if not isinstance(value, _INTEGER_TYPES) or isinstance(value, bool) or int(value) < minimum:
        raise _reject(name, value, f"an integer of at least {minimum}")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise _reject(name, value, f"one of {', '.join(map(repr, choices))}")
    return value


def check_shared_parameters(estimator: Any) -> None:
    """Check the parameters that every estimator has."""
    check_choice("metric", estimator.metric, METRICS)
    check_choice("nan_policy", estimator.nan_policy, ("raise", "omit"))
    check_integer("max_iter", estimator.max_iter, 1)
    if not isinstance(estimator.tol, _REAL_TYPES) or not 0 <= float(estimator.tol) < math.inf:
        raise _reject("tol", estimator.tol, "a finite number of at least 0")
    if not isinstance(estimator.standardize, (bool, np.bool)):
        raise _reject("standardize", estimator.standardize, "True or False")
    if not isinstance(estimator.verbose, (int, np.integer, np.bool)):
        raise _reject("verbose", estimator.verbose, "True or False")
    if not isinstance(estimator.feature_axis, _AXIS_TYPES):
        raise _reject("feature_axis", estimator.feature_axis, "None, an axis or a dimension name")
    if not isinstance(getattr(estimator, "checkpoint", None), _PATH_TYPES):
        raise _reject("checkpoint", estimator.checkpoint, "None or a path")
    if not isinstance(estimator.random_state, _GENERATOR_TYPES):
        check_integer("random_state", estimator.random_state, 0)
    if estimator.standardize and not METRICS[estimator.metric].is_euclidean:
        raise ValueError(f"standardize=True requires metric='euclidean'; got metric={estimator.metric!r}.")


def resolve_seed(random_state: Any) -> int:
    if isinstance(random_state, _INTEGER_TYPES):
        return int(random_state)
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**63))
    return int(check_random_state(random_state).randint(2**63, dtype=np.int64))


def check_cluster_count(n_clusters: int, source: Source, name: str = "n_clusters") -> None:
    if n_clusters > source.row_count:
        raise ValueError(f"n_samples={source.row_count} should be >= {name}={n_clusters}.")
    check_center_values(n_clusters, source, name)


def check_center_values(n_clusters: int, source: Source, name: str) -> None:
    if n_clusters * source.feature_count > MAX_CENTER_VALUES:
        raise ValueError(
            f"{name}={n_clusters} times {source.feature_count} features exceeds the limit of {MAX_CENTER_VALUES} "
            f"center values. Lower {name} or the number of features."
        )


def check_hartigan(source: Source, n_clusters: int, metric: str) -> None:
    """Refuse, from metadata alone, what Hartigan's method cannot do."""
    if not METRICS[metric].is_euclidean or source.is_sparse:
        found = "sparse rows" if source.is_sparse else f"metric={metric!r}"
        raise ValueError(
            f"algorithm='hartigan' needs dense rows and metric='euclidean'; got {found}. Use algorithm='auto'."
        )
    if not source.is_in_memory and not (memory := plan_memory(source, n_clusters)).is_cached:
        raise ValueError(
            f"algorithm='hartigan' moves one row at a time, so X ({format_bytes(memory.data_bytes)}) must fit well "
            f"within this process's memory ({format_bytes(memory.limit_bytes or 0)}). Use algorithm='auto'."
        )


def check_total_weight(statistics: Statistics) -> None:
    """Refuse weights, such as normalized ones, that stand for too few rows to score these clusters."""
    total, n_clusters = statistics.weights.sum(), len(statistics.weights)
    if total < min(statistics.sizes.sum(), n_clusters + 1):
        raise ValueError(
            f"sample_weight sums to {total:g}, which the scores take as the number of rows; that is too few for "
            f"{n_clusters} clusters. Scale the weights to a mean of 1."
        )


def check_init(init: Any, n_clusters: int, source: Source, metric: str) -> str | np.ndarray:
    """Return the name of a seeding method, or a float64 copy of the given centers."""
    if isinstance(init, str) or callable(init) or init is None:
        if not isinstance(init, str) or init not in INIT_METHODS:
            raise _reject("init", init, f"one of {', '.join(map(repr, INIT_METHODS))}, or an array")
        return init
    centers = np.array(init.toarray() if hasattr(init, "toarray") else init, np.float64, order="C")
    if centers.shape != (n_clusters, source.feature_count):
        raise ValueError(
            f"init has shape {centers.shape}, which does not match n_clusters={n_clusters} and the "
            f"{source.feature_count} features of X."
        )
    if not np.isfinite(centers).all():
        raise ValueError("init contains NaN or infinity.")
    if not METRICS[metric].accepts_negative_values and (centers < 0).any():
        raise ValueError(f"init has negative values, which metric={metric!r} does not allow.")
    if not METRICS[metric].accepts_zero_rows and not centers.any(axis=1).all():
        raise ValueError(f"init has a row of zeros, which metric={metric!r} does not allow.")
    return centers
