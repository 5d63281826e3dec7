"""Arrays composed of several others: the files of a glob, or variables stacked as features."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskmeans.io.arrays.chunking import intersect_chunks, plan_blocks
from daskmeans.io.arrays.stored import Columns, Selection, StoredArray, format_names
from daskmeans.io.labeled import Coordinates
from daskmeans.io.source import Metadata

_NOTE_LIMIT = 5
_ENCODING_ATTRIBUTES = ("units", "calendar", "scale_factor", "add_offset")


@dataclass(kw_only=True, eq=False, repr=False)
class ConcatenatedArray(StoredArray):
    """`parts` joined along the first axis."""

    parts: Sequence[StoredArray]
    lengths: tuple[int, ...]

    def read(self, selection: Selection) -> Any:
        overlaps = list(intersect_chunks(self.lengths, selection[0])) or [(0, slice(0, 0), slice(0, 0))]
        pieces = [self.parts[index].read((overlap, *selection[1:])) for index, overlap, _ in overlaps]
        if self.sparse_bytes is not None and len(pieces) > 1:
            from scipy.sparse import vstack

            return vstack(pieces, format="csr", dtype=self.dtype)
        return _concatenate(pieces, 0).astype(self.dtype, copy=False)

    def select_columns(self, columns: Columns, exclude: Collection[str], axis: int) -> StoredArray:
        return concatenate_arrays(self.name, [part.select_columns(columns, exclude, axis) for part in self.parts])


@dataclass(kw_only=True, eq=False, repr=False)
class StackedArray(StoredArray):
    """`parts` joined along a new last axis."""

    parts: Sequence[StoredArray]

    def read(self, selection: Selection) -> np.ndarray:
        pieces = [part.read(selection[:-1])[..., np.newaxis] for part in self.parts[selection[-1]]]
        return _concatenate(pieces, -1).astype(self.dtype, copy=False)


def concatenate_arrays(name: str, parts: Sequence[StoredArray]) -> ConcatenatedArray:
    """Join `parts`, which must agree in everything but their length and dtype."""
    files = tuple(file for part in parts for file in part.metadata.files)
    # A file without rows may not reveal its width or column types.
    parts = [part for part in parts if part.shape[:1] != (0,)] or parts[:1]
    first = parts[0]
    parts = [_align_part(part, first) for part in parts]
    lengths = tuple(part.shape[0] for part in parts)
    notes = list(dict.fromkeys(note for part in parts for note in part.metadata.notes))
    if len(notes) > _NOTE_LIMIT:
        notes[_NOTE_LIMIT:] = [f"{len(notes) - _NOTE_LIMIT} more such findings concern other files of {name}."]
    return ConcatenatedArray(
        name=name,
        shape=(sum(lengths), *first.shape[1:]),
        dtype=np.result_type(*{part.dtype for part in parts}),
        chunks=(tuple(size for part in parts for size in _plan_leading_axis(part) if size) or (0,), *first.chunks[1:]),
        is_masked=any(part.is_masked for part in parts),
        sparse_bytes=None if first.sparse_bytes is None else sum(part.sparse_bytes or 0 for part in parts),
        read_factor=first.read_factor,
        metadata=replace(
            first.metadata,
            coordinates=_concatenate_coordinates([part.metadata.coordinates for part in parts]),
            files=files,
            notes=tuple(notes),
        ),
        parts=parts,
        lengths=lengths,
    )


def stack_arrays(name: str, parts: dict[str, StoredArray]) -> StackedArray:
    """Return the variables `parts` as the features of one array."""
    arrays = list(parts.values())
    first = arrays[0]
    for array in arrays:
        if array.shape != first.shape or _get_dimensions(array) != _get_dimensions(first):
            raise ValueError(
                f"{array.name} has shape {array.shape} and dimensions {_get_dimensions(array)}, but {first.name} has "
                f"{first.shape} and {_get_dimensions(first)}. Select variables of one shape with columns."
            )
    metadata = replace(
        describe_stack(first.metadata, tuple(parts)),
        notes=tuple(note for array in arrays for note in array.metadata.notes),
    )
    return StackedArray(
        name=name,
        shape=(*first.shape, len(parts)),
        dtype=np.result_type(*(array.dtype for array in arrays)),
        chunks=(*first.chunks, len(parts)),
        is_in_memory=all(array.is_in_memory for array in arrays),
        is_masked=any(array.is_masked for array in arrays),
        metadata=metadata,
        parts=arrays,
    )


def describe_stack(metadata: Metadata, names: tuple[str, ...]) -> Metadata:
    """Return the metadata of variables `names` that share `metadata`, stacked along a new last axis."""
    coordinates = metadata.coordinates
    coordinates = coordinates and replace(coordinates, dimensions=(*coordinates.dimensions, "variable"))
    return replace(metadata, coordinates=coordinates, feature_names=names)


def _get_dimensions(array: StoredArray) -> tuple[str, ...] | None:
    return array.metadata.coordinates.dimensions if array.metadata.coordinates else None


def _concatenate(pieces: list[Any], axis: int) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    return (np.ma if any(map(np.ma.isMaskedArray, pieces)) else np).concatenate(pieces, axis)


def _align_part(part: StoredArray, first: StoredArray) -> StoredArray:
    """Check `part` against the first file, and give its columns the same order."""
    if not part.shape or part.shape[1:] != first.shape[1:]:
        raise ValueError(
            f"{part.name} has shape {part.shape}, but {first.name} has shape {first.shape}. "
            "The files of a glob may differ only in the length of the first axis."
        )
    if (part.sparse_bytes is None) != (first.sparse_bytes is None):
        raise ValueError(f"One of {part.name} and {first.name} is sparse and the other is dense.")
    names, expected_names = part.metadata.feature_names or (), first.metadata.feature_names or ()
    if names == expected_names:
        return part
    if different_names := sorted(set(names) ^ set(expected_names)):
        raise ValueError(f"Only one of {part.name} and {first.name} has the columns {format_names(different_names)}.")
    return part.select_columns(expected_names, (), len(part.shape) - 1)


def _plan_leading_axis(part: StoredArray) -> tuple[int, ...]:
    if isinstance(sizes := part.chunks[0], tuple):
        return sizes
    return plan_blocks(part.shape, part.chunks, part.element_bytes)[0]


def _concatenate_coordinates(parts: list[Coordinates | None]) -> Coordinates | None:
    """Join the variables along the first dimension, and take the others from the first file."""
    first = parts[0]
    if first is None:
        return None
    dimension, variables = first.dimensions[0], {}
    for name, variable in first.variables.items():
        if dimension not in variable.dimensions:
            variables[name] = variable
            continue
        pieces = [part.variables[name] for part in parts if part and name in part.variables]
        # Stored values are comparable only under one encoding; time units often differ between files.
        encodings = {str([piece.attributes.get(key) for key in _ENCODING_ATTRIBUTES]) for piece in pieces}
        if len(pieces) == len(parts) and len(encodings) == 1:
            values = np.concatenate([piece.values for piece in pieces], variable.dimensions.index(dimension))
            variables[name] = variable._replace(values=values)
    return replace(first, variables=variables)
