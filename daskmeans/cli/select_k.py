"""The ``select-k`` command."""

import math
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from daskmeans.cli.inputs import InputOptions, SourceArgument, WeightsOption
from daskmeans.cli.outputs import ModelOutputs
from daskmeans.cli.parameters import SharedParameterOptions
from daskmeans.cli.printing import Printer, report_progress
from daskmeans.cli.scheduling import ClusterOptions
from daskmeans.cli.summary import print_results, summarize_columns

if TYPE_CHECKING:
    from daskmeans import ClusterCountSelection


def describe_selection(result: ClusterCountSelection) -> dict[str, Any]:
    """Return JSON values, with None for undefined scores."""
    scores = {
        name: [None if math.isnan(score) else score for score in values.tolist()]
        for name, values in result.scores.items()
    }
    optima = {"criterion": result.criterion, "optima": result.optima, "boundary_optima": result.boundary_optima}
    consensus = {"has_consensus": result.has_consensus, "supporting_criteria": result.supporting_criteria}
    return {"candidates": result.candidates, "scores": scores} | optima | consensus


def run_select_k(
    *,
    source: SourceArgument,
    min_clusters: Annotated[int, Option(min=1, metavar="K", help="The smallest number of clusters.")] = 2,
    max_clusters: Annotated[int, Option(min=1, metavar="K", help="The largest number of clusters.")] = 30,
    step: Annotated[int, Option(min=1, metavar="N", help="The distance between the numbers of clusters.")] = 1,
    criterion: Annotated[
        str,
        Option(metavar="NAME", help="consensus, or one score: bic, calinski_harabasz, davies_bouldin, silhouette."),
    ] = "consensus",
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
    from daskmeans.estimators.inputs import open_training_inputs

    if min_clusters > max_clusters:
        raise ValueError(f"--min-clusters {min_clusters} exceeds --max-clusters {max_clusters}.")
    keywords = parameters.get_parameters() | selection.get_parameters()
    candidates = range(min_clusters, max_clusters + 1, step)
    inputs = open_training_inputs(KMeans(**keywords), source, weights, selection.identifiers)
    writer = outputs.open_writer(inputs, min(candidates[-1], inputs.source.row_count), selection.identifiers)
    printer.print_fields(summarize_columns(inputs.source))
    keywords |= {"criterion": criterion, "silhouette_sample_size": silhouette_sample_size}
    with cluster.connect(), report_progress(parameters.verbose):
        result = select_n_clusters(inputs, candidates, **keywords)
        outputs.write(writer, result.model, result)
    printer.print_text(str(result))
    print_results(printer, result.model, inputs.source, outputs.paths, describe_selection(result))
