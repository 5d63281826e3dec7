"""The merges that return the regions' clusters to the requested number."""

from itertools import islice

import numpy as np

from daskmeans.algorithms.auto.regions.improvement import Clusters
from daskmeans.algorithms.auto.regions.partition import relabel_tags
from daskmeans.algorithms.auto.splitting import list_disjoint_merges, propose_merges
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Metric


def _apply_merges(clusters: Clusters, pairs: np.ndarray, cost: float, first_label: int = 0) -> Clusters:
    """Merge each of the `pairs` (removed, kept), which add `cost`, and number the clusters from `first_label`."""
    targets = np.arange(len(clusters.means))
    targets[pairs[:, 0]] = pairs[:, 1]
    while (targets != targets[targets]).any():
        targets = targets[targets]
    kept, labels = np.unique_inverse(targets)
    weights, sizes = np.bincount(labels, clusters.weights), np.bincount(labels, clusters.sizes)
    means, removed = clusters.means[kept], pairs[:, 0]
    shares = clusters.weights[removed] / weights[labels[removed]]
    np.add.at(means, labels[removed], (clusters.means[removed] - means[labels[removed]]) * shares[:, None])
    tags = relabel_tags(clusters.tags, first_label + labels)
    return Clusters(means, weights, sizes, clusters.inertia + cost, clusters.indices, tags)


def merge_within_regions(regions: list[Clusters], n_clusters: int) -> Clusters:
    """Apply the cheapest merges that any region has ranked until at most `n_clusters` remain, and join the regions."""
    costs = np.concatenate([region.merge_costs for region in regions])
    excess_count = max(sum(len(region.means) for region in regions) - n_clusters, 0)
    is_applied = np.zeros(len(costs), bool)
    is_applied[np.argsort(costs, kind="stable")[:excess_count]] = True
    parts, first_label = [], 0
    for region in regions:
        selection, is_applied = np.split(is_applied, [len(region.merge_costs)])
        cost = float(region.merge_costs[selection].sum())
        parts.append(_apply_merges(region, region.merge_pairs[selection], cost, first_label))
        first_label += len(parts[-1].means)
    means, weights, sizes, indices, tags = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("means", "weights", "sizes", "indices", "tags")
    )
    order = np.argsort(indices, kind="stable")
    return Clusters(means, weights, sizes, sum(part.inertia for part in parts), indices[order], tags[order])


def merge_across_regions(clusters: Clusters, metric: Metric, n_clusters: int) -> Clusters:
    """Merge the cheapest pairs of neighbors, in whichever regions, until at most `n_clusters` remain."""
    centers = Centers(clusters.means[:0], metric)
    while (excess_count := len(clusters.means) - n_clusters) > 0:
        centers = centers.derive(metric.project(clusters.means))
        merges = propose_merges(centers, clusters.weights)
        # Each pair is proposed at most twice. Costlier pairs wait for those that these merges make possible.
        limit = np.sort(merges.costs)[: 2 * excess_count][-1]
        listed = list(islice(list_disjoint_merges(merges, np.zeros(len(centers), bool)), excess_count))
        removed = np.array([cluster for cluster in listed if merges.costs[cluster] <= limit])
        cost = metric.convert_to_squares(float(merges.costs[removed].sum()))
        clusters = _apply_merges(clusters, np.column_stack([removed, merges.partners[removed]]), cost)
    return clusters
