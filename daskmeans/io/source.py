"""The interface between storage formats and the algorithms: rows of features, read in blocks."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from daskmeans.io.labeled import Coordinates
from daskmeans.io.redaction import redact_urls

if TYPE_CHECKING:
    import dask.array as da

# Decoded size to which small chunks are coalesced: it amortizes a task's overhead and suits 768 MiB workers.
BLOCK_BYTES = 16 * 2**20

# Limit on the decoded size of the chunks that one block must hold at once, checked from metadata.
MAX_BLOCK_BYTES = 2 * 2**30

type Region = tuple[slice, ...]
"""One slice per row axis, each with an explicit start and stop."""

type Rows = Any
"""A 2-D ``numpy.ndarray`` of any real dtype and memory order, a ``numpy.ma.MaskedArray`` whose mask marks the
values that the source declares missing, or a ``scipy.sparse.csr_array`` without duplicate entries."""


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
    skipped_columns: dict[str, str] = field(default_factory=dict)
    files: tuple[tuple[str, int], ...] = ()
    notes: tuple[str, ...] = ()
    opening_passes: float = 0.0
    table: Any = None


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
        but the feature axis, and its rows are numbered in C order. The sizes are positive and depend on the
        metadata alone, because they determine the order of summation.
    dtype
        The dtype of the values after decoding.
    row_bytes
        Mean decoded size of a row. It defaults to the dense size; sparse sources set it.
    """

    name: str
    row_chunks: tuple[tuple[int, ...], ...]
    feature_count: int
    dtype: np.dtype
    is_sparse: bool = False
    row_bytes: float = 0.0

    def __post_init__(self) -> None:
        self.row_bytes = self.row_bytes or self.feature_count * self.dtype.itemsize
        self.name, self.notes = redact_urls(self.name), tuple(map(redact_urls, self.notes))
        self.files = tuple((redact_urls(url), length) for url, length in self.files)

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


def flatten_block(block: Any) -> Rows:
    """Return one computed block of ``Source.to_dask()`` as 2-D rows."""
    return block if block.ndim == 2 else block.reshape(-1, block.shape[-1])
