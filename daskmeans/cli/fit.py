"""The ``fit`` command."""

from contextlib import nullcontext
from typing import Annotated

from typer import Option

from daskmeans.cli.cluster import ClusterOptions
from daskmeans.cli.inputs import InputOptions, SourceArgument, WeightsOption, parse_integer
from daskmeans.cli.outputs import ModelOutputs
from daskmeans.cli.parameters import ParameterOptions
from daskmeans.cli.printing import Printer
from daskmeans.cli.summary import describe_model, print_model, warn_of_dominant_feature
from daskmeans.progress import show_progress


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
    from daskmeans.io.writing import check_file

    inputs = selection.open_inputs(source, parse_integer(parameters.feature_axis), weights)
    outputs.check(inputs, n_clusters, {"checkpoint": parameters.checkpoint} if parameters.checkpoint else {})
    if parameters.checkpoint:
        check_file(parameters.checkpoint, overwrite=True, inputs=inputs.arrays)
    model = KMeans(n_clusters, **parameters.get_parameters(inputs.source))
    printer.print_fields(inputs.summarize_columns())
    warn_of_dominant_feature(model, inputs.source)
    with cluster.connect(), show_progress() if parameters.verbose else nullcontext():
        model.fit(inputs.source, sample_weight=inputs.weights)
        outputs.write(model, inputs)
    print_model(printer, model)
    printer.print_fields({name.capitalize(): path for name, path in outputs.paths.items()})
    printer.print_json(describe_model(model) | inputs.describe() | {"outputs": outputs.paths})
