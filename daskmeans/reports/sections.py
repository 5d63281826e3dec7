"""The sections of the report."""

from typing import Any

import numpy as np

from daskmeans.assignment.centers import Centers
from daskmeans.estimators.selection import CRITERIA, ClusterCountSelection
from daskmeans.estimators.storage import encode_parameters
from daskmeans.io.labeled import Coordinates, Variable
from daskmeans.io.source import Source
from daskmeans.reports import charts
from daskmeans.reports.geometry import compute_profiles, project_sample
from daskmeans.reports.markup import Markup, build_element, build_fields, build_image, build_section, build_table
from daskmeans.reports.survey import Survey
from daskmeans.reports.text import format_parameters, summarize_model, summarize_rows

TABLE_FEATURE_LIMIT = 12
HEATMAP_FEATURE_LIMIT = 120
DISTINCTIVE_FEATURE_COUNT = 5

_COST_TITLES = {"euclidean": "RMS distance", "cosine": "mean 1 - cos", "kl": "mean divergence"}


def _build_note(text: str) -> Markup:
    return build_element("p", text, class_="note")


def _format_color(color: np.ndarray) -> str:
    return "#" + (255 * color).round().astype(np.uint8).tobytes().hex()


def build_summary(model: Any, source: Source, survey: Survey) -> Markup:
    parts = [build_fields(summarize_model(model)), *map(_build_note, source.notes)]
    if not np.array_equal(survey.sizes, model.cluster_sizes_):
        omitted_count = source.row_count - int(survey.sizes.sum())
        fields = summarize_rows(source.row_count, omitted_count, survey.partly_missing_count)
        parts += [
            _build_note("The fit had other cluster sizes. The sizes and plots of rows below describe these data:"),
            build_fields(fields | {"Unweighted inertia": float(survey.costs.sum())}),
        ]
    return build_section("Summary", f"{type(model).__name__}({format_parameters(encode_parameters(model))})", *parts)


def build_selection(selection: ClusterCountSelection) -> Markup:
    titles, optima = charts.CRITERION_TITLES, selection.optima

    def build_cell(name: str, index: int) -> Any:
        score = "undefined" if np.isnan(value := getattr(selection, name)[index]) else float(value)
        return (
            build_element("td", score, class_="optimum") if selection.candidates[index] == optima.get(name) else score
        )

    rows = (
        [count, *(build_cell(name, index) for name in ("inertia", *CRITERIA))]
        for index, count in enumerate(selection.candidates.tolist())
    )
    table = build_table(["k", "Inertia", *(titles[name] for name in CRITERIA)], rows)
    return build_section(
        "Number of clusters",
        f"{titles[selection.criterion]} recommends k = {selection.n_clusters}, which the dotted lines mark. "
        "The other sections describe that model.",
        *(
            _build_note(f"The optimum of {titles[name]}, k = {optima[name]}, is at the end of the range.")
            for name in selection.boundary_optima
        ),
        build_image(charts.draw_criteria(selection), "Each criterion against the number of clusters"),
        build_element("details", build_element("summary", "All scores"), table),
    )


def build_convergence(history: list[dict[str, Any]]) -> Markup:
    if len(history) < 2:
        return build_section("Convergence", "The fit recorded fewer than two steps, so there is no curve.")
    description = "The inertia at each step of the fit."
    if any(entry["stage"] == "search" for entry in history):
        description += " The search runs on a sample, so its estimates can be below the inertia of all rows."
    return build_section("Convergence", description, build_image(charts.draw_convergence(history), "Inertia by step"))


def build_sizes(sizes: np.ndarray) -> Markup:
    description = (
        f"The median cluster has {np.median(sizes):,.0f} rows, and the largest {sizes.max() / sizes.sum():.1%}"
    )
    empty_count = np.count_nonzero(sizes == 0)
    description += " of all rows." + (f" Clusters without rows: {empty_count:,}." if empty_count else "")
    return build_section("Cluster sizes", description, build_image(charts.draw_sizes(sizes), "Rows per cluster"))


def build_profiles(centers: Centers, survey: Survey, feature_names: list[str]) -> Markup:
    """Tabulate the centers, or for many features draw them and list each one's most distinctive features."""
    clusters, offsets, scores = compute_profiles(survey.sample, centers, survey.sizes, charts.LABELED_CLUSTER_LIMIT)
    description = "Red is above the mean of all centers and blue is below, in standard deviations of the feature."
    if len(clusters) < len(centers):
        description += f" These are the {len(clusters)} largest of {len(centers):,} clusters."
    heatmap = None
    if len(feature_names) <= TABLE_FEATURE_LIMIT:
        header = feature_names
        cells = [
            [
                build_element("td", value, style=f"background:{_format_color(color)}")
                for value, color in zip(center, colors, strict=True)
            ]
            for center, colors in zip(centers.values[clusters].tolist(), charts.get_score_colors(scores), strict=True)
        ]
    else:
        features = np.sort(np.argsort(-(offsets**2).sum(axis=0), kind="stable")[:HEATMAP_FEATURE_LIMIT])
        if len(features) < len(feature_names):
            description += f" The plot has the {len(features)} of {len(feature_names):,} features that differ most."
        svg = charts.draw_profiles(scores[:, features], clusters, [feature_names[index] for index in features])
        header, heatmap = ["features farthest from the mean"], build_image(svg, "Centers by feature")
        cells = [[build_element("td", _list_extremes(row, feature_names), class_="text")] for row in offsets]
    palette = charts.get_cluster_colors(len(centers))
    rows = (
        [
            build_element(
                "td", cluster, class_="cluster", style=f"border-left-color:{_format_color(palette[cluster])}"
            ),
            *_describe_cluster(survey, cluster, centers.metric.name),
            *row,
        ]
        for cluster, row in zip(clusters.tolist(), cells, strict=True)
    )
    cost_title = _COST_TITLES[centers.metric.name] + ("" if centers.metric.scale is None else " (standardized)")
    table = build_table(["cluster", "rows", "share", cost_title, *header], rows)
    return build_section("Center profiles", description, heatmap, table)


def _describe_cluster(survey: Survey, cluster: int, metric: str) -> list[Any]:
    size = int(survey.sizes[cluster])
    spread = f"{(survey.costs[cluster] / size) ** (0.5 if metric == 'euclidean' else 1):.4g}" if size else ""
    return [size, f"{size / survey.sizes.sum():.1%}", spread]


def _list_extremes(offsets: np.ndarray, feature_names: list[str]) -> str:
    indices = np.argsort(-np.abs(offsets), kind="stable")[:DISTINCTIVE_FEATURE_COUNT]
    return ", ".join(f"{feature_names[i]} {'↑' if offsets[i] > 0 else '↓'}" for i in indices if offsets[i])


def build_projection(centers: Centers, survey: Survey, feature_names: list[str]) -> Markup:
    projection = project_sample(survey.sample, centers, feature_names)
    count, total = len(projection.rows), survey.sizes.sum()
    description = f"A uniform sample of {count:,} of the {total:,} rows" if count < total else f"All {count:,} rows"
    description += ", colored by cluster."
    if len(centers) <= charts.LABELED_CLUSTER_LIMIT:
        description += " Circles mark the centers that are within its range."
    if len(feature_names) > 2:
        description += " Clusters that overlap in this plane can be separate in other directions."
    return build_section("Projection", description, build_image(charts.draw_projection(projection), "Rows in a plane"))


def build_label_map(source: Source, survey: Survey) -> Markup | None:
    if (grid := survey.grid) is None or survey.label_map is None:
        return None
    coordinates = source.coordinates or Coordinates.from_variables(
        [f"axis {axis}" for axis in range(len(source.row_shape))], {}
    )
    names = [coordinates.dimensions[axis] for axis in grid.axes]
    variables = []
    for name, length, stride, direction in zip(names, grid.lengths, grid.strides, ("down", "up"), strict=True):
        variable = coordinates.variables.get(name)
        if variable is None or variable.dimensions != (name,) or variable.values.dtype.kind not in "iuf":
            variables.append(Variable((name,), np.arange(0, length, stride), {"positive": direction}))
        else:
            variables.append(variable._replace(values=variable.values[::stride]))
    description = f"The labels of {grid.lengths[0]:,} by {grid.lengths[1]:,} cells"
    if others := [name for axis, name in enumerate(coordinates.dimensions) if axis not in grid.axes]:
        description += f", at index 0 of {' and '.join(others)}"
    if grid.strides != (1, 1):
        description += f", in steps of {grid.strides[0]} and {grid.strides[1]}"
    description += ". Omitted cells are white." if survey.label_map.min() < 0 else "."
    svg = charts.draw_label_map(
        survey.label_map, len(survey.sizes), names, variables, grid.lengths[0] / grid.lengths[1]
    )
    return build_section("Label map", description, build_image(svg, "The cluster of each cell"))
