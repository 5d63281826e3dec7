"""Values and summaries as plain text, for the report and the terminal."""

from typing import Any

from daskmeans.io.features import get_vector_column, summarize_features

_JOINERS = "\u200c\u200d"  # Python calls them unprintable, but Persian words and emoji contain them.


def escape_text(text: str) -> str:
    """Replace control characters by their Python escapes."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in _JOINERS else repr(each)[1:-1] for each in text)


def shorten_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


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
    """Return the results of a fit by title. Those that do not apply are None or absent."""
    names = getattr(model, "feature_names_in_", ())
    sizes, used_count = model.cluster_sizes_, int(model.cluster_sizes_.sum())
    shape = {
        "Features": summarize_features(names)[0] if get_vector_column(names) else model.n_features_in_,
        "Clusters": len(sizes),
    }
    if not used_count:
        return shape
    scored_count = getattr(model, "n_labeled_", used_count) or 1  # After partial_fit, the inertia is of one batch.
    return {
        **summarize_rows(used_count + model.n_omitted_, model.n_omitted_, model.n_partly_missing_),
        **shape,
        "Inertia": f"{model.inertia_:.8g} ({model.inertia_ / scored_count:.6g} per row)",
        "Iterations": f"{model.n_iter_} ({model.n_passes_:.3g} passes over the data)",
        "Cluster sizes": f"{sizes.min():,} to {sizes.max():,}",
    }
