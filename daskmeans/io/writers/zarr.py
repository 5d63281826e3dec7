"""Write Zarr arrays and groups. The workers write whole chunks to a staging store, which is then published."""

import base64
import posixpath
import struct
import uuid
import warnings
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import zarr

from daskmeans.io.labeled import Variable
from daskmeans.io.writers.blocks import convert_block, get_block_sizes, get_item_bytes, is_text, store_blocks
from daskmeans.io.writers.computing import BlockGraph
from daskmeans.io.writers.destination import Destination
from daskmeans.io.writers.layout import Layout, plan_layout
from daskmeans.io.writers.output import Output, count_block
from daskmeans.io.writers.stores import METADATA_NAMES, publish_node, stage_store
from daskmeans.progress import track_pass

CHUNK_BYTES = 4 * 2**20


def open_node(destination: Destination, path: str) -> Any:
    """Return the array or group at `path`, without its consolidated metadata, or None."""
    filesystem = destination.filesystem
    if not any(filesystem.exists(f"{path}/{name}") for name in METADATA_NAMES):
        return None
    node = zarr.open(destination.make_url(path), mode="r")
    if isinstance(node, zarr.Group):
        return zarr.open_group(node.store, mode="r", use_consolidated=False)
    return node


def open_root(destination: Destination) -> Any:
    """Return the destination's root node or None, and refuse a path that holds anything else."""
    root = open_node(destination, destination.path)
    filesystem, path = destination.filesystem, destination.path
    if root is None and filesystem.exists(path) and not (filesystem.isdir(path) and not filesystem.ls(path)):
        # An interrupted upload leaves chunks without metadata.
        is_remnant = not destination.is_local and all(name.startswith(f"{path}/c/") for name in filesystem.find(path))
        if not is_remnant:
            raise FileExistsError(f"Cannot write {destination}: {destination.url} exists and is not a Zarr store.")
    return root


def check_output(output: Output, destination: Destination) -> None:
    root = open_root(destination)
    layout = plan_layout(root, output, destination)
    if layout.keeps_container:
        for name in layout.variables:
            path = posixpath.join(destination.path, layout.group, name)
            if destination.is_local and destination.filesystem.exists(path) and open_node(destination, path) is None:
                raise FileExistsError(f"Cannot write {destination}: {path} exists and is not a Zarr array.")


def choose_chunks(values: Any, item_bytes: int) -> tuple[int, ...]:
    """Return a chunk shape of at most CHUNK_BYTES that follows the blocks of `values`."""
    chunks = [max(1, int(size)) for size in getattr(values, "chunksize", values.shape)]
    limit = max(1, CHUNK_BYTES // item_bytes)
    while np.prod(chunks, dtype=float) > limit:
        axis = int(np.argmax(chunks))
        chunks[axis] = -(-chunks[axis] // 2)
    for axis in reversed(range(values.ndim)):
        chunks[axis] = max(1, min(int(values.shape[axis]), chunks[axis] * (limit // int(np.prod(chunks)))))
    return tuple(chunks)


def create_array(url: str, variable: Variable, item_bytes: int, zarr_format: Any) -> zarr.Array:
    """Create an array with xarray's encoding of dimension names and ``_FillValue``."""
    dimensions, values, attributes = variable
    attributes = {
        key: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        for key, value in attributes.items()
    }
    fill_value = attributes.pop("_FillValue", None)
    if zarr_format == 2 and len(dimensions) == values.ndim:
        attributes["_ARRAY_DIMENSIONS"] = list(dimensions)
    elif fill_value is not None:
        is_float = values.dtype.kind == "f"
        attributes["_FillValue"] = base64.b64encode(struct.pack("<d", fill_value)).decode() if is_float else fill_value
    return zarr.create_array(
        url,
        shape=tuple(map(int, values.shape)),
        dtype=str if is_text(values.dtype) else values.dtype,
        chunks=choose_chunks(values, item_bytes),
        fill_value=fill_value,
        attributes=attributes,
        dimension_names=dimensions if dimensions and zarr_format == 3 else None,
        zarr_format=zarr_format,
        config={"write_empty_chunks": True},  # An absent chunk then always means a truncated copy.
    )


def store_chunk(array: zarr.Array, block: np.ndarray, block_id: tuple[int, ...]) -> None:
    array.blocks[block_id] = block


def store_results(output: Output, arrays: list[Any], destination: Destination) -> None:
    if not output.is_lazy or not output.primary.size:
        store_blocks(output, arrays)
        return
    # Each block is one whole chunk, so no two tasks write the same object.
    stored, chunked = [], []
    for values, array in zip(output.columns.values(), arrays, strict=True):
        meta = convert_block(np.empty((0,) * values.ndim, values.dtype))
        chunks = values.map_blocks(convert_block, meta=meta).rechunk(array.chunks, method="tasks")
        chunked.append(chunks)
        stored.append(chunks.map_blocks(partial(store_chunk, array), meta=meta, name=f"write-{uuid.uuid4().hex}"))
    if output.tally is not None:
        tally = output.tally.rechunk(chunked[0].chunks, method="tasks")
        stored.append(da.map_blocks(count_block, chunked[0], tally, meta=tally._meta))
    sizes = get_block_sizes(stored[0])
    with track_pass("write", sum(sizes)) as advance:
        results = BlockGraph(stored).compute_blocks(range(len(sizes)), lambda index: advance(sizes[index]))
    if output.tally is not None:
        output.counts.extend(counts for *_, counts in results)
    destination.filesystem.invalidate_cache()
    if any(array.nchunks_initialized != array.nchunks for array in arrays):
        raise OSError(
            f"Cannot write {destination}: chunks that the workers wrote are not visible to the client. "
            "Use a path on a file system that they share, or a URL."
        )


def update_groups(destination: Destination, root: str, layout: Layout, zarr_format: Any, consolidate: bool) -> None:
    """Create the groups down to ``layout.group``, set its attributes, and refresh consolidated metadata."""
    names = [name for name in layout.group.split("/") if name]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*[Cc]onsolidated metadata")
        for depth in reversed(range(len(names) + 1)):
            url = destination.make_url(posixpath.join(root, *names[:depth]))
            group = zarr.open_group(url, mode="a", zarr_format=zarr_format)
            is_consolidated = group.metadata.consolidated_metadata is not None
            if depth == len(names) and layout.group_attributes:
                group.update_attributes(layout.group_attributes)
            if is_consolidated or (consolidate and depth == 0):
                zarr.consolidate_metadata(url, zarr_format=zarr_format)


def write_output(output: Output, destination: Destination) -> None:
    root = open_root(destination)
    layout = plan_layout(root, output, destination)
    zarr_format = root.metadata.zarr_format if layout.keeps_container else 3
    is_root_array = not (destination.name or layout.keeps_container or output.coordinates or len(layout.results) > 1)
    item_bytes = max(get_item_bytes(values.dtype) for values in output.columns.values())  # One grid for all columns.
    with stage_store(destination) as staging:
        arrays = {}
        for name, variable in layout.variables.items():
            if is_root_array:
                path, variable = staging, variable._replace(dimensions=())
            else:
                path = posixpath.join(staging, layout.group, name)
            arrays[name] = create_array(destination.make_url(path), variable, item_bytes, zarr_format)
        for name, variable in layout.coordinates.items():
            arrays[name][...] = convert_block(variable.values)
        store_results(output, [arrays[name] for name in layout.results], destination)
        if layout.keeps_container:
            for name in layout.variables:
                path = posixpath.join(layout.group, name)
                publish_node(destination, f"{staging}/{path}", f"{destination.path}/{path}")
            update_groups(destination, destination.path, layout, zarr_format, consolidate=False)
            return
        if not is_root_array:
            update_groups(destination, staging, layout, zarr_format, consolidate=output.coordinates is not None)
        publish_node(destination, staging, destination.path)
