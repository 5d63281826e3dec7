"""Decide which arrays an output adds to a Zarr or HDF5 hierarchy, and refuse what would destroy other data."""

import posixpath
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from daskmeans.io.coordinates import get_referenced_names
from daskmeans.io.destination import Destination
from daskmeans.io.writers.columns import OMITTED_LABEL, Column
from daskmeans.io.writers.coordinates import matches_stored_coordinate, merge_coordinates
from daskmeans.io.writers.output import Output, check_unique_names

# Lists the members of a file or store that is one output, so that overwriting can tell them from other arrays.
MEMBERS_ATTRIBUTE = "daskmeans_members"


class NodeKind(Enum):
    ARRAY = auto()
    GROUP = auto()
    DIMENSION = auto()
    """A NetCDF dimension without a coordinate."""
    CHUNKS = auto()
    """Zarr chunks without metadata, which an interrupted upload leaves."""
    OTHER = auto()


class Hierarchy(Protocol):
    """The existing content of a Zarr store or HDF5 file. The path of the root is ``""``."""

    def get_kind(self, path: str) -> NodeKind | None:
        """Return None if nothing exists at `path`."""

    def list_members(self, path: str) -> list[str]: ...

    def get_attributes(self, path: str) -> dict[str, Any]: ...

    def get_dimension_sizes(self, path: str) -> dict[str, dict[str, int]]:
        """Return the dimension sizes that each member of the group `path` defines."""

    def open_node(self, path: str) -> Any:
        """Return an ``h5py`` or ``zarr`` group or array."""


class Variable(NamedTuple):
    dimensions: tuple[str, ...]
    column: Column
    attributes: dict[str, Any]


@dataclass
class Layout:
    """What to create in the group at path `group`.

    Attributes
    ----------
    results
        The columns of the output, followed by those of its companions.
    coordinates
        An ``xarray.Dataset`` of the coordinates that the group lacks, or None if the output has none.
    keeps_container
        Whether the arrays are added to an existing file or store.
    """

    group: str
    results: dict[str, Variable]
    coordinates: Any = None
    group_attributes: dict[str, Any] = field(default_factory=dict)
    keeps_container: bool = False

    @property
    def coordinate_names(self) -> list[str]:
        return [] if self.coordinates is None else list(self.coordinates.variables)

    @property
    def replaced_paths(self) -> list[str]:
        return [posixpath.join(self.group, name) for name in self.results]

    @property
    def dimension_sizes(self) -> dict[str, int]:
        sizes = {} if self.coordinates is None else dict(self.coordinates.sizes)
        for dimensions, column, _ in self.results.values():
            sizes.update(zip(dimensions, column.shape, strict=True))
        return sizes


def plan_layout(hierarchy: Hierarchy | None, output: Output, destination: Destination) -> Layout:
    """Return the layout of `output`, given the existing content of the destination or None."""
    group, _, name = destination.name.rpartition("/")
    outputs = [output, *output.companions]
    results = [item for each in outputs for item in _describe_results(each, name)]
    check_unique_names([name for name, _ in results])
    layout = Layout(group, dict(results), keeps_container=bool(name) and hierarchy is not None)
    layout.coordinates = merge_coordinates([each.coordinates for each in outputs], layout.results)
    source_dimensions = {dimension for each in outputs if each.coordinates for dimension in each.coordinates.dimensions}

    existing_sizes: dict[str, int] = {}
    existing_names: list[str] = []
    if hierarchy is not None and name and _has_group(hierarchy, group, destination):
        existing_names = hierarchy.list_members(group)
        _check_members(hierarchy, layout, destination)
        for member, sizes in hierarchy.get_dimension_sizes(group).items():
            existing_sizes |= {} if member in layout.results else sizes
    _resolve_dimensions(layout, source_dimensions, existing_sizes, existing_names, destination)
    if not name:
        # NetCDF stores each dimension as a dataset.
        members = {*layout.results, *layout.coordinate_names, *layout.dimension_sizes}
        layout.group_attributes[MEMBERS_ATTRIBUTE] = sorted(members)
        if hierarchy is not None:
            _check_replaceable(hierarchy, layout, destination)
    return layout


def _describe_results(output: Output, name: str) -> list[tuple[str, Variable]]:
    """Return the columns with their dimension names and CF attributes."""
    columns = [(key.replace("/", "_"), item) for key, item in output.rename_columns(name, prefix_all=True).items()]
    primary_name, primary = columns[0]
    # xarray opens a group only if every array names its dimensions.
    dimensions = tuple(f"{primary_name}_dim_{axis}" for axis in range(len(output.row_shape)))
    shared: dict[str, Any] = {}
    own = {} if output.feature_names is None else {"feature_names": list(output.feature_names)}
    if (coordinates := output.coordinates) is not None:
        dimensions = coordinates.dimensions
        if primary_name in (*dimensions, *coordinates.dataset.coords):
            raise ValueError(f"The array name {primary_name!r} is the name of a coordinate. Choose another.")
        auxiliary = [
            str(key)
            for key, variable in coordinates.dataset.coords.items()
            if key not in dimensions and set(variable.dims) <= set(dimensions)
        ]
        shared = {"coordinates": " ".join(auxiliary), "grid_mapping": coordinates.grid_mapping}
        shared = {key: value for key, value in shared.items() if value}
        if output.is_labels:
            own["_FillValue"] = primary.encoding.dtype.type(OMITTED_LABEL)
    results = []
    for key, column in columns:
        encoding, attributes = column.encoding, shared | (own if column is primary else {}) | column.attributes
        if encoding.fill_value is not None:
            attributes["_FillValue"] = encoding.stored_dtype.type(encoding.fill_value)
        item_dimensions = (column.item_dimension,) if encoding.item_shape else ()
        results.append((key, Variable((output.dimensions or dimensions) + item_dimensions, column, attributes)))
    return results


def _resolve_dimensions(
    layout: Layout, source_dimensions: set[str], sizes: dict[str, int], names: list[str], destination: Destination
) -> None:
    """Make equal dimension names have equal sizes. A name that is not the source's gets its size as a suffix."""
    arrays = {*layout.results, *names} - sizes.keys()
    for key, variable in layout.results.items():
        if key in sizes:
            raise ValueError(f"Cannot write {destination}: {key!r} is a dimension of the group. Choose another name.")
        dimensions: list[str] = []
        for dimension, size in zip(variable.dimensions, variable.column.shape, strict=True):
            is_source_dimension = dimension in source_dimensions and dimension not in dimensions
            while not is_source_dimension and (
                sizes.get(dimension, size) != size or dimension in arrays or dimension in dimensions
            ):
                dimension = f"{dimension}_{size}"
            if (existing := sizes.setdefault(dimension, size)) != size:
                raise ValueError(
                    f"Cannot write {destination}: the dimension {dimension!r} has size {existing} in the group, "
                    f"but {size} in {key!r}."
                )
            dimensions.append(dimension)
        layout.results[key] = variable._replace(dimensions=tuple(dimensions))


def _has_group(hierarchy: Hierarchy, path: str, destination: Destination) -> bool:
    """Return whether the group `path` exists, and refuse a path through anything but groups."""
    names = path.split("/") if path else []
    for depth in range(len(names) + 1):
        parent = "/".join(names[:depth])
        if (kind := hierarchy.get_kind(parent)) is None:
            return False
        if kind != NodeKind.GROUP:
            content = "not a group" if kind == NodeKind.OTHER else "an array"
            raise ValueError(f"Cannot write {destination}: its parent is {content}, which cannot hold other arrays.")
        if encoding := hierarchy.get_attributes(parent).get("encoding-type") if depth == len(names) else None:
            raise ValueError(f"Cannot write {destination}: its parent is an AnnData element of type {encoding!r}.")
    return True


def _check_replaceable(hierarchy: Hierarchy, layout: Layout, destination: Destination) -> None:
    """Check that the whole file or store can be replaced."""
    if hierarchy.get_kind("") == NodeKind.GROUP:
        own = {*layout.results, *hierarchy.get_attributes("").get(MEMBERS_ATTRIBUTE, ())}
        others = sorted(
            name
            for name in hierarchy.list_members("")
            if name not in own or hierarchy.get_kind(name) in (NodeKind.GROUP, NodeKind.OTHER)
        )
        if others:
            raise FileExistsError(
                f"{destination} exists and holds other arrays ({', '.join(others[:5])}). "
                f"To add to it, name the new array: {destination}/{next(iter(layout.results))}"
            )
    destination.check_overwrite()


def _check_members(hierarchy: Hierarchy, layout: Layout, destination: Destination) -> None:
    """Check the arrays of `layout` against an existing group, and drop the coordinates that it already has."""
    for name in layout.results:
        kind = hierarchy.get_kind(path := posixpath.join(layout.group, name))
        if kind == NodeKind.GROUP:
            raise FileExistsError(f"Cannot write {destination}: {name!r} is a group. Name an array inside it.")
        if kind in (NodeKind.OTHER, NodeKind.DIMENSION):
            raise FileExistsError(f"Cannot write {destination}: {name!r} exists and is not an array.")
        if kind is not None:
            destination.check_overwrite(path)
    mappings = [
        name for each in layout.results.values() for name in get_referenced_names(each.attributes.get("grid_mapping"))
    ]
    for name in layout.coordinate_names:
        kind = hierarchy.get_kind(path := posixpath.join(layout.group, name))
        if kind == NodeKind.CHUNKS:
            destination.check_overwrite(path)
        elif kind not in (None, NodeKind.DIMENSION):
            variable = layout.coordinates.variables[name]
            if kind != NodeKind.ARRAY or not matches_stored_coordinate(
                variable, hierarchy.open_node(path), name in mappings
            ):
                raise ValueError(
                    f"Cannot write {destination}: the group has a different coordinate {name!r}. "
                    "Write to another group or file."
                )
            layout.coordinates = layout.coordinates.drop_vars(name)
