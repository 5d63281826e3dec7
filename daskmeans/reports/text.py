"""Values and summaries as plain text, for the report and the terminal."""

from typing import Any


def escape_text(text: str) -> str:
    """Replace control characters by their Python escapes."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.6g}" if isinstance(value, float) else escape_text(str(value))


def format_parameters(parameters: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in parameters.items())


def summarize_rows(row_count: int, omitted_count: int, partly_missing_count: int) -> dict[str, Any]:
    omitted = f"{omitted_count:,} with label -1, of which {partly_missing_count:,} are only partly missing"
    return {"Rows": row_count, "Omitted rows": omitted if omitted_count else None}


def summarize_model(model: Any) -> dict[str, Any]:
    """Return the results of a fit by title. Those that do not apply are None."""
    sizes, used_count = model.cluster_sizes_, int(model.cluster_sizes_.sum())
    return summarize_rows(used_count + model.n_omitted_, model.n_omitted_, model.n_partly_missing_) | {
        "Features": model.n_features_in_,
        "Clusters": len(sizes),
        "Inertia": f"{model.inertia_:.8g} ({model.inertia_ / used_count:.6g} per row)",
        "Iterations": f"{model.n_iter_} ({model.n_passes_:.3g} passes over the data)",
        "Cluster sizes": f"{sizes.min():,} to {sizes.max():,}",
    }
