"""Kinds of fault that users have reported against other k-means libraries, under each algorithm."""

import tracemalloc
from functools import partial

import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.exceptions import ConvergenceWarning

from daskmeans import KMeans


@pytest.fixture(params=["auto", "lloyd"])
def build(request):
    return partial(KMeans, algorithm=request.param, tol=0, random_state=0)


def as_column(values, dtype=float):
    return np.asarray(values, dtype).reshape(-1, 1)


def assert_solution(model, centers, inertia):
    np.testing.assert_allclose(np.sort(model.cluster_centers_.ravel()), centers, rtol=1e-12, atol=1e-12)
    assert model.inertia_ == pytest.approx(inertia, rel=1e-12, abs=0)


def test_float32_cancellation(build):
    h = 2**-10
    assert_solution(build(2).fit(as_column([-64 - h, -64 + h, 64 - h, 64 + h], "f4")), [-64, 64], 2**-18)


def test_float32_sums(build):
    assert_solution(build(1).fit(np.full((1000, 1), 3000001, "f4")), [3000001], 0)
    assert_solution(build(1).fit(np.resize(np.float32([-1, 1]), (20_000_000, 1))), [0], 2e7)


def test_distances_at_a_large_offset(build):
    centers, row = np.float32([[5e6, 5e6], [5e6 + 300, 5e6]]), np.float32([[5e6 + 290, 5e6]])
    model = build(2, init=centers).fit(centers)
    for X in (row, sp.csr_array(row)):
        assert model.predict(X).tolist() == [1]
        assert model.transform(X).tolist() == [[290, 10]]


def test_weights_are_not_normalized(build):
    assert_solution(build(1).fit(as_column([0, 6]), sample_weight=[5, 10]), [4], 120)


@pytest.mark.parametrize("seed", range(10))
def test_seeding_uses_weights(build, seed):
    model = build(2, random_state=seed).fit(as_column([0, 10, 1000]), sample_weight=[1e6, 1e6, 1e-6])
    np.testing.assert_allclose(np.sort(model.cluster_centers_.ravel()), [0, 10], atol=1e-6)
    assert model.inertia_ == pytest.approx(0.9801)


@pytest.mark.parametrize("init", ["k-means||", "k-means++", "random", "random-partition"])
@pytest.mark.parametrize("values", [[1, 4, 9], [0.1, 0.7, 1e9 / 3]])
def test_duplicate_rows(build, init, values):
    X = as_column(np.repeat(values, 5))
    with pytest.warns(ConvergenceWarning, match="distinct clusters"):
        model = build(5, init=init).fit(X)
    assert (model.inertia_, len(set(model.labels_))) == (0, 3)
    assert model.cluster_centers_.shape == (5, 1)
    assert np.isfinite(model.cluster_centers_).all()
    assert_solution(build(3, init=init).fit(X), values, 0)


@pytest.mark.parametrize("parameters", [{}, {"standardize": True}, {"metric": "kl"}])
def test_relocation_does_not_cycle(build, parameters):
    with pytest.warns(ConvergenceWarning):
        model = build(4, init=as_column([0.5, 5, 20, 30]), max_iter=10_000, **parameters).fit(as_column([0, 3, 3, 8]))
    assert model.inertia_ < 1e-14
    assert model.n_iter_ < 8


def test_one_row_per_cluster(build):
    model = build(4).fit(np.eye(4))
    assert (sorted(model.labels_), model.inertia_) == ([0, 1, 2, 3], 0)


def test_inertia_covers_every_row(build):
    assert_solution(build(1).fit(as_column(np.arange(100_000))), [49_999.5], 83_333_333_325_000)


def test_outputs_refer_to_the_returned_centers():
    X = as_column([0, 1, 2, 9, 10])
    model = KMeans(2, init=as_column([0, 1]), max_iter=1, algorithm="lloyd").fit(X)
    assert_solution(model, [0, 5.5], 37.5)
    assert (model.labels_.tolist(), model.score(X), model.n_iter_) == ([0, 0, 0, 1, 1], -37.5, 1)


def test_transform_is_not_squared(build):
    assert build(2, init=[[0, 0], [6, 8]]).fit([[0, 0], [6, 8]]).transform([[3, 4]]).tolist() == [[5, 5]]


def test_chunk_layouts(build):
    X = as_column([0, 2, 10, 12])
    assert_solution(build(2).fit(da.from_array(X, chunks=((2, 0, 2), 1))), [1, 11], 4)
    assert_solution(build(2).fit(dd.from_pandas(pd.DataFrame(X), npartitions=2).values), [1, 11], 4)
    assert_solution(build(1).fit(da.from_array(as_column([1, 2, 3, 10]), chunks=((3, 1), 1))), [4], 50)


def test_input_types(build, tmp_path):
    assert_solution(build(2).fit(as_column([0, 2, 250, 254], "u1")), [1, 252], 10)
    np.save(tmp_path / "rows.npy", X := as_column([0, 2, 10, 12]))
    assert_solution(build(2).fit(np.load(tmp_path / "rows.npy", mmap_mode="r")), [1, 11], 4)
    matrix = sp.csr_array(X)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    assert_solution(build(2).fit(matrix), [1, 11], 4)
    assert matrix.indices.dtype == np.int64
    np.testing.assert_array_equal(matrix.toarray(), X)


@pytest.mark.parametrize("init", ["k-means||", "k-means++", "random", "random-partition"])
def test_every_init_without_a_seed(build, init):
    assert_solution(build(2, init=init, random_state=None).fit(as_column([0, 2, 10, 12])), [1, 11], 4)


def test_init_of_the_wrong_length(build):
    with pytest.raises(ValueError, match=r"\(3, 1\).*n_clusters=2"):
        build(2, init=as_column([0, 1, 2])).fit(as_column([0, 2, 10, 12]))


def test_task_order_does_not_change_sums(build, client):
    X = da.from_array(np.random.default_rng(1).normal(size=(5000, 40)), chunks=(500, 40))
    models = [build(6, max_iter=5).fit(X) for _ in range(3)]
    assert len({(each.cluster_centers_.tobytes(), np.asarray(each.labels_).tobytes()) for each in models}) == 1


def test_no_distance_matrix_is_held(build):
    X = np.random.default_rng(0).random((200_000, 2))
    build(2500, max_iter=2, tol=1e-2).fit(X[:20_000])  # Tracing the compilation of the kernels would take a minute.
    tracemalloc.start()
    try:
        build(5000, max_iter=2, tol=1e-2).fit(X)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 200e6


def test_missing_values(build, tmp_path):
    X = as_column([0, 2, np.nan, 10, 12])
    with pytest.raises(ValueError, match="NaN at row 2"):
        build(2).fit(X)
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("x", data=np.nan_to_num(X, nan=-9999)).attrs["_FillValue"] = -9999.0
    for model in (build(2, nan_policy="omit").fit(X), build(2).fit(tmp_path / "rows.h5")):
        assert_solution(model, [1, 11], 4)
        assert np.asarray(model.labels_).tolist() in ([0, 0, -1, 1, 1], [1, 1, -1, 0, 0])


def test_cosine_ignores_row_length(build):
    model = build(1, metric="cosine").fit([[100, 0], [0, 1]])
    assert_solution(model, [0.5**0.5] * 2, 2 - 2**0.5)


@pytest.mark.parametrize("algorithm", ["auto", "lloyd"])
def test_seeding_finds_separated_clusters(algorithm):
    X = np.repeat(100 * np.eye(10), 50, axis=0) + np.random.default_rng(0).normal(size=(500, 10))
    for seed in range(40):
        model = KMeans(10, algorithm=algorithm, random_state=seed).fit(X)
        assert model.cluster_sizes_.tolist() == [50] * 10
        assert model.inertia_ == pytest.approx(4876.42, abs=0.01)


@pytest.mark.parametrize("init", ["k-means||", "random", "random-partition"])
def test_duplicate_sparse_rows_converge(build, init):
    X = sp.csr_array(np.repeat([[0.1, 0], [0.7, 0.3]], 3000, axis=0))
    with pytest.warns(ConvergenceWarning):
        model = build(40, init=init, n_init=1).fit(X)
    assert (model.inertia_, len(set(model.labels_))) == (0, 2)
    assert model.n_iter_ < 6
