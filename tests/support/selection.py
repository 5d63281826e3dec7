"""Plain implementations and data for the searches for the number of clusters."""

import numpy as np
from scipy.stats import norm


def compute_bic(X, labels):
    """Sum the log-density of each row under its own cluster's Gaussian."""
    (row_count, feature_count), sizes = X.shape, np.bincount(labels)
    residuals = X - np.array([X[labels == label].mean(axis=0) for label in range(len(sizes))])[labels]
    deviation = np.sqrt(np.square(residuals).sum() / (feature_count * (row_count - len(sizes))))
    likelihood = norm.logpdf(residuals, scale=deviation).sum() + np.log(sizes[labels] / row_count).sum()
    return len(sizes) * (feature_count + 1) * np.log(row_count) - 2 * likelihood


def make_separated_blobs(row_count, feature_count, n_clusters, separation=12.0):
    """Return rows of unit variance, sorted by cluster, about points on the axes."""
    centers = separation * np.eye(feature_count)[np.arange(row_count) * n_clusters // row_count]
    return centers + np.random.default_rng(0).normal(size=(row_count, feature_count))
