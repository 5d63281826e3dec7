"""Encode results as elements of an existing AnnData file or store, following its on-disk specification."""

from typing import Any

from daskmeans.io.labeled import Variable
from daskmeans.io.writers.blocks import is_text
from daskmeans.io.writers.destination import Destination

DEFAULT_PATH = "obs/kmeans"
# The data frame whose index each writable group follows.
ALIGNED_FRAMES = {"obs": "obs", "obsm": "obs", "var": "var", "varm": "var", "uns": None}


def is_anndata(root: Any) -> bool:
    return root.attrs.get("encoding-type") == "anndata"


def encode_elements(
    root: Any, group: str, results: dict[str, Variable], destination: Destination
) -> tuple[dict[str, Variable], dict[str, Any]]:
    """Return `results` with AnnData's attributes, and the attributes to set on `group`."""
    if group not in ALIGNED_FRAMES:
        raise ValueError(
            f"Cannot write {destination}: in AnnData, name an element of {', '.join(ALIGNED_FRAMES)}, "
            f"such as {DEFAULT_PATH}."
        )
    shape = next(iter(results.values())).values.shape
    group_attributes: dict[str, Any] = {"encoding-type": "dict", "encoding-version": "0.1.0"}
    if (frame_name := ALIGNED_FRAMES[group]) is not None:
        frame = root[frame_name]
        if (version := frame.attrs.get("encoding-version")) != "0.2.0":
            raise ValueError(f"Cannot write {destination}: {frame_name} has encoding version {version}, not 0.2.0.")
        index = frame[frame.attrs["_index"]]
        (row_count,) = (index if hasattr(index, "shape") else index.get("values", index.get("codes"))).shape
        if (shape if group == frame_name else shape[:1]) != (row_count,):
            raise ValueError(f"Cannot write {destination}: {group} has {row_count} rows; the array has shape {shape}.")
        if group == frame_name:
            if frame.attrs["_index"] in results:
                raise ValueError(f"Cannot write {destination}: it is the index of {group}.")
            group_attributes = {"column-order": list(dict.fromkeys([*frame.attrs["column-order"], *results]))}
    elements = {}
    for name, variable in results.items():
        encoding = "string-array" if is_text(variable.values.dtype) else "array"
        elements[name] = Variable((), variable.values, {"encoding-type": encoding, "encoding-version": "0.2.0"})
    return elements, group_attributes
