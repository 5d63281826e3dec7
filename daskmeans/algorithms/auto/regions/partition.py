"""The division of clusters into regions of similar size, and of the rows among them."""

import math
from typing import NamedTuple

import numpy as np

from daskmeans.assignment.centers import Centers
from daskmeans.kernels.random import draw_uniforms
from daskmeans.points.segment import Segment

_DIRECTION_ITERATIONS = 3  # of 2-means; converging would give every round the same cuts
_MAX_DIRECTION_CENTERS = 2048  # enough to find a direction
_LEVEL_BITS = 6  # A row is kept with a probability of 2 ** (-level / 2).
_COSTLY_ROW_RATIO = 2  # Rows above this multiple of the mean cost are kept more often, so that no outlier is lost.


def divide_clusters(
    values: np.ndarray, sizes: np.ndarray, region_count: int, generator: np.random.Generator
) -> list[np.ndarray]:
    """Return the clusters of at most `region_count` compact regions of similar total `sizes`, by bisection."""
    regions, stack = [], [(np.arange(len(values)), region_count)]
    while stack:
        clusters, count = stack.pop()
        if count == 1 or len(clusters) == 1:
            regions.append(np.sort(clusters))
            continue
        left_count = int(generator.integers(-(-count // 3), count // 2 + 1))
        sample = values[generator.choice(clusters, min(len(clusters), _MAX_DIRECTION_CENTERS), replace=False)]
        sample -= sample[0].copy()
        direction, cut = sample[1], max(len(sample) * left_count // count, 1)
        for _ in range(_DIRECTION_ITERATIONS):
            direction = direction / (np.abs(direction).max() or 1.0)
            order = np.argsort(np.einsum("ij,j->i", sample, direction), kind="stable")
            direction = sample[order[cut:]].mean(axis=0) - sample[order[:cut]].mean(axis=0)
        direction /= np.abs(direction).max() or 1.0
        parts = np.array_split(clusters, -(-len(clusters) // _MAX_DIRECTION_CENTERS))
        positions = np.concatenate([np.einsum("ij,j->i", values[part], direction) for part in parts])
        clusters = clusters[np.argsort(positions, kind="stable")]
        totals = sizes[clusters].cumsum()
        cut = int(np.abs(totals[:-1] - totals[-1] * left_count / count).argmin()) + 1
        stack += [(clusters[:cut], left_count), (clusters[cut:], count - left_count)]
    return regions


class Layout(NamedTuple):
    """For each cluster: its region, and its index there."""

    regions: np.ndarray
    local_labels: np.ndarray

    def route_tags(self, tags: np.ndarray, is_kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.where(is_kept, self.regions[tags >> _LEVEL_BITS], np.int32(-1)), relabel_tags(tags, self.local_labels)


class Thinning(NamedTuple):
    """Each cluster keeps its entry of `rates` as a fraction of its rows, and more of those that are costly."""

    rates: np.ndarray
    mean_cost: float  # weighted, per row
    seed: int


def route_by_centers(segment: Segment, argument: tuple[Layout, Centers, Thinning]) -> tuple[np.ndarray, np.ndarray]:
    """Return the region of each row's nearest center or -1, and a tag with its label there and its level."""
    layout, centers, (rates, mean_cost, seed) = argument
    is_thinned = bool((rates < 1).any())
    labels, costs, _ = segment.assign(centers, with_costs=is_thinned)
    weights = segment.weights if len(segment.weights) else 1.0
    is_kept, tags = (labels >= 0) & (weights > 0), labels << _LEVEL_BITS
    if is_thinned:
        with np.errstate(all="ignore"):
            ratios = np.fmax(weights * costs / (_COSTLY_ROW_RATIO * mean_cost), 1)
            exponents = np.frexp(np.square(np.minimum(rates[labels] * ratios, 1)))[1]
        tags |= np.clip(-exponents, 0, 2**_LEVEL_BITS - 1)
        is_kept &= draw_uniforms(seed, segment.get_indices()) * decode_tags(tags)[1] < 1
    return layout.route_tags(tags, is_kept)


def route_by_tags(segment: Segment, argument: tuple[Layout, np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the same for the rows at the sorted indices of `argument`, from their tags instead of an assignment."""
    (layout, indices, tags), own_indices = argument, segment.get_indices()
    first, last = indices.searchsorted(own_indices[[0, -1]]).clip(0, len(indices) - 1)
    positions = first + indices[first:last].searchsorted(own_indices)
    return layout.route_tags(tags[positions], indices[positions] == own_indices)


def relabel_tags(tags: np.ndarray, new_labels: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
    """Return `tags` with the labels ``new_labels[labels]``. `labels` defaults to their own."""
    labels = tags >> _LEVEL_BITS if labels is None else labels
    return new_labels[labels].astype(np.int32) << _LEVEL_BITS | tags & 2**_LEVEL_BITS - 1


def decode_tags(tags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels, and the number of rows that each kept row stands for."""
    levels = tags & 2**_LEVEL_BITS - 1
    return tags >> _LEVEL_BITS, np.ldexp(np.where(levels % 2, math.sqrt(2), 1.0), levels // 2)
