"""The values of the report's sections that describe single clusters: their centers and their exemplars."""

from typing import Any

import numpy as np

from daskmeans.assignment.centers import Centers
from daskmeans.io.features import get_vector_column
from daskmeans.io.redaction import redact_urls
from daskmeans.io.source import Source
from daskmeans.reports import charts, grids
from daskmeans.reports.aggregation import Aggregates, MapGrid
from daskmeans.reports.dimensions import FeatureLayout, format_position, list_dimensions
from daskmeans.reports.geometry import Profiles, compute_profiles, find_nearest_centers
from daskmeans.reports.text import shorten_text

# These limits keep a table or a plot within the width of the page.
TABLE_FEATURE_LIMIT = 12
HEATMAP_FEATURE_LIMIT = 120
DISTINCTIVE_FEATURE_COUNT = 5
TEXT_COLUMN_LIMIT = 5
TEXT_LENGTH_LIMIT = 300


def select_largest_clusters(sizes: np.ndarray, count: int) -> list[int]:
    """Return the indices of the `count` largest clusters, in increasing order."""
    return np.sort(np.argsort(-sizes, kind="stable")[:count]).tolist()


def _draw_on_coordinates(
    centers: Centers, sizes: np.ndarray, mean: np.ndarray, features: FeatureLayout
) -> dict[str, Any] | None:
    """Draw the centers as maps or as series, if the feature axes are a grid, a time or another long coordinate."""
    source, clusters = features.source, select_largest_clusters(sizes, grids.PANEL_LIMIT)
    long_dimensions = [dimension for dimension in features.dimensions if dimension.length > 1]
    if (grid := MapGrid.from_row_shape(source.feature_shape)) is not None:
        values = source.expand_features(np.vstack([mean, centers.values[clusters] - mean]))
        mean, *offsets = values.reshape(len(values), -1, *grid.lengths)[:, 0, :: grid.strides[0], :: grid.strides[1]]
        y, x = long_dimensions[-2:]
        image = grids.draw_center_maps(np.array(offsets), mean, clusters, y, x, source.units)
        other_names = [dimension.name for dimension in long_dimensions[:-2]]
        return {"kind": "maps", "image": image, "count": len(clusters), "other_dimensions": other_names}
    for dimension in long_dimensions:
        if dimension.is_time or (dimension.is_numeric and dimension.length > TABLE_FEATURE_LIMIT):
            mean, *series = source.expand_features(np.vstack([mean, centers.values[clusters]])).reshape(
                -1, dimension.length
            )
            image = grids.draw_center_series(np.array(series), mean, clusters, dimension, source.units)
            return {"kind": "series", "image": image, "count": len(clusters)}
    return None


def _draw_heatmap(profiles: Profiles, clusters: list[int], features: FeatureLayout) -> dict[str, Any]:
    indices = np.sort(np.argsort(-(profiles.offsets**2).sum(axis=0), kind="stable")[:HEATMAP_FEATURE_LIMIT])
    image = charts.draw_profiles(profiles.scores[:, indices], clusters, list(map(features.get_name, indices)))
    return {"kind": "heatmap", "image": image, "count": len(indices)}


def _list_extremes(offsets: np.ndarray, features: FeatureLayout) -> str:
    indices = np.argsort(-np.abs(offsets), kind="stable")[:DISTINCTIVE_FEATURE_COUNT]
    return ", ".join(f"{features.get_name(i)} {'↑' if offsets[i] > 0 else '↓'}" for i in indices if offsets[i])


def describe_centers(
    centers: Centers, aggregates: Aggregates, features: FeatureLayout, clusters: list[int]
) -> dict[str, Any]:
    """Describe `clusters` by a figure and by table columns that suit the features.

    Each entry of "cells" is one cluster's list of (value, score) pairs. A score colors its cell, unless it is None.
    """
    metric, sizes, feature_count = centers.metric, aggregates.sizes, centers.values.shape[1]
    profiles = compute_profiles(aggregates.sample, centers, sizes, np.array(clusters))
    figure = _draw_on_coordinates(centers, sizes, profiles.mean, features)
    is_vector = get_vector_column(features.names) is not None
    cells: list[list[tuple[Any, float | None]]]
    if feature_count <= TABLE_FEATURE_LIMIT and not is_vector:
        kind, header = "values", list(map(features.get_name, range(feature_count)))
        pairs = zip(centers.values[clusters].tolist(), profiles.scores, strict=True)
        cells = [list(zip(center, scores, strict=True)) for center, scores in pairs]
    elif is_vector or figure:
        kind, header = "neighbors", ["nearest center"]
        nearest = find_nearest_centers(centers, np.array(clusters))
        cells = [[(str(cluster) if len(centers) > 1 else "", None)] for cluster in nearest]
    else:
        kind, header = "extremes", ["features farthest from the mean"]
        figure = _draw_heatmap(profiles, clusters, features)
        cells = [[(_list_extremes(offsets, features), None)] for offsets in profiles.offsets]
    spreads = metric.convert_to_distances(aggregates.costs[clusters] / np.maximum(sizes[clusters], 1))
    spread_title = "RMS distance" if metric.is_euclidean else "mean distance"
    return {
        "kind": kind,
        "figure": figure,
        "header": [spread_title + ("" if metric.scale is None else " (scaled)"), *header],
        "rows": list(
            zip(clusters, sizes[clusters].tolist(), sizes[clusters] / sizes.sum(), spreads, cells, strict=True)
        ),
    }


def _format_text(value: Any) -> str:
    # A URL that is cut within its password could not be redacted afterwards.
    return shorten_text(" ".join(redact_urls(str(value or "")).split()), TEXT_LENGTH_LIMIT)


def _read_texts(source: Source, indices: np.ndarray) -> tuple[list[str], list[list[str]]]:
    """Return the names of a table's first text columns, and their shortened values in the rows `indices`."""
    if source.table is None:
        return [], []
    from daskmeans.io.tables.kept_columns import get_text_columns, open_kept_columns

    if not (names := get_text_columns(source)[:TEXT_COLUMN_LIMIT]):
        return [], []
    table = open_kept_columns(source, names).take(indices)
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    return list(map(str, names)), [list(map(_format_text, row)) for row in rows]


def describe_exemplars(source: Source, centers: Centers, aggregates: Aggregates, clusters: list[int]) -> dict[str, Any]:
    """Return the text columns, and for each of `clusters` its exemplars' positions, distances and texts."""
    indices = aggregates.exemplar_indices[clusters]
    distances = centers.metric.convert_to_distances(aggregates.exemplar_costs[clusters])
    cells = np.nonzero(indices >= 0)
    text_names, texts = _read_texts(source, indices[cells])
    dimensions = list_dimensions(source.coordinates, source.row_shape)
    has_coordinates = len(dimensions) > 1 or dimensions[0].values is not None
    rows: dict[int, list[tuple[str, float, list[str]]]] = {}
    for position, (row, index, distance) in enumerate(zip(cells[0], indices[cells], distances[cells], strict=True)):
        name = format_position(dimensions, index) if has_coordinates else str(index)
        rows.setdefault(clusters[row], []).append((name, distance, texts[position] if texts else []))
    return {"text_names": text_names, "has_coordinates": has_coordinates, "count": indices.shape[1], "rows": rows}
