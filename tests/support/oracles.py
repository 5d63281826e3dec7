"""Plain float64 NumPy implementations, and data, that the tests compare against."""

import numpy as np
from scipy.special import kl_div


def compute_costs(X, centers, metric="euclidean"):
    X, centers = np.asarray(X, np.float64), np.asarray(centers, np.float64)
    if metric == "cosine":
        return 1 - X @ centers.T / np.outer(np.linalg.norm(X, axis=1), np.linalg.norm(centers, axis=1))
    cost = kl_div if metric == "kl" else lambda rows, center: (rows - center) ** 2
    return np.stack([cost(X, center).sum(axis=1) for center in centers], axis=1)


def run_lloyd(X, centers, max_iter, weights=None, metric="euclidean"):
    """Return the centers, labels and inertia. No cluster may become empty."""
    X, weights = np.asarray(X, np.float64), np.ones(len(X)) if weights is None else weights
    if metric == "cosine":
        X = X / np.linalg.norm(X, axis=1, keepdims=True)
    for _ in range(max_iter):
        labels = compute_costs(X, centers, metric).argmin(axis=1)
        centers = np.array([np.average(X[labels == j], 0, weights[labels == j]) for j in range(len(centers))])
        if metric == "cosine":
            centers /= np.linalg.norm(centers, axis=1, keepdims=True)
    costs = compute_costs(X, centers, metric)
    return centers, costs.argmin(axis=1), weights @ costs.min(axis=1)


def make_blobs(row_count, feature_count, n_clusters, seed=0, spread=6.0):
    """Return rows and their true centers."""
    rng = np.random.default_rng(seed)
    centers = spread * rng.normal(size=(n_clusters, feature_count))
    return centers[rng.integers(n_clusters, size=row_count)] + rng.normal(size=(row_count, feature_count)), centers


def assert_consistent(model, X, weights=None):
    """Check that the labels, inertia and sizes describe the returned centers and every row."""
    scale = 1 if model.scale_ is None else model.scale_
    costs = compute_costs(np.asarray(X, np.float64) / scale, model.cluster_centers_ / scale, model.metric)
    labels, weights = np.asarray(model.labels_), np.ones(len(costs)) if weights is None else weights
    own_costs, noise = costs[np.arange(len(costs)), labels], 0 if model.metric == "euclidean" else 1e-11
    np.testing.assert_allclose(own_costs, costs.min(axis=1), rtol=1e-11, atol=noise)
    np.testing.assert_allclose(model.inertia_, weights @ own_costs, rtol=1e-9, atol=noise * weights.sum() + 1e-25)
    np.testing.assert_array_equal(model.cluster_sizes_, np.bincount(labels, minlength=len(model.cluster_centers_)))
