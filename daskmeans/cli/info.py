"""The ``info`` command."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from daskmeans.cli.cluster import ClusterOptions
from daskmeans.cli.inputs import FeatureAxisOption, InputOptions, Inputs, parse_integer
from daskmeans.cli.printing import Printer
from daskmeans.cli.summary import describe_model, print_model
from daskmeans.reports.text import format_parameters

if TYPE_CHECKING:
    from daskmeans.points.memory_plan import MemoryPlan


def run_info(
    *,
    path: Annotated[str, Argument(metavar="SOURCE_OR_MODEL", help="A source as for fit, or a model file.")],
    n_clusters: Annotated[
        int | None, Option("-k", "--n-clusters", min=1, metavar="K", help="Show the memory plan for K clusters.")
    ] = None,
    selection: InputOptions,
    feature_axis: FeatureAxisOption = None,
    cluster: ClusterOptions,
    printer: Printer,
) -> None:
    """Describe a source and the memory that a fit needs, or a model."""
    if is_model_file(path):
        printer.print_json(report_model(printer, path))
        return

    from daskmeans.points.memory_plan import plan_memory

    inputs = selection.open_inputs(path, parse_integer(feature_axis))
    description = report_source(printer, inputs)
    if n_clusters is not None:
        with cluster.connect() as client:
            plan = plan_memory(inputs.source, n_clusters, client)
        description["memory_plan"] = report_plan(printer, plan)
    printer.print_json(description)


def is_model_file(path: str) -> bool:
    from zipfile import is_zipfile

    from daskmeans.io.formats import get_format

    return path.lower().endswith(".npz") or (get_format(path) is None and Path(path).is_file() and is_zipfile(path))


def report_model(printer: Printer, path: str) -> dict[str, Any]:
    from daskmeans import KMeans
    from daskmeans.estimators.storage import encode_parameters

    model = KMeans.load(path)
    parameters = encode_parameters(model)
    printer.print_fields({"Model": path, "Parameters": format_parameters(parameters)})
    print_model(printer, model)
    return describe_model(model) | {"parameters": parameters}


def report_source(printer: Printer, inputs: Inputs) -> dict[str, Any]:
    from daskmeans.io.inspection import describe_source
    from daskmeans.points.memory_plan import format_bytes

    description = describe_source(inputs.source)
    axes = {
        key.capitalize(): " x ".join(map(str, description.get(key) or ())) for key in ("shape", "dimensions", "chunks")
    }
    printer.print_fields(
        {
            "Source": description["source"],
            "Format": description.get("format"),
            **axes,
            "Rows": description["n_samples"],
            "Features": description["n_features"],
            "Dtype": description["dtype"] + (", sparse" if description["is_sparse"] else ""),
            "Decoded size": format_bytes(description["decoded_bytes"]),
            "Blocks": description["block_count"],
            **inputs.summarize_columns(),
        }
    )
    for note in description["notes"]:
        printer.print_fields({"Note": note})
    if len(files := description.get("files", ())) > 1:
        printer.print_fields({"Files": f"{len(files):,}, in row order"})
        printer.print_table(["rows", "file"], ([file["row_count"], file["path"]] for file in files))
    return description


def report_plan(printer: Printer, plan: MemoryPlan) -> dict[str, Any]:
    from daskmeans.points.memory_plan import format_bytes

    limit = "unknown" if plan.limit_bytes is None else format_bytes(plan.limit_bytes)
    verdict = "the data stay in memory" if plan.is_cached else "each pass streams the data"
    try:
        plan.check()
    except MemoryError as error:
        verdict = f"the fit would be refused. {error}"
    printer.print_fields(
        {
            "Processes": plan.process_count,
            "Threads each": plan.thread_count,
            "Largest block": format_bytes(plan.block_bytes),
            "Centers": format_bytes(plan.center_bytes),
            "Peak memory": f"{format_bytes(plan.peak_bytes)} per process; the limit is {limit}",
            "Memory plan": verdict,
        }
    )
    return asdict(plan) | {"is_feasible": plan.is_feasible}
