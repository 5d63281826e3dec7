"""The packed form of a model's ``cluster_centers_``, which users may assign or edit in place."""

import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import NotFittedError

from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import METRICS, Metric
from daskmeans.io.source import Source

_ATTRIBUTE, _CACHE = "cluster_centers_", "_center_cache"
# The square root of a feature weight of 0, relative to the largest one. The kernels sum scaled features, so a scale
# of 0 would lose the feature's mean. This power of two keeps it exactly, and its square is lost in any other cost.
_ZERO_WEIGHT_SCALE = 2.0**-300
_DOMAIN_TOLERANCE = 1e-9  # above the relative change of a center that is projected a second time


class PackedCenters(NamedTuple):
    """`centers` have the `features` of ``cluster_centers_`` that are not NaN, or all if that is None."""

    centers: Centers
    features: np.ndarray | None


@dataclass(eq=False)
class _CenterCache:
    """`access_count` counts the reads and assignments of the attribute.

    If it equals `verified_count`, the array was last compared with `packed` while only the model referred to it, and
    nothing has obtained it since, so it cannot have changed.
    """

    packed: PackedCenters | None = None
    scales: tuple[Any, Any] = (None, None)  # ``scale_`` and ``feature_weights_`` when they were packed
    access_count: int = 0
    verified_count: int = -1


def _get_cache(model: Any) -> _CenterCache:
    return vars(model).get(_CACHE) or vars(model).setdefault(_CACHE, _CenterCache())


class CentersAttribute:
    """The descriptor of ``cluster_centers_``: an ordinary, writable array in ``__dict__``, with counted accesses.

    An assignment stores a copy, to which the caller has no reference.
    """

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        if (values := vars(model).get(_ATTRIBUTE)) is None:
            raise AttributeError(f"{type(model).__name__!r} object has no attribute {_ATTRIBUTE!r}")
        _get_cache(model).access_count += 1
        return values

    def __set__(self, model: Any, values: Any) -> None:
        if values is not vars(model).get(_ATTRIBUTE):
            vars(model)[_ATTRIBUTE] = np.array(values, np.float64, order="C")
        _get_cache(model).access_count += 1

    def __delete__(self, model: Any) -> None:
        self.__get__(model)
        del vars(model)[_ATTRIBUTE]


def _count_references(attributes: dict[str, Any]) -> int:
    return sys.getrefcount(attributes[_ATTRIBUTE])


# The count of an array that only its dictionary refers to. Views and exported buffers are references too.
_EXCLUSIVE_REFERENCE_COUNT = _count_references({_ATTRIBUTE: np.empty(0)})


def _has_same_values(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    if first is None or second is None:
        return first is second
    second = np.ascontiguousarray(second, np.float64)
    # Bits are compared, so that NaN equals itself.
    return first.shape == second.shape and bool((first.view(np.int64) == second.view(np.int64)).all())


def is_fitted(model: Any) -> bool:
    return _ATTRIBUTE in vars(model)


def check_fitted(model: Any) -> None:
    if not is_fitted(model):
        raise NotFittedError(f"This {type(model).__name__} instance is not fitted yet. Call 'fit' first.")


def get_feature_count(model: Any) -> int:
    check_fitted(model)
    return vars(model)[_ATTRIBUTE].shape[-1]


def build_metric(name: str, deviations: np.ndarray | None, feature_weights: np.ndarray | None) -> Metric:
    """Return the metric that divides each feature by its deviation and multiplies its cost by its weight."""
    if feature_weights is not None:
        deviations = (1.0 if deviations is None else deviations) / _compute_weight_scales(feature_weights)
    return METRICS[name](deviations)


def _compute_weight_scales(feature_weights: np.ndarray) -> np.ndarray:
    scales = np.sqrt(feature_weights)
    return np.maximum(scales, scales.max() * _ZERO_WEIGHT_SCALE)


def _copy_scales(model: Any) -> tuple[Any, ...]:
    return tuple(
        None if each is None else np.array(each, np.float64) for each in (model.scale_, model.feature_weights_)
    )


def _pack_centers(values: np.ndarray, metric_name: str, scales: tuple[Any, ...], offsets: Any) -> PackedCenters:
    features = None
    if values.ndim != 2 or not values.size:
        raise ValueError(f"cluster_centers_ must have shape (n_clusters, n_features); got {values.shape}.")
    if not np.isfinite(values).all():
        features = np.flatnonzero(~np.isnan(values).all(axis=0))
        values, scales = values[:, features], tuple(None if each is None else each[features] for each in scales)
        if not (values.size and np.isfinite(values).all()):
            raise ValueError("cluster_centers_ must be finite, except for features that are NaN in every center.")
    if offsets is not None:
        offsets = np.array(offsets, np.float64)
        if offsets.shape != (len(values),) or not np.isfinite(offsets).all():
            raise ValueError(f"cluster_offsets_ must be None or {len(values)} finite values, one per center.")
    metric = build_metric(metric_name, *scales)
    # Assigned centers may be outside the metric's domain. Fitted ones must keep their bits.
    if (projected := metric.project(values)) is not values and not np.allclose(projected, values, _DOMAIN_TOLERANCE, 0):
        values = projected
    return PackedCenters(Centers(values.copy(), metric, offsets=offsets), features)


def _is_packed(values: np.ndarray, packed: PackedCenters) -> bool:
    if packed.features is None:
        return _has_same_values(packed.centers.values, values)
    is_used = ~np.isnan(values).all(axis=0)
    return np.array_equal(np.flatnonzero(is_used), packed.features) and _has_same_values(
        packed.centers.values, values[:, is_used]
    )


def get_packed_centers(model: Any) -> PackedCenters:
    """Return ``cluster_centers_``, packed once for as long as they are unchanged.

    The values are compared with the packed ones only if code outside the model can have reached them.
    """
    check_fitted(model)
    cache = _get_cache(model)
    packed, access_count = cache.packed, cache.access_count
    if packed is not None and not (
        packed.centers.metric.name == model.metric
        and _has_same_values(cache.scales[0], model.scale_)
        and _has_same_values(cache.scales[1], model.feature_weights_)
        and _has_same_values(packed.centers.offsets, model.cluster_offsets_)
    ):
        packed = None
    if packed is not None and cache.verified_count == access_count:
        return packed
    is_exclusive = _count_references(vars(model)) == _EXCLUSIVE_REFERENCE_COUNT
    stored = vars(model)[_ATTRIBUTE]
    if packed is None or not _is_packed(stored, packed):
        scales = _copy_scales(model)
        packed = _pack_centers(np.asarray(stored, np.float64), model.metric, scales, model.cluster_offsets_)
        cache.packed, cache.scales = packed, scales
    if is_exclusive and stored.flags.owndata:
        cache.verified_count = access_count
    return packed


def get_centers(model: Any) -> Centers:
    return get_packed_centers(model).centers


def describe_centers(model: Any, centers: Centers, source: Source, weights: np.ndarray | None) -> dict[str, Any]:
    """Return the attributes that hold `centers` and the feature `weights`. Those that `source` omits are NaN."""
    deviations = centers.metric.deviations
    if weights is not None:
        deviations = deviations * _compute_weight_scales(weights) if model.standardize else None
    arrays = {_ATTRIBUTE: centers.values, "scale_": deviations, "feature_weights_": weights}
    offsets = {"cluster_offsets_": None if centers.offsets is None else centers.offsets.copy()}
    if source.feature_indices is None:
        return offsets | {name: None if values is None else values.copy() for name, values in arrays.items()}
    return offsets | {
        name: None if values is None else source.expand_features(values).reshape(*values.shape[:-1], -1).copy()
        for name, values in arrays.items()
    }


def store_centers(model: Any, centers: Centers, source: Source, weights: np.ndarray | None) -> None:
    """Set the attributes of ``describe_centers``."""
    vars(model).update(describe_centers(model, centers, source, weights))
    cache = _get_cache(model)
    cache.access_count += 1
    # With an order, ``predict`` would compute bounds that it never uses.
    is_reusable = centers.order is None and centers.offsets is None and weights is None
    cache.packed = PackedCenters(centers, source.feature_indices) if is_reusable else None
    cache.scales = _copy_scales(model)


def adopt_centers(model: Any) -> None:
    """Copy centers that are a view of a pickle's buffer, whose other references cannot be counted."""
    if is_fitted(model) and not (values := vars(model)[_ATTRIBUTE]).flags.owndata:
        vars(model)[_ATTRIBUTE] = np.array(values)


def remove_cache(model: Any, state: dict[str, Any]) -> None:
    """Remove the cache from the `state` of `model`. That state shares the array, which counts as an access."""
    if state.pop(_CACHE, None) is not None:
        _get_cache(model).access_count += 1
