"""The flags that select rows and columns from a source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from daskmeans.cli.printing import format_names

if TYPE_CHECKING:
    from daskmeans.io.source import Source

SourceArgument = Annotated[
    str,
    Argument(metavar="SOURCE", help="A file, store, URL or quoted glob, then an array name: 'part-*.h5/embeddings'."),
]
WeightsOption = Annotated[
    str | None, Option(metavar="NAME|SOURCE", help="Row weights: a column or dataset of SOURCE, or another source.")
]
FeatureAxisOption = Annotated[
    str | None, Option(metavar="AXIS", help="Index or dimension name of the feature axis of an N-D source.")
]


def parse_integer(text: str | None) -> int | str | None:
    """Return `text` as an integer if it is one."""
    return int(text) if text and text.removeprefix("-").isdecimal() else text


class Inputs(NamedTuple):
    source: Source
    weights: Source | None
    identifiers: tuple[str, Any] | None

    @property
    def arrays(self) -> list[Any]:
        """Everything that the command reads, which no output may replace."""
        return [self.source, self.weights, self.identifiers and self.identifiers[1]]

    def describe(self) -> dict[str, Any]:
        return {"skipped_columns": self.source.skipped_columns, "notes": self.source.notes}

    def summarize_columns(self) -> dict[str, Any]:
        return {
            "Columns used": format_names(self.source.feature_names or ()),
            "Columns skipped": format_names([f"{name} ({why})" for name, why in self.source.skipped_columns.items()]),
        }


def open_named_features(path: str, names: Sequence[str] | None, **options: Any) -> Source:
    """Open the columns `names` of `path` in that order, or all its features if it does not name them."""
    from daskmeans.io.opening import open_source

    if names is None:
        return open_source(path, **options)
    try:
        return open_source(path, columns=list(names), **options)
    except ValueError as error:
        source = open_source(path, **options)
        if source.feature_names not in (None, tuple(names)):
            raise ValueError(f"The source lacks features that the centers have. {error}") from error
        return source


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    columns: Annotated[
        str | None, Option(metavar="A,B,...", help="Feature columns or variables, or indices if they have no names.")
    ] = None
    id_column: Annotated[
        str | None, Option(metavar="NAME", help="A column or dataset to copy beside the labels. It is not a feature.")
    ] = None

    def open_inputs(
        self,
        path: str,
        feature_axis: int | str | None,
        weights: str | None = None,
        feature_names: Sequence[str] | None = None,
    ) -> Inputs:
        """Open `path` with the features of ``--columns``, or else `feature_names`, or else all but identifiers."""
        from daskmeans.io.inspection import drop_identifier_columns
        from daskmeans.io.location import parse_location
        from daskmeans.io.opening import open_column, open_source, open_weights

        weight_column = weights if weights and parse_location(weights).format is None else None
        exclude = [name for name in (self.id_column, weight_column) if name]
        options: dict[str, Any] = {"feature_axis": feature_axis, "exclude": exclude}
        if self.columns is not None:
            source = self._open_columns(path, options)
        elif feature_names is not None:
            source = open_named_features(path, feature_names, **options)
        else:
            source = drop_identifier_columns(open_source(path, **options))
        weight_values = open_column(path, weight_column, source) if weight_column else weights
        return Inputs(
            source,
            None if weight_values is None else open_weights(weight_values, source),
            (self.id_column, open_column(path, self.id_column, source, is_verbatim=True)) if self.id_column else None,
        )

    def _open_columns(self, path: str, options: dict[str, Any]) -> Source:
        import csv

        from daskmeans.io.opening import open_source

        names = next(csv.reader([self.columns or ""], skipinitialspace=True))
        try:
            return open_source(path, columns=names, **options)
        except ValueError:
            if not names or not all(map(str.isdecimal, names)):
                raise
        return open_source(path, columns=list(map(int, names)), **options)
