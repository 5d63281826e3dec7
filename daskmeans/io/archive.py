"""Model files and checkpoints: one .npz file with a JSON header and plain arrays, written atomically."""

import json
import math
import os
import zipfile
import zlib
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from daskmeans.io.location import get_filesystem, parse_location
from daskmeans.io.redaction import redact_errors

FORMAT_VERSIONS = (1, 2)
# Archives are written uncompressed, so their arrays are never larger than the file. One that another tool has
# compressed may expand by a ratio well above that of real centers, plus a fixed amount.
MAX_EXPANSION_RATIO = 16
MAX_EXPANSION_BYTES = 256 * 2**20

type PathLike = str | os.PathLike[str]


@redact_errors()
def write_archive(
    path: PathLike,
    kind: str,
    header: dict[str, Any],
    arrays: dict[str, Any],
    *,
    format_version: int = 1,
    overwrite: bool = True,
    inputs: Sequence[Any] = (),
) -> None:
    """Write an archive of `kind`: "model", or "checkpoint", which holds rows and is readable by its owner only.

    `overwrite` and `inputs` are those of ``open_atomic``.
    """
    from daskmeans.io.atomic import open_atomic

    text = json.dumps({"format": f"daskmeans {kind}", **header})
    try:
        with open_atomic(path, overwrite=overwrite, inputs=inputs, is_private=kind == "checkpoint") as file:
            np.savez(file, allow_pickle=False, format_version=format_version, header=np.array(text.encode()), **arrays)
    except OSError as error:
        if error.errno is None:
            raise
        # The error names the staging file, or none.
        raise OSError(error.errno, f"Cannot write the {kind} file {path}: {error.strerror}") from error


@redact_errors()
def read_archive(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays. Sizes are checked before any array is allocated."""
    filesystem, name = get_filesystem(str(parse_location(path)))
    filesystem.invalidate_cache(name)
    if not filesystem.exists(name):
        raise FileNotFoundError(f"The {kind} file {path} does not exist.")
    try:
        if filesystem.isdir(name):
            raise ValueError("it is a directory")
        with filesystem.open(name, "rb") as file, zipfile.ZipFile(file) as archive:
            limit = MAX_EXPANSION_RATIO * filesystem.size(name) + MAX_EXPANSION_BYTES
            if (size := sum(member.file_size for member in archive.infolist())) > limit:
                raise ValueError(f"its arrays expand to {size} bytes, and the limit for a file of its size is {limit}")
            if not {"format_version.npy", "header.npy"} <= set(archive.namelist()):
                raise ValueError("it has no format_version and header")
            arrays = {}
            for member in archive.infolist():
                with archive.open(member) as stream:
                    arrays[member.filename.removesuffix(".npy")] = _read_member(stream, member.file_size)
        if (version := int(arrays.pop("format_version"))) not in FORMAT_VERSIONS:
            raise ValueError(f"it has format version {version}, and this release reads up to {FORMAT_VERSIONS[-1]}")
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
