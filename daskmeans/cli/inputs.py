"""The flags that select rows and columns from a source."""

import csv
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

SourceArgument = Annotated[
    str,
    Argument(metavar="SOURCE", help="A file, store, URL or quoted glob, then an array name: 'part-*.h5/embeddings'."),
]
ModelArgument = Annotated[str, Argument(metavar="MODEL", help="A model file from fit --model.")]
WeightsOption = Annotated[
    str | None, Option(metavar="NAME|SOURCE", help="Row weights: a column or dataset of SOURCE, or another source.")
]


def parse_integer(text: str | None) -> int | str | None:
    """Return `text` as an integer if it is one."""
    return int(text) if text and text.removeprefix("-").isdecimal() else text


def parse_names(values: list[str] | None) -> list[str]:
    """Return the names in the occurrences of a flag, each of which is one line of CSV."""
    return [name for row in csv.reader(values or (), skipinitialspace=True) for name in row]


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    columns: Annotated[
        list[str] | None,
        Option(metavar="A,B,...", help="Feature columns or variables, or indices if they have no names."),
    ] = None
    exclude: Annotated[
        list[str] | None, Option(metavar="A,B,...", help="Columns or variables that are not features.")
    ] = None
    id_column: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A column or dataset to copy beside the labels. It is not a feature."),
    ] = None
    feature_axis: Annotated[
        str | None,
        Option(metavar="AXIS,...", help="Index or dimension name of the feature axis of an N-D source, or several."),
    ] = None

    @property
    def identifiers(self) -> list[str]:
        return self.id_column or []

    def get_parameters(self) -> dict[str, Any]:
        """Return the estimator parameters of these flags."""
        axes = tuple(map(parse_integer, parse_names([self.feature_axis] if self.feature_axis else None)))
        return {
            "columns": parse_names(self.columns) if self.columns else None,
            "exclude": tuple(parse_names(self.exclude)),
            "feature_axis": axes if len(axes) > 1 else next(iter(axes), None),
        }


@dataclass(frozen=True, kw_only=True)
class QueryOptions(InputOptions):
    """The flags of a command on a saved model, whose parameters are their defaults."""

    nan_policy: Annotated[str | None, Option(metavar="NAME", help="For rows with undeclared NaN: raise or omit.")] = (
        None
    )

    def open_inputs(self, model: Any, path: str, weights: str | None = None) -> Any:
        """Give `model` the parameters that flags set, and open `path` for it."""
        from daskmeans.estimators.inputs import open_query_inputs

        parameters = self.get_parameters()
        overrides = {"feature_axis": parameters["feature_axis"], "nan_policy": self.nan_policy}
        model.set_params(**{name: value for name, value in overrides.items() if value is not None})
        exclude = [*parameters["exclude"], *self.identifiers]
        return open_query_inputs(model, path, weights, exclude, parameters["columns"])
