"""The rows and column names of an output in a tabular format."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from daskmeans.io.writers.blocks import BATCH_BYTES, iterate_batches
from daskmeans.io.writers.destination import Destination
from daskmeans.io.writers.output import Output


def check_table(output: Output, destination: Destination) -> None:
    dimension_count = len(output.shape)
    if dimension_count > (2 if len(output.columns) == 1 and output.coordinates is None else 1):
        raise ValueError(
            f"Cannot write {destination}: a table cannot hold results of shape {output.shape}. "
            "Use a .zarr, .nc or .h5 destination."
        )
    if dimension_count == 1:
        output.rename_columns(destination.name, prefix_all=False)
    destination.check_replaceable_file()


def get_schema(output: Output, destination: Destination) -> list[tuple[str, np.dtype]]:
    """Return the name and dtype of each table column."""
    if len(output.shape) == 1:
        columns = output.rename_columns(destination.name, prefix_all=False)
        return [(name, values.dtype) for name, values in columns.items()]
    names = output.feature_names or [f"{destination.name or 'x'}{index}" for index in range(output.shape[1])]
    return [(name, output.primary.dtype) for name in names]


def iterate_table(output: Output) -> Iterator[list[np.ndarray]]:
    """Yield consecutive row ranges, each as a list of 1-D columns that may be masked."""
    is_matrix = len(output.shape) == 2
    if is_matrix and output.is_lazy and output.primary.numblocks[1] > 1:
        rows = output.primary.rechunk({0: "auto", 1: -1}, block_size_limit=BATCH_BYTES // 4, method="tasks")
        output = replace(output, columns=dict.fromkeys(output.columns, rows))
    for batch in iterate_batches(output):
        merged: list[np.ndarray] = [
            np.ma.concatenate(parts) for parts in zip(*(blocks for _, blocks in batch), strict=True)
        ]
        yield list(merged[0].T) if is_matrix else merged
