"""Validation of estimator parameters."""

import math
import os
from collections.abc import Collection
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from daskmeans.assignment.metrics import METRICS
from daskmeans.assignment.statistics import Statistics
from daskmeans.estimators.initial_centers import is_model_path, open_centers, read_centers
from daskmeans.io.location import parse_location
from daskmeans.io.source import Source
from daskmeans.points.memory_plan import plan_memory

INIT_METHODS = ("k-means||", "k-means++", "random", "random-partition")
SCORED_METRICS = tuple(
    name for name, metric in METRICS.items() if metric.is_geometric
)  # The BIC and the other scores need distances.
MAX_CENTER_VALUES = 2**30  # n_clusters * n_features: 8 GiB of float64. The memory plan usually binds first.
MAX_EXEMPLARS = 2**26  # n_clusters * n_rows: a result of 1 GiB, however few rows there are

# Tuples of concrete types: ``partial_fit`` checks on every call, and abstract types and unions cost microseconds.
_INTEGER_TYPES = int, np.integer
_REAL_TYPES = float, np.floating, *_INTEGER_TYPES
_LABEL_TYPES = str, *_INTEGER_TYPES  # of an axis or a column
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


def check_query_parameters(estimator: Any) -> None:
    """Check the parameters that apply to a fitted model too, which ``set_params`` may have changed."""
    check_choice("metric", estimator.metric, METRICS)
    check_choice("nan_policy", estimator.nan_policy, ("raise", "omit"))


def check_shared_parameters(estimator: Any) -> None:
    """Check the parameters that every estimator has."""
    check_query_parameters(estimator)
    check_integer("max_iter", estimator.max_iter, 1)
    if not isinstance(estimator.tol, _REAL_TYPES) or not 0 <= float(estimator.tol) < math.inf:
        raise _reject("tol", estimator.tol, "a finite number of at least 0")
    if not isinstance(estimator.standardize, (bool, np.bool)):
        raise _reject("standardize", estimator.standardize, "True or False")
    if not isinstance(estimator.verbose, (int, np.integer, np.bool)):
        raise _reject("verbose", estimator.verbose, "True or False")
    axes = estimator.feature_axis
    if not (axes is None or isinstance(axes, _LABEL_TYPES) or (_is_label_list(axes) and len(axes))):
        raise _reject("feature_axis", axes, "None, an axis or a dimension name, or a tuple of them")
    if not (estimator.columns is None or _is_label_list(estimator.columns)):
        raise _reject("columns", estimator.columns, "None or a list of names or indices")
    if not _is_label_list(estimator.exclude):
        raise _reject("exclude", estimator.exclude, "a list of names")
    if not isinstance(getattr(estimator, "checkpoint", None), _PATH_TYPES):
        raise _reject("checkpoint", estimator.checkpoint, "None or a path")
    if not isinstance(estimator.random_state, _GENERATOR_TYPES):
        check_integer("random_state", estimator.random_state, 0)
    if (estimator.standardize or estimator.feature_weights is not None) and not METRICS[estimator.metric].is_euclidean:
        option = "standardize=True" if estimator.standardize else "feature_weights"
        raise ValueError(f"{option} requires metric='euclidean'; got metric={estimator.metric!r}.")


def _is_label_list(value: Any) -> bool:
    is_list = not isinstance(value, (str, set, frozenset)) and hasattr(value, "__len__")
    return is_list and all(isinstance(item, _LABEL_TYPES) for item in value)


def check_nearest_count(n_nearest: Any, n_clusters: int) -> int:
    if check_integer("n_nearest", n_nearest, 1) > n_clusters:
        raise _reject("n_nearest", n_nearest, f"at most the number of clusters, {n_clusters}")
    return int(n_nearest)


def check_exemplar_count(count: Any, n_clusters: int, name: str) -> int:
    if check_integer(name, count, 1) * n_clusters > MAX_EXEMPLARS:
        raise _reject(name, count, f"at most {MAX_EXEMPLARS // n_clusters} for {n_clusters} clusters")
    return int(count)


def resolve_seed(random_state: Any) -> int:
    if not isinstance(random_state, _GENERATOR_TYPES):
        return check_integer("random_state", random_state, 0)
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
        from dask.utils import format_bytes

        raise ValueError(
            f"algorithm='hartigan' moves one row at a time, so X ({format_bytes(int(memory.data_bytes))}) must fit "
            f"well within this process's memory ({format_bytes(int(memory.limit_bytes or 0))}). Use algorithm='auto'."
        )


def check_total_weight(statistics: Statistics) -> None:
    """Refuse weights, such as normalized ones, that stand for too few rows to score these clusters."""
    total, n_clusters = statistics.weights.sum(), len(statistics.weights)
    if total < min(statistics.sizes.sum(), n_clusters + 1):
        raise ValueError(
            f"sample_weight sums to {total:g}, which the scores take as the number of rows; that is too few for "
            f"{n_clusters} clusters. Scale the weights to a mean of 1."
        )


def is_seeding_method(init: Any) -> bool:
    return isinstance(init, str) and init in INIT_METHODS


def resolve_init(init: Any, n_clusters: int, source: Source) -> str | np.ndarray:
    """Return the name of a seeding method, or a float64 copy of the given centers in the feature order of `source`."""
    if is_seeding_method(init):
        return init
    is_unknown_name = isinstance(init, str) and not is_model_path(init) and parse_location(init).format is None
    if is_unknown_name or init is None or callable(init):
        raise _reject("init", init, f"one of {', '.join(map(repr, INIT_METHODS))}, an array, a source or a model")
    if isinstance(init, np.ndarray | list | tuple):
        centers = np.array(np.ma.filled(np.ma.asarray(init, np.float64), np.nan), order="C")
        if centers.shape[1:] == source.feature_shape:
            centers = centers.reshape(len(centers), source.feature_count)
        shape = centers.shape
    else:
        opened = open_centers(init, source.feature_names, source.feature_coordinates)
        centers, shape = None, (opened.row_count, opened.feature_count)
    if shape != (n_clusters, source.feature_count):
        raise ValueError(
            f"init has shape {shape}, which does not match n_clusters={n_clusters} and the "
            f"{source.feature_count} features of X."
        )
    return read_centers(opened) if centers is None else centers
