"""The flags that name a command's outputs, which are all checked before it reads the rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from typer import Option

from daskmeans.cli.inputs import Inputs

LabelsOption = Option(
    metavar="PATH", help="Write the labels: .zarr, .h5, .nc, .npy, .parquet, .csv, cells.h5ad/obs/NAME."
)


@dataclass(frozen=True, kw_only=True)
class LabelOutputs:
    """The output of ``predict``."""

    labels: Annotated[str | None, LabelsOption]
    distances: Annotated[bool, Option("--distances", help="Add each row's distance to its center to the labels.")] = (
        False
    )
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier outputs.")] = False

    def check_labels(self, inputs: Inputs) -> None:
        import numpy as np

        from daskmeans.io.labeled import attach_coordinates
        from daskmeans.io.writers.output import Output
        from daskmeans.io.writing import check_destination

        if self.labels is None:
            if self.distances:
                raise ValueError("--distances needs --labels.")
            return
        shape = inputs.source.row_shape
        labels = attach_coordinates(np.broadcast_to(np.int32(0), shape), inputs.source.coordinates)
        output = Output.from_labels(labels, np.broadcast_to(0.0, shape) if self.distances else None, inputs.identifiers)
        check_destination(output, self.labels, overwrite=self.overwrite, inputs=inputs.arrays)

    def write_labels(self, model: Any, inputs: Inputs, labels: Any = None) -> tuple[int, int]:
        """Write the labels. Unless they are given, predict them and count the omitted and the partly missing rows."""
        from daskmeans.estimators.job import QueryJob
        from daskmeans.io.labeled import attach_coordinates
        from daskmeans.io.writers.output import Output
        from daskmeans.io.writing import write_output
        from daskmeans.points.row_maps import COUNTED_ASSIGNMENT_DTYPE, COUNTED_LABEL_DTYPE, fill_assignments

        assert self.labels is not None
        distances = tally = None
        if labels is None or self.distances:
            dtype = COUNTED_ASSIGNMENT_DTYPE if self.distances else COUNTED_LABEL_DTYPE
            result = QueryJob(model, inputs.source).map_rows(fill_assignments, dtype)
            labels, tally = attach_coordinates(result["label"], inputs.source.coordinates), result["partly_missing"]
            distances = result["distance"] if self.distances else None
        output = replace(Output.from_labels(labels, distances, inputs.identifiers), tally=tally)
        write_output(output, self.labels, overwrite=self.overwrite)
        return sum(omitted for omitted, _ in output.counts), sum(partly_missing for _, partly_missing in output.counts)


@dataclass(frozen=True, kw_only=True)
class ModelOutputs(LabelOutputs):
    """The outputs of a command that fits a model."""

    labels: Annotated[str | None, LabelsOption] = None
    model: Annotated[str | None, Option(metavar="PATH", help="Save the model, an .npz file.")] = None
    centers: Annotated[str | None, Option(metavar="PATH", help="Write the centers, in any format of --labels.")] = None
    report: Annotated[str | None, Option(metavar="PATH", help="Write a report with plots, one .html file.")] = None

    @property
    def paths(self) -> dict[str, str]:
        paths = {"model": self.model, "centers": self.centers, "labels": self.labels, "report": self.report}
        return {name: path for name, path in paths.items() if path is not None}

    def check(self, inputs: Inputs, n_clusters: int, other_paths: Mapping[str, str]) -> None:
        """Check every output. `other_paths` holds the command's further outputs by flag name."""
        import numpy as np

        from daskmeans.io.writers.output import Output
        from daskmeans.io.writing import check_destination, check_disjoint, check_file
        from daskmeans.reports.writing import check_report

        check_disjoint({f"--{name}": path for name, path in (self.paths | dict(other_paths)).items()})
        if self.model is not None:
            check_file(self.model, overwrite=self.overwrite, inputs=inputs.arrays)
        if self.centers is not None:
            centers = np.broadcast_to(0.0, (n_clusters, inputs.source.feature_count))
            output = Output.from_centers(centers, inputs.source.feature_names)
            check_destination(output, self.centers, overwrite=self.overwrite, inputs=inputs.arrays)
        if self.report is not None:
            check_report(self.report, overwrite=self.overwrite, inputs=inputs.arrays)
        self.check_labels(inputs)

    def write(self, model: Any, inputs: Inputs, selection: Any = None) -> None:
        """Write the model first: if writing the labels fails, ``predict`` can produce them from it.

        `selection` is the result of ``select_n_clusters`` that chose `model`, if any.
        """
        from daskmeans.io.writers.output import Output
        from daskmeans.io.writing import write_output
        from daskmeans.reports.writing import write_report

        if self.model is not None:
            model.save(self.model)
        if self.centers is not None:
            output = Output.from_centers(model.cluster_centers_, inputs.source.feature_names)
            write_output(output, self.centers, overwrite=self.overwrite)
        if self.labels is not None:
            self.write_labels(model, inputs, model.labels_)
        if self.report is not None:
            write_report(self.report, selection or model, inputs.source, overwrite=self.overwrite)
