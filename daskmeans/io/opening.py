"""Opening of every supported input as rows of features, weights or a lazy array."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from daskmeans.io.arrays.alignment import broadcast_graph, broadcast_stored, match_axes
from daskmeans.io.arrays.array_source import ArraySource, build_array_source
from daskmeans.io.arrays.axes import check_dtype, find_feature_axis
from daskmeans.io.arrays.combined import ConcatenatedArray
from daskmeans.io.arrays.dask_graph import GraphArray, build_graph_source
from daskmeans.io.arrays.stored import Columns
from daskmeans.io.readers.dispatch import Opened, open_companion, open_input
from daskmeans.io.redaction import redact_errors
from daskmeans.io.source import GraphSource, Source

if TYPE_CHECKING:
    import dask.array as da


@redact_errors()
def open_array(source: Any, *, columns: Columns = None, exclude: Collection[str] = ()) -> da.Array:
    """Open a file, store, URL or glob as a lazy Dask array.

    Parameters
    ----------
    source : str, path or array-like
        A location followed by the name of an array inside it, such as ``"lake/part-*.h5/embeddings"``. The name is
        optional where there is one candidate. A glob concatenates its files along the first axis in natural order.
        Any object that ``KMeans.fit`` accepts is also valid.
    columns : sequence of str or int, optional
        The columns of a table, the variables of a group, or the entries of the last axis to keep. By default a table
        gives its list column if it has one, and otherwise its numeric columns.
    exclude : collection of str, default ()
        Columns and arrays to leave out.

    Returns
    -------
    dask.array.Array
        The array in its stored shape. Values that the source declares missing are masked, over NaN. A sparse matrix
        has CSR blocks. An estimator that receives this array unchanged also receives its names and coordinates.

    Examples
    --------
    >>> import tempfile, numpy as np
    >>> path = f"{tempfile.mkdtemp()}/points.npy"
    >>> np.save(path, np.zeros((100, 3)))
    >>> open_array(path).shape
    (100, 3)
    """
    from daskmeans.io.arrays.lazy import wrap_stored_array

    opened = open_input(source, columns, exclude)
    opened = _select_columns(opened, columns, exclude, len(opened.shape) - 1)
    return opened.array if isinstance(opened, GraphArray) else wrap_stored_array(opened)


@redact_errors()
def open_source(
    X: Any, *, feature_axis: int | str | None = None, columns: Columns = None, exclude: Collection[str] = ()
) -> Source:
    """Open `X` as rows of features. A ``Source`` is returned unchanged; see ``open_array`` for the parameters."""
    if isinstance(X, Source):
        return X
    opened = open_input(X, columns, exclude, feature_axis is not None)
    axis = find_feature_axis(opened.name, opened.shape, opened.metadata, feature_axis)
    if axis == 0 and isinstance(opened, ConcatenatedArray):
        raise ValueError(f"The files of {opened.name} are concatenated along axis 0, which cannot be feature_axis.")
    opened = _select_columns(opened, columns, exclude, axis)
    return build_graph_source(opened, axis) if isinstance(opened, GraphArray) else build_array_source(opened, axis)


@redact_errors()
def open_weights(sample_weight: Any, source: Source) -> Source:
    """Open one weight per row of `source`, as a source with one feature and the same `row_chunks`.

    A scalar is repeated, and an array with dimension names is broadcast by name. The values are not checked.
    """
    if isinstance(sample_weight, Source):
        return sample_weight
    opened = open_input(sample_weight, None, ())
    axes = match_axes(opened, source, "sample_weight")
    fields: dict[str, Any] = {"name": "sample_weight", "row_chunks": source.row_chunks, "feature_count": 1}
    fields["notes"] = opened.metadata.notes
    weights: Source
    if isinstance(opened, GraphArray):
        array = broadcast_graph(opened.array, axes, (*source.row_chunks, (1,)))
        weights = GraphSource(**fields, dtype=array.dtype, array=array)
    else:
        stored = broadcast_stored(opened, axes, (*source.row_shape, 1))
        weights = ArraySource(**fields, dtype=stored.dtype, array=stored, feature_axis=len(source.row_shape))
    check_dtype(weights.name, weights.dtype)
    return weights


@redact_errors()
def open_column(X: Any, name: str, source: Source, *, is_verbatim: bool = False) -> da.Array:
    """Open the column or sibling dataset `name` of `X`, of any dtype, with the `row_chunks` of its `source`.

    If `is_verbatim`, a CSV column is text even if it looks like numbers, so that the identifier 001 stays 001.
    """
    from daskmeans.io.arrays.lazy import wrap_stored_array

    opened = open_companion(X, source.array if isinstance(source, ArraySource) else None, name, is_verbatim)
    axes = match_axes(opened, source, name)
    if isinstance(opened, GraphArray):
        return broadcast_graph(opened.array, axes, source.row_chunks)
    return wrap_stored_array(broadcast_stored(opened, axes, source.row_shape), source.row_chunks)


def _select_columns(opened: Opened, columns: Columns, exclude: Collection[str], axis: int) -> Opened:
    if columns is None and not exclude:
        return opened
    return opened.select_columns(columns, exclude, axis)
