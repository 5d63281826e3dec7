"""The files that a job writes. All are checked before its first pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmeans.algorithms.members import find_exemplars, sample_clusters
from daskmeans.estimators import parameters
from daskmeans.estimators.inputs import Inputs
from daskmeans.estimators.job import QueryJob
from daskmeans.estimators.storage import save_model
from daskmeans.io.archive import PathLike
from daskmeans.io.results import ResultWriter
from daskmeans.io.writers.output import RowCounts
from daskmeans.io.writing import check_file
from daskmeans.points import row_maps


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """The paths of the outputs, and the options of ``write_labels``, ``find_exemplars`` and ``sample_clusters``."""

    model: PathLike | None = None
    centers: PathLike | None = None
    labels: PathLike | None = None
    exemplars: PathLike | None = None
    sample: PathLike | None = None
    keep_columns: Sequence[str] = ()
    distances: bool = False
    n_nearest: int = 1
    partition_by_label: bool = False
    n_exemplars: int = 5
    rows_per_cluster: int = 100
    overwrite: bool = False

    @property
    def paths(self) -> dict[str, PathLike]:
        names = ("model", "centers", "labels", "exemplars", "sample")
        return {name: path for name in names if (path := getattr(self, name)) is not None}


class OutputWriter:
    """Writes `outputs` for `inputs`. The constructor raises every error that is known without the rows.

    `n_clusters` may be an upper bound. `other_paths` are further outputs of the job, by their names in messages.
    """

    def __init__(
        self, outputs: Outputs, inputs: Inputs, n_clusters: int, other_paths: Mapping[str, PathLike] | None = None
    ) -> None:
        self.outputs, self.inputs = outputs, inputs
        parameters.check_nearest_count(outputs.n_nearest, n_clusters)
        if outputs.exemplars is not None:
            parameters.check_exemplar_count(outputs.n_exemplars, n_clusters, "n_exemplars")
        parameters.check_integer("rows_per_cluster", outputs.rows_per_cluster, 1)
        paths = {f"--{name}": path for name, path in outputs.paths.items() if name not in ("labels", "centers")}
        self._results = ResultWriter(
            inputs.source,
            n_clusters,
            labels_path=outputs.labels,
            centers_path=outputs.centers,
            keep_columns=outputs.keep_columns,
            distances=outputs.distances,
            n_nearest=outputs.n_nearest,
            partition_by_label=outputs.partition_by_label,
            overwrite=outputs.overwrite,
            inputs=inputs.values,
            X=inputs.X,
            other_paths=paths | dict(other_paths or {}),
        )
        if outputs.model is not None:
            check_file(outputs.model, overwrite=outputs.overwrite, inputs=inputs.values)
        no_rows = np.empty(0, np.int64)
        if outputs.exemplars is not None:
            self._results.check_rows(outputs.exemplars, _tabulate_exemplars(no_rows[:, None], np.empty((0, 1))))
        if outputs.sample is not None:
            self._results.check_rows(outputs.sample, {"index": no_rows, "label": no_rows.astype(np.int32)})

    def write(self, model: Any, *, labels: Any = None, random_state: Any = None) -> RowCounts:
        """Write the model first: if another output fails, ``predict`` can produce it from the model.

        `labels` are those of the inputs, if the fit has left them. Otherwise the result counts the omitted rows.
        """
        outputs, counts = self.outputs, RowCounts(0, 0)
        if outputs.model is not None:
            save_model(model, outputs.model, overwrite=outputs.overwrite, inputs=self.inputs.values)
        job = QueryJob(model, self.inputs)
        parameters.check_nearest_count(outputs.n_nearest, len(job.centers))  # The fit may have chosen the number.
        if outputs.labels is not None or outputs.centers is not None:
            with job.monitor():
                counts = self._results.write(model.cluster_centers_.copy(), *self._assign_rows(job, labels))
        if outputs.exemplars is not None:
            with job.open_points() as points:
                table = _tabulate_exemplars(*find_exemplars(points, job.get_member_centers(), outputs.n_exemplars))
            self._results.write_rows(outputs.exemplars, table)
        if outputs.sample is not None:
            seed = parameters.resolve_seed(random_state)
            with job.open_points() as points:
                indices, labels = sample_clusters(points, job.get_member_centers(), outputs.rows_per_cluster, seed)
            self._results.write_rows(outputs.sample, {"index": indices, "label": labels})
        return counts

    def _assign_rows(self, job: QueryJob, labels: Any) -> tuple[Any, Any, Any]:
        """Return the labels, the distances if they are needed, and the counts of partly missing rows if known."""
        n_nearest, needs_distances = self.outputs.n_nearest, self._results.needs_distances
        if self.outputs.labels is None or (labels is not None and n_nearest == 1 and not needs_distances):
            return labels, None, None
        job.centers = job.get_member_centers()
        if n_nearest > 1:
            result = job.map_rows(row_maps.fill_nearest, row_maps.COUNTED_ASSIGNMENT_DTYPE, n_nearest)
            return result["label"], result["distance"], result["partly_missing"][..., 0]
        dtype = row_maps.COUNTED_ASSIGNMENT_DTYPE if needs_distances else row_maps.COUNTED_LABEL_DTYPE
        result = job.map_rows(row_maps.fill_assignments, dtype)
        return result["label"], result["distance"] if needs_distances else None, result["partly_missing"]


def _tabulate_exemplars(indices: np.ndarray, distances: np.ndarray) -> dict[str, np.ndarray]:
    """Return the result of ``find_exemplars`` as columns with one row per exemplar."""
    labels, ranks = cells = np.nonzero(indices >= 0)
    return {"index": indices[cells], "label": labels.astype(np.int32), "rank": ranks, "distance": distances[cells]}
