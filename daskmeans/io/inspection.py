"""Facts about a source for the command line: its storage layout and its identifier columns."""

import re
from typing import Any

import numpy as np

from daskmeans.io.arrays.array_source import ArraySource, build_array_source
from daskmeans.io.arrays.chunking import get_largest_chunk
from daskmeans.io.arrays.combined import ConcatenatedArray
from daskmeans.io.source import Source

_IDENTIFIER_WORDS = {"id", "idx", "index", "key", "uid", "uuid", "guid", "rowid", "identifier"}
_IDENTIFIER_NAMES = re.compile(r"(row|record|serial|account|customer|order|invoice|user)(id|no|num|number)|row")


def describe_source(source: Source) -> dict[str, Any]:
    """Return the layout of `source` as JSON-compatible values. ``files`` is in row order."""
    description: dict[str, Any] = {
        "source": source.name,
        "n_samples": source.row_count,
        "n_features": source.feature_count,
        "row_shape": list(source.row_shape),
        "dtype": source.dtype.name,
        "is_sparse": source.is_sparse,
        "decoded_bytes": round(source.row_bytes * source.row_count),
        "block_count": int(np.prod([len(sizes) for sizes in source.row_chunks])),
        "columns": source.feature_names and list(source.feature_names),
        "skipped_columns": source.skipped_columns,
        "notes": list(source.notes),
    }
    if isinstance(source, ArraySource):
        array, metadata = source.array, source.array.metadata
        chunk_shape = list(map(get_largest_chunk, array.shape, array.chunks, strict=True))
        first_file = array.parts[0] if isinstance(array, ConcatenatedArray) else array
        rows_per_index = source.row_count // array.shape[0]
        description |= {
            "format": metadata.format,
            "shape": list(array.shape),
            "dimensions": metadata.coordinates and list(metadata.coordinates.dimensions),
            "chunks": None if set(first_file.chunks) == {1} else chunk_shape,
            "files": [
                {
                    "path": path,
                    "row_count": length * rows_per_index if source.feature_axes != (0,) else source.row_count,
                }
                for path, length in source.files
            ],
        }
    return description


def drop_identifier_columns(source: Source) -> Source:
    """Return `source` without the columns that have an ID-like name and distinct integers in the first block.

    They appear in ``skipped_columns`` and ``notes``. The last feature is never dropped.
    """
    if not isinstance(source, ArraySource) or not source.array.metadata.format.startswith(("CSV", "Parquet", "memory")):
        return source
    names = source.feature_names or ()
    candidates = [index for index, name in enumerate(names) if _is_identifier_name(name)]
    if not candidates or source.is_sparse:
        return source
    rows = source.read(tuple(slice(0, sizes[0]) for sizes in source.row_chunks))
    identifiers = [names[index] for index in candidates if _has_distinct_integers(np.ma.compressed(rows[:, index]))]
    if not identifiers or len(identifiers) == len(names):
        return source
    result = build_array_source(
        source.array.select_columns(None, identifiers, source.feature_axes[0]), source.feature_axes
    )
    result.skipped_columns = source.skipped_columns | dict.fromkeys(identifiers, "identifier")
    result.notes = source.notes + tuple(
        f"Column {name!r} is left out as an identifier (ID-like name, unique values). To use it, list it in --columns."
        for name in identifiers
    )
    result.opening_passes = source.opening_passes + len(rows) / source.row_count
    return result


def _is_identifier_name(name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    if not words or name.endswith("]"):
        return False
    return words[-1] in _IDENTIFIER_WORDS or words[0] == "id" or bool(_IDENTIFIER_NAMES.fullmatch("".join(words)))


def _has_distinct_integers(values: np.ndarray) -> bool:
    """Integers above 2**53 collide in float64, so they count as distinct."""
    values = values.astype(np.float64)
    exact = values[np.abs(values) < 2**53]
    return len(values) > 1 and bool((exact == np.round(exact)).all()) and len(np.unique(exact)) == len(exact)
