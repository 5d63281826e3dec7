"""Opening of every supported input as rows of features, weights or a lazy array."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from daskmeans.io.arrays.alignment import Opened, align_features, broadcast_graph, match_axes
from daskmeans.io.arrays.array_source import ArraySource, build_array_source
from daskmeans.io.arrays.axes import FeatureAxis, check_dtype, check_not_empty, find_feature_axes
from daskmeans.io.arrays.dask_graph import GraphArray, build_graph_source
from daskmeans.io.arrays.stored import Columns, broadcast_array, expand_axes
from daskmeans.io.coordinates import Coordinates
from daskmeans.io.features import FeatureNames, format_names, match_features
from daskmeans.io.readers.dispatch import open_companion, open_input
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
        optional where there is one candidate. A glob joins its files in natural order, and a list in its own order.
        Any object that ``KMeans.fit`` accepts is also valid.
    columns : sequence of str or int, optional
        The columns of a table, the variables of a group, the bands of a GeoTIFF, or the entries of the last axis to
        keep. By default a table gives its vector column, or else its numeric columns other than identifiers.
    exclude : collection of str, default ()
        Columns and arrays to leave out.

    Returns
    -------
    dask.array.Array
        The array in its stored shape. Values that the source declares missing are masked, over NaN if the dtype has it.
        A sparse matrix has CSR blocks. An estimator that receives this array unchanged also receives its names and
        coordinates.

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
    axis = opened.metadata.get_default_feature_axis(len(opened.shape))
    opened = _select_columns(opened, columns, exclude, len(opened.shape) - 1 if axis is None else axis)
    return opened.array if isinstance(opened, GraphArray) else wrap_stored_array(opened)


@redact_errors()
def open_source(
    X: Any,
    *,
    feature_axis: FeatureAxis = None,
    columns: Columns = None,
    exclude: Collection[str] = (),
    feature_names: FeatureNames = None,
    feature_coordinates: Coordinates | None = None,
    allow_empty: bool = False,
) -> Source:
    """Open `X` as rows of features. A ``Source`` is returned unchanged; see ``open_array`` for other parameters.

    Parameters
    ----------
    feature_names, feature_coordinates
        Those of a fitted model. The source's features are selected and ordered to match them.
    allow_empty
        Whether to accept a source without rows.
    """
    if isinstance(X, Source):
        return X
    feature_names = None if feature_names is None else tuple(feature_names)
    opened = open_input(X, columns, exclude, feature_axis, feature_names)
    axes = find_feature_axes(opened, feature_axis)
    is_stack = opened.metadata.feature_names is not None and len(opened.shape) > 2
    if is_stack and len(opened.shape) - 1 not in axes:
        raise ValueError(
            f"The variables of {opened.name} are its features, but {feature_axis=} leaves them out. Name one variable "
            "in the path instead of in columns, or add 'variable' to feature_axis."
        )
    if len(axes) == 1:
        opened = _select_columns(opened, columns, exclude, axes[0])
        opened = _match_feature_names(opened, feature_names, axes[0])
    elif columns is not None and not is_stack:
        raise ValueError(f"columns selects along one feature axis; got columns={columns!r} and {feature_axis=}.")
    if feature_coordinates is not None:
        opened, axes = align_features(opened, axes, feature_coordinates)
    check_dtype(opened.name, opened.dtype)
    check_not_empty(opened.name, opened.shape, axes, allow_empty)
    return build_graph_source(opened, axes) if isinstance(opened, GraphArray) else build_array_source(opened, axes)


@redact_errors()
def open_weights(sample_weight: Any, source: Source) -> Source:
    """Open one weight per row of `source`, as a source with one feature and the same `row_chunks`.

    A scalar is repeated, and an array with dimension names is broadcast by name. The values are not checked.
    """
    if isinstance(sample_weight, Source):
        return sample_weight
    opened, axes = _match_rows(open_input(sample_weight, None, ()), "sample_weight", source)
    check_dtype("sample_weight", opened.dtype)
    fields: dict[str, Any] = {"name": "sample_weight", "row_chunks": source.row_chunks, "feature_count": 1}
    fields |= {"notes": opened.metadata.notes, "dtype": opened.dtype}
    if isinstance(opened, GraphArray):
        return GraphSource(**fields, array=broadcast_graph(opened.array, axes, (*source.row_chunks, (1,))))
    stored = broadcast_array(opened, axes, (*source.row_shape, 1))
    return ArraySource(**fields, array=stored, feature_axes=(len(source.row_shape),))


@redact_errors()
def read_feature_weights(feature_weights: Any, source: Source) -> np.ndarray:
    """Return one float64 weight per feature of `source`, NaN where it is missing. The values are not checked.

    `feature_weights` is a scalar, an array of `feature_shape`, an array with dimension names, which is broadcast by
    name, or a mapping or pandas Series from feature names to weights.
    """
    if hasattr(feature_weights, "keys") and not hasattr(feature_weights, "dims"):
        weights = {str(name): weight for name, weight in feature_weights.items()}
        if source.feature_names is None or not weights.keys() >= set(source.feature_names):
            expected = format_names(source.feature_names) if source.feature_names else "an array: they have no names"
            raise ValueError(f"feature_weights has {format_names(list(weights))}, but the features need {expected}.")
        return np.array([weights[name] for name in source.feature_names], np.float64)
    opened = open_input(feature_weights, None, ())
    opened, axes = match_axes(opened, "feature_weights", source.feature_shape, source.feature_coordinates, source.name)
    check_dtype("feature_weights", opened.dtype)
    values = opened.array.compute() if isinstance(opened, GraphArray) else opened.read_all()
    shape = (*source.feature_shape, 1)
    values = expand_axes(np.ma.filled(np.ma.asarray(values, np.float64), np.nan), axes, len(shape))
    values = np.broadcast_to(values, shape).flatten()
    return values if source.feature_indices is None else values[source.feature_indices]


@redact_errors()
def open_column(X: Any, name: str, source: Source, *, is_verbatim: bool = False) -> da.Array:
    """Open the column or sibling dataset `name` of `X`, of any dtype, with the `row_chunks` of its `source`.

    If `is_verbatim`, a CSV column is text even if it looks like numbers, so that the identifier 001 stays 001.
    """
    from daskmeans.io.arrays.lazy import wrap_stored_array

    opened = open_companion(X, source.table, name, is_verbatim)
    opened, axes = _match_rows(opened, name, source)
    if isinstance(opened, GraphArray):
        return broadcast_graph(opened.array, axes, source.row_chunks)
    return wrap_stored_array(broadcast_array(opened, axes, source.row_shape), source.row_chunks)


def _match_rows(opened: Opened, label: str, source: Source) -> tuple[Opened, tuple[int, ...]]:
    return match_axes(opened, label, source.row_shape, source.coordinates, source.name)


def _match_feature_names(opened: Opened, feature_names: FeatureNames, axis: int) -> Opened:
    if feature_names is None:
        return opened
    indices = match_features(opened.name, opened.metadata.get_axis_names(axis, len(opened.shape)), feature_names)
    return opened if indices is None else opened.take(np.array(indices), axis)


def _select_columns(opened: Opened, columns: Columns, exclude: Collection[str], axis: int) -> Opened:
    if (columns is None and not exclude) or opened.metadata.table is not None:
        return opened
    return opened.select_columns(columns, exclude, axis)
