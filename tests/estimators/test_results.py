"""Nearest centers, exemplars, samples and written labels, against NumPy."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chisquare

from daskmeans import KMeans
from daskmeans.estimators import center_cache
from daskmeans.io.arrays import chunking
from daskmeans.io.opening import open_source
from tests.support.oracles import compute_costs, make_blobs

X = np.abs(make_blobs(900, 5, 6)[0]) + 0.1
X[700:] = X[:200]  # Equal rows in different blocks test the rule for ties.
CENTERS = np.vstack([X[:6] + 0.01, X[1] + 0.01])  # The last center repeats another, so its cluster is empty.
METRICS = ["euclidean", "cosine", "kl"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(chunking, "BLOCK_BYTES", 8000)


def compute_distances(rows, centers, metric):
    costs = compute_costs(rows, centers, metric)
    return np.sqrt(costs) if metric == "euclidean" else costs


@pytest.mark.parametrize("metric", METRICS)
def test_results_equal_a_brute_force(convert, metric):
    model, rows = KMeans.from_centers(CENTERS, metric=metric), convert(X)
    assert (source := open_source(rows)).is_in_memory or len(source.row_chunks[0]) > 1
    table = compute_distances(X[:700], CENTERS[:6], metric)[np.r_[:700, :200]][:, [*range(6), 1]]
    order = np.argsort(table, axis=1, kind="stable")
    labels, distances = model.assign(rows, n_nearest=3)
    assert_array_equal(labels, order[:, :3])
    assert_allclose(distances, np.take_along_axis(table, order[:, :3], axis=1), atol=1e-11)

    indices, distances = model.find_exemplars(rows, n_rows=160)
    sample = model.sample_clusters(rows, 130, random_state=0)
    assert_array_equal(sample, np.unique(model.sample_clusters(X, 130, random_state=0)))
    for label in range(len(CENTERS)):
        members = np.flatnonzero(order[:, 0] == label)
        expected = members[np.argsort(table[members, label], kind="stable")][:160]
        padding = np.ones(160 - len(expected), int)
        assert_array_equal(indices[label], np.r_[expected, -padding])
        assert_allclose(distances[label], np.r_[table[expected, label], np.nan * padding], atol=1e-11)
        assert np.isin(sample, members).sum() == min(len(members), 130)


def test_sample_is_uniform_within_each_cluster():
    rows, model = np.arange(40.0)[:, None], KMeans.from_centers([[0], [19]])
    counts = np.bincount(np.concatenate([model.sample_clusters(rows, 4, random_state=seed) for seed in range(300)]))
    assert min(chisquare(part).pvalue for part in (counts[:10], counts[10:])) > 0.01


def test_omitted_rows_are_no_members():
    model, rows = KMeans.from_centers([[0], [10]]).set_params(nan_policy="omit"), [[np.nan], [1], [9]]
    assert model.find_exemplars(rows, 2)[0].tolist() == [[1, -1], [2, -1]]
    assert model.sample_clusters(rows, 10**12).tolist() == [1, 2]
    assert model.assign(rows, 2)[0].tolist() == [[-1, -1], [0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("method", "count", "name"),
    [
        ("assign", 0, "n_nearest"),
        ("assign", 8, "n_nearest"),
        ("find_exemplars", 1.5, "n_rows"),
        ("find_exemplars", 10**12, "n_rows"),
        ("sample_clusters", 0, "rows_per_cluster"),
    ],
)
def test_bad_count_is_refused_before_opening(method, count, name):
    with pytest.raises(ValueError, match=name):
        getattr(KMeans.from_centers(CENTERS), method)("absent.zarr", count)


@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
def test_written_labels_keep_their_columns(tmp_path, request, scheduler):
    if scheduler == "cluster":
        request.getfixturevalue("client")
    frame = pd.DataFrame({"key": [f"row {index}" for index in range(len(X))], "vector": list(X)})
    for index in range(12):
        frame[75 * index : 75 * (index + 1)].to_parquet(tmp_path / f"part-{index}.parquet", index=False)
    model, pattern = KMeans.from_centers(CENTERS[:6]), f"{tmp_path}/part-*.parquet"
    table = compute_distances(X, CENTERS[:6], "euclidean")
    model.write_labels(pattern, tmp_path / "nearest.parquet", keep_columns=["key"], distances=True, n_nearest=2)
    written = pd.read_parquet(tmp_path / "nearest.parquet")
    assert written["key"].tolist() == frame["key"].tolist()
    assert_array_equal(np.stack(written["label"]), table.argsort(axis=1)[:, :2])
    assert_allclose(np.stack(written["distance"]), np.sort(table, axis=1)[:, :2])

    model.write_labels(pattern, tmp_path / "clusters", keep_columns=["key", "vector"], partition_by_label=True)
    for label in range(6):
        written = pq.read_table(tmp_path / "clusters" / f"label={label}").to_pandas()
        indices = [int(key.removeprefix("row ")) for key in written["key"]]
        assert sorted(indices) == np.flatnonzero(table.argmin(axis=1) == label).tolist()
        assert_array_equal(np.stack(written["vector"]), X[indices])
        assert_allclose(written["distance"], np.sort(table[indices, label]))
    with pytest.raises(ValueError, match="is the input"):
        model.write_labels(pattern, tmp_path / "part-3.parquet", overwrite=True)


def test_empty_shard(tmp_path):
    frame = pd.DataFrame({"x": X[:, 0], "y": X[:, 1]})
    frame[:0].to_parquet(path := tmp_path / "empty.parquet")
    model = KMeans(3).fit(frame)
    centers = model.cluster_centers_.copy()
    assert (model.find_exemplars(path)[0] == -1).all()
    assert len(model.sample_clusters(path, 3)) == model.score(path) == 0
    model.write_labels(path, tmp_path / "labels.parquet", distances=True, n_nearest=2)
    assert len(pd.read_parquet(tmp_path / "labels.parquet")) == 0
    assert_array_equal(model.partial_fit(path).cluster_centers_, centers)
    assert model.cluster_sizes_.sum() == len(X)


def test_labels_of_a_shuffled_dask_frame_are_assignable():
    frame = pd.DataFrame({"customer_id": np.arange(len(X)), "x": X[:, 0], "y": X[:, 1]})
    lazy = dd.from_pandas(frame, npartitions=4).shuffle("customer_id")
    model = KMeans(3, random_state=0).fit(lazy)
    labels, distances = model.assign(lazy)
    result = lazy.assign(fitted=model.labels_, label=labels, distance=distances).compute()
    table = compute_distances(result[["x", "y"]], model.cluster_centers_, "euclidean")
    assert_array_equal(result["fitted"], table.argmin(axis=1))
    assert_array_equal(result["label"], table.argmin(axis=1))
    assert_allclose(result["distance"], table.min(axis=1))


@pytest.mark.parametrize("metric", METRICS)
def test_model_from_centers_saves_and_updates(tmp_path, metric):
    centers = CENTERS[:6].astype(np.float32)
    KMeans.from_centers(centers, metric=metric).save(tmp_path / "model.npz")
    model, labels = KMeans.load(tmp_path / "model.npz"), compute_costs(X, centers, metric).argmin(axis=1)
    assert_array_equal(model.predict(X), labels)
    assert_array_equal(model.partial_fit(X).cluster_sizes_, np.bincount(labels))


@pytest.mark.parametrize(
    ("centers", "metric", "message"),
    [
        ([1, 2], "euclidean", "2D"),
        ([[1, np.nan]], "euclidean", "NaN"),
        ([[0, 0]], "cosine", "zeros"),
        ([[-1, 1]], "kl", "negative"),
        ([[1, 1]], "manhattan", "metric"),
    ],
)
def test_bad_centers_are_refused(centers, metric, message):
    with pytest.raises(ValueError, match=message):
        KMeans.from_centers(centers, metric=metric)


@pytest.mark.parametrize("dtype", ["<f8", ">f4", "f2", "u1"])
def test_few_rows_get_the_labels_and_errors_of_many(dtype):
    model, rows = KMeans.from_centers(CENTERS), np.asfortranarray(X[:40].astype(dtype))
    labels = np.concatenate([model.predict(part) for part in np.split(rows, 20)])
    assert_array_equal(labels, compute_costs(rows, CENTERS).argmin(axis=1))
    assert labels.dtype == np.int32
    with pytest.raises(ValueError, match="expecting 5 features"):
        model.predict(rows[:1, :4])
    with pytest.raises(ValueError, match="NaN at row 1"):
        model.predict(rows[:2] * [[1], [np.nan]])
    assert model.set_params(nan_policy="omit").predict(rows[:2] * [[1], [np.nan]]).tolist() == [labels[0], -1]


def test_every_change_of_the_centers_reaches_predict():
    model = KMeans.from_centers([[0.0], [10.0]])

    def predict_twice():
        return [model.predict([[4.0]])[0] for _ in range(2)]

    assert predict_twice() == [0, 0]
    model.cluster_centers_[1] = 5
    assert predict_twice() == [1, 1]
    model.cluster_centers_ = [[4], [6]]
    assert predict_twice() == [0, 0]
    for obtain in (lambda array: array, lambda array: array[:], lambda array: np.asarray(memoryview(array))):
        centers, expected = obtain(model.cluster_centers_), 1 - predict_twice()[0]
        centers[:] = centers[::-1].copy()
        del centers
        assert predict_twice() == [expected] * 2
    assert pickle.loads(pickle.dumps(model)).predict([[4.0]])[0] == expected
    model.cluster_centers_[0] = np.nan
    with pytest.raises(ValueError, match="cluster_centers_"):
        model.predict([[4.0]])


def test_unreachable_centers_are_not_compared(monkeypatch):
    model = KMeans(3).fit(X)
    model.cluster_centers_ = centers = model.cluster_centers_ + 1
    restored = pickle.loads(pickle.dumps(model, protocol=5))
    expected, _ = model.predict(X), restored.predict(X)
    monkeypatch.setattr(center_cache, "_is_packed", lambda *_: pytest.fail("The centers were compared."))
    assert_array_equal(model.predict(X), expected)
    assert_array_equal(restored.predict(X), expected)
    assert_array_equal(expected, compute_costs(X, centers).argmin(axis=1))


def test_assigned_cosine_centers_need_no_unit_length():
    model = KMeans(6, metric="cosine").fit(X)
    model.cluster_centers_ = CENTERS[:6]
    assert_allclose(model.transform(X), compute_costs(X, CENTERS[:6], "cosine"), atol=1e-12)
