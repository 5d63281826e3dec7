"""Write CSV and TSV files with a header row."""

import csv
import re
import warnings
from typing import Any

import numpy as np

from daskmeans.io.atomic import stage_file
from daskmeans.io.writers.blocks import convert_block, is_text
from daskmeans.io.writers.destination import Destination
from daskmeans.io.writers.output import Output
from daskmeans.io.writers.tables import check_table as check_output
from daskmeans.io.writers.tables import get_schema, iterate_table

__all__ = ["check_output", "write_output"]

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
    if is_text(column.dtype):
        return [escape_formula(text) for text in convert_block(column)]
    if column.dtype.kind == "f" and column.dtype.itemsize < 8:
        column = column.astype(str)  # The shortest decimal that identifies the narrow value.
    return column.tolist()


def write_output(output: Output, destination: Destination) -> None:
    with stage_file(destination.url) as staging, staging.open("w", encoding="utf-8", newline="") as file:
        delimiter = "\t" if destination.url.lower().endswith(".tsv") else ","
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        writer.writerow(escape_formula(name) for name, _ in get_schema(output, destination))
        for columns in iterate_table(output):
            step = max(1, FORMATTED_VALUES // len(columns))
            for start in range(0, len(columns[0]), step):
                writer.writerows(zip(*(format_column(column[start : start + step]) for column in columns), strict=True))
