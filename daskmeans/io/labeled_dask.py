"""The Dask counterpart of ``LabeledArray``, in its own module because importing ``dask.array`` is slow."""

from typing import Any, Self

import dask.array as da

from daskmeans.io.labeled import Coordinates, attach_coordinates


def rebuild_labeled(graph: Any, coordinates: Coordinates | None, rebuild: Any, *arguments: Any, **options: Any) -> Any:
    return attach_coordinates(rebuild(graph, *arguments, **options), coordinates)


class LabeledDaskArray(da.Array):
    """A Dask array with `coordinates`. ``compute`` and ``persist`` keep them; every other operation drops them."""

    coordinates: Coordinates | None = None

    @classmethod
    def from_dask(cls, array: Any) -> Self:
        return cls(array.dask, array.name, array.chunks, meta=array._meta)

    def __dask_postcompute__(self) -> tuple[Any, tuple[Any, ...]]:
        finalize, arguments = super().__dask_postcompute__()
        coordinates = self.coordinates
        return lambda blocks: attach_coordinates(finalize(blocks, *arguments), coordinates), ()

    def __dask_postpersist__(self) -> tuple[Any, tuple[Any, ...]]:
        rebuild, arguments = super().__dask_postpersist__()
        return rebuild_labeled, (self.coordinates, rebuild, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return attach_coordinates, (da.Array(self.dask, self.name, self.chunks, meta=self._meta), self.coordinates)
