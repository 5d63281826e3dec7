"""Descriptions of a fitted model, for people and as JSON."""

import logging
from typing import TYPE_CHECKING, Any

from daskmeans.cli.printing import Printer
from daskmeans.reports.text import summarize_model

if TYPE_CHECKING:
    from daskmeans.io.source import Source

# One feature with this share of the variance decides the clusters almost alone.
DOMINANT_SHARE = 0.9
PRINTED_CLUSTER_LIMIT = 50
PRINTED_FEATURE_LIMIT = 20

logger = logging.getLogger("daskmeans")


def get_feature_names(model: Any) -> list[str] | None:
    names = getattr(model, "feature_names_in_", None)
    return None if names is None else list(names)


def describe_model(model: Any) -> dict[str, Any]:
    used_count = int(model.cluster_sizes_.sum())
    return {
        "n_clusters": len(model.cluster_centers_),
        "n_features": model.n_features_in_,
        "n_samples": used_count + model.n_omitted_,
        "n_omitted": model.n_omitted_,
        "n_partly_missing": model.n_partly_missing_,
        "inertia": model.inertia_,
        "distortion": model.inertia_ / used_count,
        "n_iter": model.n_iter_,
        "n_passes": model.n_passes_,
        "cluster_sizes": model.cluster_sizes_,
        "columns": get_feature_names(model),
    }


def print_model(printer: Printer, model: Any) -> None:
    printer.print_fields(summarize_model(model))
    if (names := get_feature_names(model)) is not None:
        centers = model.cluster_centers_[:PRINTED_CLUSTER_LIMIT, :PRINTED_FEATURE_LIMIT]
        part = f"first {len(centers)} clusters and {centers.shape[1]} features"
        printer.print_fields({"Centers": None if centers.shape == model.cluster_centers_.shape else part})
        printer.print_table(
            ["cluster", "rows", *names[:PRINTED_FEATURE_LIMIT]],
            ([index, int(model.cluster_sizes_[index]), *center] for index, center in enumerate(centers.tolist())),
        )


def warn_of_dominant_feature(model: Any, source: Source) -> None:
    """Warn, from a sample of rows, if one named feature would decide the clusters of `model`."""
    from daskmeans.algorithms.moments import estimate_variances
    from daskmeans.assignment.metrics import Euclidean
    from daskmeans.points.factory import open_points

    names = source.feature_names or ()
    if len(names) < 2 or source.is_sparse or model.standardize or model.metric != "euclidean":
        return
    with open_points(source, None, Euclidean(), 1, omits_nan=True, is_reused=False) as points:
        variances = estimate_variances(points)
    if variances.max() > DOMINANT_SHARE * variances.sum():
        logger.warning(
            "Column %r holds about %.0f%% of the variance, so the other columns hardly affect the clusters. "
            "Pass --standardize to weight all columns equally, or leave it out with --columns.",
            names[variances.argmax()],
            100 * variances.max() / variances.sum(),
        )
