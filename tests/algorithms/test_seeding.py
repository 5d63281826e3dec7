import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.exceptions import ConvergenceWarning

from daskmeans import KMeans
from daskmeans.algorithms.priority import Request, draw_priority_sample
from daskmeans.algorithms.sampling import draw_sample
from daskmeans.algorithms.seeding import choose_initial_centers
from daskmeans.assignment.metrics import Euclidean
from daskmeans.points.local import MemoryPoints
from tests.support.oracles import make_blobs


def hold_rows(X, weights=None):
    return MemoryPoints.from_rows(X, weights, Euclidean(), 8)


# Spambase: Bahmani et al. (2012). Cloud, per row: Arthur and Vassilvitskii (2007).
@pytest.mark.parametrize(
    ("name", "n_clusters", "published"),
    [
        ("spambase", 20, 234e5),
        ("spambase", 50, 66e5),
        ("spambase", 100, 24e5),
        ("cloud", 10, 6151.2 * 1024),
        ("cloud", 25, 2064.9 * 1024),
        ("cloud", 50, 1133.7 * 1024),
    ],
)
def test_median_inertia_is_no_worse_than_published(data_directory, name, n_clusters, published):
    X = np.load(data_directory / f"{name}.npz")["X"]
    inertias = [KMeans(n_clusters, algorithm="lloyd", tol=0, random_state=seed).fit(X).inertia_ for seed in range(31)]
    assert np.median(inertias) <= published


@pytest.mark.parametrize("init", ["k-means||", "k-means++", "random"])
def test_centers_are_distinct_rows_of_positive_weight(init):
    X, weights = make_blobs(400, 3, 5)[0], np.arange(400) % 2.0
    for seed in range(5):
        centers = choose_initial_centers(hold_rows(X, weights), init, 20, seed).values
        assert len({tuple(row) for row in centers} & {tuple(row) for row in X[1::2]}) == 20


def test_forgy_draws_every_row_equally_often():
    points = hold_rows(np.arange(10.0)[:, None])
    draws = np.concatenate([choose_initial_centers(points, "random", 2, seed).values for seed in range(500)])
    np.testing.assert_allclose(np.bincount(draws.ravel().astype(int)), 100, atol=35)


def test_random_partition_starts_near_the_mean():
    X = make_blobs(20_000, 3, 5)[0]
    centers = choose_initial_centers(hold_rows(X), "random-partition", 4, 0).values
    assert len(np.unique(centers, axis=0)) == 4
    assert (np.abs(centers - X.mean(axis=0)) < 5 * X.std(axis=0) / 5000**0.5).all()


def test_restarts_keep_the_lowest_inertia():
    X = make_blobs(600, 2, 15)[0]
    parameters = {"init": "random", "algorithm": "lloyd", "random_state": 1}
    inertias = [KMeans(15, n_init=n_init, **parameters).fit(X).inertia_ for n_init in (1, 3, 10, 30)]
    assert inertias == sorted(inertias, reverse=True)
    assert inertias[-1] < inertias[0]
    assert KMeans(15, **parameters).fit(X).inertia_ == inertias[2]


def test_priority_sample_is_unbiased_and_keeps_outliers():
    rng = np.random.default_rng(0)
    X, weights = rng.standard_cauchy((20_000, 1)), rng.exponential(size=20_000)
    points, totals = hold_rows(X, weights), []
    for seed in range(100):
        request = Request(seed, np.ones(1), np.zeros(2), 200)
        rows = draw_priority_sample(points, points.build_unit_centers(1), request).get_rows()
        assert len(rows.indices) <= 400
        assert (weights * X[:, 0] ** 2).argmax() in rows.indices
        totals.append((rows.weights.sum(), rows.weights @ np.abs(rows.rows[:, 0])))
    np.testing.assert_allclose(np.mean(totals, axis=0), [weights.sum(), weights @ np.abs(X[:, 0])], rtol=0.02)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_sample_size_holds_when_the_pilot_misleads(scale):
    X, weights = np.random.default_rng(0).normal(size=(160_000, 2)), np.ones(160_000)
    is_pilot = np.arange(160_000) % 20_000 // 1000 == 10
    X[is_pilot], weights[is_pilot] = scale * X[is_pilot], scale
    rows = draw_sample(hold_rows(X, weights), 4, 4000, 0).get_rows()
    assert 500 <= len(rows.indices) <= 8000
    assert rows.weights.sum() == pytest.approx(weights.sum(), rel=0.1)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "kl"])
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_scalable_seeding_ends_with_fewer_distinct_rows_than_clusters(metric, kind):
    X = np.tile(np.random.default_rng(0).uniform(0.1, 1, (5, 7)), (100, 1))
    with pytest.warns(ConvergenceWarning):
        model = KMeans(8, algorithm="lloyd", metric=metric, random_state=0).fit(kind(X))
    assert len(set(model.labels_)) == 5
