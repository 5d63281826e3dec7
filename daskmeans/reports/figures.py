"""The style of the report's figures, and their conversion to SVG. They need no display and leave pyplot alone."""

import base64
import io
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.figure import Figure

from daskmeans.io.colors import build_cluster_colors
from daskmeans.reports.text import escape_text, shorten_text

ACCENT, HIGHLIGHT, INK, MUTED = "#2563a8", "#d9591a", "#1f2933", "#7b8794"
LABELED_CLUSTER_LIMIT = 50  # More labels overlap on an axis, and more colors cannot be told apart.
SCORE_LIMIT = 3  # The standard deviations at which a profile's color saturates.
WIDTH_INCHES = 10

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
    "axes.formatter.limits": (-5, 8),  # Map coordinates in meters have seven digits.
    "date.converter": "concise",
    "legend.frameon": False,
    "lines.markersize": 4,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
}


def get_cluster_colors(n_clusters: int) -> np.ndarray:
    """Return RGB colors from 0 to 1."""
    return build_cluster_colors(n_clusters) / 255


def get_score_color(score: float) -> str:
    """Return a color from blue to red that is light enough to be behind dark text."""
    return colors.to_hex(colormaps["RdBu_r"](0.5 + 0.3 * np.clip(score / SCORE_LIMIT, -1, 1)))


def render_as_url[**Arguments](draw: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    """Make `draw` independent of the user's matplotlib settings, and return its figure as the data URL of an SVG."""

    @wraps(draw)
    def render(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> str:
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")  # The font only measures the text.
            buffer, metadata = io.BytesIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
            draw(*arguments, **keywords).savefig(buffer, format="svg", dpi=150, metadata=metadata)
        return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"

    return render


def create_figure(height_inches: float) -> Figure:
    return Figure((WIDTH_INCHES, height_inches), layout="constrained")


def format_label(text: str, max_length: int = 60) -> str:
    return shorten_text(escape_text(text), max_length)


def use_integer_ticks(axis: Any, count: int | None = None) -> None:
    axis.set_major_locator(ticker.MaxNLocator(count or "auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def label_positions(axis: Any, get_label: Callable[[int], str], length: int, count: int | None = None) -> None:
    """Label up to `count` of the positions from 0 to `length` - 1."""
    use_integer_ticks(axis, count)
    axis.set_major_formatter(lambda at, _: format_label(get_label(int(at)), 24) if 0 <= at < length else "")
