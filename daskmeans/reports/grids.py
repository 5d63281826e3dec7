"""Figures along the coordinates of a source: the label map, and centers as series or as maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from daskmeans.reports.dimensions import Dimension
from daskmeans.reports.figures import (
    LABELED_CLUSTER_LIMIT,
    MUTED,
    WIDTH_INCHES,
    create_figure,
    format_label,
    get_cluster_colors,
    label_positions,
    render_as_url,
)

PANEL_LIMIT = 23  # With the mean, these fill six rows of four.

_MAX_OVERLAID_SERIES = 6  # More lines in one panel hide each other.
_MAX_VECTOR_POINTS = 2000  # A longer series has more points than the panel has pixels, and is drawn as an image.
_ASPECT_RANGE = 0.15, 3  # of a map's height to its width, beyond which its cells are stretched
_SPACING_TOLERANCE = 0.5  # in cells: the deviation from even spacing that tick labels may ignore
_COLOR_QUANTILE = 0.995  # of the values that the color scale covers, so that a few cells do not take all of it
_MISSING_COLOR = "#d9dee4"


def _get_aspect(y: Dimension, x: Dimension) -> float:
    return float(np.clip(y.length / x.length, *_ASPECT_RANGE))


def _get_edges(dimension: Dimension, axis: Any, tick_count: int) -> tuple[float, float]:
    """Return the outer edges of the first and the last cell, and label `axis` by the coordinate."""
    length = dimension.length
    if dimension.is_numeric:
        values = np.asarray(dimension.values, float)
        even, step = np.linspace(values[0], values[-1], length, retstep=True)
        if np.abs(values - even).max() < _SPACING_TOLERANCE * abs(step):
            axis.get_major_locator().set_params(nbins=tick_count, steps=[1, 2, 5, 10])
            return values[0] - step / 2, values[-1] + step / 2
    label_positions(axis, dimension.format_value, length, tick_count)
    return -0.5, length - 0.5


def _draw_grid(axes: Any, image: np.ndarray, y: Dimension, x: Dimension, tick_count: int, **options: Any) -> Any:
    """Draw `image`, which covers `y` and `x`, with a numeric `y` increasing upward unless it is a depth."""
    left, right = _get_edges(x, axes.xaxis, tick_count if x.is_numeric else tick_count // 2)
    top, bottom = _get_edges(y, axes.yaxis, tick_count)
    drawn = axes.imshow(image, extent=(left, right, bottom, top), aspect="auto", **options)
    if y.values is not None and y.is_numeric and (y.values[-1] > y.values[0]) != y.is_downward:
        axes.set_ylim(top, bottom)
    axes.set_box_aspect(_get_aspect(y, x))
    return drawn


def _create_panels(count: int, column_count: int, aspect: float) -> tuple[Figure, list[Any]]:
    row_count = -(-count // column_count)
    figure = create_figure(0.7 + row_count * (0.4 + 0.85 * WIDTH_INCHES / column_count * aspect))
    return figure, [figure.add_subplot(row_count, column_count, position + 1) for position in range(count)]


@render_as_url
def draw_label_map(labels: np.ndarray, n_clusters: int, y: Dimension, x: Dimension) -> Figure:
    axes = (figure := create_figure(min(0.6 + 8.5 * _get_aspect(y, x), 7))).subplots()
    palette = np.vstack([get_cluster_colors(n_clusters), np.ones(3)])  # The label -1 selects white.
    _draw_grid(axes, palette[labels], y, x, 8, interpolation="none")
    axes.set(xlabel=format_label(x.title), ylabel=format_label(y.title))
    if n_clusters <= LABELED_CLUSTER_LIMIT:
        handles = [Patch(color=color, label=str(cluster)) for cluster, color in enumerate(palette[:-1])]
        options: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "handlelength": 1}
        axes.legend(handles=handles, title="cluster", ncols=-(-n_clusters // 13), **options)
    return figure


@render_as_url
def draw_center_series(
    centers: np.ndarray, mean: np.ndarray, clusters: Sequence[int], dimension: Dimension, units: str | None
) -> Figure:
    """Draw the `centers` of `clusters` along `dimension`: together, or with a panel each if there are many."""
    is_overlaid, values = len(clusters) <= _MAX_OVERLAID_SERIES, dimension.values
    figure, panels = _create_panels(1, 1, 0.33) if is_overlaid else _create_panels(len(clusters), 3, 0.4)
    has_scale = values is not None and values.dtype.kind in "iufM"
    positions = values if has_scale else np.arange(dimension.length)
    palette = get_cluster_colors(max(clusters) + 1)
    options = {"rasterized": dimension.length > _MAX_VECTOR_POINTS, "linewidth": 1.4 if is_overlaid else 1}
    for axes in panels:
        axes.plot(positions, mean, color=MUTED, linestyle=":", label="mean", **options)
        if axes is not panels[0]:
            axes.sharey(panels[0])
        if not has_scale:
            label_positions(axes.xaxis, dimension.format_value, dimension.length, 8 if is_overlaid else 2)
    for position, (cluster, center) in enumerate(zip(clusters, centers, strict=True)):
        axes = panels[0 if is_overlaid else position]
        axes.plot(positions, center, color=palette[cluster], label=str(cluster), **options)
        if not is_overlaid:
            axes.set_title(f"cluster {cluster}", loc="left")
            axes.tick_params(labelsize=7)
    if is_overlaid:
        panels[0].legend(title="cluster", loc="upper left", bbox_to_anchor=(1.01, 1))
    figure.supxlabel(format_label(dimension.title), fontsize="medium")
    figure.supylabel(format_label(units or ""), fontsize="medium")
    return figure


@render_as_url
def draw_center_maps(
    offsets: np.ndarray, mean: np.ndarray, clusters: Sequence[int], y: Dimension, x: Dimension, units: str | None
) -> Figure:
    """Draw `mean`, and the difference from it of each of `clusters` on one color scale. NaN is gray."""
    aspect = _get_aspect(y, x)
    column_count = min(len(clusters) + 1, 3 if len(clusters) < 9 and aspect < 1.2 else 4)
    figure, panels = _create_panels(len(clusters) + 1, column_count, aspect)
    magnitudes = np.abs(offsets[np.isfinite(offsets)])
    limit = np.quantile(magnitudes, _COLOR_QUANTILE) if magnitudes.any() else 0
    scale = {"vmin": -(limit or 1), "vmax": limit or 1}
    maps: list[tuple[str, np.ndarray, str, dict]] = [("mean", mean, "viridis", {})]
    maps += [(f"cluster {each}", image, "RdBu_r", scale) for each, image in zip(clusters, offsets, strict=True)]
    images = []
    for axes, (title, image, palette, options) in zip(panels, maps, strict=True):
        colormap = colormaps[palette].with_extremes(bad=_MISSING_COLOR)
        images.append(_draw_grid(axes, image, y, x, 4, cmap=colormap, interpolation="nearest", **options))
        axes.set_title(title, loc="left")
        axes.tick_params(labelsize=7)
    suffix = f" ({format_label(units)})" if units else ""
    bar_options: dict[str, Any] = {"ax": panels, "fraction": 0.02, "pad": 0.015, "aspect": 25}
    figure.colorbar(images[1], label=f"difference from the mean{suffix}", extend="both", **bar_options)
    figure.colorbar(images[0], label=f"mean{suffix}", location="left", **bar_options)
    figure.supxlabel(format_label(f"{y.title} against {x.title}", 120), fontsize="medium")
    return figure
