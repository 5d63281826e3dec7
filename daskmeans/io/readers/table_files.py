"""The readers of the table formats."""

from collections.abc import Collection

from daskmeans.io.arrays.stored import Columns, StoredArray
from daskmeans.io.location import Location
from daskmeans.io.readers.tables import open_table
from daskmeans.io.source import Metadata


def open_parquet_file(location: Location, columns: Columns, exclude: Collection[str]) -> StoredArray:
    from daskmeans.io.readers.parquet import open_parquet

    columns = _get_columns(location, columns)
    return open_table(open_parquet(location.url), Metadata(format="Parquet"), columns, exclude)


def open_csv_file(location: Location, columns: Columns, exclude: Collection[str]) -> StoredArray:
    from daskmeans.io.readers.csv import open_csv

    columns = _get_columns(location, columns)
    table, notes = open_csv(location.url)
    return open_table(table, Metadata(format="CSV", notes=notes, opening_passes=1.0), columns, exclude)


def _get_columns(location: Location, columns: Columns) -> Columns:
    if location.name and columns is not None:
        raise ValueError(f"{location} already names the column {location.name!r}; got columns={columns!r} too.")
    return [location.name] if location.name else columns
