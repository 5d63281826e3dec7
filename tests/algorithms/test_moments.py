"""The scale of `standardize`, and sparse costs, at offsets and magnitudes at which plain formulas cancel."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

from daskmeans import KMeans
from daskmeans.algorithms.moments import compute_scale
from daskmeans.assignment.metrics import Euclidean
from daskmeans.io.opening import open_source
from daskmeans.points.factory import open_points
from daskmeans.points.local import MemoryPoints
from tests.support.oracles import assert_consistent, compute_costs


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_scale_at_large_offsets_and_tiny_deviations(kind):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(30_000, 6)), rng.integers(3, size=30_000).astype(float)
    X[:, 4:] *= rng.random((len(X), 2)) < 0.1
    offsets, units = np.array([1.7e9, 0, 0, 0.1, 0, 0]), np.array([1, 1e-170, 1e120, 0, 1, 1e-200])
    points = MemoryPoints.from_rows(kind(X * units + offsets), weights, Euclidean(), 500)
    assert len(points.list_segments()) > 1
    expected = np.sqrt(np.cov(X.T, aweights=weights, ddof=0).diagonal()) * units + (units == 0)
    np.testing.assert_allclose(compute_scale(points), expected, rtol=1e-7)


def test_scale_is_identical_for_any_chunking():
    X = np.random.default_rng(0).random((300_000, 16)) * np.geomspace(1, 1000, 16)
    source = open_source(da.from_array(X, chunks=(110_000, 16), name=False))
    with open_points(source, None, Euclidean(), 8, False, is_reused=False) as points:
        assert points.plan.block_count > 1
        scale = compute_scale(points)
    np.testing.assert_array_equal(scale, compute_scale(MemoryPoints.from_rows(X, None, Euclidean(), 8)))
    np.testing.assert_allclose(scale, X.std(axis=0), rtol=2e-11)


def test_deviation_without_a_finite_reciprocal_is_refused():
    with pytest.raises(ValueError, match="cannot divide feature 1 by its standard deviation"):
        KMeans(2, standardize=True).fit([[0, 0], [1, 1e-315], [2, 0]])


@pytest.mark.parametrize("offsets", [[1.7e9], [1.7e12, 1.7e9, 3e5]])
def test_sparse_costs_beside_columns_with_large_offsets(offsets):
    rng = np.random.default_rng(0)
    X = rng.poisson(1.5 * (np.arange(40) // 10 == rng.integers(4, size=(600, 1)))).astype(float)
    X[:, : len(offsets)] += offsets
    X[:3, 0] = 0
    model = KMeans(5, init=X[1:6], algorithm="lloyd", max_iter=3).fit(sp.csr_array(X))
    assert_consistent(model, X)
    np.testing.assert_allclose(model.transform(sp.csr_array(X)) ** 2, compute_costs(X, model.cluster_centers_), 1e-9)
