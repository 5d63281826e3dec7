"""The labels and centers of a source as outputs: what the estimators and the command line write."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from daskmeans.io.destination import PathLike, resolve_path
from daskmeans.io.formats import FORMATS
from daskmeans.io.location import parse_location
from daskmeans.io.provenance import get_row_names
from daskmeans.io.source import Source
from daskmeans.io.writers.columns import Column
from daskmeans.io.writers.output import Output, RowCounts
from daskmeans.io.writers.source_columns import open_columns, take_rows
from daskmeans.io.writing import check_destination, check_disjoint, write_output


class ResultWriter:
    """Writes the labels and centers of `source`. The constructor raises every error that is known without its rows.

    Parameters
    ----------
    cluster_count
        The number of clusters, or an upper bound if the fit chooses it.
    labels_path, centers_path
        The destinations. If both are one Zarr store, HDF5 file or NetCDF file, it holds both outputs.
    keep_columns
        Names of columns, or of arrays beside the features, to write with the labels. `X`, the input from which
        `source` was opened, has the arrays.
    inputs
        Further inputs that no output may replace, such as the weights.
    other_paths
        The job's other outputs by their names in messages, which must be disjoint from these.
    """

    def __init__(
        self,
        source: Source,
        cluster_count: int,
        *,
        labels_path: PathLike | None = None,
        centers_path: PathLike | None = None,
        keep_columns: Sequence[str] = (),
        distances: bool = False,
        n_nearest: int = 1,
        partition_by_label: bool = False,
        overwrite: bool = False,
        inputs: Sequence[Any] = (),
        X: Any = None,
        other_paths: Mapping[str, PathLike] | None = None,
    ) -> None:
        self.needs_distances = distances or partition_by_label
        self._source, self._labels_path, self._centers_path = source, labels_path, centers_path
        self._is_partitioned, self._row_names = partition_by_label, get_row_names(X)
        self._options: dict[str, Any] = {"overwrite": overwrite, "inputs": [source, X, *inputs]}
        names = [keep_columns] if isinstance(keep_columns, str) else list(dict.fromkeys(keep_columns))
        self._kept_columns = open_columns(source, X, names) if names else {}

        shape = source.row_shape + ((n_nearest,) if n_nearest > 1 else ())
        centers = np.broadcast_to(0.0, (cluster_count, source.feature_count))
        outputs = self._describe_outputs(centers, np.broadcast_to(np.int32(0), shape), np.broadcast_to(0.0, shape))
        check_disjoint({f"--{name}": path for name, (_, path) in outputs.items()} | dict(other_paths or {}))
        if len(outputs) > 1:
            self._check_companions(*outputs["labels"])
        for name, (output, path) in outputs.items():
            check_destination(output, path, is_partitioned=partition_by_label and name == "labels", **self._options)

    def write(
        self, centers: np.ndarray, labels: Any = None, distances: Any = None, partly_missing: Any = None
    ) -> RowCounts:
        """Write the outputs, in one pass over lazy arrays.

        `labels` and `distances` have the source's row shape, and a last axis of `n_nearest` if that exceeds 1.
        `partly_missing` holds one integer per row, whose sum is the number of partly missing rows; without it, the
        returned counts are zero.
        """
        counts: list[RowCounts] = []
        for name, (output, path) in self._describe_outputs(centers, labels, distances).items():
            if name == "labels":
                output = replace(output, partly_missing=partly_missing, counts=counts)
            write_output(output, path, is_partitioned=self._is_partitioned and name == "labels", **self._options)
        return RowCounts(*map(sum, zip(*counts, strict=True)))

    def check_rows(self, path: PathLike, columns: Mapping[str, np.ndarray]) -> None:
        """Raise the error that `write_rows` would meet. `columns` have their dtypes and no rows."""
        check_destination(self._describe_rows(columns), path, **self._options)

    def write_rows(self, path: PathLike, columns: Mapping[str, np.ndarray]) -> None:
        """Write a table of chosen rows: `columns`, and the kept columns at the flat indices ``columns["index"]``."""
        write_output(self._describe_rows(columns), path, **self._options)

    def _describe_rows(self, columns: Mapping[str, np.ndarray]) -> Output:
        kept = take_rows(self._source, self._kept_columns, columns["index"]) if self._kept_columns else {}
        return Output(_join_columns({name: Column.from_array(values, 1) for name, values in columns.items()}, kept))

    def _describe_outputs(self, centers: np.ndarray, labels: Any, distances: Any) -> dict[str, tuple[Output, PathLike]]:
        outputs: dict[str, tuple[Output, PathLike]] = {}
        if self._labels_path is not None:
            outputs["labels"] = self._describe_labels(labels, distances, len(centers)), self._labels_path
        if self._centers_path is not None:
            output = _describe_centers(centers, self._source, parse_location(self._centers_path).format)
            if self._labels_path is not None and _is_one_container(self._labels_path, self._centers_path):
                outputs["labels"] = replace(outputs["labels"][0], companions=(output,)), self._labels_path
            else:
                outputs["centers"] = output, self._centers_path
        return outputs

    def _describe_labels(self, labels: Any, distances: Any, cluster_count: int) -> Output:
        row_ndim = len(self._source.row_shape)
        columns = {"label": Column.from_labels(labels, row_ndim)}
        if self.needs_distances:
            columns["distance"] = Column.from_array(distances, row_ndim, item_dimension="neighbor")
        columns = _join_columns(columns, self._kept_columns)
        coordinates = self._source.coordinates
        return Output(columns, coordinates, is_labels=True, cluster_count=cluster_count, row_names=self._row_names)

    def _check_companions(self, output: Output, path: PathLike) -> None:
        """Check the centers against the arrays that are named after the labels."""
        assert self._centers_path is not None
        if (location := parse_location(path)).name:
            for name in list(output.columns)[1:]:
                check_disjoint({"--labels": f"{location}_{name}", "--centers": self._centers_path})


def _join_columns(results: dict[str, Column], kept_columns: dict[str, Column]) -> dict[str, Column]:
    columns = dict(results)
    for name, column in kept_columns.items():
        while name in columns:
            name = f"source_{name}"
        columns[name] = column
    return columns


def _is_one_container(first: PathLike, second: PathLike) -> bool:
    locations = parse_location(first), parse_location(second)
    is_whole = all(
        each.format is not None and FORMATS[each.format].is_container and not each.name for each in locations
    )
    return is_whole and resolve_path(locations[0].url) == resolve_path(locations[1].url)


def _describe_centers(centers: np.ndarray, source: Source, format_name: str | None) -> Output:
    """Return centers as a table has its features, or else along the source's feature axes."""
    names, coordinates, shape = source.feature_names, source.feature_coordinates, source.feature_shape
    if centers.size == len(centers) * source.feature_count and source.feature_indices is not None:
        centers, names = source.expand_features(centers.reshape(len(centers), -1)), None
    if format_name in ("parquet", "csv"):
        rows = centers.reshape(len(centers), -1)
        if format_name == "parquet" and (vector_column := source.vector_column) is not None:
            return Output({vector_column: Column.from_array(rows, 1)})
        return Output({"center": Column.from_array(rows)}, feature_names=names)
    dimensions = coordinates.dimensions if coordinates else ("feature",) * len(shape)
    column = Column.from_array(centers.reshape(len(centers), *shape))
    return Output({"center": column}, coordinates, ("cluster", *dimensions), names)
