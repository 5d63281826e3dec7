"""The ``update`` command."""

from contextlib import nullcontext
from dataclasses import replace

from daskmeans.cli.inputs import ModelArgument, QueryOptions, SourceArgument, WeightsOption
from daskmeans.cli.outputs import ModelOutputs
from daskmeans.cli.parameters import VerboseOption
from daskmeans.cli.printing import Printer, report_progress
from daskmeans.cli.scheduling import ClusterOptions
from daskmeans.cli.summary import print_results, summarize_columns


def run_update(
    *,
    model_path: ModelArgument,
    source: SourceArgument,
    outputs: ModelOutputs,
    selection: QueryOptions,
    weights: WeightsOption = None,
    verbose: VerboseOption = True,
    cluster: ClusterOptions,
    printer: Printer,
) -> None:
    """Move the centers of MODEL to the running means that include the rows of SOURCE.

    MODEL is replaced, after every other output, unless --model names another file.
    """
    from daskmeans import KMeans
    from daskmeans.io.destination import Destination
    from daskmeans.io.locking import lock_destination

    # Without the lock, the later of two concurrent updates would discard the rows of the other.
    destination = Destination.from_path(model_path, overwrite=True)
    with lock_destination(destination, "update") if outputs.model is None else nullcontext():
        model = KMeans.load(model_path)
        if not isinstance(model, KMeans):
            raise TypeError(f"update needs a KMeans model; {model_path} holds an {type(model).__name__}.")
        saved_parameters = model.get_params(deep=False)
        inputs = selection.open_inputs(model.set_params(verbose=verbose), source, weights)
        in_place = {"MODEL": model_path} if outputs.model is None else {}
        writer = outputs.open_writer(inputs, model.n_clusters, selection.identifiers, in_place)
        printer.print_fields(summarize_columns(inputs.source))
        with cluster.connect(), report_progress(verbose):
            outputs.write(writer, model.partial_fit(inputs))
        if in_place:
            model.set_params(**saved_parameters).save(model_path)
    print_results(printer, model, inputs.source, replace(outputs, model=outputs.model or model_path).paths)
