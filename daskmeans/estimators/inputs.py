"""Opening of a call's rows and weights under a model's parameters. Python and the command line share these rules."""

import logging
from collections.abc import Sequence
from contextlib import ContextDecorator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from daskmeans.estimators.center_cache import get_feature_count
from daskmeans.estimators.parameters import check_query_parameters
from daskmeans.execution.environment import explain_shutdown_errors
from daskmeans.io.features import group_features
from daskmeans.io.location import parse_location
from daskmeans.io.opening import open_column, open_source, open_weights
from daskmeans.io.redaction import redact_errors
from daskmeans.io.source import Source
from daskmeans.points.memory_plan import get_local_limit

logger = logging.getLogger("daskmeans")


class _ErrorClarifier(ContextDecorator):
    """Applies ``redact_errors`` and ``explain_shutdown_errors`` after an error, so that small calls skip their cost."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception):
            with redact_errors(), explain_shutdown_errors():
                raise error


clarify_errors = _ErrorClarifier()


@dataclass(eq=False)
class Inputs:
    """The caller's `X` and `sample_weight`, opened as `source` and `weights`.

    Every method that takes `X` also takes these, so that several steps share one opening.
    """

    X: Any
    sample_weight: Any
    source: Source
    weights: Source | None
    _prepared: Source | None = None

    @property
    def values(self) -> list[Any]:
        """Everything that is read, which no output may replace."""
        return [self.X, self.sample_weight, self.source, self.weights]

    def prepare(self) -> Source:
        """Return the source in a layout whose rows are cheap to read. For some layouts the first call makes a pass."""
        if not self.source.needs_preparation:
            return self.source
        if self._prepared is None:
            self._prepared = self.source.prepare(get_local_limit())
        return self._prepared


@clarify_errors
def open_training_inputs(model: Any, X: Any, sample_weight: Any = None, exclude: Sequence[str] = ()) -> Inputs:
    """Open `X` with the features that the parameters of `model` select, except `exclude`."""
    model.check_parameters()
    if isinstance(X, Inputs):
        return X
    exclude = [*model.exclude, *exclude, *_list_weight_column(sample_weight)]
    columns = None if model.columns is None else list(model.columns)
    source = open_source(X, feature_axis=model.feature_axis, columns=columns, exclude=exclude)
    return _add_weights(X, sample_weight, source)


@clarify_errors
def open_query_inputs(
    model: Any, X: Any, sample_weight: Any = None, exclude: Sequence[str] = (), columns: Any = None
) -> Inputs:
    """Open `X` with the features of the fitted `model`, in its order. `columns` replaces the model's selection."""
    feature_count = get_feature_count(model)
    check_query_parameters(model)
    if isinstance(X, Inputs):
        return X
    names = vars(model).get("feature_names_in_")
    options = {
        "feature_axis": model.feature_axis,
        "exclude": [*(model.exclude if names is None else ()), *exclude, *_list_weight_column(sample_weight)],
        "feature_names": names,
        "feature_coordinates": model.feature_coordinates_,
        "allow_empty": not isinstance(X, np.ndarray),  # scikit-learn refuses an empty array
    }
    if columns is None and model.columns is not None:
        columns = _choose_query_columns(list(model.columns), X, feature_count, options)
    source = open_source(X, columns=columns, **options)
    if source.feature_count != feature_count:
        raise ValueError(
            f"X has {source.feature_count} features, but {type(model).__name__} is expecting {feature_count} features "
            "as input."
        )
    if len(shape := model.feature_shape_) > 1 and len(source.feature_shape) > 1 and source.feature_shape != shape:
        raise ValueError(f"The feature axes of {source.name} have shape {source.feature_shape}; expected {shape}.")
    if source.units and model.feature_units_ and source.units != model.feature_units_:
        raise ValueError(
            f"{source.name} has units={source.units!r}, but the model's centers have units={model.feature_units_!r}."
        )
    return _add_weights(X, sample_weight, source)


def _choose_query_columns(columns: list[Any], X: Any, feature_count: int, options: dict[str, Any]) -> Any:
    """Return the `columns` of the fit, unless the feature names replace them or `X` has only the selected ones."""
    names, are_indices = options["feature_names"], all(str(column).isdecimal() for column in columns)
    if names is not None:
        return None if are_indices or set(columns) <= {name for name, _ in group_features(names)} else columns
    is_subset = are_indices and max(map(int, columns)) >= feature_count
    return None if is_subset and open_source(X, **options).feature_count == feature_count else columns


def _list_weight_column(sample_weight: Any) -> list[str]:
    """Return `sample_weight` in a list if it names a column or sibling array of the input, rather than a source."""
    if not isinstance(sample_weight, str) or "://" in sample_weight or parse_location(sample_weight).format:
        return []
    return [] if "/" in sample_weight and Path(sample_weight).exists() else [sample_weight]


def _add_weights(X: Any, sample_weight: Any, source: Source) -> Inputs:
    weights = None
    if _list_weight_column(sample_weight):
        weights, sample_weight = open_weights(open_column(X, sample_weight, source), source), None
    elif sample_weight is not None:
        weights = open_weights(sample_weight, source)
    for note in source.notes if weights is None else dict.fromkeys(source.notes + weights.notes):
        logger.warning("%s", note)
    return Inputs(X, sample_weight, source, weights)
