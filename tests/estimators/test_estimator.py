"""The scikit-learn protocol, bad input and the model file."""

import io
import pickle
import zipfile
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.callback import ScoringMonitor
from sklearn.exceptions import NotFittedError
from sklearn.metrics import check_scoring
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from daskmeans import KMeans
from tests.support.oracles import make_blobs

X = make_blobs(300, 3, 4)[0]
REASON = "scikit-learn's KMeans fails too: repeated rows change the random draws"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [KMeans(), KMeans(algorithm="lloyd")],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": REASON for kind in ("dense", "sparse")
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_pipeline_and_grid_search():
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=0))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [2, 4]}, cv=2).fit(X)
    assert search.best_params_ == {"kmeans__n_clusters": 4}
    frame = search.best_estimator_.set_output(transform="pandas").fit_transform(X)
    assert frame.columns.tolist() == ["kmeans0", "kmeans1", "kmeans2", "kmeans3"]


def test_results_for_lazy_input_are_lazy_and_not_pickled():
    lazy = da.from_array(X, chunks=(100, 3))
    model = KMeans(4, random_state=0).fit(lazy)
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        results = model.labels_, model.predict(lazy), model.transform(lazy), *model.assign(lazy)
    assert all(isinstance(result, da.Array) for result in results)
    restored = pickle.loads(pickle.dumps(model))
    assert not hasattr(restored, "labels_")
    np.testing.assert_array_equal(restored.predict(X), model.labels_)


def test_predict_follows_edited_centers():
    model = KMeans(2, init=[[0], [10]]).fit([[0], [10]])
    assert model.predict([[1]]).tolist() == [0]
    model.cluster_centers_[:] = [[10], [0]]
    assert model.predict([[1]]).tolist() == [1]


def test_feature_names_are_checked():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    model = KMeans(2).fit(frame)
    np.testing.assert_array_equal(model.predict(frame[["b", "a", "c"]]), model.labels_)
    with pytest.raises(ValueError, match="lacks features that the centers have: 'c'"):
        model.predict(frame.rename(columns={"c": "d"}))


@pytest.mark.parametrize(
    "parameters",
    [
        {"n_clusters": 0},
        {"n_clusters": 2.5},
        {"n_clusters": 301},
        {"init": "kmeans"},
        {"init": np.full((8, 3), np.nan)},
        {"algorithm": "elkan"},
        {"metric": "manhattan"},
        {"n_init": 0},
        {"max_iter": 0},
        {"tol": -1},
        {"random_state": "seed"},
        {"nan_policy": "ignore"},
        {"feature_axis": 2},
        {"standardize": True, "metric": "cosine"},
    ],
)
def test_invalid_parameters_are_named(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        KMeans(**parameters).fit(X)


@pytest.mark.parametrize("wrap", [np.asarray, sp.csr_array, lambda rows: da.from_array(rows, chunks=(7000, 2))])
@pytest.mark.parametrize("row", [0, 2600, 39_999])
@pytest.mark.parametrize(
    ("value", "parameters", "message"),
    [
        (np.nan, {}, "NaN"),
        (np.inf, {"nan_policy": "omit"}, "infinity"),
        (1e200, {}, "outside the range"),
        (0, {"metric": "cosine"}, "only zeros"),
        (-1, {"metric": "kl"}, "Negative"),
    ],
)
def test_invalid_values_are_located(wrap, row, value, parameters, message):
    rows = np.random.default_rng(0).uniform(1, 2, (40_000, 2))
    model = KMeans(2, random_state=0, **parameters).fit(rows[:10])
    rows[row] = value
    for method in (model.fit, model.predict, model.transform, model.score):
        with pytest.raises(ValueError, match=message) as error:
            np.asarray(method(wrap(rows)))
        assert f"row {row}" in str(error.value)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.where(np.arange(300) == 17, -1.0, 1), "-1.0 at row 17"),
        (np.where(np.arange(300) == 17, np.nan, 1), "NaN.*row 17"),
        (np.zeros(300), "zero"),
        (np.ones(299), "299"),
    ],
)
def test_invalid_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        KMeans(2).fit(X, sample_weight=weights)


@pytest.mark.parametrize("algorithm", ["auto", "lloyd", "hartigan"])
@pytest.mark.parametrize("row_count", [600, 60_000])
def test_omitted_rows_are_counted_and_ignored(algorithm, row_count):
    rows, centers = make_blobs(row_count, 3, 3)
    rows[: row_count * 9 // 10], rows[-5:, 0] = np.nan, np.nan
    model = KMeans(3, algorithm=algorithm, nan_policy="omit", random_state=0).fit(rows)
    assert (model.n_omitted_, model.n_partly_missing_) == (row_count * 9 // 10 + 5, 5)
    np.testing.assert_array_equal(model.labels_ < 0, np.isnan(rows).any(axis=1))
    np.testing.assert_array_equal(np.isnan(model.transform(rows)).all(axis=1), model.labels_ < 0)
    np.testing.assert_allclose(np.sort(model.cluster_centers_, axis=0), np.sort(centers, axis=0), atol=0.8)


@pytest.mark.parametrize(("valid_count", "message"), [(0, "no row"), (2, "n_samples=2")])
def test_too_few_valid_rows(valid_count, message):
    with pytest.raises(ValueError, match=message):
        KMeans(3, nan_policy="omit").fit(np.where(np.arange(300)[:, None] < valid_count, X, np.nan))


def test_center_limit_is_checked_from_metadata():
    with pytest.raises(ValueError, match="exceeds the limit"):
        KMeans(600_000).fit(da.empty((10**6, 2000), chunks=(1000, -1)))
    with dask.config.set({"daskmeans.memory-limit": "4GiB"}), pytest.raises(MemoryError):
        KMeans(500_000).fit(da.empty((10**6, 2000), chunks=(1000, -1)))


def test_model_file_round_trip(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "=b", "ç"])
    model = KMeans(np.int64(4), init=X[:4], standardize=True, random_state=np.random.default_rng(0)).fit(frame)
    model.save(tmp_path / "model")
    loaded = KMeans.load(tmp_path / "model")
    for name in vars(model).keys() - {"labels_", "random_state", "_center_cache"}:
        np.testing.assert_equal(getattr(loaded, name), getattr(model, name))
    np.testing.assert_array_equal(loaded.transform(frame), model.transform(frame))
    with np.load(tmp_path / "model", allow_pickle=False) as archive:
        np.testing.assert_array_equal(archive["cluster_centers_"], model.cluster_centers_)
    with pytest.raises(NotFittedError):
        KMeans().save(tmp_path / "model")


def test_format_version_1_stays_readable():
    model = KMeans.load(Path(__file__).parents[1] / "fixtures" / "model-version-1.npz")
    assert model.cluster_centers_.tolist() == [[1, 10], [11, 30]]
    assert model.feature_names_in_.tolist() == ["a", "b"]
    assert model.predict([[12, 25], [3, 10]]).tolist() == [1, 0]


def replace_member(path, name, content):
    with zipfile.ZipFile(path) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    if not isinstance(content, bytes):
        np.save(buffer := io.BytesIO(), content)
        content = buffer.getvalue()
    with zipfile.ZipFile(path, "w") as archive:
        for each, stored in (members | {f"{name}.npy": content}).items():
            archive.writestr(each, stored)


def build_huge_header():
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)})
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "not a valid"),
        (lambda path: path.write_bytes(b""), "not a valid"),
        (lambda path: np.savez(path, x=X), "no format_version"),
        (lambda path: replace_member(path, "format_version", 3), "version 3"),
        (lambda path: replace_member(path, "cluster_centers_", np.zeros((4, 2))), r"shape \(4, 2\)"),
        (lambda path: replace_member(path, "cluster_centers_", np.full((4, 3), np.nan)), "not finite"),
        (lambda path: replace_member(path, "cluster_centers_", np.array([{}])), "not a valid"),
        (lambda path: replace_member(path, "cluster_centers_", build_huge_header()), "exceeds"),
    ],
)
def test_corrupt_model_files(tmp_path, damage, message):
    KMeans(4).fit(X).save(path := tmp_path / "model.npz")
    damage(path)
    with pytest.raises(ValueError, match=message):
        KMeans.load(path)


def test_callbacks_receive_the_weights():
    monitor = ScoringMonitor(scoring_train={"score": check_scoring(KMeans())})
    model = KMeans(4, random_state=0).set_callbacks(monitor).fit(X, sample_weight=np.arange(300.0))
    assert monitor.get_logs().train_scores[-1]["score"] == pytest.approx(-model.inertia_)
