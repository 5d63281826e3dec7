"""The ``predict`` command."""

from contextlib import nullcontext
from typing import Annotated

from typer import Argument, Option

from daskmeans.cli.cluster import ClusterOptions
from daskmeans.cli.inputs import FeatureAxisOption, InputOptions, SourceArgument, parse_integer
from daskmeans.cli.outputs import LabelOutputs
from daskmeans.cli.parameters import VerboseOption
from daskmeans.cli.printing import Printer
from daskmeans.cli.summary import get_feature_names
from daskmeans.progress import show_progress
from daskmeans.reports.text import summarize_rows


def run_predict(
    *,
    model_path: Annotated[str, Argument(metavar="MODEL", help="A model file from fit --model.")],
    source: SourceArgument,
    outputs: LabelOutputs,
    selection: InputOptions,
    feature_axis: FeatureAxisOption = None,
    nan_policy: Annotated[
        str | None, Option(metavar="NAME", help="For rows with undeclared NaN: raise or omit.")
    ] = None,
    verbose: VerboseOption = True,
    cluster: ClusterOptions,
    printer: Printer,
) -> None:
    """Assign each row of SOURCE to the nearest center of MODEL.

    The columns, feature axis and NaN policy are those of the model unless a flag sets them.
    """
    from daskmeans import KMeans

    model = KMeans.load(model_path)
    overrides = {"feature_axis": parse_integer(feature_axis), "nan_policy": nan_policy}
    model.set_params(**{name: value for name, value in overrides.items() if value is not None})
    inputs = selection.open_inputs(source, model.feature_axis, feature_names=get_feature_names(model))
    outputs.check_labels(inputs)
    with cluster.connect(), show_progress() if verbose else nullcontext():
        omitted_count, partly_missing_count = outputs.write_labels(model, inputs)
    rows = summarize_rows(inputs.source.row_count, omitted_count, partly_missing_count)
    printer.print_fields(inputs.summarize_columns() | rows | {"Labels": outputs.labels})
    counts = {"n_samples": rows["Rows"], "n_omitted": omitted_count, "n_partly_missing": partly_missing_count}
    printer.print_json(counts | inputs.describe() | {"outputs": {"labels": outputs.labels}})
