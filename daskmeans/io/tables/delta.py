"""Delta Lake tables: the Parquet files of the current version."""

from typing import Any

from dask.utils import natural_sort_key

from daskmeans.io.extras import import_extra

deltalake = import_extra("deltalake", "delta")
arrow_dataset = import_extra("pyarrow.dataset", "tables")


def list_delta_files(url: str) -> dict[str, dict[str, Any]]:
    """Return the URL of each current file, in natural order, with its partition values as Arrow scalars.

    deltalake refuses a table whose files do not suffice to read it: one with deletion vectors or column mapping.
    """
    from pyarrow import scalar

    table = deltalake.DeltaTable(url)
    dataset, files = table.to_pyarrow_dataset(), {}
    for fragment in sorted(dataset.get_fragments(), key=lambda fragment: natural_sort_key(fragment.path)):
        values = arrow_dataset.get_partition_keys(fragment.partition_expression)
        files[fragment.path if "://" in fragment.path else f"{url}/{fragment.path}"] = {
            name: scalar(values.get(name), dataset.schema.field(name).type)
            for name in table.metadata().partition_columns
        }
    if not files:
        raise ValueError("the current version of the Delta table has no rows")
    return files
