"""The flags that name a command's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from daskmeans.cli.inputs import parse_names

if TYPE_CHECKING:
    from daskmeans.estimators.inputs import Inputs
    from daskmeans.estimators.outputs import OutputWriter

_PATH_FLAGS = ("model", "centers", "labels", "exemplars", "sample", "report")


@dataclass(frozen=True, kw_only=True)
class RowOutputs:
    """The outputs of every command that assigns rows."""

    labels: Annotated[
        str | None,
        Option(
            metavar="PATH", help="Write the labels: .zarr, .h5, .nc, .tif, .npy, .parquet, .csv, cells.h5ad/obs/NAME."
        ),
    ] = None
    distances: Annotated[bool, Option("--distances", help="Add each row's distance to its center to the labels.")] = (
        False
    )
    n_nearest: Annotated[int, Option(min=1, metavar="N", help="Label each row with its N nearest centers.")] = 1
    keep_columns: Annotated[
        list[str] | None,
        Option(metavar="A,B,...", help="Columns to copy beside the labels, the exemplars and the sample."),
    ] = None
    partition_by_label: Annotated[
        bool,
        Option("--partition-by-label", help="Write the labels as Parquet directories label=N, sorted by distance."),
    ] = False
    exemplars: Annotated[
        str | None, Option(metavar="PATH", help="Write each cluster's rows that are nearest to its center.")
    ] = None
    n_exemplars: Annotated[int, Option(min=1, metavar="N", help="The rows per cluster of --exemplars.")] = 5
    sample: Annotated[str | None, Option(metavar="PATH", help="Write a uniform sample of each cluster's rows.")] = None
    rows_per_cluster: Annotated[int, Option(min=1, metavar="N", help="The rows per cluster of --sample.")] = 100
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier outputs.")] = False

    def __post_init__(self) -> None:
        flags = {
            "--distances": self.distances,
            "--n-nearest": self.n_nearest > 1,
            "--partition-by-label": self.partition_by_label,
        }
        if self.labels is None and any(flags.values()):
            raise ValueError(f"{next(flag for flag, is_set in flags.items() if is_set)} needs --labels.")
        if self.keep_columns and not (self.labels or self.exemplars or self.sample):
            raise ValueError("--keep-columns needs --labels, --exemplars or --sample.")

    @property
    def paths(self) -> dict[str, str]:
        """The outputs by flag name, for display."""
        from daskmeans.io.redaction import redact_urls

        return {name: redact_urls(path) for name in _PATH_FLAGS if (path := getattr(self, name, None)) is not None}

    def open_writer(
        self, inputs: Inputs, n_clusters: int, identifiers: Sequence[str], other_paths: Mapping[str, str] | None = None
    ) -> OutputWriter:
        """Check every output. `other_paths` holds the command's further outputs by flag."""
        from daskmeans.estimators.outputs import Outputs, OutputWriter

        options: dict[str, Any] = asdict(self) | {"keep_columns": [*identifiers, *parse_names(self.keep_columns)]}
        other_paths = dict(other_paths or {})
        if (report := options.pop("report", None)) is not None:
            from daskmeans.reports.writing import check_report

            check_report(other_paths.setdefault("--report", report), overwrite=self.overwrite, inputs=inputs.values)
        return OutputWriter(Outputs(**options), inputs, n_clusters, other_paths)


@dataclass(frozen=True, kw_only=True)
class ModelOutputs(RowOutputs):
    """The outputs of a command that computes centers."""

    model: Annotated[str | None, Option(metavar="PATH", help="Save the model, an .npz file.")] = None
    centers: Annotated[
        str | None, Option(metavar="PATH", help="Write the centers; a .nc, .zarr or .h5 path may be that of --labels.")
    ] = None
    report: Annotated[str | None, Option(metavar="PATH", help="Write a report with plots, one .html file.")] = None

    def write(self, writer: OutputWriter, model: Any, selection: Any = None) -> None:
        """Write the outputs of a fit. `selection` is the result of ``select_n_clusters`` that chose `model`, if any."""
        writer.write(model, labels=model.labels_, random_state=model.random_state)
        if self.report is not None:
            from daskmeans.reports.writing import write_report

            write_report(self.report, selection or model, writer.inputs, overwrite=self.overwrite)
