"""The table of file formats. A new format needs a reader, a writer and a row in `FORMATS`."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from daskmeans.io.extras import require_extra


@dataclass(frozen=True, kw_only=True)
class Format:
    """A file format. Its reader and writer are imported on first use.

    Attributes
    ----------
    suffixes
        In lower case; the first is the usual one.
    read_only_suffixes
        Further suffixes, which the writer does not produce.
    signatures
        Leading bytes that identify a file without a known suffix.
    extra
        The daskmeans extra that installs the reader's libraries.
    reader
        ``"module:function"`` in ``daskmeans.io.readers``. The function takes a ``Location`` and returns a
        ``StoredArray``. If `is_container`, it takes a URL and is a context manager of a ``Container``.
        If `is_table`, it is in ``daskmeans.io.tables``, takes a URL and returns a ``Table``.
    writer
        A module of ``daskmeans.io.writers`` with ``check_output`` and ``write_output``, or None.
    is_container
        Whether a file or store holds a hierarchy of named arrays.
    """

    name: str
    suffixes: tuple[str, ...]
    read_only_suffixes: tuple[str, ...] = ()
    signatures: tuple[bytes, ...] = ()
    extra: str | None = None
    reader: str
    writer: str | None = None
    is_container: bool = False
    is_table: bool = False

    def load_reader(self) -> Callable[..., Any]:
        with require_extra(self.extra):
            return resolve_name(f"daskmeans.io.{'tables' if self.is_table else 'readers'}.{self.reader}")

    def load_writer(self) -> ModuleType:
        with require_extra(self.extra):
            return import_module(f"daskmeans.io.writers.{self.writer}")

    def can_write(self, file_name: str) -> bool:
        return self.writer is not None and file_name.lower().endswith(self.suffixes)


_ROWS = (
    Format(
        name="zarr",
        suffixes=(".zarr",),
        read_only_suffixes=(".zip",),
        reader="zarr_store:open_container",
        writer="zarr",
        is_container=True,
    ),
    Format(
        name="hdf5",
        suffixes=(".h5", ".hdf5", ".hdf", ".he5", ".h5ad"),
        read_only_suffixes=(".mat",),
        signatures=(b"\x89HDF", b"MATLAB 7.3"),
        reader="hdf5:open_container",
        writer="hdf5",
        is_container=True,
    ),
    Format(
        name="netcdf",
        suffixes=(".nc", ".nc4"),
        signatures=(b"CDF\x01", b"CDF\x02"),
        reader="netcdf:open_container",
        writer="hdf5",
        is_container=True,
    ),
    Format(
        name="geotiff",
        suffixes=(".tif", ".tiff"),
        signatures=(b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
        extra="geotiff",
        reader="geotiff:open_geotiff",
        writer="geotiff",
    ),
    Format(name="npy", suffixes=(".npy",), signatures=(b"\x93NUMPY",), reader="raw:open_npy", writer="npy"),
    Format(
        name="parquet",
        suffixes=(".parquet", ".pq"),
        signatures=(b"PAR1",),
        extra="tables",
        reader="parquet:open_parquet",
        writer="parquet",
        is_table=True,
    ),
    Format(
        name="arrow",
        suffixes=(".arrow", ".arrows", ".feather", ".ipc"),
        signatures=(b"ARROW1",),
        extra="tables",
        reader="ipc:open_ipc",
        is_table=True,
    ),
    # A directory that holds _delta_log. Its reader lists Parquet files.
    Format(name="delta", suffixes=(), extra="delta", reader="delta:list_delta_files", is_table=True),
    Format(
        name="csv",
        suffixes=(".csv", ".tsv"),
        read_only_suffixes=(".csv.gz", ".tsv.gz"),
        extra="tables",
        reader="csv:open_csv",
        writer="csv",
        is_table=True,
    ),
)
FORMATS = {row.name: row for row in _ROWS}
SIGNATURE_BYTES = max(len(signature) for row in _ROWS for signature in row.signatures)


def get_format(file_name: str) -> str | None:
    """Return the name of the format that the suffix of `file_name` denotes."""
    return next((row.name for row in _ROWS if file_name.lower().endswith(row.suffixes + row.read_only_suffixes)), None)


def identify_format(leading_bytes: bytes) -> str:
    """Return the name of the format of a file that starts with `leading_bytes`, of length `SIGNATURE_BYTES`."""
    for row in _ROWS:
        if leading_bytes.startswith(row.signatures):
            return row.name
    suffixes = ", ".join(suffix for row in _ROWS for suffix in row.suffixes + row.read_only_suffixes)
    raise ValueError(f"the format is not supported. Supported suffixes: {suffixes}")
