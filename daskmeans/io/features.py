"""Feature names: their form for a vector column, and the matching of a source's names with a model's."""

from collections.abc import Sequence
from itertools import groupby

# More names than this make a message unreadable.
_LISTED_NAME_COUNT = 20

type FeatureNames = Sequence[str] | None


def list_vector_features(column: str, length: int) -> tuple[str, ...]:
    """Return the feature names of a vector column: ``column[0]``, ``column[1]`` and so on."""
    return tuple(f"{column}[{index}]" for index in range(length))


def get_vector_column(feature_names: Sequence[str] | None) -> str | None:
    """Return the name of the vector column whose elements are all of `feature_names`, or None."""
    if feature_names is None or not len(feature_names) or not feature_names[0].endswith("[0]"):
        return None
    column = feature_names[0].removesuffix("[0]")
    return column if tuple(feature_names) == list_vector_features(column, len(feature_names)) else None


def group_features(feature_names: Sequence[str]) -> list[tuple[str, int | None]]:
    """Return the columns that supply `feature_names`: each name, with its length if it is a vector column."""
    columns: list[tuple[str, int | None]] = []
    for _, group in groupby(feature_names, lambda name: name.rpartition("[")[0]):
        names = list(group)
        vector_column = get_vector_column(names)
        columns += [(name, None) for name in names] if vector_column is None else [(vector_column, len(names))]
    return columns


def summarize_features(feature_names: Sequence[str]) -> list[str]:
    """Return `feature_names` for display, with one entry for a vector column."""
    return [name if length is None else f"{name} ({length:,} values)" for name, length in group_features(feature_names)]


def match_features(source_name: str, names: Sequence[str] | None, expected: Sequence[str] | None) -> list[int] | None:
    """Return the index in `names` of each name of `expected`, or None if the features correspond by position.

    They do if either side has no names, and if both are one vector column, whatever its name.
    """
    if names is None or expected is None or tuple(names) == tuple(expected):
        return None
    if get_vector_column(names) is not None and get_vector_column(expected) is not None:
        return None
    indices = {name: index for index, name in enumerate(names)}
    if missing := [name for name in expected if name not in indices]:
        raise ValueError(describe_missing_features(source_name, missing, summarize_features(names)))
    if len(indices) < len(names) or len(set(expected)) < len(expected):
        raise ValueError(f"The features of {source_name} cannot be matched by name, because several have one name.")
    return [indices[name] for name in expected]


def describe_missing_features(source_name: str, missing: Sequence[str], available: Sequence[str]) -> str:
    return (
        f"{source_name} lacks features that the centers have: {format_names(summarize_features(missing))}. "
        f"Its columns are {format_names(available)}."
    )


def format_names(names: Sequence[str], limit: int = _LISTED_NAME_COUNT) -> str:
    remainder = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + remainder
