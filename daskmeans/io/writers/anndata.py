"""Add results to an existing AnnData file or store, as elements that ``anndata.io`` encodes."""

import itertools
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daskmeans.io.destination import Destination
from daskmeans.io.location import Location, get_filesystem
from daskmeans.io.writers.columns import OMITTED_LABEL
from daskmeans.io.writers.layout import Hierarchy, NodeKind
from daskmeans.io.writers.output import Output, check_unique_names
from daskmeans.io.writers.streaming import iterate_batches, store_blocks

DEFAULT_PATH = "obs/kmeans"
# The data frame whose index each writable group follows.
_ALIGNED_FRAMES = {"obs": "obs", "obsm": "obs", "var": "var", "varm": "var", "uns": None}
# Groups written with compat="0.14" number their children, and list the names in this attribute or child.
_NAME_LISTS = {("dataframe", "0.3.0"): ("df:columns", "columns"), ("dict", "0.2.0"): ("dict:keys", "keys")}


@dataclass(frozen=True, eq=False)
class Elements:
    """The elements `names` to set in `group`, such as "obs", of the AnnData at path `root`.

    `index` holds the names of the rows, and `order` the output's row for each of them, if the orders differ.
    """

    root: str
    group: str
    names: list[str]
    index: Any = None
    order: np.ndarray | None = None
    replaced_paths: list[str] = field(default_factory=list)

    @property
    def path(self) -> str:
        return posixpath.join(self.root, self.group)


def plan_elements(hierarchy: Hierarchy | None, output: Output, destination: Destination) -> Elements | None:
    """Return the elements of `output`, or None if the destination is not inside an AnnData."""
    root = None if hierarchy is None else _find_root(hierarchy, destination.name)
    if hierarchy is None or root is None:
        if destination.url.lower().endswith(".h5ad"):
            raise FileNotFoundError(f"Cannot write {destination}: results are only added to an existing AnnData file.")
        return None
    group, _, name = (destination.name.removeprefix(root).strip("/") or DEFAULT_PATH).partition("/")
    if group not in _ALIGNED_FRAMES or not name or "/" in name or output.companions:
        raise ValueError(
            f"Cannot write {destination}: in AnnData, name an element of {', '.join(_ALIGNED_FRAMES)} for each "
            f"output, such as {DEFAULT_PATH}."
        )
    frame, columns = _ALIGNED_FRAMES[group], output.rename_columns(name, prefix_all=True)
    names = [
        scalar_name.replace("/", "_")
        for key, column in columns.items()
        for scalar_name in (column.encoding.list_scalar_names(key) if group == frame else [key])
    ]
    check_unique_names(names)
    index = order = None
    if frame is not None:
        index = _read_index(hierarchy.open_node(posixpath.join(root, frame)))
        shape = output.row_shape
        if not np.isnan(shape).any() and (shape if group == frame else shape[:1]) != (len(index),):
            raise ValueError(f"Cannot write {destination}: {group} has {len(index)} rows; the array has shape {shape}.")
        if group == frame and {index.name, "_index"} & set(names):
            raise ValueError(f"Cannot write {destination}: it is the index of {group}.")
        order = (
            _match_rows(_find_row_names(output, destination, len(index)), index, destination)
            if frame == "obs"
            else None
        )
    elements = Elements(root, group, names, index, order)
    if hierarchy.get_kind(elements.path) is not None:
        if is_legacy_frame(hierarchy.get_attributes(elements.path)):
            elements.replaced_paths.append(elements.path)
        _check_existing(hierarchy, elements, destination)
    return elements


@contextmanager
def collect_values(output: Output, elements: Elements) -> Iterator[list[Any]]:
    """Compute the output, and yield one array per element. Matrices are held in temporary files."""
    if elements.group in ("obs", "var"):
        yield _collect_columns(output)
        return
    with ExitStack() as stack:
        arrays = []
        for column in output.columns.values():
            dtype = column.encoding.stored_dtype
            if dtype.hasobject or not all(column.shape):
                arrays.append(np.empty(column.shape, dtype))
            else:
                file = stack.enter_context(tempfile.TemporaryFile())
                arrays.append(np.asarray(np.memmap(file, dtype, "w+", shape=column.shape)))
        store_blocks(output, arrays)
        yield arrays


def set_elements(root: Any, elements: Elements, arrays: list[Any]) -> None:
    """Write the elements into the ``h5py`` or ``zarr`` group `root` of an AnnData."""
    import anndata
    import pandas as pd
    from anndata.acc import A

    group, frame = elements.group, _ALIGNED_FRAMES[elements.group]
    values = {
        name: array if elements.order is None else array[elements.order]
        for name, array in zip(elements.names, arrays, strict=True)
    }
    if group in root and is_legacy_frame(root[group].attrs):
        anndata.io.write_elem(root, group, anndata.io.read_elem(root[group]))
    # The rows are already aligned. Unique names avoid AnnData's warning about those of the file.
    index = None if frame is None else pd.RangeIndex(len(elements.index)).astype(str)
    fields: dict[str, Any] = {} if frame is None else {frame: pd.DataFrame(values if group == frame else {}, index)}
    fields.setdefault(group, values)
    data = anndata.AnnData(**fields)
    anndata.io.update(root, data, [getattr(A, group)[name] for name in values], validate_toplevel=False)


def is_legacy_frame(attributes: Any) -> bool:
    """Return whether a group is a data frame of AnnData 0.7, which cannot hold a column in a later encoding."""
    return (attributes.get("encoding-type"), attributes.get("encoding-version")) == ("dataframe", "0.1.0")


def get_name_list_key(group: Any) -> str | None:
    """Return the key of the child that lists the names of the other children of `group`, if there is one."""
    _, key = _get_name_list(group)
    return key if key is not None and key in group else None


def _get_name_list(group: Any) -> tuple[Any, Any]:
    return _NAME_LISTS.get((group.attrs.get("encoding-type"), group.attrs.get("encoding-version")), (None, None))


def _read_child_keys(group: Any) -> dict[str, str] | None:
    """Return the key of each named child if `group` numbers its children."""
    from anndata.io import read_elem

    attribute, key = _get_name_list(group)
    if attribute is None:
        return None
    names: Any = group.attrs[attribute] if attribute in group.attrs else read_elem(group[key])
    prefix = "column" if key == "columns" else "item"
    return {str(name): f"{prefix}_{position}" for position, name in enumerate(names)}


def _read_index(frame: Any) -> Any:
    import pandas as pd
    from anndata.io import read_elem

    if (keys := _read_child_keys(frame)) is None:
        name = key = frame.attrs["_index"]
    elif "df:index" in frame.attrs:
        key = f"column_{frame.attrs['df:index']}"
        name = next((name for name in keys if keys[name] == key), None)
    else:
        return pd.RangeIndex(int(frame.attrs["df:shape"][0])).astype(str)
    return pd.Index(read_elem(frame[key]), name=name).astype(str)


def _find_root(hierarchy: Hierarchy, name: str) -> str | None:
    """Return the path of the innermost AnnData that contains or is `name`. Version 0.7 marks only its data frames."""
    names = name.split("/") if name else []
    for depth in reversed(range(len(names) + 1)):
        root = "/".join(names[:depth])
        paths = [posixpath.join(root, frame) for frame in ("obs", "var")]
        if all(
            hierarchy.get_kind(path) == NodeKind.GROUP
            and hierarchy.get_attributes(path).get("encoding-type") == "dataframe"
            for path in paths
        ):
            return root
    return None


def _check_existing(hierarchy: Hierarchy, elements: Elements, destination: Destination) -> None:
    keys = _read_child_keys(hierarchy.open_node(elements.path))
    for name in elements.names:
        key = name if keys is None else keys.get(name)
        if key is None or hierarchy.get_kind(path := posixpath.join(elements.path, key)) is None:
            continue
        if hierarchy.get_kind(path) == NodeKind.GROUP:
            encoding = str(hierarchy.get_attributes(path).get("encoding-type"))
            if not encoding.startswith(("categorical", "nullable")):
                raise FileExistsError(f"Cannot write {destination}: {name!r} is a group of other arrays.")
        for each in dict.fromkeys([posixpath.join(elements.path, name), path]):
            destination.check_overwrite(each)
            elements.replaced_paths.append(each)


def _find_row_names(output: Output, destination: Destination, row_count: int) -> Any:
    """Return the ``obs_names`` of the input, or None if it is not AnnData."""
    if output.row_names is not None:
        return output.row_names
    roots = dict.fromkeys(filter(None, map(_get_input_root, destination.input_locations)))
    indexes = [index for root in roots if (index := _read_input_index(root)) is not None]
    if len(indexes) > 1 and sum(map(len, indexes)) == row_count:  # The files of a glob
        return indexes[0].append(indexes[1:])
    return next((index for index in indexes if len(index) == row_count), None)


def _get_input_root(location: Location) -> Location | None:
    """Return the AnnData to which `location` belongs if that is an element with one row per observation."""
    names = location.name.split("/")
    position = next((index for index, name in enumerate(names) if name in ("X", "layers", "obsm", "obs", "raw")), None)
    if position is None or location.format not in ("hdf5", "zarr") or "*" in location.url:
        return None
    return location._replace(name="/".join(names[:position]))


def _read_input_index(root: Location) -> Any:
    import h5py
    import zarr

    with ExitStack() as stack:
        if root.format == "zarr":
            file = zarr.open_group(root.url, mode="r")
        else:
            filesystem, path = get_filesystem(root.url)
            file = stack.enter_context(h5py.File(stack.enter_context(filesystem.open(path, "rb")), "r"))
        frame = file.get(posixpath.join(root.name, "obs"))
        return _read_index(frame) if frame is not None and frame.attrs.get("encoding-type") == "dataframe" else None


def _match_rows(row_names: Any, index: Any, destination: Destination) -> np.ndarray | None:
    """Return the position in `row_names` of each name of `index`, or None if the rows are in the same order."""
    if row_names is None or np.array_equal(row_names, index):
        return None
    if not (row_names.is_unique and index.is_unique):
        raise ValueError(f"Cannot write {destination}: its obs_names differ from the input's and are not unique.")
    order = row_names.get_indexer(index)
    if (order < 0).any():
        raise ValueError(
            f"Cannot write {destination}: {np.count_nonzero(order < 0)} of its obs_names, such as "
            f"{index[order.argmin()]!r}, are not among those of the input."
        )
    return order


def _collect_columns(output: Output) -> list[Any]:
    """Return pandas arrays: labels are categorical, with the text categories that scanpy's own clusterings have."""
    import pandas as pd

    blocks = [blocks for _, blocks in itertools.chain.from_iterable(iterate_batches(output))]
    arrays: list[Any] = []
    for position, column in enumerate(output.columns.values()):
        parts = [column.encoding.split_items(block[position]) for block in blocks]
        for values in map(np.ma.concatenate, zip(*parts, strict=True)):
            data, mask = np.ma.getdata(values), np.ma.getmaskarray(values)
            if position == 0 and output.is_labels and (codes := values.filled(OMITTED_LABEL)).min() >= OMITTED_LABEL:
                clusters = np.arange(output.cluster_count) if output.cluster_count else np.unique(codes[codes >= 0])
                codes = np.where(codes < 0, OMITTED_LABEL, clusters.searchsorted(codes))
                arrays.append(pd.Categorical.from_codes(codes, clusters.astype(str).astype(object)))
            elif data.dtype.kind == "O":
                has_nulls = pd.isna(data).any()
                arrays.append(pd.array(data, "string") if has_nulls else data)
            elif data.dtype.kind == "f" or not mask.any():
                arrays.append(values.filled(np.nan) if mask.any() else data)
            else:
                arrays.append(
                    (pd.arrays.BooleanArray if data.dtype.kind == "b" else pd.arrays.IntegerArray)(data, mask)
                )
    return arrays
