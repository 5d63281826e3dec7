"""Write Zarr arrays and groups. The workers write whole chunks to a staging store, which is then published."""

import posixpath
import re
import warnings
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import zarr

from daskmeans.io.atomic import StagingDirectory, publish_trees, stage_directory
from daskmeans.io.destination import ZARR_METADATA_NAMES, Destination, get_zarr_node_type
from daskmeans.io.locking import lock_destination
from daskmeans.io.writers import anndata
from daskmeans.io.writers.layout import Layout, NodeKind, plan_layout
from daskmeans.io.writers.output import Output
from daskmeans.io.writers.zarr_arrays import create_array, store_columns

_CHUNK_KEY = re.compile(r"c(/\d+)*|\d+(\.\d+)*|\.zattrs")


@dataclass
class ZarrHierarchy:
    """The nodes of a store by their paths, because a group does not list those below a plain directory."""

    destination: Destination
    node_types: dict[str, str | None] = field(default_factory=dict)  # Each costs up to three requests.

    def get_kind(self, path: str) -> NodeKind | None:
        filesystem, directory = self.destination.filesystem, self._get_directory(path)
        if node_type := self._get_node_type(path):
            return NodeKind.ARRAY if node_type == "array" else NodeKind.GROUP
        if not filesystem.exists(directory):
            return None
        if not filesystem.isdir(directory):
            return NodeKind.OTHER
        if not (keys := [key.removeprefix(f"{directory}/") for key in filesystem.find(directory)]):
            return None
        if self.destination.is_local:  # Directories are renamed, so none is left without its metadata.
            return NodeKind.GROUP if path else NodeKind.OTHER
        return NodeKind.CHUNKS if all(map(_CHUNK_KEY.fullmatch, keys)) else NodeKind.GROUP

    def list_members(self, path: str) -> list[str]:
        paths = self.destination.filesystem.ls(self._get_directory(path), detail=False)
        return [name for path in paths if (name := posixpath.basename(path.rstrip("/"))) not in ZARR_METADATA_NAMES]

    def get_attributes(self, path: str) -> dict[str, Any]:
        return dict(self.open_node(path).attrs) if self.has_metadata(path) else {}

    def get_dimension_sizes(self, path: str) -> dict[str, dict[str, int]]:
        sizes = {}
        for name in self.list_members(path):
            if self.get_kind(member := posixpath.join(path, name)) == NodeKind.ARRAY:
                array = self.open_node(member)
                names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", ())
                sizes[name] = dict(zip(names, array.shape, strict=False))
        return sizes

    def open_node(self, path: str) -> Any:
        store = self.open_store(self._get_directory(path))
        if self.get_kind(path) == NodeKind.ARRAY:
            return zarr.open_array(store, mode="r")
        return zarr.open_group(store, mode="r", use_consolidated=False)

    def open_store(self, directory: str) -> Any:
        """Return the store at any path of the destination's file system. Remote ones share a connection."""
        if self.destination.is_local:
            return directory
        self._remote_filesystem.invalidate_cache()
        return zarr.storage.FsspecStore(self._remote_filesystem, path=directory)

    def has_metadata(self, path: str) -> bool:
        return self._get_node_type(path) is not None

    def get_zarr_format(self, path: str) -> Any:
        """Return the Zarr version of the group `path`, or of its nearest ancestor that has metadata."""
        if self.has_metadata(path):
            return self.open_node(path).metadata.zarr_format
        return self.get_zarr_format(posixpath.dirname(path)) if path else 3

    @cached_property
    def _remote_filesystem(self) -> Any:
        return zarr.storage.FsspecStore.from_url(self.destination.url).fs

    def _get_node_type(self, path: str) -> str | None:
        if path not in self.node_types:
            self.node_types[path] = get_zarr_node_type(self.destination.filesystem, self._get_directory(path))
        return self.node_types[path]

    def _get_directory(self, path: str) -> str:
        return posixpath.join(self.destination.path, path).rstrip("/")


def check_output(output: Output, destination: Destination) -> None:
    _plan_output(output, ZarrHierarchy(destination))


def write_output(output: Output, destination: Destination) -> None:
    plan = _plan_output(output, hierarchy := ZarrHierarchy(destination))
    with stage_directory(destination) as staging, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*[Cc]onsolidated metadata")
        if isinstance(plan, Layout):
            _write_layout(output, plan, hierarchy, staging)
        else:
            _write_elements(output, plan, hierarchy, staging)


def _plan_output(output: Output, hierarchy: ZarrHierarchy) -> anndata.Elements | Layout:
    destination = hierarchy.destination
    hierarchy.node_types.clear()
    if (kind := hierarchy.get_kind("")) == NodeKind.OTHER:
        raise FileExistsError(f"Cannot write {destination}: {destination.describe()} exists and is not a Zarr store.")
    existing = None if kind is None else hierarchy
    if (elements := anndata.plan_elements(existing, output, destination)) is None:
        return plan_layout(existing, output, destination)
    if anndata.is_legacy_frame(hierarchy.get_attributes(elements.path)):
        raise ValueError(f"Cannot write {destination}: the store is from AnnData 0.7. Read and write it with anndata.")
    return elements


def _build_change_error(destination: Destination) -> OSError:
    return OSError(f"Cannot write {destination}: another program changed the store during the write.")


def _choose_zarr_format(layout: Layout, hierarchy: ZarrHierarchy) -> int:
    return hierarchy.get_zarr_format(layout.group) if layout.keeps_container else 3


def _write_layout(output: Output, layout: Layout, hierarchy: ZarrHierarchy, staging: StagingDirectory) -> None:
    destination, zarr_format = hierarchy.destination, _choose_zarr_format(layout, hierarchy)
    is_root_array = not destination.name and layout.coordinates is None and len(layout.results) == 1
    directory = posixpath.join(staging.output_path, layout.group).rstrip("/")
    if layout.coordinate_names:
        _write_coordinates(layout.coordinates, hierarchy.open_store(directory), zarr_format)
    arrays = [
        create_array(hierarchy.open_store(directory), variable._replace(dimensions=()), zarr_format)
        if is_root_array
        else create_array(hierarchy.open_store(f"{directory}/{name}"), variable, zarr_format)
        for name, variable in layout.results.items()
    ]
    for part, part_arrays in output.split_targets(arrays):
        store_columns(part, part_arrays, staging)

    with lock_destination(destination):
        current = _plan_output(output, hierarchy)  # The staged arrays must also fit the store as it is now.
        if not (
            isinstance(current, Layout)
            and current.dimension_sizes.items() <= layout.dimension_sizes.items()
            and set(current.coordinate_names) <= set(layout.coordinate_names)
            and _choose_zarr_format(current, hierarchy) == zarr_format
        ):
            raise _build_change_error(destination)
        if current.keeps_container:
            names = [*current.coordinate_names, *reversed(layout.results)]  # The primary result is last.
            targets = {f"{directory}/{name}": posixpath.join(destination.path, layout.group, name) for name in names}
            commit = partial(_update_groups, hierarchy, destination.path, layout.group, zarr_format)
            publish_trees(destination, targets, commit)
            return
        if not is_root_array:
            attributes, has_coordinates = layout.group_attributes, layout.coordinates is not None
            _update_groups(hierarchy, staging.output_path, layout.group, zarr_format, attributes, has_coordinates)
        publish_trees(destination, {staging.output_path: destination.path})


def _write_elements(
    output: Output, plan: anndata.Elements, hierarchy: ZarrHierarchy, staging: StagingDirectory
) -> None:
    """Let anndata add the elements to a copy of their group without its other elements, and publish the changes."""
    from anndata.io import read_elem, write_elem

    destination = hierarchy.destination
    with anndata.collect_values(output, plan) as arrays, lock_destination(destination):
        if not isinstance(elements := _plan_output(output, hierarchy), anndata.Elements):
            raise _build_change_error(destination)
        zarr_format = hierarchy.get_zarr_format(elements.path)
        root = zarr.create_group(hierarchy.open_store(staging.output_path), zarr_format=zarr_format)
        if hierarchy.has_metadata(elements.path):
            existing = hierarchy.open_node(elements.path)
            copy = root.create_group(elements.group, attributes=dict(existing.attrs))
            if key := anndata.get_name_list_key(existing):
                write_elem(copy, key, read_elem(existing[key]))
        anndata.set_elements(root, elements, arrays)
        group: Any = root[elements.group]
        keys = sorted(group.keys(), key=lambda key: key == anndata.get_name_list_key(group))  # The names are last.
        targets = {
            f"{staging.output_path}/{elements.group}/{key}": f"{destination.path}/{elements.path}/{key}" for key in keys
        }
        commit = partial(_update_groups, hierarchy, destination.path, elements.path, zarr_format, dict(group.attrs))
        publish_trees(destination, targets, commit)


def _update_groups(
    hierarchy: ZarrHierarchy,
    root: str,
    path: str,
    zarr_format: Any,
    attributes: dict[str, Any] | None = None,
    consolidates: bool = False,
) -> None:
    """Create the groups down to `path`, replace its `attributes` if given, and refresh consolidated metadata."""
    names, filesystem = path.split("/") if path else [], hierarchy.destination.filesystem
    for depth in reversed(range(len(names) + 1)):
        store = hierarchy.open_store(directory := posixpath.join(root, *names[:depth]))
        filesystem.invalidate_cache()
        if get_zarr_node_type(filesystem, directory):
            group = zarr.open_group(store, mode="r+")
        else:
            group = zarr.create_group(store, zarr_format=zarr_format)
        is_consolidated = group.metadata.consolidated_metadata is not None
        if depth == len(names) and attributes:
            group.attrs.put(attributes)
        if is_consolidated or (consolidates and depth == 0):
            zarr.consolidate_metadata(store, zarr_format=group.metadata.zarr_format)


def _write_coordinates(coordinates: Any, store: Any, zarr_format: Any) -> None:
    for variable in coordinates.variables.values():
        # With several chunks, Zarr would continue to write the others after one has failed.
        variable.encoding["chunks"] = tuple(max(1, size) for size in variable.shape)
    coordinates.to_zarr(store, mode="a", zarr_format=zarr_format, consolidated=False, write_empty_chunks=True)
