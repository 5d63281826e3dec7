import base64
import html
import re
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import dask.array as da
import matplotlib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from scipy.spatial.distance import pdist
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from daskmeans import KMeans, XMeans, write_report
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Euclidean
from daskmeans.estimators.center_cache import get_centers
from daskmeans.estimators.job import QueryJob
from daskmeans.estimators.selection import ClusterCountSelection
from daskmeans.reports import aggregation
from daskmeans.reports.geometry import compute_profiles, project_sample
from daskmeans.rows import RowSet

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

SECTIONS = ["summary", "cluster-sizes", "center-profiles", "projection", "exemplars"]
RANDOM = np.random.default_rng(0)
POINTS = np.repeat(10 * np.eye(3), [300, 200, 100], axis=0) + RANDOM.random((600, 3))


class Page(HTMLParser):
    """A report's tags, and by section its text, its table rows and the text in its figures."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.section, self.tag = set(), "head", None
        self.text, self.rows, self.figure_text = {"head": []}, {}, {}
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes, self.tag = dict(attributes), tag
        self.tags.add(tag)
        if tag == "section":
            self.section = attributes["id"]
            self.text[self.section], self.rows[self.section] = [], []
        elif tag == "tr":
            self.rows[self.section].append([])
        elif tag == "img":
            svg = base64.b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"), validate=True)
            self.figure_text[self.section] = [node.text for node in ElementTree.fromstring(svg).iterfind(".//{*}text")]

    def handle_data(self, data):
        self.text[self.section].append(data)
        if self.tag in ("td", "th") and data.strip():
            self.rows[self.section][-1].append(data)

    def get_text(self, section):
        return " ".join(" ".join(self.text[section]).split())

    def get_sizes(self):
        return [int(row[1].replace(",", "")) for row in self.rows["center-profiles"][1:]]


@pytest.fixture
def create_page(tmp_path):
    def create_page(model, X):
        write_report(tmp_path / "report.html", model, X, overwrite=True)
        return Page(tmp_path / "report.html")

    return create_page


def compute_aggregates(model, X):
    job = QueryJob(model, X)
    with job.open_points() as points:
        return aggregation.aggregate_points(points, job.centers, 0)


def test_page_describes_the_model(create_page, tmp_path):
    model = KMeans(3, random_state=0).fit(POINTS)
    page = create_page(model, POINTS)
    assert list(page.text)[1:6] == SECTIONS
    assert f"{model.inertia_:.8g}" in page.get_text("summary")
    assert page.get_sizes() == model.cluster_sizes_.tolist()
    table = np.array([row[3:] for row in page.rows["center-profiles"][1:]], float)
    np.testing.assert_allclose(table[:, 1:], model.cluster_centers_, rtol=1e-5)
    assert table[:, 0] ** 2 @ model.cluster_sizes_ == pytest.approx(model.inertia_, rel=1e-3)
    assert not re.search(r"https?:|<script|<link|url\(", (tmp_path / "report.html").read_text())


@pytest.mark.parametrize(
    ("X", "parameters"),
    [
        pytest.param(POINTS[:, :1], {"n_clusters": 2}, id="one feature"),
        pytest.param(POINTS, {"n_clusters": 1}, id="one cluster"),
        pytest.param(POINTS[:1], {"n_clusters": 1}, id="one row"),
        pytest.param(POINTS.astype(np.uint8), {"n_clusters": 3, "metric": "kl"}, id="kl"),
        pytest.param(POINTS.astype(np.float16), {"n_clusters": 3, "metric": "cosine"}, id="cosine"),
        pytest.param(scipy.sparse.csr_array(POINTS.round(-1)), {"n_clusters": 3, "standardize": True}, id="sparse"),
    ],
)
def test_unusual_input(create_page, X, parameters):
    model = KMeans(**parameters, random_state=0).fit(X)
    page = create_page(model, X)
    assert list(page.figure_text)[:2] == ["cluster-sizes", "projection"]
    assert page.get_sizes() == model.cluster_sizes_.tolist()


def test_convergence_shows_each_stage(create_page):
    X = RANDOM.random((2000, 2))
    text = create_page(KMeans(9, random_state=0).fit(X), X).figure_text["convergence"]
    assert {"estimate from the sample", "pass over all rows"} <= set(text)
    text = create_page(KMeans(9, algorithm="lloyd", tol=0, random_state=0).fit(X), X).figure_text["convergence"]
    assert "Gain of the next update, as a fraction of the inertia" in text
    assert not any("$" in label for label in text)


def test_empty_clusters(create_page):
    with pytest.warns(ConvergenceWarning):
        model = KMeans(3, random_state=0).fit(X := np.full((20, 4), 0.1))
    assert "Clusters without rows: 2" in create_page(model, X).get_text("cluster-sizes")


def test_size_is_bounded_for_many_clusters(create_page, tmp_path):
    X = RANDOM.random((20_000, 2))
    model = KMeans(3000, init=X[:3000], algorithm="lloyd", max_iter=2).fit(X)
    page = create_page(model, X)
    assert sorted(page.get_sizes()) == sorted(model.cluster_sizes_)[-50:]
    assert "5,000 of the 20,000 rows" in page.get_text("projection")
    assert (tmp_path / "report.html").stat().st_size < 2**21


def test_wide_sparse_rows_list_their_distinctive_features(create_page):
    X = scipy.sparse.random_array((400, 50_000), density=2e-4, rng=0).tolil()
    X[:100, 12_345], X[100:200, 45_678] = 5, 5
    model = KMeans(3, random_state=0).fit(X := X.tocsr())
    rows = create_page(model, X).rows["center-profiles"][1:]
    assert rows[model.labels_[0]][-1].startswith("x12345 ↑, x45678 ↓")


def test_loaded_model_with_other_rows(create_page, tmp_path):
    KMeans(3, nan_policy="omit", random_state=0).fit(POINTS).save(tmp_path / "model.npz")
    X = POINTS[:400].copy()
    X[:5], X[5:7, 0] = np.nan, np.nan
    page = create_page(KMeans.load(tmp_path / "model.npz"), X)
    assert sorted(page.get_sizes()) == [0, 100, 293]
    assert "7 with label -1, of which 2 are only partly missing" in page.get_text("summary")


def test_other_estimators(create_page):
    for model in XMeans(random_state=0).fit(POINTS), KMeans(3).partial_fit(POINTS[::2]).partial_fit(POINTS[1::2]):
        page = create_page(model, POINTS)
        assert type(model).__name__ in page.get_text("summary")
        assert page.get_sizes() == np.bincount(model.predict(POINTS)).tolist()


def test_names_stay_text(create_page, tmp_path):
    names = ["<script>alert(1)</script>", "$\\undefined{$ & 身長\x07"]
    path = tmp_path / "<b>'data\".parquet"
    pd.DataFrame(POINTS[:, :2], columns=names).to_parquet(path)
    with matplotlib.rc_context({"text.usetex": True}):
        page = create_page(KMeans(3, random_state=0).fit(path), path)
    expected = [names[0], names[1].replace("\x07", "\\x07")]
    assert page.tags.isdisjoint({"script", "b"})
    assert str(path) in page.text["head"]
    assert page.rows["center-profiles"][0][-2:] == expected
    assert set(expected) <= set(page.figure_text["projection"])


def test_exemplars_show_their_text_as_text(create_page, tmp_path):
    texts = [f"<b>{index}</b> https://name:secret@localhost/?token=1\n{'x' * 400}" for index in range(len(POINTS))]
    table = pd.DataFrame({"title": texts, "author": pd.array([None, "Zoë"] * 300, "str"), "embedding": list(POINTS)})
    table.to_parquet(path := tmp_path / "table.parquet", row_group_size=100)
    model = KMeans(3, random_state=0).fit(path)
    page = create_page(model, path)
    header, *rows = page.rows["exemplars"]
    assert header == ["cluster", "row", "distance", "title", "author"]
    distances = np.linalg.norm(POINTS[:, None] - model.cluster_centers_, axis=2)
    for row, index in zip(rows, np.argsort(distances, axis=0)[:5].T.ravel(), strict=True):
        position, distance, title = row[-3 - index % 2 :][:3]
        assert (int(position), float(distance)) == (index, pytest.approx(distances[index].min(), rel=1e-3))
        assert re.fullmatch(rf"<b>{index}</b> https://\*\*\*@localhost/\?\*\*\* x+…", title)
    assert "b" not in page.tags
    assert "embedding (3 values)" in page.get_text("summary")
    assert "embedding[" not in " ".join(map(page.get_text, page.text))


def test_imbalance_factor_and_tiny_clusters(create_page):
    X = np.vstack([POINTS, [[1e6, 0, 0]]])
    model = KMeans(4, init=X[[0, 300, 500, 600]]).fit(X)
    page = create_page(model, X)
    assert f"imbalance factor is {4 * (300**2 + 200**2 + 100**2 + 1) / 601**2:.2f}" in page.get_text("cluster-sizes")
    assert "of the mean size: 3 (1 row)." in page.get_text("cluster-sizes")
    assert "outliers beyond the axes: 1." in page.get_text("projection")
    assert (
        max(
            abs(float(text.replace("\N{MINUS SIGN}", "-")))
            for text in page.figure_text["projection"]
            if text[-1].isdigit()
        )
        < 20
    )


@pytest.mark.parametrize("convert", [np.array, scipy.sparse.csr_array])
def test_outliers_do_not_turn_the_projection(convert):
    X = np.column_stack([POINTS, np.zeros((600, 2))])
    X[:2, 3:] = 1e6 * np.eye(2)
    projection = project_sample(
        RowSet(np.arange(600), convert(X), np.ones(600)), Centers(X[[9, 399, 599]], Euclidean()), str
    )
    np.testing.assert_allclose(pdist(projection.centers), pdist(X[[9, 399, 599]]), rtol=0.01)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize("n_clusters", [2, 7])
def test_centers_along_time_are_series(create_page, calendar, n_clusters):
    times = xr.date_range("2001-01-01", periods=6, freq="MS", calendar=calendar)
    coordinates = {"time": times, "lat": [-0.25, 0, 0.25], "lon": 10.0 + np.arange(4)}
    cube = xr.DataArray(RANDOM.random((6, 3, 4)), coordinates, attrs={"units": "K"})
    model = KMeans(n_clusters, feature_axis="time", random_state=0).fit(cube)
    page = create_page(model, cube)
    assert {"time", "K"} <= set(page.figure_text["center-profiles"])
    assert page.rows["center-profiles"][0][-2:] == ["2001-05-01", "2001-06-01"]
    nearest = cube.isel(((cube - model.cluster_centers_[0][:, None, None]) ** 2).sum("time").argmin(...))
    assert page.rows["exemplars"][1][1] == f"lat={float(nearest.lat):g}, lon={float(nearest.lon):g}"


def test_centers_on_a_grid_are_maps(create_page):
    coordinates = {"time": xr.date_range("2001-01-01", periods=9), "lat": [5, 15, 40], "lon": 100.0 + np.arange(6)}
    cube = xr.DataArray(RANDOM.random((9, 3, 6)), coordinates).where(lambda cube: cube.lon > 100)
    model = KMeans(2, feature_axis=("lat", "lon"), feature_weights=cube.lat, random_state=0).fit(cube)
    page = create_page(model, cube)
    assert {"mean", "cluster 0", "cluster 1", "40", "lat against lon"} <= set(page.figure_text["center-profiles"])
    assert page.rows["exemplars"][1][1] == f"2001-01-0{model.find_exemplars(cube)[0][0, 0] + 1}"
    cube = cube[:, :2, :2]
    page = create_page(KMeans(2, feature_axis=("lat", "lon"), random_state=0).fit(cube), cube)
    assert page.rows["center-profiles"][0][4:] == ["lat=5, lon=101", "lat=15, lon=101"]


def test_model_from_given_centers(create_page):
    page = create_page(KMeans.from_centers(10 * np.eye(3)), POINTS)
    assert page.get_sizes() == [300, 200, 100]
    assert "The fit" not in page.get_text("summary")


def test_sizes_are_within_the_bounds(create_page):
    model = KMeans(3, max_cluster_size=200, random_state=0).fit(X := POINTS.round(-1))
    assert create_page(model, X).get_sizes() == [200] * 3


def test_report_displays_in_a_notebook(tmp_path):
    report = write_report(path := tmp_path / "report.html", KMeans(3, random_state=0).fit(POINTS), POINTS)
    frame = re.fullmatch(r'<iframe [^>]*sandbox[^>]* srcdoc="([^"<>]*)"></iframe>', report._repr_html_())
    assert html.unescape(frame[1]) == path.read_text("utf-8")


def test_one_pass_gives_the_same_sample_for_any_chunking():
    X, row_counts = RANDOM.random((12_000, 3)), []
    model = KMeans(4, random_state=0).fit(X)
    lazy = da.from_array(X, (1700, 3)).map_blocks(lambda block: row_counts.append(len(block)) or block, meta=X[:0])
    aggregates = compute_aggregates(model, lazy)
    assert sum(row_counts) == len(X)
    np.testing.assert_array_equal(aggregates.sizes, model.cluster_sizes_)
    np.testing.assert_array_equal(aggregates.sample.rows, X[compute_aggregates(model, X).sample.indices])
    assert aggregates.sample.indices.mean() == pytest.approx(len(X) / 2, rel=0.03)


def test_sample_of_wide_rows_is_bounded_in_bytes():
    X = da.ones((300, 30_000), chunks=(50, -1))
    aggregates = compute_aggregates(KMeans(1).fit(np.zeros((1, 30_000))), X)
    assert aggregation.SAMPLE_BYTES / 2 < aggregates.sample.rows.nbytes <= aggregation.SAMPLE_BYTES


@pytest.mark.usefixtures("client")
def test_label_map_on_a_cluster(create_page, monkeypatch):
    monkeypatch.setattr(aggregation, "MAX_MAP_LENGTH", 10)
    values = RANDOM.random((2, 3, 19, 25))
    values[:, :, :4, :4] = np.nan
    cube = xr.DataArray(values, {"lat": 40.0 + np.arange(19)}, ("time", "band", "lat", "lon"))
    model = KMeans(4, feature_axis="band", random_state=0).fit(cube)
    lazy = cube.chunk(time=1, lat=7, lon=11)
    np.testing.assert_array_equal(compute_aggregates(model, lazy).label_map, model.labels_[0, ::2, ::3])
    page = create_page(model, lazy)
    assert "19 by 25 cells, at index 0 of time, in steps of 2 and 3. Omitted" in page.get_text("label-map")
    assert {"lat", "lon", "50"} <= set(page.figure_text["label-map"])


@pytest.mark.parametrize("convert", [np.array, scipy.sparse.csr_array])
def test_projection_keeps_the_standardized_distances_of_rows_in_a_plane(convert):
    deviations = np.array([1.0, 10.0, 100.0, 1000.0])
    scaled = RANDOM.random((30, 2)) @ RANDOM.random((2, 4)) + 5
    sample = RowSet(np.arange(30), convert(scaled * deviations), np.ones(30))
    projection = project_sample(sample, Centers(scaled[:2] * deviations, Euclidean(deviations)), str)
    distances = np.linalg.norm(projection.rows - projection.centers[0], axis=1)
    np.testing.assert_allclose(distances, np.linalg.norm(scaled - scaled[0], axis=1), atol=1e-8)


def test_profiles_are_standard_scores():
    model = KMeans(3, random_state=0).fit(POINTS)
    profiles = compute_profiles(
        RowSet(np.arange(600), POINTS, None), get_centers(model), model.cluster_sizes_, range(3)
    )
    np.testing.assert_allclose(profiles.scores, (model.cluster_centers_ - POINTS.mean(axis=0)) / POINTS.std(axis=0))


def test_selection_shows_each_optimum(create_page):
    scores = np.array([[9, 4, 2, 1], [9, 5, 3, 4], [np.nan, 1, 2, 3], [np.nan] * 4, [np.nan, 3, 2, 1]])
    selection = ClusterCountSelection(np.arange(1, 5), *scores, "bic", 3, KMeans(3, random_state=0).fit(POINTS))
    page = create_page(selection, POINTS)
    optima = [text[-1] for text in page.figure_text["number-of-clusters"] if text.startswith("optimum")]
    assert optima == ["3", "4", "2"]
    assert "BIC recommends k = 3" in page.get_text("number-of-clusters")
    assert page.get_text("number-of-clusters").count("end of the range") == 2
    assert "criteria disagree" in page.get_text("number-of-clusters")
    table = ElementTree.fromstring(f"<div>{selection._repr_html_()}</div>")
    assert [[cell.text for cell in row.iterfind("td/b")] for row in table.iter("tr")] == [[], [], ["3"], ["3"], ["3"]]


def test_failure_keeps_the_earlier_report(tmp_path, monkeypatch):
    model, path = KMeans(3, random_state=0).fit(POINTS), tmp_path / "report.html"
    path.write_text("earlier")
    with pytest.raises(FileExistsError, match="overwrite"):
        write_report(path, model, POINTS)
    with pytest.raises(ValueError, match=r"must end with \.html"):
        write_report(tmp_path / "model.npz", model, POINTS)
    with pytest.raises(ValueError, match="2 features"):
        write_report(path, model, POINTS[:, :2], overwrite=True)
    with pytest.raises(ValueError, match="every row is omitted"):
        write_report(path, model, np.ma.masked_all((4, 3)), overwrite=True)
    with pytest.raises(NotFittedError):
        write_report(path, KMeans(), POINTS, overwrite=True)
    with pytest.raises(TypeError, match="model_or_selection"):
        write_report(path, POINTS, model, overwrite=True)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"\[plots\]"):
        write_report(path, model, POINTS, overwrite=True)
    assert {entry: entry.read_text() for entry in tmp_path.iterdir()} == {path: "earlier"}
