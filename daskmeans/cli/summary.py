"""Descriptions of a source and of a fitted model, for people and as JSON."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from daskmeans.cli.printing import Printer
from daskmeans.reports.text import summarize_model

if TYPE_CHECKING:
    from daskmeans.io.source import Source

PRINTED_CLUSTER_LIMIT = 50
PRINTED_FEATURE_LIMIT = 20
LISTED_NAME_LIMIT = 30


def _join_names(names: list[str]) -> str:
    remainder = len(names) - LISTED_NAME_LIMIT
    return ", ".join(names[:LISTED_NAME_LIMIT]) + (f" and {remainder:,} more" if remainder > 0 else "")


def list_columns(feature_names: Any) -> list[str] | None:
    """Return the names of the columns that supply the features. A vector column is one entry."""
    from daskmeans.io.features import group_features

    return None if feature_names is None else [name for name, _ in group_features(list(feature_names))]


def summarize_columns(source: Source) -> dict[str, str]:
    from daskmeans.io.features import summarize_features

    return {
        "Columns used": _join_names(summarize_features(source.feature_names or ())),
        "Columns skipped": _join_names([f"{name} ({reason})" for name, reason in source.skipped_columns.items()]),
    }


def describe_model(model: Any) -> dict[str, Any]:
    used_count = int(model.cluster_sizes_.sum())
    labeled_count = getattr(model, "n_labeled_", used_count)
    return {
        "n_clusters": len(model.cluster_centers_),
        "n_features": model.n_features_in_,
        "n_samples": used_count + model.n_omitted_,
        "n_omitted": model.n_omitted_,
        "n_partly_missing": model.n_partly_missing_,
        "inertia": model.inertia_,
        "distortion": model.inertia_ / labeled_count if labeled_count else None,
        "n_iter": model.n_iter_,
        "n_passes": model.n_passes_,
        "cluster_sizes": model.cluster_sizes_,
        "columns": list_columns(getattr(model, "feature_names_in_", None)),
    }


def print_model(printer: Printer, model: Any) -> None:
    printer.print_fields(summarize_model(model))
    names = list(getattr(model, "feature_names_in_", ()))
    if names and list_columns(names) == names:
        centers = model.cluster_centers_[:PRINTED_CLUSTER_LIMIT, :PRINTED_FEATURE_LIMIT]
        part = f"first {len(centers)} clusters and {centers.shape[1]} features"
        printer.print_fields({"Centers": None if centers.shape == model.cluster_centers_.shape else part})
        printer.print_table(
            ["cluster", "rows", *names[:PRINTED_FEATURE_LIMIT]],
            ([index, int(model.cluster_sizes_[index]), *center] for index, center in enumerate(centers.tolist())),
        )


def print_outputs(printer: Printer, description: Mapping[str, Any], source: Source, paths: Mapping[str, str]) -> None:
    """Print the `paths` that a command wrote, and its JSON object, which starts with `description`."""
    printer.print_fields({name.capitalize(): path for name, path in paths.items()})
    findings = {"skipped_columns": source.skipped_columns, "notes": source.notes}
    printer.print_json({**description, **findings, "outputs": paths})


def print_results(
    printer: Printer, model: Any, source: Source, paths: Mapping[str, str], details: Mapping[str, Any] | None = None
) -> None:
    """Print the results of a command that computed centers. `details` are further keys of its JSON object."""
    print_model(printer, model)
    print_outputs(printer, describe_model(model) | dict(details or {}), source, paths)
