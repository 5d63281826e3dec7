"""The interface between storage formats and the algorithms: rows of features, read in blocks."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from daskmeans.io.features import get_vector_column
from daskmeans.io.labeled import Coordinates
from daskmeans.io.redaction import redact_urls
from daskmeans.rows import Rows

if TYPE_CHECKING:
    import dask.array as da

# Decoded size to which small chunks are coalesced: it amortizes a task's overhead and suits 768 MiB workers.
BLOCK_BYTES = 16 * 2**20

# Limit on the decoded size of the chunks that one block must hold at once, checked from metadata.
MAX_BLOCK_BYTES = 2 * 2**30

type Region = tuple[slice, ...]
"""One slice per row axis, each with an explicit start and stop."""


@dataclass(kw_only=True, eq=False, repr=False)
class Metadata:
    """What only the client needs to know about an array or a source.

    Attributes
    ----------
    format
        The format and its compression, for display.
    coordinates
        Dimension names and coordinates, if there are any: of every axis of an array, and of the row axes of a source.
    feature_names
        The names of the features. Those of an array belong to its last axis, and make it the default feature axis.
    feature_dimension
        The dimension that holds the features by default, if the format defines one.
    units
        The ``units`` attribute of the values.
    skipped_columns
        The columns of a table that are not features, each with the reason.
    files
        The URL of each file, with its length along the axis on which the files are joined.
    notes
        Findings that users must see, such as the number of absent chunks. ``fit`` logs them as warnings.
    opening_passes
        Passes over the rows that opening cost: 1 for CSV and for unknown Dask chunk sizes.
    table
        The table whose columns the features are, if any.
    """

    format: str = "memory"
    coordinates: Coordinates | None = None
    feature_names: tuple[str, ...] | None = None
    feature_dimension: str | None = None
    units: str | None = None
    skipped_columns: dict[str, str] = field(default_factory=dict)
    files: tuple[tuple[str, int], ...] = ()
    notes: tuple[str, ...] = ()
    opening_passes: float = 0.0
    table: Any = None

    def get_default_feature_axis(self, ndim: int) -> int | None:
        if self.coordinates and self.feature_dimension:
            return self.coordinates.dimensions.index(self.feature_dimension)
        return ndim - 1 if ndim == 2 or self.feature_names is not None else None

    def get_axis_names(self, axis: int, ndim: int) -> tuple[str, ...] | None:
        """Return `feature_names`, or the distinct strings or integers that are the coordinate of `axis`.

        Times are not names, because a model also applies to another period.
        """
        if axis == ndim - 1 and self.feature_names is not None:
            return self.feature_names
        if not self.coordinates or (values := self.coordinates.get_values(self.coordinates.dimensions[axis])) is None:
            return None
        is_integer = values.dtype.kind in "iu" and not self.coordinates.is_time(self.coordinates.dimensions[axis])
        if is_integer or all(isinstance(value, str) for value in values.tolist()):
            names = tuple(map(str, values.tolist()))
            return names if len(set(names)) == len(names) else None
        return None

    def select_indices(self, indices: np.ndarray, axis: int, ndim: int) -> Self:
        """Return the metadata of the entries `indices` along `axis`."""
        names = self.feature_names
        return replace(
            self,
            feature_names=tuple(names[index] for index in indices) if names and axis == ndim - 1 else names,
            coordinates=self.coordinates and self.coordinates.select_indices(axis, indices),
        )


@dataclass(kw_only=True, eq=False, repr=False)
class Source(Metadata, ABC):
    """A data set as rows of features. Opening one reads no rows, except as `opening_passes` records.

    Attributes
    ----------
    name
        The source string, or the type name of an object, for messages. It has no credentials, nor have `notes` and
        `files`.
    row_chunks
        Block sizes along each row axis, in Dask's notation. 2-D input has one row axis; N-D input has every axis
        but the feature axes, and its rows are numbered in C order. The sizes are positive and depend on the
        metadata alone, because they determine the order of summation.
    dtype
        The dtype of the values after decoding.
    may_be_masked
        Whether the source can declare values missing.
    row_bytes
        Mean decoded size of a row. It defaults to the dense size; sparse sources set it.
    feature_shape
        The lengths of the feature axes. The features are numbered in C order.
    feature_coordinates
        Dimension names and coordinates of the feature axes, if the source has them.
    feature_indices
        The flat indices into `feature_shape` of the features that ``select_features`` kept, or None for all.
    """

    name: str
    row_chunks: tuple[tuple[int, ...], ...]
    feature_count: int
    dtype: np.dtype
    is_sparse: bool = False
    may_be_masked: bool = False
    row_bytes: float = 0.0
    feature_shape: tuple[int, ...] = ()
    feature_coordinates: Coordinates | None = None
    feature_indices: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.row_bytes = self.row_bytes or self.feature_count * self.dtype.itemsize
        self.feature_shape = self.feature_shape or (self.feature_count,)
        self.name, self.notes = redact_urls(self.name), tuple(map(redact_urls, self.notes))
        self.files = tuple((redact_urls(url), length) for url, length in self.files)

    @property
    def vector_column(self) -> str | None:
        """The name of the table column whose vectors are the rows, if there is one."""
        return get_vector_column(self.feature_names)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(map(sum, self.row_chunks))

    @property
    def row_count(self) -> int:
        return math.prod(self.row_shape)

    @property
    def is_in_memory(self) -> bool:
        """Whether the caller's process holds the rows. Per-row results are then NumPy arrays."""
        return False

    @property
    def needs_preparation(self) -> bool:
        """Whether ``prepare`` copies the rows."""
        return False

    def prepare(self, memory_limit: float | None = None) -> Source:
        """Return a source with the same blocks that reads them efficiently. Call this once, before the first read.

        Chunks that hold few features of many rows are copied to a temporary store, which lasts as long as the result
        and the lazy arrays made from it. `memory_limit` is the bytes by which this process may grow meanwhile.
        """
        return self

    def select_features(self, indices: np.ndarray) -> Self:
        """Return the source with the features `indices` alone, in the same blocks."""
        return replace(
            self,
            feature_count=len(indices),
            feature_names=self.feature_names and tuple(self.feature_names[index] for index in indices),
            feature_indices=indices if self.feature_indices is None else self.feature_indices[indices],
        )

    def expand_features(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, whose last axis holds the features, with the feature axes. Omitted features are NaN."""
        if self.feature_indices is not None:
            selected, values = values, np.full((*values.shape[:-1], math.prod(self.feature_shape)), np.nan)
            values[..., self.feature_indices] = selected
        return values.reshape(*values.shape[:-1], *self.feature_shape)

    @abstractmethod
    def to_dask(self) -> da.Array:
        """Return the rows with chunks ``(*row_chunks, (feature_count,))``: the feature axis is last and whole."""


@dataclass(kw_only=True, eq=False, repr=False)
class ReadableSource(Source):
    """A source that reads any region on demand. It pickles compactly, and ``read`` is thread-safe."""

    @abstractmethod
    def read(self, region: Region) -> Rows:
        """Return the rows of `region` in C order. The caller does not modify them.

        Raises ``OSError`` for a failure that a retry may cure and ``ValueError`` for corrupt data. Both name the
        file and the chunk or row range.
        """


@dataclass(kw_only=True, eq=False, repr=False)
class GraphSource(Source):
    """A source whose blocks a Dask graph computes. `array` has the layout that ``to_dask`` describes."""

    array: da.Array

    def to_dask(self) -> da.Array:
        return self.array

    def select_features(self, indices: np.ndarray) -> Self:
        return replace(super().select_features(indices), array=take_graph_features(self.array, indices))


def check_block_shape(block: Any, expected_shape: tuple[int, ...]) -> Any:
    """Return a computed Dask block, which must have the shape that its array declares: the kernels rely on it."""
    if np.shape(block) != tuple(expected_shape):
        raise ValueError(
            f"A block of the Dask array has shape {np.shape(block)}, but its chunks declare {tuple(expected_shape)}."
        )
    return block


def flatten_block(block: Any) -> Rows:
    """Return one computed block of ``Source.to_dask()`` as 2-D rows."""
    return block if block.ndim == 2 else block.reshape(-1, block.shape[-1])


def take_features(block: Any, indices: np.ndarray) -> Any:
    """Return the entries `indices` of the last axis of a dense or sparse block, masked only if one of them is."""
    if not isinstance(block, np.ndarray):
        return block[:, indices]
    block = block.take(indices, -1)
    return block if np.ma.is_masked(block) else np.ma.getdata(block)


def take_graph_features(array: da.Array, indices: np.ndarray) -> da.Array:
    """Apply ``take_features`` to each block. Dask's own indexing would split the feature axis into several chunks."""
    chunks = (*array.chunks[:-1], (len(indices),))
    return array.map_blocks(partial(take_features, indices=indices), chunks=chunks, meta=array)
