import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog

from daskmeans import KMeans
from daskmeans.algorithms.balancing.transport import Duals, solve_transport
from daskmeans.assignment import candidates as candidates_module
from daskmeans.assignment.candidates import Candidates
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import METRICS
from tests.support.oracles import compute_costs, make_blobs


def compute_optimal_cost(costs, min_size, max_size, supplies=1):
    row_count, n_clusters = costs.shape
    row_sums = sparse.kron(sparse.eye(row_count), np.ones((1, n_clusters)))
    sizes = sparse.kron(np.ones((1, row_count)), sparse.eye(n_clusters))
    limits = np.repeat([max_size, -min_size], n_clusters)
    return linprog(costs.ravel(), sparse.vstack([sizes, -sizes]), limits, row_sums, np.ones(row_count) * supplies).fun


@pytest.mark.parametrize("seed", range(30))
def test_routing_from_any_offsets_is_optimal(seed):
    rng = np.random.default_rng(seed)
    n_clusters, supplies = rng.integers(2, 9), rng.integers(1, 1 + [1, 20][seed % 2], 40)
    costs = rng.integers(5, size=(40, n_clusters)) + (seed % 3 > 0) * rng.exponential(size=(40, n_clusters))
    mean = supplies.sum() / n_clusters
    limits = int(mean * rng.choice([0, 0.8, 1])), int(np.ceil(mean * rng.choice([1, 1.2, 9])))
    duals = Duals(rng.normal(size=n_clusters) * (seed % 5 > 0))
    labels = np.argsort(costs + duals.offsets, axis=1).astype(np.int32)
    candidates = Candidates(labels, np.take_along_axis(costs + duals.offsets, labels, axis=1))
    sizes = np.bincount(labels[:, 0], supplies, n_clusters).astype(np.int64)

    routing = solve_transport(candidates, supplies, sizes, duals, limits)

    assert routing.is_optimal
    assert limits[0] <= routing.sizes.min() <= routing.sizes.max() <= limits[1]
    np.testing.assert_array_equal(routing.counts.sum(axis=1), supplies)
    np.testing.assert_array_equal(routing.sizes, np.bincount(labels.ravel(), routing.counts.ravel()))
    total = (np.take_along_axis(costs, labels, axis=1) * routing.counts).sum()
    assert total == pytest.approx(compute_optimal_cost(costs, *limits, supplies), abs=1e-7)
    scores = np.take_along_axis(costs + routing.duals.offsets, labels, axis=1)
    assert (scores - scores.min(axis=1, keepdims=True))[routing.counts > 0].max() < 1e-12


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("n_clusters", "min_size", "max_size"), [(2, 150, 150), (7, 0, 48), (9, 30, 300), (60, 5, 5)])
def test_labels_are_the_optimal_assignment_to_the_final_centers(metric, n_clusters, min_size, max_size):
    X = np.random.default_rng(1).lognormal(size=(300, 4))
    model = KMeans(n_clusters, metric=metric, min_cluster_size=min_size, max_cluster_size=max_size, random_state=0)
    costs = compute_costs(X, model.fit(X).cluster_centers_, metric)
    assert costs[np.arange(300), model.labels_].sum() == pytest.approx(model.inertia_, rel=1e-9)
    assert model.inertia_ == pytest.approx(compute_optimal_cost(costs, min_size, max_size), rel=1e-7)
    assert (model.predict(X) != model.labels_).sum() <= 3


@pytest.mark.usefixtures("_small_samples")
def test_passes_end_near_the_optimal_assignment():
    X, _ = make_blobs(2400, 3, 4, spread=2)
    model = KMeans(6, min_cluster_size=400, max_cluster_size=400, random_state=0).fit(X)
    optimum = compute_optimal_cost(compute_costs(X, model.cluster_centers_), 400, 400)
    assert optimum * (1 - 1e-9) <= model.inertia_ <= optimum * 1.0005


@pytest.mark.parametrize("is_searched", [False, True])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_candidates_are_the_centers_of_lowest_score(monkeypatch, is_searched, metric):
    monkeypatch.setattr(candidates_module, "_MIN_SEARCHED_WORK", 0 if is_searched else np.inf)
    rng = np.random.default_rng(2)
    X, values = rng.normal(size=(203, 9)), METRICS[metric]().project(rng.normal(size=(300, 9)))
    offsets, required = rng.normal(size=300) / 10, rng.integers(300, size=203, dtype=np.int32)
    X[5], X[100:], values[:20], offsets[:20] = np.nan, values[0], values[0], -1
    candidates = Candidates.allocate(203, 300)

    candidates.fill(X, np.arange(203), Centers(values, METRICS[metric](), offsets=offsets), required)

    assert (candidates.labels[5] == -1).all()
    is_valid = np.arange(203) != 5
    (labels, scores), expected = candidates.select(is_valid), compute_costs(X[is_valid], values, metric) + offsets
    np.testing.assert_allclose(scores, np.take_along_axis(expected, labels, axis=1), atol=1e-6)
    np.testing.assert_allclose(scores[:, :3], np.sort(expected)[:, :3], atol=1e-6)
    assert (labels == required[is_valid, None]).any(axis=1).all()
    assert len(set(labels[100:, 0])) > 15  # Duplicate rows spread over the 20 tied centers.
