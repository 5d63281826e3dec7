"""Write CSV and TSV files with a header row."""

import csv
import itertools
import re
import warnings
from typing import Any

import numpy as np

from daskmeans.io.atomic import stage_file
from daskmeans.io.destination import Destination
from daskmeans.io.writers.output import Output, check_unique_names
from daskmeans.io.writers.tables import append_coordinates, check_table_shape, get_encodings, is_matrix, iterate_table

FORMATTED_VALUES = 2**18  # Values held as Python objects at a time.
FORMULA = re.compile(r"[\t\r\n]|\s*(?:[=@]|[+-](?!\d+(?:\.\d+)?\Z))")


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    if not FORMULA.match(text):
        return text
    warnings.warn(
        "Text that a spreadsheet would evaluate, such as =1+1 or -a, is written with a leading apostrophe. "
        "Write Parquet to keep it unchanged.",
        stacklevel=1,
    )
    return f"'{text}"


def format_column(column: np.ndarray) -> list[Any]:
    """Return the fields of a column, with None for an empty one."""
    if column.dtype.kind == "O":
        return [text and escape_formula(text) for text in column]
    if column.dtype.kind == "f" and column.dtype.itemsize < 8:
        column = column.astype(str)  # The shortest decimal that identifies the narrow value.
    return column.tolist()


def list_names(output: Output, destination: Destination) -> list[str]:
    encodings = get_encodings(output, destination)
    return [scalar_name for name, encoding in encodings for scalar_name in encoding.list_scalar_names(name)]


def check_output(output: Output, destination: Destination) -> None:
    check_table_shape(output, destination)
    if not is_matrix(output):
        check_unique_names(list_names(output, destination))
    destination.check_replaceable_file()


def write_output(output: Output, destination: Destination) -> None:
    output = append_coordinates(output)
    names, encodings = list_names(output, destination), [encoding for _, encoding in get_encodings(output, destination)]
    with stage_file(destination) as staging, staging.open("w", encoding="utf-8", newline="") as file:
        delimiter = "\t" if destination.url.lower().endswith(".tsv") else ","
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        writer.writerow(map(escape_formula, names))
        step = max(1, FORMATTED_VALUES // max(1, len(names)))
        for blocks in itertools.chain.from_iterable(iterate_table(output)):
            for start in range(0, len(blocks[0]), step):
                columns = [
                    column
                    for encoding, block in zip(encodings, blocks, strict=True)
                    for column in encoding.split_items(block[start : start + step])
                ]
                writer.writerows(zip(*map(format_column, columns), strict=True))
