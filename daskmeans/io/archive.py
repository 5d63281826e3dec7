"""Model files and checkpoints: one .npz file with a JSON header and plain arrays, written atomically."""

import json
import math
import os
import zipfile
import zlib
from typing import IO, Any

import numpy as np

FORMAT_VERSION = 1
MAX_ARCHIVE_BYTES = 4 * 2**30

type PathLike = str | os.PathLike[str]


def write_archive(path: PathLike, kind: str, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Replace `path` by an archive of `kind`, which is "model" or "checkpoint"."""
    from daskmeans.io.atomic import open_atomic

    text = json.dumps({"format": f"daskmeans {kind}", **header})
    try:
        with open_atomic(path) as file:
            np.savez(file, allow_pickle=False, format_version=FORMAT_VERSION, header=np.array(text.encode()), **arrays)
    except OSError as error:
        if error.errno is None:
            raise
        # The error names the staging file, or none.
        raise OSError(error.errno, f"Cannot write the {kind} file {path}: {error.strerror}") from error


def read_archive(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays. Sizes are checked before any array is allocated."""
    from fsspec import url_to_fs

    filesystem, name = url_to_fs(os.fspath(path))
    filesystem.invalidate_cache(name)
    if not filesystem.exists(name):
        raise FileNotFoundError(f"The {kind} file {path} does not exist.")
    try:
        if filesystem.isdir(name):
            raise ValueError("it is a directory")
        with filesystem.open(name, "rb") as file, zipfile.ZipFile(file) as archive:
            if (size := sum(member.file_size for member in archive.infolist())) > MAX_ARCHIVE_BYTES:
                raise ValueError(f"its arrays take {size} bytes, and the limit is {MAX_ARCHIVE_BYTES}")
            if not {"format_version.npy", "header.npy"} <= set(archive.namelist()):
                raise ValueError("it has no format_version and header")
            arrays = {}
            for member in archive.infolist():
                with archive.open(member) as stream:
                    arrays[member.filename.removesuffix(".npy")] = _read_member(stream, member.file_size)
        if (version := int(arrays.pop("format_version"))) != FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, and this release reads version {FORMAT_VERSION}")
        header = json.loads(arrays.pop("header").item())
        if (found := header.pop("format")) != f"daskmeans {kind}":
            raise ValueError(f"its format is {found!r}")
    except (
        AttributeError,
        EOFError,
        KeyError,
        RuntimeError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ValueError(f"{path} is not a valid daskmeans {kind} file: {error}.") from error
    return header, arrays


def _read_member(stream: IO[bytes], byte_count: int) -> np.ndarray:
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    if math.prod(shape) * dtype.itemsize > byte_count:
        raise ValueError(f"an array of shape {shape} exceeds its {byte_count} stored bytes")
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)
