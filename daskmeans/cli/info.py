"""The ``info`` command."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from daskmeans.cli.inputs import InputOptions
from daskmeans.cli.printing import Printer
from daskmeans.cli.scheduling import ClusterOptions
from daskmeans.cli.summary import describe_model, list_columns, print_model, summarize_columns
from daskmeans.reports.text import format_parameters

if TYPE_CHECKING:
    from daskmeans.algorithms.fitting import FitPlan
    from daskmeans.points.memory_plan import MemoryPlan


def run_info(
    *,
    path: Annotated[str, Argument(metavar="SOURCE_OR_MODEL", help="A source as for fit, or a model file.")],
    n_clusters: Annotated[
        int | None, Option("-k", "--n-clusters", min=1, metavar="K", help="Show the passes and memory for K clusters.")
    ] = None,
    selection: InputOptions,
    cluster: ClusterOptions,
    printer: Printer,
) -> None:
    """Describe a source and the passes and memory that a fit needs, or a model."""
    if is_model_file(path):
        printer.print_json(report_model(printer, path))
        return

    from daskmeans.io.arrays.axes import FeatureAxisError
    from daskmeans.io.inspection import describe_source
    from daskmeans.io.opening import open_source

    parameters = selection.get_parameters()
    parameters["exclude"] += tuple(selection.identifiers)
    try:
        source = open_source(path, **parameters)
    except FeatureAxisError as error:
        if n_clusters is not None or error.description is None:
            raise
        report_source(printer, error.description)
        printer.print_json(error.description)
        return
    description = describe_source(source) | {"columns": list_columns(source.feature_names)}
    report_source(printer, description, summarize_columns(source))
    if n_clusters is not None:
        from daskmeans.estimators.planning import plan_default_fit

        with cluster.connect() as client:
            fit_plan, memory_plan = plan_default_fit(source, n_clusters, client)
        description |= report_passes(printer, fit_plan) | {"memory_plan": report_plan(printer, memory_plan)}
    printer.print_json(description)


def format_size(byte_count: float) -> str:
    from dask.utils import format_bytes

    return format_bytes(int(byte_count))


def is_model_file(path: str) -> bool:
    from zipfile import is_zipfile

    from daskmeans.estimators.initial_centers import is_model_path
    from daskmeans.io.formats import get_format

    return is_model_path(path) or (get_format(path) is None and Path(path).is_file() and is_zipfile(path))


def report_model(printer: Printer, path: str) -> dict[str, Any]:
    from daskmeans import KMeans
    from daskmeans.estimators.storage import encode_parameters
    from daskmeans.io.redaction import redact_urls

    model = KMeans.load(path)
    parameters = encode_parameters(model)
    printer.print_fields({"Model": redact_urls(path), "Parameters": format_parameters(parameters)})
    print_model(printer, model)
    return describe_model(model) | {"parameters": parameters}


def report_source(printer: Printer, description: dict[str, Any], columns: dict[str, str] | None = None) -> None:
    """Print the `description` of a source, or of an N-D array whose feature axis is unknown."""
    separators = {"shape": " x ", "dimensions": ", ", "chunks": " x "}
    axes = {key.capitalize(): text.join(map(str, description.get(key) or ())) for key, text in separators.items()}
    printer.print_fields({"Source": description["source"], "Format": description.get("format"), **axes})
    for dimension, (first, last) in description.get("coordinate_ranges", {}).items():
        printer.print_fields({"Coordinate": f"{dimension} from {first} to {last}"})
    printer.print_fields(
        {
            "Rows": description.get("n_samples"),
            "Features": description.get("n_features", "not chosen; pass --feature-axis"),
            "Dtype": description["dtype"] + (", sparse" if description.get("is_sparse") else ""),
            "Units": description.get("units"),
            "Decoded size": format_size(description["decoded_bytes"]),
            "Blocks": description.get("block_count"),
            **(columns or {}),
        }
    )
    for note in description["notes"]:
        printer.print_fields({"Note": note})
    if len(files := description.get("files", ())) > 1:
        title, key = ("rows", "row_count") if "n_samples" in description else ("length", "length")
        printer.print_fields({"Files": f"{len(files):,}, in this order"})
        printer.print_table([title, "file"], ([file[key], file["path"]] for file in files))


def report_passes(printer: Printer, plan: FitPlan) -> dict[str, Any]:
    text = "as many as convergence takes" if plan.pass_count is None else f"about {plan.pass_count:.2g}"
    if plan.max_pass_count != plan.pass_count:
        text += f", or {plan.max_pass_count:.2g} if the rows are sorted or grouped"
    printer.print_fields({"Passes": text})
    return {"n_passes": plan.pass_count, "max_passes": plan.max_pass_count}


def report_plan(printer: Printer, plan: MemoryPlan) -> dict[str, Any]:
    limit = "unknown" if plan.limit_bytes is None else format_size(plan.limit_bytes)
    verdict = "the data stay in memory" if plan.is_cached else "each pass streams the data"
    try:
        plan.check()
    except MemoryError as error:
        verdict = f"the fit would be refused. {error}"
    printer.print_fields(
        {
            "Processes": plan.process_count,
            "Threads each": plan.thread_count,
            "Largest block": format_size(plan.block_bytes),
            "Centers": format_size(plan.center_bytes),
            "Peak memory": f"{format_size(plan.peak_bytes)} per process; the limit is {limit}",
            "Client memory": f"{format_size(plan.client_bytes)}; the limit is {format_size(plan.client_limit_bytes)}",
            "Memory plan": verdict,
        }
    )
    return asdict(plan) | {"is_feasible": plan.is_feasible}
