"""The arrays of one output, independent of its format."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import dask.array as da
import numpy as np

from daskmeans.io.labeled import Coordinates, get_coordinates

LABEL_FILL_VALUE = -1
TEXT_KINDS = "OSUT"


@dataclass(frozen=True, eq=False)
class Output:
    """NumPy or Dask arrays of one shape, which are computed and written together.

    Attributes
    ----------
    columns
        The arrays by their default names. The first is the primary array, which a destination can rename.
    feature_names
        Names along the second axis of a single 2-D array.
    attributes
        Attributes of the primary array, for the formats that have attributes.
    tally
        Integers of the same shape that are computed with the columns but not written. Writing appends to `counts`,
        for each block, the number of -1 labels and the sum of `tally`, which saves a pass to count them.
    """

    columns: dict[str, Any]
    coordinates: Coordinates | None = None
    feature_names: tuple[str, ...] | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    tally: Any = None
    counts: list[tuple[int, int]] = field(default_factory=list)

    @classmethod
    def from_labels(cls, labels: Any, distances: Any = None, identifiers: tuple[str, Any] | None = None) -> Self:
        """Return per-row results. `identifiers` is a column name and its values."""
        columns = {"label": labels} if distances is None else {"label": labels, "distance": distances}
        if identifiers is not None:
            name, values = identifiers
            columns[f"source_{name}" if name in columns else name] = values
        return cls(columns, get_coordinates(labels))

    @classmethod
    def from_centers(cls, centers: np.ndarray, feature_names: Sequence[str] | None) -> Self:
        return cls({"center": centers}, feature_names=None if feature_names is None else tuple(map(str, feature_names)))

    @property
    def primary(self) -> Any:
        return next(iter(self.columns.values()))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.primary.shape

    @property
    def is_lazy(self) -> bool:
        return isinstance(self.primary, da.Array)

    def align_chunks(self) -> Self:
        """Return the output with NumPy arrays only, or with Dask arrays that share known chunks."""
        columns = {name: resolve_chunks(values) for name, values in self.columns.items()}
        if len(shapes := {values.shape for values in columns.values()}) > 1:
            raise ValueError(f"{', '.join(columns)} must have one shape; got {sorted(shapes)}.")
        if chunks := next((values.chunks for values in columns.values() if isinstance(values, da.Array)), None):
            columns = {name: da.asanyarray(values).rechunk(chunks, method="tasks") for name, values in columns.items()}
        return replace(self, columns=columns)

    def rename_columns(self, name: str, *, prefix_all: bool) -> dict[str, Any]:
        """Return the columns with the primary one called `name`, and the others prefixed by it if `prefix_all`."""
        if not name:
            return self.columns
        _, *others = self.columns
        names = [name, *(f"{name}_{other}" if prefix_all else other for other in others)]
        if name in names[1:]:
            raise ValueError(f"The output has two columns named {name!r}. Choose another array name.")
        return dict(zip(names, self.columns.values(), strict=True))


def count_block(labels: np.ndarray, tally: np.ndarray) -> tuple[int, int]:
    return int(np.count_nonzero(labels == LABEL_FILL_VALUE)), int(tally.sum())


def resolve_chunks(array: Any) -> Any:
    """Return `array` with known chunk sizes. Unknown sizes cost one computation of the array."""
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array
