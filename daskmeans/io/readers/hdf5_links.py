"""The other files on which an HDF5 dataset depends. HDF5 reads an absent source of a virtual dataset as fill values."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from daskmeans.io.hdf5_history import DatasetVersion
from daskmeans.io.versions import FileVersion


@dataclass(frozen=True)
class VirtualSourceVersion(DatasetVersion):
    """The source that the file `virtual_path` names as `stored_name`, which a worker must find at the same path."""

    virtual_path: str = ""
    stored_name: str = ""

    def accepts(self, token: str) -> bool:
        return _find_source_file(self.virtual_path, self.stored_name) == self.url and super().accepts(token)


class Dependency(NamedTuple):
    """A dataset that holds values of another, with the identifiers of its filters."""

    version: FileVersion
    filters: tuple[int, ...]


def get_filter_codes(dataset: h5py.Dataset) -> tuple[int, ...]:
    properties = dataset.id.get_create_plist()
    return tuple(properties.get_filter(index)[0] for index in range(properties.get_nfilters()))


def list_virtual_sources(dataset: h5py.Dataset, is_local: bool) -> Iterator[Dependency]:
    """Check and yield the sources of `dataset`, if it is virtual, and theirs."""
    if not dataset.is_virtual:
        return
    virtual_path = str(Path(dataset.file.filename).absolute())
    # %b stands for a block number, and the files that exist determine the extent of such a mapping.
    mappings = [each for each in dataset.virtual_sources() if "%b" not in each.file_name + each.dset_name]
    for mapping in mappings:
        stored_name, path = mapping.file_name, mapping.dset_name
        if stored_name == ".":
            _check_source(dataset.file.get(path), mapping)
            continue
        if not is_local:
            raise ValueError(f"it is a virtual dataset, whose source {stored_name} HDF5 can open only as a local file")
        url = _find_source_file(virtual_path, stored_name)
        version = VirtualSourceVersion(url, FileVersion.from_url(url).token, path, virtual_path, stored_name)
        with h5py.File(url, "r") as file:
            source = _check_source(file.get(path), mapping)
            yield Dependency(version, get_filter_codes(source))
            yield from list_virtual_sources(source, is_local)


def count_mapped_values(dataset: h5py.Dataset) -> int:
    """Return the number of values of a virtual dataset that have a source."""
    try:
        return sum(mapping.vspace.get_select_npoints() for mapping in dataset.virtual_sources())
    except RuntimeError, ValueError:  # An unlimited selection has no count.
        return dataset.size


def _check_source(source: object, mapping: Any) -> h5py.Dataset:
    if not isinstance(source, h5py.Dataset):
        raise ValueError(f"its source {mapping.file_name} has no dataset {mapping.dset_name!r}")
    return source


def _find_source_file(virtual_path: str, stored_name: str) -> str:
    """Return the file that HDF5 opens for the source `stored_name` of a virtual dataset in `virtual_path`."""
    name, origin = Path(stored_name.replace("%%", "%")), Path(virtual_path).parent
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(origin)).split(os.pathsep)
    directories = [*map(Path, filter(None, prefixes)), origin, Path.cwd(), Path(virtual_path).resolve().parent]
    candidates = [directory / (name.name if name.is_absolute() else name) for directory in directories]
    for candidate in [name] * name.is_absolute() + candidates:
        if candidate.is_file():
            return str(candidate.absolute())
    raise ValueError(f"its source {stored_name} does not exist")
