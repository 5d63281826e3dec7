import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from daskmeans import KMeans
from daskmeans.assignment.metrics import Euclidean
from daskmeans.points.local import MemoryPoints
from tests.support.oracles import assert_consistent


def compute_partition_inertia(X, weights, labels):
    clusters = [labels == label for label in np.unique(labels)]
    return sum(weights[each] @ ((X[each] - np.average(X[each], 0, weights[each])) ** 2).sum(1) for each in clusters)


@given(st.integers(20, 50), st.sampled_from([1, 2, 9]), st.sampled_from([2, 5, 11]), st.booleans(), st.integers(0, 999))
def test_no_single_move_lowers_the_inertia(row_count, feature_count, n_clusters, is_weighted, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, feature_count))
    weights = rng.uniform(0.2, 5, row_count) if is_weighted else np.ones(row_count)
    model = KMeans(n_clusters, algorithm="hartigan", init="random", n_init=1, random_state=seed)
    assert_consistent(model.fit(X, sample_weight=weights), X, weights)
    assert model.inertia_ == pytest.approx(compute_partition_inertia(X, weights, model.labels_))
    for row in range(row_count):
        for label in range(n_clusters):
            moved = np.where(np.arange(row_count) == row, label, model.labels_)
            assert compute_partition_inertia(X, weights, moved) >= model.inertia_ * (1 - 1e-9)


def test_transfer_rule_holds_across_segments():
    X = np.random.default_rng(0).normal(size=(12_000, 20))
    assert len(MemoryPoints.from_rows(X, None, Euclidean(), 40).list_segments()) > 1
    model = KMeans(40, init=X[:40], algorithm="hartigan").fit(X)
    labels, sizes, squares = np.asarray(model.labels_), model.cluster_sizes_, model.transform(X) ** 2
    removal = squares[np.arange(len(X)), labels] * sizes[labels] / (sizes[labels] - 1)
    addition = np.where(np.arange(40) == labels[:, None], np.inf, squares * sizes / (sizes + 1))
    assert (addition.min(axis=1) >= removal * (1 - 1e-9)).all()
    assert model.inertia_ < KMeans(40, init=X[:40], algorithm="lloyd", tol=0).fit(X).inertia_


def test_data_beyond_memory_are_refused_before_any_read():
    X = da.map_blocks(lambda: 1 / 0, chunks=((10**6,) * 10**4, (8,)), dtype=float, meta=np.empty((0, 0)))
    with dask.config.set({"daskmeans.memory-limit": "4GB"}), pytest.raises(ValueError, match=r"memory.*auto"):
        KMeans(3, algorithm="hartigan").fit(X)


@pytest.mark.parametrize(("X", "metric"), [(sp.csr_array(np.eye(4)), "euclidean"), (np.eye(4), "cosine")])
def test_unsupported_combinations(X, metric):
    with pytest.raises(ValueError, match="hartigan"):
        KMeans(2, algorithm="hartigan", metric=metric).fit(X)
