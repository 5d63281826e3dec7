"""The ``fit`` command."""

from typing import Annotated

from typer import Option

from daskmeans.cli.inputs import InputOptions, SourceArgument, WeightsOption
from daskmeans.cli.outputs import ModelOutputs
from daskmeans.cli.parameters import ParameterOptions
from daskmeans.cli.printing import Printer, report_progress
from daskmeans.cli.scheduling import ClusterOptions
from daskmeans.cli.summary import print_results, summarize_columns


def run_fit(
    *,
    source: SourceArgument,
    n_clusters: Annotated[int, Option("-k", "--n-clusters", min=1, metavar="K", help="Number of clusters.")],
    outputs: ModelOutputs,
    selection: InputOptions,
    weights: WeightsOption = None,
    parameters: ParameterOptions,
    cluster: ClusterOptions,
    printer: Printer,
) -> None:
    """Cluster the rows of SOURCE."""
    from daskmeans import KMeans
    from daskmeans.estimators.inputs import open_training_inputs

    model = KMeans(n_clusters, **parameters.get_parameters(), **selection.get_parameters())
    inputs = open_training_inputs(model, source, weights, selection.identifiers)
    checkpoint = {"--checkpoint": parameters.checkpoint} if parameters.checkpoint else {}
    writer = outputs.open_writer(inputs, n_clusters, selection.identifiers, checkpoint)
    printer.print_fields(summarize_columns(inputs.source))
    with cluster.connect(), report_progress(parameters.verbose):
        outputs.write(writer, model.fit(inputs))
    print_results(printer, model, inputs.source, outputs.paths)
