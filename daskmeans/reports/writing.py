"""Checking and writing of the HTML report."""

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from daskmeans.estimators.base import CenterModel
from daskmeans.estimators.inputs import open_query_inputs
from daskmeans.estimators.job import QueryJob
from daskmeans.estimators.selection import ClusterCountSelection
from daskmeans.io.archive import PathLike
from daskmeans.io.atomic import open_atomic
from daskmeans.io.extras import import_extra
from daskmeans.io.writing import check_file
from daskmeans.reports.aggregation import aggregate_points


@dataclass(frozen=True)
class Report:
    """The `html` of a written report. A notebook displays it."""

    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        # The frame keeps the page's style and the notebook's apart.
        attributes = 'title="k-means report" sandbox style="width:100%;height:48rem;border:0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.html)}"></iframe>'


def check_report(path: PathLike, *, overwrite: bool = False, inputs: Sequence[Any] = ()) -> None:
    """Raise the error that writing a report to `path` would meet. See ``check_file`` for the parameters."""
    if not os.fspath(path).lower().endswith((".html", ".htm")):
        raise ValueError(f"Cannot write {path}: the path of a report must end with .html.")
    import_extra("matplotlib", "plots")
    check_file(path, overwrite=overwrite, inputs=inputs)


def write_report(
    path: PathLike, model_or_selection: CenterModel | ClusterCountSelection, X: Any, *, overwrite: bool = False
) -> Report:
    """Write one self-contained HTML page that describes a model and how it clusters `X`.

    It makes one pass over `X`, on the active ``distributed`` client if there is one. It needs the ``plots`` extra.

    Parameters
    ----------
    path : str or path
        A local path or URL that ends with ``.html``. The file appears only when it is complete.
    model_or_selection : KMeans, XMeans or ClusterCountSelection
        A fitted or loaded estimator, or the result of ``select_n_clusters``, which adds the curves of its criteria.
    X : array-like, sparse matrix, DataFrame, xarray object, Dask collection or path
        Rows with the features of the model: usually those that it was fitted to.
    overwrite : bool, default False
        Whether to replace an existing file.

    Returns
    -------
    Report
        The page as `html`. A notebook displays it.

    Examples
    --------
    >>> import tempfile
    >>> from daskmeans import KMeans
    >>> X = [[0, 0], [0, 2], [10, 0], [10, 2]]
    >>> report = write_report(f"{tempfile.mkdtemp()}/report.html", KMeans(2).fit(X), X)
    """
    selection = model_or_selection if isinstance(model_or_selection, ClusterCountSelection) else None
    model = selection.model if selection else model_or_selection
    if not isinstance(model, CenterModel):
        raise TypeError(
            f"model_or_selection must be a KMeans, an XMeans or the result of select_n_clusters; got {type(model)}."
        )
    inputs = open_query_inputs(model, X)
    check_report(path, overwrite=overwrite, inputs=inputs.values)

    from daskmeans.reports.page import render_page  # It imports matplotlib.

    job = QueryJob(model, inputs)
    job.centers = job.get_member_centers()
    with job.open_points() as points:
        aggregates = aggregate_points(points, job.centers, seed=0)
    page = render_page(job, aggregates, selection)
    with open_atomic(path, overwrite=overwrite, inputs=inputs.values) as file:
        file.write(page.encode())
    return Report(page)
