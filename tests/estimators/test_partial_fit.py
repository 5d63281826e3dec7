import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.cluster import MiniBatchKMeans
from sklearn.preprocessing import normalize

from daskmeans import KMeans
from tests.support.oracles import compute_costs, make_blobs

X = np.abs(make_blobs(600, 3, 4)[0]) + 0.1
WEIGHTS = np.random.default_rng(0).uniform(0, 3, len(X))


def compute_scale(batches):
    rows, weights = map(np.concatenate, zip(*batches, strict=True))
    return np.sqrt(np.cov(rows.T, aweights=weights, ddof=0).diagonal())


def stream_batches(centers, batches, metric="euclidean", standardize=False):
    """Assign each batch, then move its rows' centers one row at a time. Returns the centers, weights and sizes."""
    project = normalize if metric == "cosine" else np.array
    centers, totals, sizes = project(centers), np.zeros(len(centers)), np.zeros(len(centers), int)
    for index, (rows, weights) in enumerate(batches):
        scale = compute_scale(batches[: index + 1]) if standardize else 1
        labels = compute_costs(rows / scale, centers / scale, metric).argmin(axis=1)
        for row, weight, label in zip(project(rows), weights, labels, strict=True):
            totals[label] += weight
            sizes[label] += 1
            centers[label] += weight / totals[label] * (row - centers[label])
        centers = project(centers)
    return centers, totals, sizes


def test_single_rows_follow_macqueen():
    model, centers, counts = KMeans(4, random_state=0).partial_fit(X[:4]), X[:4].copy(), np.ones(4)
    order = compute_costs(centers, model.cluster_centers_).argmin(axis=1)
    for row in X[4:]:
        model.partial_fit(row[None])
        label = np.square(centers - row).sum(axis=1).argmin()
        counts[label] += 1
        centers[label] += (row - centers[label]) / counts[label]
    np.testing.assert_allclose(model.cluster_centers_[order], centers)
    np.testing.assert_array_equal(model.cluster_sizes_[order], counts)
    assert model.n_iter_ == len(X) - 3


@pytest.mark.parametrize("parameters", [{}, {"metric": "cosine"}, {"metric": "kl"}, {"standardize": True}], ids=str)
def test_weighted_batches_of_each_kind(convert, parameters):
    model, batches = KMeans(4, init=X[:4], **parameters), list(zip(np.split(X, 3), np.split(WEIGHTS, 3), strict=True))
    for rows, weights in batches:
        model.partial_fit(convert(rows), sample_weight=weights)
    scale = compute_scale(batches) if model.standardize else 1
    centers, totals, sizes = stream_batches(X[:4], batches, model.metric, model.standardize)
    np.testing.assert_allclose(model.cluster_centers_, centers)
    np.testing.assert_allclose(model.cluster_weights_, totals)
    np.testing.assert_array_equal(model.cluster_sizes_, sizes)
    costs = compute_costs(rows / scale, centers / scale, model.metric)
    np.testing.assert_array_equal(model.labels_, costs.argmin(axis=1))
    assert model.inertia_ == pytest.approx(weights @ costs.min(axis=1))


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("start", ["fit", "partial_fit"])
@pytest.mark.parametrize("parameters", [{}, {"metric": "cosine"}, {"standardize": True}], ids=str)
def test_saved_and_pickled_models_continue_bit_for_bit(tmp_path, kind, start, parameters):
    model = getattr(KMeans(4, random_state=0, **parameters), start)(kind(X[:200])).partial_fit(kind(X[200:300]))
    model.save(tmp_path / "model.npz")
    copies = KMeans.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))
    model.partial_fit(kind(X[300:]))
    assert model.cluster_sizes_.sum() == len(X)
    for copy in copies:
        np.testing.assert_equal(copy.partial_fit(kind(X[300:])).__getstate__(), model.__getstate__())


@pytest.mark.parametrize("parameters", [{}, {"init": "random"}, {"algorithm": "lloyd"}, {"n_init": 2}], ids=str)
def test_large_batches_are_no_worse_than_scikit_learn(parameters):
    rows = make_blobs(80_000, 8, 30)[0]
    model, peer = KMeans(20, random_state=0, **parameters), MiniBatchKMeans(20, random_state=0)
    for batch in np.split(rows, 4):
        model.partial_fit(batch)
        peer.partial_fit(batch)
    np.testing.assert_array_equal(model.labels_, compute_costs(batch, model.cluster_centers_).argmin(axis=1))
    assert model.score(rows) > 1.03 * peer.score(rows)


@pytest.mark.parametrize(
    ("rows", "weights", "message"),
    [
        (np.vstack([X, [np.nan, 0, 0]]), None, "NaN at row 600"),
        (X, -WEIGHTS, "sample_weight must be finite"),
        (X * 1e150, 1e100, "overflows float64"),
        (X[:, :2], None, "X has 2 features, but KMeans is expecting 3"),
        (pd.DataFrame(X, columns=["a", "b", "d"]), None, "lacks features"),
    ],
)
def test_a_failed_call_leaves_the_model_unchanged(rows, weights, message):
    model = KMeans(4, random_state=0).partial_fit(pd.DataFrame(X, columns=["a", "b", "c"])).partial_fit(X)
    expected = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.partial_fit(rows, sample_weight=weights)
    assert pickle.dumps(model) == expected


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_scale_follows_features_that_are_constant_or_narrow_at_first(kind):
    rows = np.random.default_rng(0).normal(size=(1000, 4)) * [1, 1000, 1000, 0] + [0, 0, 0, 0.3]
    rows[:300, 1], rows[:300, 2] = 0.7, rows[:300, 2] / 1e6
    model = KMeans(4, standardize=True, random_state=0)
    for batch in np.split(rows, 10):
        model.partial_fit(kind(batch))
    np.testing.assert_allclose(model.scale_, [*rows.std(axis=0)[:3], 1])


def test_omitted_rows_accumulate():
    rows = np.vstack([X, [np.nan, 0, 0]])
    model = KMeans(4, nan_policy="omit", random_state=0).partial_fit(rows).partial_fit(rows)
    assert (model.n_omitted_, model.cluster_sizes_.sum(), model.labels_[-1]) == (2, 1200, -1)
    expected = model.cluster_centers_
    np.testing.assert_array_equal(model.partial_fit(rows[-1:]).cluster_centers_, expected)
    assert (model.n_omitted_, model.inertia_, model.labels_.tolist()) == (3, 0, [-1])


def test_a_small_first_batch_needs_an_init_array():
    model = KMeans(4)
    with pytest.raises(ValueError, match="first batch has n_samples=3, which should be >= n_clusters=4"):
        model.partial_fit(X[:3])
    assert not hasattr(model, "cluster_centers_")
    assert model.set_params(init=X[:4]).partial_fit(X[2:3]).cluster_sizes_.tolist() == [0, 0, 1, 0]
    with pytest.raises(ValueError, match="n_clusters=5, but the model has 4 centers"):
        model.set_params(n_clusters=5).partial_fit(X)
