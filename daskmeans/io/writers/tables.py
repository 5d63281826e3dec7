"""The rows and column names of an output in a tabular format."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from daskmeans.io.destination import Destination
from daskmeans.io.writers.columns import Column, Encoding
from daskmeans.io.writers.output import Output
from daskmeans.io.writers.streaming import iterate_batches, join_matrix_columns


def is_matrix(output: Output) -> bool:
    """Return whether `output` is one plain 2-D array, whose columns become those of the table."""
    is_plain = len(output.columns) == 1 and output.coordinates is None and not output.primary.encoding.item_shape
    return is_plain and len(output.row_shape) == 2


def check_table_shape(output: Output, destination: Destination) -> None:
    if len(output.row_shape) > 1 and not is_matrix(output):
        raise ValueError(
            f"Cannot write {destination}: a table cannot hold results of shape {output.row_shape}. "
            "Use a .zarr, .nc or .h5 destination."
        )


def append_coordinates(output: Output) -> Output:
    """Return `output` with the coordinates of its only row axis, such as dates, as further columns."""
    if output.coordinates is None or len(output.row_shape) > 1:
        return output
    columns = {
        str(name): Column.from_array(variable.to_numpy())
        for name, variable in output.coordinates.dataset.variables.items()
        if variable.dims == output.coordinates.dimensions and name not in output.columns
    }
    return replace(output, columns=output.columns | columns).align_chunks()


def get_encodings(output: Output, destination: Destination) -> list[tuple[str, Encoding]]:
    """Return the name and encoding of each table column."""
    if is_matrix(output):
        names = output.feature_names or [f"{destination.name or 'x'}{index}" for index in range(output.row_shape[1])]
        return [(name, output.primary.encoding) for name in names]
    columns = output.rename_columns(destination.name, prefix_all=False)
    return [(name, column.encoding) for name, column in columns.items()]


def iterate_table(output: Output) -> Iterator[list[list[Any]]]:
    """Yield batches of consecutive blocks, each as a list with the values of every table column."""
    has_matrix = is_matrix(output)
    for batch in iterate_batches(join_matrix_columns(output) if has_matrix else output):
        yield [list(blocks[0].T) if has_matrix else blocks for _, blocks in batch]
