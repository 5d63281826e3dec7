"""NumPy and Dask arrays that carry the coordinates and provenance of per-row results to ``write_array``."""

import sys
from functools import cache
from typing import Any, NoReturn

import numpy as np

from daskmeans.io.coordinates import Coordinates

# The graph of a fit's labels holds them, up to the memory plan's limit. Users cannot act on Dask's warning about that.
_LARGE_GRAPH_CONFIGURATION = {"distributed.admin.large-graph-warning-threshold": "8 GiB"}


class _Annotated:
    coordinates: Coordinates | None = None
    provenance: Any = None


class LabeledArray(np.ndarray, _Annotated):
    """A NumPy array with `coordinates` and `provenance`. Its views, copies and arithmetic results have none."""

    def __array_wrap__(self, array: np.ndarray, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return attach_coordinates, (self.view(np.ndarray), self.coordinates, self.provenance)

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


@cache
def _define_dask_class() -> type:
    """Return the Dask counterpart of ``LabeledArray``. It is defined on demand because ``dask.array`` loads slowly."""
    import dask
    import dask.array as da

    class LabeledDaskArray(da.Array, _Annotated):
        """``compute`` and ``persist`` keep `coordinates` and `provenance`; every other operation drops them."""

        def compute(self, **options: Any) -> Any:
            with dask.config.set(_LARGE_GRAPH_CONFIGURATION):
                return super().compute(**options)

        def __dask_postcompute__(self) -> tuple[Any, tuple[Any, ...]]:
            # A closure, because Dask would search arguments for keys and tasks.
            arguments = (self.coordinates, self.provenance, *super().__dask_postcompute__())
            return lambda blocks: _rebuild_labeled(blocks, *arguments), ()

        def __dask_postpersist__(self) -> tuple[Any, tuple[Any, ...]]:
            return _rebuild_labeled, (self.coordinates, self.provenance, *super().__dask_postpersist__())

        def __reduce__(self) -> tuple[Any, ...]:
            return attach_coordinates, (view_dask_array(self, da.Array), self.coordinates, self.provenance)

    return LabeledDaskArray


def _rebuild_labeled(
    content: Any, coordinates: Coordinates | None, provenance: Any, rebuild: Any, arguments: Any, **options: Any
) -> Any:
    if protocol := sys.modules.get("distributed.protocol"):
        protocol.dask_serialize.register(LabeledArray, _decline_serialization)
    return attach_coordinates(rebuild(content, *arguments, **options), coordinates, provenance)


def _decline_serialization(array: LabeledArray) -> NoReturn:
    """Make a worker pickle `array`. Its serializer for NumPy arrays would send the values alone."""
    raise NotImplementedError


def view_dask_array(array: Any, array_type: type) -> Any:
    """Return the graph of the Dask array `array` as an instance of `array_type`."""
    from dask.array.utils import meta_from_array

    return array_type(array.dask, array.name, array.chunks, meta=meta_from_array(array))


def attach_coordinates[Array](array: Array, coordinates: Coordinates | None, provenance: Any = None) -> Array:
    """Return a view of a NumPy or Dask array that carries `coordinates` and the picklable object `provenance`."""
    if coordinates is None and provenance is None:
        return array
    view: Any = (
        array.view(LabeledArray) if isinstance(array, np.ndarray) else view_dask_array(array, _define_dask_class())
    )
    view.coordinates, view.provenance = coordinates, provenance
    return view


def get_coordinates(array: Any) -> Coordinates | None:
    """Return the coordinates that ``attach_coordinates`` gave to `array`, if any."""
    return array.coordinates if isinstance(array, _Annotated) else None


def get_provenance(array: Any) -> Any:
    """Return the provenance that ``attach_coordinates`` gave to `array`, if any."""
    return array.provenance if isinstance(array, _Annotated) else None
