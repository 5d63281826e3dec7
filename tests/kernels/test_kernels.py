"""Labels are the nearest centers in float64, whatever the filter and the bounds do."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskmeans.algorithms.lloyd import enable_bounds
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import METRICS, Euclidean
from daskmeans.kernels.costs import take_logarithms
from daskmeans.kernels.random import draw_uniforms
from daskmeans.kernels.simd import MULTIPLIES_INT16_PAIRS
from daskmeans.points.local import MemoryPoints
from tests.support.distributions import DISTRIBUTIONS
from tests.support.oracles import compute_costs, make_blobs

SHAPES = st.tuples(
    st.integers(1, 700),
    st.sampled_from([1, 2, 3, 4, 7, 16, 17, 35, 64, 130]),
    st.sampled_from([1, 2, 5, 15, 17, 50, 300]),
)


def assert_nearest(points, X, centers):
    labels, costs = points.assign(centers)
    expected = compute_costs(X, centers.values)
    np.testing.assert_allclose(costs, expected.min(axis=1), rtol=1e-13)
    np.testing.assert_allclose(expected[np.arange(len(X)), labels], expected.min(axis=1), rtol=1e-13)
    return labels, expected


@settings(max_examples=200)
@given(SHAPES, st.sampled_from(sorted(DISTRIBUTIONS)), st.integers(0, 2**32))
def test_labels_stay_exact_while_centers_move(shape, distribution, seed):
    (row_count, feature_count, n_clusters), rng, draw = shape, np.random.default_rng(seed), DISTRIBUTIONS[distribution]
    X = draw(rng, (row_count, feature_count))
    points = MemoryPoints.from_rows(X, None, Euclidean(), n_clusters)
    centers = enable_bounds(points, Centers(draw(rng, (n_clusters, feature_count)), points.metric))
    for step in (0, 1e-6, 0.01, 1, 0.1, 0):
        is_moved = rng.random((n_clusters, 1)) < 0.3
        targets = draw(rng, centers.values.shape)
        centers = centers.move_to(centers.values + step * is_moved * (targets - centers.values))
        labels, expected = assert_nearest(points, X, centers)
        if distribution == "ties" and (centers.values % 1 == 0).all():
            np.testing.assert_array_equal(labels, expected.argmin(axis=1))


@pytest.mark.parametrize("feature_count", [3, 40, 385])
def test_rows_next_to_a_boundary_are_rechecked(feature_count):
    rng = np.random.default_rng(feature_count)
    centers = Centers(rng.normal(size=(64, feature_count)), Euclidean())
    first, second = centers.values[rng.integers(64, size=(2, 3000))]
    X = (first + second) / 2 + (first - second) * rng.normal(size=(3000, 1)) * 10.0 ** rng.integers(-11, -2, (3000, 1))
    assert centers.get_assigner(X).get_filter().is_quantized == (MULTIPLIES_INT16_PAIRS and feature_count > 3)
    assert_nearest(MemoryPoints.from_rows(X, None, centers.metric, 64), X, centers)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4", "g", "u1", "i1", "i2", "u2", "i4", "u8", "?"])
@pytest.mark.parametrize("layout", ["C", "F", "strided", "reversed"])
def test_every_dtype_and_layout(dtype, layout):
    values = np.random.default_rng(0).uniform(0, 2 if dtype == "?" else 100, (602, 14))
    values = (values > 1 if dtype == "?" else values).astype(dtype)
    X = {"C": values, "F": np.asfortranarray(values), "strided": values[::2, ::2], "reversed": values[::-1]}[layout]
    centers = Centers(X[:9].astype(float) + 0.25 * np.arange(9)[:, None], Euclidean())
    assert_nearest(MemoryPoints.from_rows(X, None, centers.metric, 9), X, centers)


@given(SHAPES, st.sampled_from(["cosine", "kl"]), st.sampled_from([1e-6, 1, 1e6]), st.integers(0, 2**32))
def test_other_metrics(shape, name, scale, seed):
    (row_count, feature_count, n_clusters), rng = shape, np.random.default_rng(seed)
    X = scale * rng.poisson(rng.gamma(0.7, 4, feature_count), (row_count + n_clusters, feature_count))
    X[:, 0] += scale
    points = MemoryPoints.from_rows(X[n_clusters:], None, METRICS[name](), n_clusters)
    centers = points.build_centers(X[:n_clusters])
    labels, costs = points.assign(centers)
    expected, noise = compute_costs(X[n_clusters:], centers.values, name), 1e-10 * (scale if name == "kl" else 1)
    np.testing.assert_allclose(costs, expected.min(axis=1), rtol=1e-12, atol=noise)
    np.testing.assert_allclose(expected[np.arange(row_count), labels], expected.min(axis=1), rtol=1e-12, atol=noise)


def test_logarithm_matches_numpy():
    rng = np.random.default_rng(0)
    values = np.concatenate([10.0 ** rng.uniform(-300, 300, 5001), rng.uniform(0.5, 2, 5000)])[None]
    np.testing.assert_allclose(take_logarithms(values), np.log(values), rtol=1e-15)


def test_random_draws_are_uniform_beyond_32_bit_indices():
    from scipy.stats import kstest

    low, high = (draw_uniforms(7, np.arange(start, start + 20_000)) for start in (0, 2**32))
    assert min(kstest(each, "uniform").pvalue for each in (low, high)) > 0.001
    assert abs(np.corrcoef(low, high)[0, 1]) < 0.03


FIT_SCRIPT = """
import hashlib, numpy as np
from daskmeans import KMeans
X = np.random.default_rng(0).normal(size=(3000, 37)) ** 2
for rows, n_clusters, metric in [(X, 70, "euclidean"), (X[:, :3].astype("f2"), 40, "euclidean"), (X, 50, "kl")]:
    model = KMeans(n_clusters, metric=metric, random_state=0).fit(rows)
    print(hashlib.sha256(model.cluster_centers_.tobytes() + model.labels_.tobytes()).hexdigest(), model.inertia_)
labels, distances = KMeans.from_centers(X[:500]).assign(X, n_nearest=3)
print(hashlib.sha256(labels.tobytes() + distances.tobytes()).hexdigest())
"""


def test_results_are_identical_on_other_vector_widths_and_thread_counts(tmp_path):
    targets = [
        {},
        {"DASKMEANS_LANES": "16", "NUMBA_NUM_THREADS": "1", "NUMBA_CACHE_DIR": str(tmp_path / "wide")},
        {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path / "generic")},
    ]
    command = [sys.executable, "-c", FIT_SCRIPT]
    processes = [
        subprocess.Popen(command, env=os.environ | each, stdout=subprocess.PIPE, text=True) for each in targets
    ]
    native, wide, generic = (process.communicate()[0] for process in processes)
    assert len(native.splitlines()) == 4
    assert wide == native
    assert generic == native


@pytest.mark.parametrize("feature_count", [3, 20, 70])
def test_bounds_and_gaps_stay_exact_over_lloyd_iterations(feature_count):
    X = make_blobs(70_000 if feature_count == 3 else 8000, feature_count, 20, spread=2)[0]
    points = MemoryPoints.from_rows(X, None, Euclidean(), 1)
    centers = enable_bounds(points, points.build_centers(X[: 30 if feature_count == 3 else 100]))
    for _ in range(8):
        assert_nearest(points, X, centers)
        centers = centers.move_to(points.compute_statistics(centers).compute_update(centers).values)
