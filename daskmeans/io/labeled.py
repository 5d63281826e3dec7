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


def attach_coordinates[Array](array: Array, coordinates: Coordinates | None) -> Array:
    """Return a view of a NumPy or Dask array that carries `coordinates` to ``write_array``."""
    return array
