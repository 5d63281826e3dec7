"""The ``predict`` command."""

from typer import BadParameter

from daskmeans.cli.inputs import ModelArgument, QueryOptions, SourceArgument
from daskmeans.cli.outputs import RowOutputs
from daskmeans.cli.parameters import RandomStateOption, VerboseOption
from daskmeans.cli.printing import Printer, report_progress
from daskmeans.cli.scheduling import ClusterOptions
from daskmeans.cli.summary import print_outputs, summarize_columns
from daskmeans.reports.text import summarize_rows


def run_predict(
    *,
    model_path: ModelArgument,
    source: SourceArgument,
    outputs: RowOutputs,
    selection: QueryOptions,
    random_state: RandomStateOption = None,
    verbose: VerboseOption = True,
    cluster: ClusterOptions,
    printer: Printer,
) -> None:
    """Assign each row of SOURCE to the nearest center of MODEL.

    The columns, feature axis and NaN policy are those of the model unless a flag sets them.
    """
    if not outputs.paths:
        raise BadParameter("Missing option '--labels', '--exemplars' or '--sample'.")

    from daskmeans import KMeans

    model = KMeans.load(model_path).set_params(verbose=verbose)
    inputs = selection.open_inputs(model, source)
    writer = outputs.open_writer(inputs, len(model.cluster_centers_), selection.identifiers, {"MODEL": model_path})
    with cluster.connect(), report_progress(verbose):
        counts = writer.write(model, random_state=random_state)
    printer.print_fields(summarize_columns(inputs.source) | summarize_rows(inputs.source.row_count, *counts))
    description = {"n_samples": inputs.source.row_count}
    if outputs.labels is not None:
        description |= dict(zip(("n_omitted", "n_partly_missing"), counts, strict=True))
    print_outputs(printer, description, inputs.source, outputs.paths)
