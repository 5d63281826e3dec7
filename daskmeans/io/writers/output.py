"""The arrays of one output, independent of its format."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import dask.array as da
import numpy as np

from daskmeans.io.coordinates import Coordinates
from daskmeans.io.writers.columns import OMITTED_LABEL, Column


class RowCounts(NamedTuple):
    """The rows with the label -1, and those of them that had any value."""

    omitted: int = 0
    partly_missing: int = 0


@dataclass(frozen=True, eq=False)
class Output:
    """Columns with the same rows, which are computed and written together.

    Attributes
    ----------
    columns
        The columns by their default names. The first is the primary one, which a destination can rename.
    dimensions
        Names of the row axes, if they are not those of `coordinates`.
    feature_names
        Names along the second row axis of a matrix.
    is_labels
        Whether the primary column holds labels, of which -1 marks an omitted row.
    cluster_count, row_names
        The number of clusters, and the ``obs_names`` of an AnnData object that was the input, if they are known.
    companions
        Further outputs with other shapes, such as the centers, for the same file or store.
    partly_missing
        Integers, one per row, whose sum is the number of partly missing rows. They are computed with the columns,
        which saves a pass, and writing appends each block's ``RowCounts`` to `counts`.
    """

    columns: dict[str, Column]
    coordinates: Coordinates | None = None
    dimensions: tuple[str, ...] | None = None
    feature_names: tuple[str, ...] | None = None
    is_labels: bool = False
    cluster_count: int | None = None
    row_names: Any = None
    companions: tuple[Output, ...] = ()
    partly_missing: Any = None
    counts: list[RowCounts] = field(default_factory=list)

    @property
    def primary(self) -> Column:
        return next(iter(self.columns.values()))

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.primary.row_shape

    @property
    def is_lazy(self) -> bool:
        return isinstance(self.primary.values, da.Array)

    @property
    def arrays(self) -> list[Any]:
        """The values of each column, and then `partly_missing` if there is one."""
        return [column.values for column in self.columns.values()] + (
            [] if self.partly_missing is None else [self.partly_missing]
        )

    @property
    def row_bytes(self) -> int:
        return sum(column.encoding.row_bytes for column in self.columns.values())

    def align_chunks(self) -> Self:
        """Return the output with NumPy arrays only, or with Dask arrays that share known chunks along the row axes."""
        columns = {name: replace(item, values=_resolve_chunks(item.values)) for name, item in self.columns.items()}
        if len(shapes := {column.row_shape for column in columns.values()}) > 1:
            raise ValueError(f"{', '.join(columns)} must have one shape; got {sorted(shapes)}.")
        # Arrow blocks cannot be rechunked, so the other columns follow them.
        candidates = sorted(columns.values(), key=lambda column: column.encoding.arrow_type is None)
        output = replace(self, columns=columns, companions=tuple(each.align_chunks() for each in self.companions))
        lazy = next((column.values for column in candidates if isinstance(column.values, da.Array)), None)
        return output if lazy is None else output.rechunk_rows(lazy.chunks[: len(self.row_shape)])

    def rechunk_rows(self, row_chunks: tuple[Any, ...]) -> Self:
        def rechunk_array(values: Any) -> da.Array:
            chunks = (*row_chunks, *values.shape[len(row_chunks) :])
            if isinstance(values, da.Array):
                return values.rechunk(chunks, method="tasks")
            return da.from_array(values if np.ma.isMaskedArray(values) else np.asarray(values), chunks, name=False)

        columns = {name: replace(item, values=rechunk_array(item.values)) for name, item in self.columns.items()}
        return replace(
            self,
            columns=columns,
            partly_missing=None if self.partly_missing is None else rechunk_array(self.partly_missing),
        )

    def split_targets[Target](self, targets: Sequence[Target]) -> Iterator[tuple[Output, list[Target]]]:
        """Yield this output and each companion with its part of `targets`, which has one item per column."""
        remaining = iter(targets)
        for output in self, *self.companions:
            yield output, list(itertools.islice(remaining, len(output.columns)))

    def rename_columns(self, name: str, *, prefix_all: bool) -> dict[str, Column]:
        """Return the columns with the primary one called `name`, and the others prefixed by it if `prefix_all`."""
        if not name:
            return self.columns
        _, *others = self.columns
        names = [name, *(f"{name}_{other}" if prefix_all else other for other in others)]
        check_unique_names(names)
        return dict(zip(names, self.columns.values(), strict=True))


def check_unique_names(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        name = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"The output has two columns named {name!r}. Choose another array name or other columns.")


def count_rows(labels: np.ndarray, partly_missing: np.ndarray) -> RowCounts:
    """Return the counts of one block, whose `labels` may have a further axis of neighbors."""
    nearest = labels[..., 0] if labels.ndim > partly_missing.ndim else labels
    return RowCounts(int(np.count_nonzero(nearest == OMITTED_LABEL)), int(partly_missing.sum()))


def _resolve_chunks(array: Any) -> Any:
    """Return `array` with known chunk sizes. Unknown sizes cost one computation of the array."""
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array
