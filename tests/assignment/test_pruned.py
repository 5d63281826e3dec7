"""The pruned search gives the labels, costs and totals of the filter, and the nearest centers of a brute force."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from daskmeans.assignment import pruned, subspace
from daskmeans.assignment.base import NO_VECTOR
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.dense import DenseAssigner
from daskmeans.assignment.metrics import METRICS, Cosine, Euclidean
from tests.support.distributions import DISTRIBUTIONS
from tests.support.oracles import compute_costs


def draw_low_rank(rng, shape):
    basis = np.random.default_rng(0).normal(size=(6, shape[1]))
    return rng.normal(size=(shape[0], 6)) @ basis + 0.1 * rng.normal(size=shape)


DRAWS = DISTRIBUTIONS | {"low rank": draw_low_rank, "constant": lambda rng, shape: np.ones(shape)}
CASES = st.tuples(
    st.integers(1, 150),
    st.sampled_from([1, 3, 8, 17, 35, 130]),
    st.sampled_from([64, 65, 97, 700]),
    st.sampled_from([*sorted(DRAWS), "low rank", "low rank"]),
    st.integers(0, 2**32),
)


def run_assigner(assigner, rows, weights=NO_VECTOR):
    output = assigner.allocate_output(np.zeros(len(rows), np.int32), with_costs=True, with_totals=True)
    return assigner.assign(rows, weights, output, None, 0)[0], *output


def assert_matches_filter(centers, rows, weights=NO_VECTOR):
    assigner = centers.get_assigner(rows)
    assigner.expect_rows(10**9)
    expected = run_assigner(DenseAssigner(centers.values, centers.metric, None, b""), rows, weights)
    np.testing.assert_equal(run_assigner(assigner, rows, weights), expected)
    return assigner._update_lineage(rows, 1).plan


def find_nearest(centers, rows, nearest_count):
    labels, costs = np.empty((rows.shape[0], nearest_count), np.int32), np.empty((rows.shape[0], nearest_count))
    return centers.get_assigner(rows).find_nearest(rows, labels, costs), labels, costs


@settings(max_examples=100)
@given(CASES, st.sampled_from(["euclidean", "cosine", "scaled"]))
def test_forced_pruning_matches_the_filter(case, metric_name):
    row_count, feature_count, n_clusters, distribution, seed = case
    rng, draw = np.random.default_rng(seed), DRAWS[distribution]
    rows = draw(rng, (row_count, feature_count))
    rows[rng.random(row_count) < 0.05] *= 50
    rows[rng.random(row_count) < 0.05, 0] = np.nan
    metric = Euclidean(rng.lognormal(size=feature_count)) if metric_name == "scaled" else METRICS[metric_name]()
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(pruned, "_MIN_FILTER_RATIO", 0)
        patch.setattr(subspace.CostModel, "estimate_filter", lambda _: 1e5)
        centers = Centers.from_rows(draw(rng, (n_clusters, feature_count)), metric)
        assert_matches_filter(centers, rows, rng.random(row_count))
        # The plan outlives the centers that it was made for.
        moved = metric.project(3 * centers.values[::-1] + draw(rng, centers.values.shape))
        assert_matches_filter(centers.move_to(moved), rows)


@pytest.mark.parametrize("metric", [Euclidean(), Cosine()])
@pytest.mark.parametrize("dtype", ["f2", "f4", "u1"])
def test_structured_rows_are_pruned_over_several_ranges_of_centers(metric, dtype):
    rng = np.random.default_rng(1)
    values = (128 + 10 * draw_low_rank(rng, (17_500, 96))).clip(0, 255)
    rows = values[:300].astype(dtype)
    assert assert_matches_filter(Centers.from_rows(values[500:], metric), rows).stages


def test_rows_next_to_a_boundary_get_the_nearer_center():
    rng = np.random.default_rng(2)
    centers = Centers(draw_low_rank(rng, (2000, 64)), Euclidean())
    _, neighbors, _ = find_nearest(centers, centers.values, 2)
    first, second = centers.values[neighbors.T]
    rows = (first + second) / 2 + (first - second) * rng.normal(size=(2000, 1)) * 10.0 ** rng.integers(
        -15, -2, (2000, 1)
    )
    assert assert_matches_filter(centers, rows).stages


def test_isotropic_rows_keep_the_filter():
    values = np.random.default_rng(3).normal(size=(2200, 256))
    assert not assert_matches_filter(Centers(values[200:], Euclidean()), values[:200]).stages


@settings(max_examples=50)
@given(CASES, st.sampled_from([2, 8, 40, 64]))
def test_nearest_centers_match_a_brute_force(case, nearest_count):
    row_count, feature_count, n_clusters, distribution, seed = case
    rng, draw = np.random.default_rng(seed), DRAWS[distribution]
    rows, centers = draw(rng, (row_count, feature_count)), Centers(draw(rng, (n_clusters, feature_count)), Euclidean())
    invalid_count, labels, costs = find_nearest(centers, rows, nearest_count)
    expected = compute_costs(rows, centers.values)
    assert invalid_count == 0
    np.testing.assert_allclose(costs, np.sort(expected)[:, :nearest_count], rtol=1e-13)
    np.testing.assert_allclose(costs, np.take_along_axis(expected, labels, 1), rtol=1e-13)
    if distribution in ("ties", "constant"):
        np.testing.assert_array_equal(labels, np.argsort(expected, kind="stable")[:, :nearest_count])


@pytest.mark.parametrize("name", sorted(METRICS))
@pytest.mark.parametrize("n_clusters", [5, 80])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_nearest_centers_for_every_metric_and_kind_of_rows(name, n_clusters, convert):
    rng = np.random.default_rng(4)
    rows = rng.exponential(size=(50, 12)) * (rng.random((50, 12)) < 0.7)
    centers = Centers.from_rows(rng.exponential(size=(n_clusters, 12)), METRICS[name]())
    expected = compute_costs(rows, centers.values, name)
    rows[7, 3] = np.nan
    invalid_count, labels, costs = find_nearest(centers, convert(rows), 4)
    assert (invalid_count, labels[7].tolist(), np.isnan(costs[7]).all()) == (1, [-1] * 4, True)
    np.testing.assert_array_equal(np.delete(labels, 7, 0), np.delete(np.argsort(expected)[:, :4], 7, 0))
    np.testing.assert_allclose(np.delete(costs, 7, 0), np.delete(np.sort(expected)[:, :4], 7, 0), rtol=1e-9)
