"""Selection of the rows with the lowest keys in each cluster."""

from typing import Any

import numpy as np

from daskmeans.kernels.compilation import inline, kernel, subroutine


@inline
def _is_after(first: Any, second: Any, keys: np.ndarray, indices: np.ndarray) -> bool:
    return keys[first] > keys[second] or (keys[first] == keys[second] and indices[first] > indices[second])


@subroutine
def _sift_down(heaps: np.ndarray, start: Any, size: int, node: Any, keys: np.ndarray, indices: np.ndarray) -> None:
    """Restore the max-heap ``heaps[start : start + size]`` of row positions below `node`."""
    position = heaps[start + node]
    while 2 * node + 1 < size:
        child = 2 * node + 1
        if child + 1 < size and _is_after(heaps[start + child + 1], heaps[start + child], keys, indices):
            child += 1
        if not _is_after(heaps[start + child], position, keys, indices):
            break
        heaps[start + node], node = heaps[start + child], child
    heaps[start + node] = position


@kernel
def select_lowest(
    labels: np.ndarray, keys: np.ndarray, indices: np.ndarray, thresholds: np.ndarray, limit: int
) -> np.ndarray:
    """Return the positions of each cluster's `limit` rows of lowest (key, index), in no particular order.

    Rows with a negative label, or a key above their cluster's entry of `thresholds`, are ignored. The threshold of
    each cluster that has `limit` rows is lowered, in place, to the highest key among them.
    """
    cluster_count = len(thresholds)
    starts = np.zeros(cluster_count + 1, np.int64)
    if cluster_count * limit <= len(labels):
        starts[1:] = limit
    else:
        for label in labels:
            if label >= 0:
                starts[label + 1] = min(starts[label + 1] + 1, limit)
    for label in range(cluster_count):
        starts[label + 1] += starts[label]
    heaps, sizes = np.empty(starts[-1], np.int64), np.zeros(cluster_count, np.int64)
    for position in range(len(labels)):
        label = labels[position]
        if label < 0 or keys[position] > thresholds[label]:
            continue
        start, size = starts[label], sizes[label]
        if size < limit:
            heaps[start + size], sizes[label] = position, size + 1
            if size + 1 < limit:
                continue
            for node in range(limit // 2 - 1, -1, -1):
                _sift_down(heaps, start, limit, node, keys, indices)
        elif _is_after(heaps[start], position, keys, indices):
            heaps[start] = position
            _sift_down(heaps, start, limit, np.int64(0), keys, indices)
        thresholds[label] = keys[heaps[start]]
    count = 0
    for label in range(cluster_count):
        for slot in range(starts[label], starts[label] + sizes[label]):
            heaps[count] = heaps[slot]
            count += 1
    return heaps[:count]
