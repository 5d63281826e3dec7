"""The default fit against scikit-learn's, over row orders, sparsity and cluster sizes."""

import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.cluster

from daskmeans import KMeans


def order_labels(sizes, order, rng):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    if order == "periodic":  # Row i is in cluster i mod k, while all clusters last.
        return labels[np.argsort(np.concatenate([np.arange(size) for size in sizes]), kind="stable")]
    if order == "grouped":  # runs of 50 rows
        return labels[np.argsort(rng.random(len(labels))[np.arange(len(labels)) // 50], kind="stable")]
    return labels if order == "sorted" else rng.permutation(labels)


def make_dense_rows(labels, feature_count, spread, rng):
    centers = spread * rng.standard_normal((labels.max() + 1, feature_count), np.float32)
    return centers[labels] + rng.standard_normal((len(labels), feature_count), np.float32)


def make_sparse_rows(labels, own_count, stored_count, rng):
    """Return rows that store `stored_count` of the `own_count` features that only their cluster has."""
    own_columns = np.sort(rng.random((len(labels), own_count)).argsort(axis=1)[:, :stored_count], axis=1)
    columns = (own_count * labels[:, None] + own_columns).ravel().astype(np.int32)
    offsets = np.arange(0, len(columns) + 1, stored_count, dtype=np.int32)
    return sp.csr_array((rng.normal(1, 0.1, len(columns)), columns, offsets))


def assert_no_worse_than_scikit_learn(X, n_clusters, seed=0):
    expected = sklearn.cluster.KMeans(n_clusters, random_state=seed).fit(X).inertia_
    assert KMeans(n_clusters, random_state=seed).fit(X).inertia_ <= 1.002 * expected


@pytest.mark.parametrize("order", ["sorted", "periodic", "grouped"])
@pytest.mark.parametrize(("n_clusters", "feature_count", "size"), [(7, 3, 12_000), (45, 20, 300), (135, 200, 60)])
def test_row_orders(order, n_clusters, feature_count, size):
    rng = np.random.default_rng(n_clusters)
    labels = order_labels([size] * n_clusters, order, rng)
    assert_no_worse_than_scikit_learn(make_dense_rows(labels, feature_count, 8, rng), n_clusters)


@pytest.mark.parametrize("order", ["sorted", "shuffled"])
@pytest.mark.parametrize(
    ("sizes", "feature_count", "spread"),
    [
        ([4000] * 8 + [6] * 72, 96, 10),
        ([20_000] * 3 + [4] * 17, 6, 100),
        ([300] * 5 + [2] * 35, 40, 10),
        (np.geomspace(3, 5000, 60).astype(int), 300, 3),
    ],
    ids=["wide", "narrow", "small", "geometric"],
)
def test_cluster_sizes(order, sizes, feature_count, spread):
    rng = np.random.default_rng(feature_count)
    X = make_dense_rows(order_labels(sizes, order, rng), feature_count, spread, rng)
    assert_no_worse_than_scikit_learn(X, len(sizes))


@pytest.mark.parametrize(
    ("sizes", "own_count", "stored_count"),
    [([60] * 30, 250, 250), ([100] * 16, 500, 100), ([500] * 4 + [8] * 20, 300, 300), ([200] * 12, 20, 10)],
    ids=["disjoint", "subsets", "rare", "narrow"],
)
def test_sparse_rows(sizes, own_count, stored_count):
    rng = np.random.default_rng(own_count)
    X = make_sparse_rows(order_labels(sizes, "periodic", rng), own_count, stored_count, rng)
    assert_no_worse_than_scikit_learn(X, len(sizes))
