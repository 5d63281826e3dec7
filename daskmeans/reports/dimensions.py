"""The dimensions of a source's rows and features, and names for single rows and features by their coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from daskmeans.io.coordinates import Coordinates
from daskmeans.io.source import Source


@dataclass(frozen=True, eq=False)
class Dimension:
    """One axis. `values` is its coordinate, or None. `is_downward` is CF's ``positive="down"``, as for a depth."""

    name: str
    length: int
    values: np.ndarray | None = None
    units: str | None = None
    is_time: bool = False
    is_downward: bool = False

    @property
    def is_numeric(self) -> bool:
        return self.values is not None and self.values.dtype.kind in "iuf"

    @property
    def title(self) -> str:
        return f"{self.name} ({self.units})" if self.units else self.name

    def format_value(self, index: int) -> str:
        if self.values is None:
            return str(index)
        value = self.values[index]
        if self.values.dtype.kind == "f":
            return np.format_float_positional(float(value), self._decimal_count, trim="-")
        if self.values.dtype.kind == "M":
            return str(np.datetime_as_string(value, "auto"))
        return str(value).removesuffix(" 00:00:00")  # the form of dates in other calendars

    def format_position(self, index: int) -> str:
        """Return a string or date as it is, and a number or an index with the name of the dimension."""
        if self.values is None:
            return f"{self.name}[{index}]"
        return f"{self.name}={self.format_value(index)}" if self.is_numeric else self.format_value(index)

    @cached_property
    def _decimal_count(self) -> int:
        """The decimals that resolve a hundredth of the smallest step."""
        steps = np.abs(np.diff(np.asarray(self.values, float)))
        return max(2 - int(np.floor(np.log10(min(steps[steps > 0], default=1e-4)))), 0)


def list_dimensions(coordinates: Coordinates | None, shape: Sequence[int]) -> list[Dimension]:
    if coordinates is None:
        return [Dimension(f"axis {axis}", length) for axis, length in enumerate(shape)]
    dimensions = []
    for name, length in zip(coordinates.dimensions, shape, strict=True):
        values = coordinates.get_values(name)
        attributes = {} if values is None else coordinates.dataset[name].attrs
        is_downward = attributes.get("positive") == "down"
        dimensions.append(
            Dimension(name, length, values, attributes.get("units"), coordinates.is_time(name), is_downward)
        )
    return dimensions


def format_position(dimensions: Sequence[Dimension], flat_index: int) -> str:
    indices = np.unravel_index(flat_index, [dimension.length for dimension in dimensions])
    return ", ".join(each.format_position(int(index)) for each, index in zip(dimensions, indices, strict=True))


@dataclass(frozen=True, eq=False)
class FeatureLayout:
    """The features of `source`. `names` has one name for each, or is None."""

    source: Source
    dimensions: list[Dimension]
    names: Sequence[str] | None

    @classmethod
    def from_source(cls, source: Source, model: Any) -> Self:
        """Take the names from `model` if `source` has none."""
        names = source.feature_names
        if names is None and (model_names := getattr(model, "feature_names_in_", None)) is not None:
            names = tuple(model_names if source.feature_indices is None else model_names[source.feature_indices])
        return cls(source, list_dimensions(source.feature_coordinates, source.feature_shape), names)

    def get_name(self, feature: int) -> str:
        """Return the name of a feature. A number that is its coordinate gets the name of the dimension."""
        source, name = self.source, None if self.names is None else str(self.names[feature])
        if name is not None and not (name.isdigit() and self.dimensions[-1].is_numeric):
            return name
        index = feature if source.feature_indices is None else int(source.feature_indices[feature])
        is_plain = source.feature_coordinates is None and len(self.dimensions) == 1
        return f"x{index}" if is_plain else format_position(self.dimensions, index)
