"""Arrow IPC files (Feather version 2) and streams, read by record batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from daskmeans.io.arrays.chunking import intersect_chunks
from daskmeans.io.location import open_file
from daskmeans.io.tables.arrow import ArrowBackedTable, describe_table, pa, select_fields
from daskmeans.io.tables.schema import merge_schemas

_FILE_SIGNATURE = b"ARROW1"


@dataclass(kw_only=True, eq=False, repr=False)
class IpcTable(ArrowBackedTable):
    """`name` is the file's URL. A stream has no index, so `offsets` holds the byte offset of each record batch."""

    arrow_schema: Any
    offsets: tuple[int, ...] | None

    def get_arrow_schema(self, names: Sequence[str]) -> Any:
        return select_fields(self.arrow_schema, names)

    def read_stored(self, rows: slice, names: Sequence[str]) -> Any:
        fields = sorted(map(self.arrow_schema.get_field_index, names))
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        with open_file(self.name) as file:
            batches = [
                self._read_batch(file, index, options)[overlap].select(list(names))
                for index, overlap, _ in intersect_chunks(self.row_chunks, rows)
            ]
        return pa.Table.from_batches(batches, self.get_arrow_schema(names))

    def _read_batch(self, file: IO[bytes], index: int, options: Any) -> Any:
        if self.offsets is None:
            return pa.ipc.open_file(file, options=options).get_batch(index)
        file.seek(0)
        reader = pa.ipc.open_stream(file, options=options)
        # A batch can refer to the dictionaries that precede any earlier batch.
        if index and "dictionary<" in str(self.arrow_schema.types):
            for _ in range(index):
                reader.read_next_batch()
        else:
            file.seek(self.offsets[index])
        return reader.read_next_batch()


def open_ipc(url: str) -> IpcTable:
    """Read the file once, because only the batches give their lengths, null counts and vector lengths."""
    options = pa.ipc.IpcReadOptions(use_threads=False)
    with open_file(url) as file:
        is_stream = file.read(len(_FILE_SIGNATURE)) != _FILE_SIGNATURE
        file.seek(0)
        reader = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file, options=options)
        batches: Iterator[Any] = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        offsets, schemas = [file.tell()], {}
        sizes: list[int] = []
        for batch in batches:
            if len(batch):
                schemas[f"record batch {len(sizes)}"] = describe_table(batch, "it")
            offsets.append(file.tell())
            sizes.append(len(batch))
    schemas = schemas or {"": describe_table(reader.schema.empty_table(), "it")}
    return IpcTable(
        name=url,
        format="Arrow",
        schema=merge_schemas(list(schemas.values()), list(schemas)),
        row_count=sum(sizes),
        row_chunks=tuple(sizes) or (0,),
        opening_passes=1.0,
        arrow_schema=reader.schema.remove_metadata(),
        offsets=tuple(offsets) if is_stream else None,
    )
