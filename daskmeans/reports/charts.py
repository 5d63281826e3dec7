"""The report's figures that need no coordinates."""

from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from daskmeans.estimators.selection import CRITERIA, ClusterCountSelection
from daskmeans.reports.figures import (
    ACCENT,
    HIGHLIGHT,
    LABELED_CLUSTER_LIMIT,
    MUTED,
    SCORE_LIMIT,
    create_figure,
    format_label,
    get_cluster_colors,
    label_positions,
    render_as_url,
    use_integer_ticks,
)
from daskmeans.reports.geometry import Projection

CRITERION_TITLES = {
    "bic": "BIC",
    "calinski_harabasz": "Calinski-Harabasz",
    "davies_bouldin": "Davies-Bouldin",
    "silhouette": "Silhouette",
}

_STAGE_TITLES = {"search": "estimate from the sample", "lloyd": "pass over all rows"}


@render_as_url
def draw_convergence(history: list[dict[str, Any]]) -> Figure:
    figure, steps = create_figure(3), list(enumerate(history, 1))
    gains = [
        (step, entry["gain"] / entry["inertia"]) for step, entry in steps if entry.get("gain") and entry["inertia"]
    ]
    left, *others = figure.subplots(1, 2 if len(gains) > 1 else 1, squeeze=False)[0]
    for stage, entries in groupby(steps, lambda step: step[1]["stage"]):
        style = {"color": MUTED, "linestyle": "--", "markerfacecolor": "white"} if stage == "search" else {}
        x, y = zip(*((step, entry["inertia"]) for step, entry in entries), strict=True)
        left.plot(x, y, marker="o", label=format_label(_STAGE_TITLES.get(stage, stage)), **{"color": ACCENT} | style)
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
        use_integer_ticks(axes.xaxis)
    return figure


@render_as_url
def draw_sizes(sizes: np.ndarray) -> Figure:
    axes = (figure := create_figure(2.8)).subplots()
    if len(sizes) <= LABELED_CLUSTER_LIMIT:
        axes.bar(range(len(sizes)), sizes, color=get_cluster_colors(len(sizes)))
        axes.set(xlabel="cluster", xticks=range(len(sizes)), xlim=(-1, len(sizes)))
    else:
        axes.stairs(np.sort(sizes)[::-1], fill=True, color=ACCENT)
        axes.set(xlabel="clusters, from the largest to the smallest", xlim=(0, len(sizes)))
    axes.set_ylabel("rows")
    use_integer_ticks(axes.yaxis)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    return figure


@render_as_url
def draw_profiles(scores: np.ndarray, clusters: list[int], feature_names: list[str]) -> Figure:
    axes = (figure := create_figure(2.2 + 0.09 * len(clusters))).subplots()
    image = axes.imshow(scores, "RdBu_r", vmin=-SCORE_LIMIT, vmax=SCORE_LIMIT, aspect="auto", interpolation="nearest")
    figure.colorbar(image, label="standard deviations", extend="both", fraction=0.03, pad=0.015)
    label_positions(axes.xaxis, feature_names.__getitem__, len(feature_names), 60)
    label_positions(axes.yaxis, lambda index: str(clusters[index]), len(clusters), 25)
    axes.tick_params("x", labelrotation=90, labelsize=8)
    axes.set_ylabel("cluster")
    return figure


@render_as_url
def draw_projection(projection: Projection) -> Figure:
    rows, labels, centers, axis_names = projection
    axes, palette = (figure := create_figure(6)).subplots(), get_cluster_colors(len(centers))
    size = np.clip(30_000 / len(rows), 8, 30)
    is_inlier = projection.find_inliers()
    inliers, outliers = rows[is_inlier], rows[~is_inlier]
    axes.scatter(
        inliers[:, 0], inliers[:, 1], s=size, c=palette[labels[is_inlier]], alpha=0.65, linewidths=0, rasterized=True
    )
    axes.set(xlabel=format_label(axis_names[0]), ylabel=format_label(axis_names[1]))
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # Outliers and distant centers must not move the limits.
    border = np.clip(outliers, *np.transpose([axes.get_xlim(), axes.get_ylim()]))
    axes.scatter(border[:, 0], border[:, 1], s=40, c=palette[labels[~is_inlier]], marker="x", clip_on=False)
    if len(centers) <= LABELED_CLUSTER_LIMIT:
        centers = np.where(np.isnan(centers), rows.mean(axis=0), centers)
        axes.scatter(centers[:, 0], centers[:, 1], s=220, c="white", edgecolors=palette.tolist(), linewidths=2)
        for index, (x, y) in enumerate(centers):
            axes.text(x, y, str(index), ha="center", va="center_baseline", fontsize=8, clip_on=True)
    return figure


@render_as_url
def draw_criteria(selection: ClusterCountSelection) -> Figure:
    figure, candidates = create_figure(5.4), selection.candidates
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
        use_integer_ticks(axes.xaxis)
    return figure
