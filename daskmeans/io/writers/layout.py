"""Decide which arrays an output adds to a Zarr or HDF5 hierarchy, and refuse what would destroy other data.

A node is an ``h5py`` or ``zarr`` group or array: the functions here use only what both libraries offer.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daskmeans.io.labeled import Variable
from daskmeans.io.writers import anndata
from daskmeans.io.writers.blocks import convert_block
from daskmeans.io.writers.destination import Destination
from daskmeans.io.writers.output import LABEL_FILL_VALUE, Output

# Lists the members of a file or store that is one output, so that overwriting can tell them from other arrays.
MEMBERS_ATTRIBUTE = "daskmeans_members"


@dataclass
class Layout:
    """The arrays to create in the group at path `group`, and the attributes to set on that group."""

    group: str
    results: dict[str, Variable]
    coordinates: dict[str, Variable] = field(default_factory=dict)
    group_attributes: dict[str, Any] = field(default_factory=dict)
    keeps_container: bool = False

    @property
    def dimensions(self) -> tuple[str, ...]:
        return next(iter(self.results.values())).dimensions

    @property
    def variables(self) -> dict[str, Variable]:
        """All arrays, in the order in which to publish them: the primary result is last."""
        return self.coordinates | dict(reversed(self.results.items()))


def is_group(node: Any) -> bool:
    return not hasattr(node, "shape")


def find_group(root: Any, path: str, destination: Destination) -> Any:
    """Return the group at `path`, or None if it does not exist yet."""
    if root is not None and not is_group(root):
        raise ValueError(f"Cannot write {destination}: its parent is an array, which cannot hold other arrays.")
    name, _, remainder = path.partition("/")
    return find_group(root.get(name), remainder, destination) if root is not None and name else root


def describe_results(output: Output, name: str) -> dict[str, Variable]:
    """Return the results with their dimension names and CF attributes."""
    columns = {key.replace("/", "_"): values for key, values in output.rename_columns(name, prefix_all=True).items()}
    primary_name = next(iter(columns))
    # xarray opens a group only if every array names its dimensions, and equal names have equal sizes.
    dimensions = tuple(f"{primary_name}_dim_{axis}" for axis in range(len(output.shape)))
    shared: dict[str, Any] = {}
    primary = {} if output.feature_names is None else {"feature_names": list(output.feature_names)}
    if (coordinates := output.coordinates) is not None:
        dimensions = coordinates.dimensions
        auxiliary = [
            key
            for key, variable in coordinates.variables.items()
            if key not in dimensions and key not in columns and set(variable.dimensions) <= set(dimensions)
        ]
        shared = {"coordinates": " ".join(auxiliary), "grid_mapping": coordinates.grid_mapping}
        shared = {key: value for key, value in shared.items() if value}
        if primary_name in (*dimensions, *coordinates.variables):
            raise ValueError(f"The array name {primary_name!r} is the name of a coordinate. Choose another.")
        if output.primary.dtype.kind == "i":
            primary["_FillValue"] = output.primary.dtype.type(LABEL_FILL_VALUE)
    primary |= output.attributes
    return {
        key: Variable(dimensions, values, shared | primary if key == primary_name else dict(shared))
        for key, values in columns.items()
    }


def check_container(root: Any, layout: Layout, destination: Destination) -> None:
    """Check that the whole file or store can be replaced."""
    if is_group(root):
        own = {*layout.results, *root.attrs.get(MEMBERS_ATTRIBUTE, ())}
        if others := sorted(name for name in root if name not in own or is_group(root[name])):
            raise FileExistsError(
                f"{destination} exists and holds other arrays ({', '.join(others[:5])}). "
                f"To add to it, name the new array: {destination}/{next(iter(layout.results))}"
            )
    destination.check_overwrite()


def check_members(group: Any, layout: Layout, destination: Destination) -> None:
    """Check the arrays of `layout` against an existing group, and drop the coordinates that it already has."""
    for name in layout.results:
        if name in group:
            if is_group(group[name]):
                raise FileExistsError(f"Cannot write {destination}: {name!r} is a group. Name an array inside it.")
            destination.check_overwrite("/".join(filter(None, (layout.group, name))))
    for name in [name for name in layout.coordinates if name in group]:
        expected, existing = layout.coordinates.pop(name), group[name]
        # The value of a grid mapping is arbitrary, so only coordinates with dimensions are compared.
        if expected.dimensions and (is_group(existing) or not are_equal(existing[...], expected.values)):
            raise ValueError(f"Cannot write {destination}: the group has a different coordinate {name!r}.")


def are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    first, second = convert_block(first), convert_block(second)
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")


def plan_layout(root: Any, output: Output, destination: Destination) -> Layout:
    """Return the layout of `output`, given the existing root node of the destination or None."""
    is_anndata = root is not None and anndata.is_anndata(root)
    path = destination.name or (anndata.DEFAULT_PATH if is_anndata else "")
    group_path, _, name = path.rpartition("/")
    layout = Layout(group_path, describe_results(output, name), keeps_container=bool(path) and root is not None)
    if is_anndata:
        layout.results, layout.group_attributes = anndata.encode_elements(root, group_path, layout.results, destination)
    elif output.coordinates is not None:
        variables = output.coordinates.variables
        layout.coordinates = {key: variable for key, variable in variables.items() if key not in layout.results}
    if not path:
        # NetCDF stores each dimension as a dataset.
        layout.group_attributes[MEMBERS_ATTRIBUTE] = sorted({*layout.variables, *layout.dimensions})
        if root is not None:
            check_container(root, layout, destination)
    elif (group := find_group(root, group_path, destination)) is not None:
        check_members(group, layout, destination)
    return layout
