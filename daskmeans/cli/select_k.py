"""The ``select-k`` command."""

import math
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from daskmeans.cli.cluster import ClusterOptions
from daskmeans.cli.inputs import InputOptions, SourceArgument, WeightsOption, parse_integer
from daskmeans.cli.outputs import ModelOutputs
from daskmeans.cli.parameters import SharedParameterOptions
from daskmeans.cli.printing import Printer
from daskmeans.cli.summary import describe_model, print_model, warn_of_dominant_feature
from daskmeans.progress import show_progress

if TYPE_CHECKING:
    from daskmeans import ClusterCountSelection


def describe_selection(result: ClusterCountSelection) -> dict[str, Any]:
    """Return JSON values, with None for undefined scores."""
    scores = {
        name: [None if math.isnan(score) else score for score in values.tolist()]
        for name, values in result.scores.items()
    }
    optima = {"criterion": result.criterion, "optima": result.optima, "boundary_optima": result.boundary_optima}
    return {"candidates": result.candidates, "scores": scores} | optima


def run_select_k(
    *,
    source: SourceArgument,
    min_clusters: Annotated[int, Option(min=1, metavar="K", help="The smallest number of clusters.")] = 2,
    max_clusters: Annotated[int, Option(min=1, metavar="K", help="The largest number of clusters.")] = 30,
    step: Annotated[int, Option(min=1, metavar="N", help="The distance between the numbers of clusters.")] = 1,
    criterion: Annotated[
        str, Option(metavar="NAME", help="The score that decides: bic, calinski_harabasz, davies_bouldin, silhouette.")
    ] = "bic",
    silhouette_sample_size: Annotated[int, Option(metavar="N", help="The rows that the silhouette uses.")] = 3000,
    outputs: ModelOutputs,
    selection: InputOptions,
    weights: WeightsOption = None,
    parameters: SharedParameterOptions,
    cluster: ClusterOptions,
    printer: Printer,
) -> None:
    """Score each number of clusters for SOURCE, and recommend one.

    The outputs are those of the recommended model. The metric is euclidean or cosine.
    """
    from daskmeans import KMeans, select_n_clusters

    if min_clusters > max_clusters:
        raise ValueError(f"--min-clusters {min_clusters} exceeds --max-clusters {max_clusters}.")
    keywords, candidates = parameters.get_shared_parameters(), range(min_clusters, max_clusters + 1, step)
    inputs = selection.open_inputs(source, parse_integer(parameters.feature_axis), weights)
    outputs.check(inputs, candidates[-1], {})
    printer.print_fields(inputs.summarize_columns())
    warn_of_dominant_feature(KMeans(**keywords), inputs.source)
    keywords |= {"criterion": criterion, "silhouette_sample_size": silhouette_sample_size}
    with cluster.connect(), show_progress() if parameters.verbose else nullcontext():
        result = select_n_clusters(inputs.source, candidates, sample_weight=inputs.weights, **keywords)
        outputs.write(result.model, inputs, result)
    printer.print_text(str(result))
    print_model(printer, result.model)
    printer.print_fields({name.capitalize(): path for name, path in outputs.paths.items()})
    description = describe_model(result.model) | describe_selection(result)
    printer.print_json(description | inputs.describe() | {"outputs": outputs.paths})
