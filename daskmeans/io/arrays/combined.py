"""Arrays composed of several others: the files of a glob, or variables stacked as features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskmeans.io.arrays.chunking import intersect_chunks, plan_blocks
from daskmeans.io.arrays.stored import Selection, StoredArray, concatenate_pieces, replace_item
from daskmeans.io.source import Metadata

VARIABLE_DIMENSION = "variable"


@dataclass(kw_only=True, eq=False, repr=False)
class ConcatenatedArray(StoredArray):
    """`parts` joined along `axis`."""

    parts: Sequence[StoredArray]
    lengths: tuple[int, ...]
    axis: int = 0

    def read(self, selection: Selection) -> Any:
        overlaps = list(intersect_chunks(self.lengths, selection[self.axis])) or [(0, slice(0, 0), slice(0, 0))]
        pieces = [self.parts[index].read(replace_item(selection, self.axis, part)) for index, part, _ in overlaps]
        if self.sparse_bytes is not None and len(pieces) > 1:
            from scipy.sparse import vstack

            return vstack(pieces, format="csr", dtype=self.dtype)
        return concatenate_pieces(pieces, self.axis).astype(self.dtype, copy=False)

    def take(self, indices: np.ndarray, axis: int) -> StoredArray:
        if axis == self.axis:
            return super().take(indices, axis)
        array = concatenate_arrays(self.name, [part.take(indices, axis) for part in self.parts], self.axis)
        array.metadata = self.metadata.select_indices(indices, axis, len(self.shape))
        return array


@dataclass(kw_only=True, eq=False, repr=False)
class StackedArray(StoredArray):
    """`parts` joined along a new last axis."""

    parts: Sequence[StoredArray]

    def read(self, selection: Selection) -> np.ndarray:
        pieces = [part.read(selection[:-1])[..., np.newaxis] for part in self.parts[selection[-1]]]
        return concatenate_pieces(pieces, -1).astype(self.dtype, copy=False)


def concatenate_arrays(name: str, parts: Sequence[StoredArray], axis: int = 0) -> ConcatenatedArray:
    """Join `parts`, which agree in everything but their dtype and their length along `axis`."""
    first, lengths = parts[0], tuple(part.shape[axis] for part in parts)
    sizes = tuple(size for part in parts for size in _plan_joined_axis(part, axis) if size)
    return ConcatenatedArray(
        name=name,
        shape=replace_item(first.shape, axis, sum(lengths)),
        dtype=np.result_type(*{part.dtype for part in parts}),
        chunks=replace_item(first.chunks, axis, sizes or (0,)),
        is_masked=any(part.is_masked for part in parts),
        sparse_bytes=None if first.sparse_bytes is None else sum(part.sparse_bytes or 0 for part in parts),
        read_factor=first.read_factor,
        parts=parts,
        lengths=lengths,
        metadata=first.metadata,
        axis=axis,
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
    return StackedArray(
        name=name,
        shape=(*first.shape, len(parts)),
        dtype=np.result_type(*(array.dtype for array in arrays)),
        chunks=(*first.chunks, len(parts)),
        is_in_memory=all(array.is_in_memory for array in arrays),
        is_masked=any(array.is_masked for array in arrays),
        metadata=describe_stack({variable: array.metadata for variable, array in parts.items()}),
        parts=arrays,
    )


def describe_stack(variables: dict[str, Metadata]) -> Metadata:
    """Return the metadata of `variables`, stacked along a new last axis."""
    first = next(iter(variables.values()))
    coordinates = first.coordinates
    units = [f"{name}: {metadata.units}" for name, metadata in sorted(variables.items()) if metadata.units]
    return replace(
        first,
        coordinates=coordinates and replace(coordinates, dimensions=(*coordinates.dimensions, VARIABLE_DIMENSION)),
        feature_names=tuple(variables),
        feature_dimension=None,
        units=", ".join(units) or None,
        notes=tuple(note for metadata in variables.values() for note in metadata.notes),
    )


def _get_dimensions(array: StoredArray) -> tuple[str, ...] | None:
    return array.metadata.coordinates.dimensions if array.metadata.coordinates else None


def _plan_joined_axis(part: StoredArray, axis: int) -> tuple[int, ...]:
    if isinstance(sizes := part.chunks[axis], tuple):
        return sizes
    return plan_blocks(part.shape, part.chunks, part.element_bytes)[axis]
