"""The report's figures, each returned as an SVG document. They need no display and leave pyplot's state alone."""

import io
import warnings
from collections.abc import Callable
from functools import wraps
from itertools import groupby
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.figure import Figure

from daskmeans.estimators.selection import CRITERIA, ClusterCountSelection
from daskmeans.io.labeled import Variable
from daskmeans.reports.geometry import Projection
from daskmeans.reports.text import escape_text

ACCENT, HIGHLIGHT, INK, MUTED = "#2563a8", "#d9591a", "#1f2933", "#7b8794"
CRITERION_TITLES = {
    "bic": "BIC",
    "calinski_harabasz": "Calinski-Harabasz",
    "davies_bouldin": "Davies-Bouldin",
    "silhouette": "Silhouette",
}
LABELED_CLUSTER_LIMIT = 50
SCORE_LIMIT = 3  # The standard deviations at which a profile's color saturates.

_WIDTH_INCHES = 10
_STAGE_TITLES = {"search": "estimate from the sample", "lloyd": "pass over all rows"}
_STYLE = {
    "text.parse_math": False,  # A name with dollar signs stays text.
    "svg.fonttype": "none",  # The browser draws the text, so it can be in any script.
    "svg.hashsalt": "daskmeans",  # Equal figures give equal bytes.
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "lines.markersize": 4,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
}


def get_cluster_colors(n_clusters: int) -> np.ndarray:
    """Return one RGB color per cluster: a qualitative palette, and then hues at multiples of the golden ratio."""
    palette = colormaps["tab20"](np.r_[0:20:2, 1:20:2])[:n_clusters, :3]
    indices = np.arange(len(palette), n_clusters)
    hsv = np.column_stack([indices * 0.618034 % 1, 0.45 + 0.2 * (indices % 3), 0.9 - 0.25 * (indices % 2)])
    return np.vstack([palette, colors.hsv_to_rgb(hsv)])


def get_score_colors(scores: np.ndarray) -> np.ndarray:
    """Return RGB colors from blue to red that are light enough to be behind dark text."""
    return colormaps["RdBu_r"](0.5 + 0.3 * np.clip(scores / SCORE_LIMIT, -1, 1))[..., :3]


def _render_svg[**Arguments](draw: Callable[Arguments, Figure]) -> Callable[Arguments, bytes]:
    """Make `draw` independent of the user's matplotlib settings, and return its figure as SVG."""

    @wraps(draw)
    def render(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> bytes:
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")  # The font only measures the text.
            buffer, metadata = io.BytesIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
            draw(*arguments, **keywords).savefig(buffer, format="svg", dpi=150, metadata=metadata)
        return buffer.getvalue()

    return render


def _create_figure(height_inches: float) -> Figure:
    return Figure((_WIDTH_INCHES, height_inches), layout="constrained")


def _format_name(name: str, max_length: int = 60) -> str:
    name = escape_text(name)
    return name if len(name) <= max_length else f"{name[: max_length - 1]}…"


def _format_coordinates(values: np.ndarray) -> list[str]:
    """Round to a hundredth of the range or finer."""
    span = float(values.max()) - float(values.min())
    decimals = max(2 - int(np.floor(np.log10(span))), 0) if 0 < span < np.inf else 6
    return [np.format_float_positional(float(value), decimals, trim="-") for value in values]


def _use_integer_ticks(axis: Any, count: int | None = None) -> None:
    axis.set_major_locator(ticker.MaxNLocator(count or "auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _label_positions(axis: Any, labels: list[str], count: int | None = None) -> None:
    """Show some of `labels`, which belong to the positions 0, 1, ..."""
    _use_integer_ticks(axis, count)
    axis.set_major_formatter(lambda position, _: labels[int(position)] if 0 <= position < len(labels) else "")


@_render_svg
def draw_convergence(history: list[dict[str, Any]]) -> Figure:
    figure, steps = _create_figure(3), list(enumerate(history, 1))
    gains = [
        (step, entry["gain"] / entry["inertia"]) for step, entry in steps if entry.get("gain") and entry["inertia"]
    ]
    left, *others = figure.subplots(1, 2 if len(gains) > 1 else 1, squeeze=False)[0]
    for stage, entries in groupby(steps, lambda step: step[1]["stage"]):
        style = {"color": MUTED, "linestyle": "--", "markerfacecolor": "white"} if stage == "search" else {}
        x, y = zip(*((step, entry["inertia"]) for step, entry in entries), strict=True)
        left.plot(x, y, marker="o", label=_format_name(_STAGE_TITLES.get(stage, stage)), **{"color": ACCENT} | style)
    left.set_title("Inertia")
    left.legend()
    for right in others:
        x, y = zip(*gains, strict=True)
        right.plot(x, y, marker="o", color=ACCENT)
        right.set_title("Gain of the next update, as a fraction of the inertia")
        right.set_yscale("log" if max(y) > 100 * min(y) else "linear")
        right.yaxis.set_major_formatter("{x:.3g}")  # The default labels of a logarithmic axis are mathtext.
        right.minorticks_off()
    for axes in figure.axes:
        axes.set_xlabel("step")
        _use_integer_ticks(axes.xaxis)
    return figure


@_render_svg
def draw_sizes(sizes: np.ndarray) -> Figure:
    axes = (figure := _create_figure(2.8)).subplots()
    if len(sizes) <= LABELED_CLUSTER_LIMIT:
        axes.bar(range(len(sizes)), sizes, color=get_cluster_colors(len(sizes)))
        axes.set(xlabel="cluster", xticks=range(len(sizes)), xlim=(-1, len(sizes)))
    else:
        axes.stairs(np.sort(sizes)[::-1], fill=True, color=ACCENT)
        axes.set(xlabel="clusters, from the largest to the smallest", xlim=(0, len(sizes)))
    axes.set_ylabel("rows")
    _use_integer_ticks(axes.yaxis)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    return figure


@_render_svg
def draw_profiles(scores: np.ndarray, clusters: np.ndarray, feature_names: list[str]) -> Figure:
    axes = (figure := _create_figure(2.2 + 0.09 * len(clusters))).subplots()
    image = axes.imshow(scores, "RdBu_r", vmin=-SCORE_LIMIT, vmax=SCORE_LIMIT, aspect="auto", interpolation="nearest")
    figure.colorbar(image, label="standard deviations", extend="both", fraction=0.03, pad=0.015)
    _label_positions(axes.xaxis, [_format_name(name, 20) for name in feature_names], 60)
    _label_positions(axes.yaxis, list(map(str, clusters)), 25)
    axes.tick_params("x", labelrotation=90, labelsize=8)
    axes.set_ylabel("cluster")
    return figure


@_render_svg
def draw_projection(projection: Projection) -> Figure:
    rows, labels, centers, axis_names = projection
    axes, palette = (figure := _create_figure(6)).subplots(), get_cluster_colors(len(centers))
    size = np.clip(30_000 / len(rows), 8, 30)
    axes.scatter(rows[:, 0], rows[:, 1], s=size, c=palette[labels], alpha=0.65, linewidths=0, rasterized=True)
    axes.set(xlabel=_format_name(axis_names[0]), ylabel=_format_name(axis_names[1]))
    if len(centers) <= LABELED_CLUSTER_LIMIT:
        axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # A distant center must not shrink the sample.
        centers = np.where(np.isnan(centers), rows.mean(axis=0), centers)
        axes.scatter(centers[:, 0], centers[:, 1], s=220, c="white", edgecolors=palette.tolist(), linewidths=2)
        for index, (x, y) in enumerate(centers):
            axes.text(x, y, str(index), ha="center", va="center_baseline", fontsize=8, clip_on=True)
    return figure


@_render_svg
def draw_label_map(
    labels: np.ndarray, n_clusters: int, names: list[str], coordinates: list[Variable], aspect: float
) -> Figure:
    """`names` and `coordinates` describe the vertical and the horizontal axis. `aspect` is height over width."""
    aspect = float(np.clip(aspect, 0.15, 3))
    axes = (figure := _create_figure(min(0.6 + 8.5 * aspect, 7))).subplots()
    palette = np.vstack([get_cluster_colors(n_clusters), np.ones(3)])  # The label -1 selects white.
    y, _ = coordinates
    is_upward = y.values[-1] > y.values[0] and y.attributes.get("positive") != "down"
    axes.imshow(palette[labels], origin="lower" if is_upward else "upper", aspect="auto", interpolation="none")
    axes.set_box_aspect(aspect)
    for axis, name, coordinate in zip((axes.yaxis, axes.xaxis), names, coordinates, strict=True):
        axis.set_label_text(_format_name(name))
        _label_positions(axis, _format_coordinates(coordinate.values))
    if n_clusters <= LABELED_CLUSTER_LIMIT:
        handles = [axes.fill([], color=color)[0] for color in palette[:-1]]
        options: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "handlelength": 1}
        axes.legend(handles, map(str, range(n_clusters)), title="cluster", ncols=-(-n_clusters // 13), **options)
    return figure


@_render_svg
def draw_criteria(selection: ClusterCountSelection) -> Figure:
    figure, candidates = _create_figure(5.4), selection.candidates
    titles = {name: f"{CRITERION_TITLES[name]} ({CRITERIA[name]} is better)" for name in selection.optima}
    for position, (name, title) in enumerate(({"inertia": "Inertia"} | titles).items(), 1):
        axes, scores = figure.add_subplot(2, 3, position), getattr(selection, name)
        axes.axvline(selection.n_clusters, color=MUTED, linestyle=":")
        axes.plot(candidates, scores, marker="o", color=ACCENT)
        if (optimum := selection.optima.get(name)) is not None:
            axes.plot(optimum, scores[candidates == optimum], "o", color=HIGHLIGHT, markersize=9)
            title += f"\noptimum at k = {optimum}"
        axes.set_title(title, pad=8)
        axes.set_xlabel("k", loc="right")
        _use_integer_ticks(axes.xaxis)
    return figure
