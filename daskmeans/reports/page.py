"""The values of the report's template, apart from its tables of clusters."""

import math
from typing import Any

import jinja2
import numpy as np

from daskmeans.estimators.job import QueryJob
from daskmeans.estimators.selection import ClusterCountSelection
from daskmeans.estimators.storage import encode_parameters
from daskmeans.io.colors import build_cluster_colors
from daskmeans.io.redaction import redact_urls
from daskmeans.reports import charts, grids
from daskmeans.reports.aggregation import Aggregates
from daskmeans.reports.clusters import describe_centers, describe_exemplars, select_largest_clusters
from daskmeans.reports.dimensions import FeatureLayout, list_dimensions
from daskmeans.reports.figures import LABELED_CLUSTER_LIMIT, get_score_color
from daskmeans.reports.geometry import project_sample
from daskmeans.reports.text import format_parameters, format_value, summarize_model, summarize_rows

TINY_CLUSTER_FRACTION = 0.1  # of the mean size: such a cluster usually holds outliers, and is no group of its own


def _format_output(value: Any) -> str:
    """Format each value of the template. Jinja escapes the result, unless it is the markup of a macro."""
    return value if hasattr(value, "__html__") else redact_urls(format_value(value))


def _describe_summary(job: QueryJob, aggregates: Aggregates) -> dict[str, Any]:
    model, row_count = job.model, job.source.row_count
    data_fields = summarize_rows(row_count, row_count - int(aggregates.sizes.sum()), aggregates.partly_missing_count)
    is_other_data = not np.array_equal(aggregates.sizes, model.cluster_sizes_)
    return {
        "call": f"{type(model).__name__}({format_parameters(encode_parameters(model))})",
        "fit_fields": summarize_model(model),
        "has_fit": model.cluster_sizes_.any(),  # A model from given centers has none.
        "data_fields": data_fields | {"Unweighted inertia": float(aggregates.costs.sum())} if is_other_data else None,
    }


def _describe_sizes(sizes: np.ndarray) -> dict[str, Any]:
    tiny_clusters = np.flatnonzero((sizes > 0) & (sizes < TINY_CLUSTER_FRACTION * sizes.mean()))
    return {
        "median": round(np.median(sizes)),
        "largest_share": sizes.max() / sizes.sum(),
        "imbalance": float(len(sizes) * np.square(sizes / sizes.sum()).sum()),
        "empty_count": int(np.count_nonzero(sizes == 0)),
        "tiny_fraction": TINY_CLUSTER_FRACTION,
        "tiny_clusters": [(str(cluster), int(sizes[cluster])) for cluster in tiny_clusters],
        "image": charts.draw_sizes(sizes),
    }


def _describe_projection(job: QueryJob, aggregates: Aggregates, features: FeatureLayout) -> dict[str, Any]:
    projection = project_sample(aggregates.sample, job.centers, features.get_name)
    return {
        "count": len(projection.rows),
        "total": int(aggregates.sizes.sum()),
        "outlier_count": int(np.count_nonzero(~projection.find_inliers())),
        "has_centers": len(job.centers) <= LABELED_CLUSTER_LIMIT,
        "is_reduced": job.source.feature_count > 2,
        "image": charts.draw_projection(projection),
    }


def _describe_label_map(job: QueryJob, aggregates: Aggregates) -> dict[str, Any] | None:
    if (grid := aggregates.grid) is None or aggregates.label_map is None:
        return None
    dimensions = list_dimensions(job.source.coordinates, job.source.row_shape)
    y, x = (dimensions[axis] for axis in grid.axes)
    return {
        "grid": grid,
        "other_dimensions": [each.name for each in dimensions if each not in (y, x)],
        "has_omitted_cells": aggregates.label_map.min() < 0,
        "image": grids.draw_label_map(aggregates.label_map, len(job.centers), y, x),
    }


def render_page(job: QueryJob, aggregates: Aggregates, selection: ClusterCountSelection | None) -> str:
    """Return the report as HTML."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        finalize=_format_output,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"format_number": format, "score_color": get_score_color}
    environment.tests["nan"] = math.isnan
    features, history = FeatureLayout.from_source(job.source, job.model), job.model.history_
    clusters = select_largest_clusters(aggregates.sizes, LABELED_CLUSTER_LIMIT)
    palette = build_cluster_colors(len(job.centers))
    return environment.get_template("report.html").render(
        source=job.source,
        n_clusters=len(job.centers),
        cluster_colors={cluster: f"#{palette[cluster].tobytes().hex()}" for cluster in clusters},
        summary=_describe_summary(job, aggregates),
        selection=selection,
        criterion_titles=charts.CRITERION_TITLES,
        criteria_image=selection and charts.draw_criteria(selection),
        sizes=_describe_sizes(aggregates.sizes),
        centers=describe_centers(job.centers, aggregates, features, clusters),
        exemplars=describe_exemplars(job.inputs.source, job.centers, aggregates, clusters),
        projection=_describe_projection(job, aggregates, features),
        label_map=_describe_label_map(job, aggregates),
        history=history,
        convergence_image=len(history) > 2 and charts.draw_convergence(history),
    )
