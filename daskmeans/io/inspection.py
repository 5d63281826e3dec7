"""The storage layout of a source, for display."""

from typing import Any

import numpy as np

from daskmeans.io.arrays.array_source import ArraySource
from daskmeans.io.arrays.chunking import get_largest_chunk
from daskmeans.io.arrays.combined import ConcatenatedArray
from daskmeans.io.source import Source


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
        file_axis = array.axis if isinstance(array, ConcatenatedArray) else 0
        has_all_rows = file_axis in source.feature_axes
        rows_per_index = source.row_count // max(array.shape[file_axis], 1)
        description |= {
            "format": metadata.format,
            "shape": list(array.shape),
            "dimensions": metadata.coordinates and list(metadata.coordinates.dimensions),
            "chunks": None if set(first_file.chunks) == {1} else chunk_shape,
            "files": [
                {
                    "path": path,
                    "row_count": source.row_count if has_all_rows else length * rows_per_index,
                }
                for path, length in source.files
            ],
        }
    return description
