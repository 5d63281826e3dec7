"""The packed form of a model's ``cluster_centers_``, which users may assign or edit in place."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import METRICS

_ATTRIBUTE, _CACHE = "cluster_centers_", "_center_cache"


@dataclass(eq=False)
class _CenterCache:
    """`access_count` counts the reads and assignments of the attribute.

    If it equals `verified_count`, the array was last compared with `centers` while only the model referred to it, and
    nothing has obtained it since, so it cannot have changed.
    """

    centers: Centers | None = None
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
    return first.shape == np.shape(second) and bool((first == second).all())


def is_fitted(model: Any) -> bool:
    return _ATTRIBUTE in vars(model)


def check_fitted(model: Any) -> None:
    if not is_fitted(model):
        raise NotFittedError(f"This {type(model).__name__} instance is not fitted yet. Call 'fit' first.")


def get_centers(model: Any) -> Centers:
    """Return ``cluster_centers_``, packed once for as long as they are unchanged.

    The values are compared with the packed ones only if code outside the model can have reached them.
    """
    check_fitted(model)
    cache, scale = _get_cache(model), model.scale_
    centers, access_count = cache.centers, cache.access_count
    if centers is not None and not (
        centers.metric.name == model.metric and _has_same_values(centers.metric.deviations, scale)
    ):
        centers = None
    if centers is not None and cache.verified_count == access_count:
        return centers
    is_exclusive = _count_references(vars(model)) == _EXCLUSIVE_REFERENCE_COUNT
    stored = vars(model)[_ATTRIBUTE]
    values = np.ascontiguousarray(stored, np.float64)
    if centers is None or not _has_same_values(centers.values, values):
        metric = METRICS[model.metric](None if scale is None else np.array(scale, np.float64))
        centers = cache.centers = Centers(values.copy(), metric)
    if is_exclusive and isinstance(stored, np.ndarray) and stored.flags.owndata:
        cache.verified_count = access_count
    return centers


def store_centers(model: Any, centers: Centers) -> None:
    """Set ``cluster_centers_`` and ``scale_``."""
    model.cluster_centers_ = centers.values
    model.scale_ = None if (scale := centers.metric.deviations) is None else scale.copy()
    # With an order, ``predict`` would compute bounds that it never uses.
    _get_cache(model).centers = centers if centers.order is None else None


def remove_cache(model: Any, state: dict[str, Any]) -> None:
    """Remove the cache from the `state` of `model`. That state shares the array, which counts as an access."""
    if state.pop(_CACHE, None) is not None:
        _get_cache(model).access_count += 1
