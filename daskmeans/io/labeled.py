"""Dimension names and coordinates that travel from a source to its per-row results."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class Variable(NamedTuple):
    """A coordinate or grid-mapping variable, with the stored (not decoded) values."""

    dimensions: tuple[str, ...]
    values: np.ndarray
    attributes: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Coordinates:
    """The named row axes of a source. `grid_mapping` is the CF attribute, which names entries of `variables`."""

    dimensions: tuple[str, ...]
    variables: dict[str, Variable] = field(default_factory=dict)
    grid_mapping: str | None = None


class LabeledArray(np.ndarray):
    """A NumPy array with `coordinates`. Its views, copies and arithmetic results have none."""

    coordinates: Coordinates | None = None

    def __array_wrap__(self, array: np.ndarray, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return attach_coordinates, (self.view(np.ndarray), self.coordinates)

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


def attach_coordinates[Array](array: Array, coordinates: Coordinates | None) -> Array:
    """Return a view of a NumPy or Dask array that carries `coordinates` to ``write_array``."""
    if coordinates is None:
        return array
    view: Any
    if isinstance(array, np.ndarray):
        view = array.view(LabeledArray)
    else:
        from daskmeans.io.labeled_dask import LabeledDaskArray

        view = LabeledDaskArray.from_dask(array)
    view.coordinates = coordinates
    return view


def get_coordinates(array: Any) -> Coordinates | None:
    """Return the coordinates that ``attach_coordinates`` gave to `array`, if any."""
    coordinates = getattr(array, "coordinates", None)
    return coordinates if isinstance(coordinates, Coordinates) else None
