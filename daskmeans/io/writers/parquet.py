"""Write one Parquet file."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from daskmeans.io.atomic import stage_file
from daskmeans.io.destination import Destination
from daskmeans.io.writers.columns import Encoding
from daskmeans.io.writers.output import Output
from daskmeans.io.writers.tables import append_coordinates, check_table_shape, get_encodings, iterate_table

_WRITE_BATCH_VALUES = 2**16  # Arrow's default of 1,024 takes a third longer for vectors.


def build_table(encodings: Sequence[tuple[str, Encoding]], blocks: Sequence[Any]) -> Any:
    """Return one block of each named column as an Arrow table."""
    arrays = [encoding.convert_to_arrow(block) for (_, encoding), block in zip(encodings, blocks, strict=True)]
    return pa.table(arrays, names=[name for name, _ in encodings])


def choose_options(schema: Any) -> dict[str, Any]:
    """Return the options of ``ParquetWriter``.

    Vectors of floats have few repeated values and compress by under a tenth. Dictionaries, statistics and compression
    would take most of the time of writing them, so they get none.
    """
    collector: list[Any] = []
    pq.write_table(schema.empty_table(), pa.BufferOutputStream(), metadata_collector=collector)
    leaves = [collector[0].schema.column(index) for index in range(collector[0].num_columns)]
    floats = {
        leaf.path for leaf in leaves if leaf.physical_type in ("FLOAT", "DOUBLE") or leaf.logical_type.type == "FLOAT16"
    }
    vectors = {leaf.path for leaf in leaves if leaf.max_repetition_level} & floats
    return {
        "compression": {leaf.path: "none" if leaf.path in vectors else "zstd" for leaf in leaves},
        "write_batch_size": _WRITE_BATCH_VALUES,
        "use_dictionary": [leaf.path for leaf in leaves if leaf.path not in floats],
        "write_statistics": [leaf.path for leaf in leaves if leaf.path not in vectors],
    }


def check_output(output: Output, destination: Destination) -> None:
    check_table_shape(output, destination)
    get_encodings(output, destination)
    destination.check_replaceable_file()


def write_output(output: Output, destination: Destination) -> None:
    output = append_coordinates(output)
    encodings = get_encodings(output, destination)
    schema = pa.schema([(name, encoding.get_arrow_type()) for name, encoding in encodings])
    with stage_file(destination) as staging, pq.ParquetWriter(staging, schema, **choose_options(schema)) as writer:
        for batch in iterate_table(output):
            writer.write_table(pa.concat_tables([build_table(encodings, blocks) for blocks in batch]))
