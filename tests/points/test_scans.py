"""Totals, labels and collected results of a pass, on every kind of points."""

import numpy as np
import pytest

from daskmeans.assignment.statistics import CompactStatistics
from daskmeans.points.base import Points
from daskmeans.points.blocks import BlockLoader
from daskmeans.points.row_maps import collect_labels
from daskmeans.rows import RowSet
from tests.support.oracles import compute_costs


@pytest.fixture
def rows():
    rows = np.random.default_rng(0).normal(size=(2000, 3))
    rows[[5, 1500], 1] = np.nan
    return rows


def compute_labels(rows, centers):
    return np.where(np.isnan(rows).any(axis=1), -1, compute_costs(np.nan_to_num(rows), centers.values).argmin(axis=1))


@pytest.mark.parametrize("n_clusters", [255, 256])  # the most that one byte holds beside the label -1, and one more
def test_labels_need_no_further_read(open_blocks, rows, n_clusters, monkeypatch):
    source, points = open_blocks(rows, n_clusters)
    centers = points.build_centers(rows[10 : 10 + n_clusters])
    points.compute_statistics(centers)
    monkeypatch.delattr(BlockLoader, "load_region")
    labels = collect_labels(points, source, centers)
    points.release()
    assert labels.dtype == np.int32
    np.testing.assert_array_equal(labels.compute(scheduler="sync"), compute_labels(rows, centers))


def test_labels_of_other_centers_are_not_reused(open_blocks, rows):
    source, points = open_blocks(rows, 4)
    points.compute_statistics(points.build_centers(rows[:4]))
    centers = points.build_centers(rows[10:14])
    np.testing.assert_array_equal(collect_labels(points, source, centers), compute_labels(rows, centers))


def collect_costly_rows(segment, labels, costs):
    selection = np.flatnonzero(costs > 4)
    return RowSet(segment.get_indices(selection), *segment.take(selection))


@pytest.mark.parametrize("block_indices", [None, [17, 2, 3, 9, 15]])
def test_scan_sums_and_collects_the_selected_blocks(open_blocks, rows, block_indices):
    _, points = open_blocks(rows, 4)
    centers = points.build_centers(rows[:4])
    statistics, collected = points.scan(centers, "scan", collect_costly_rows, block_indices)
    is_selected = np.isin(np.arange(len(rows)) // 100, block_indices or range(20))
    labels, costs = compute_labels(rows, centers), compute_costs(rows, centers.values).min(axis=1)
    assert points.log.rows_read == is_selected.sum()
    np.testing.assert_array_equal(statistics.sizes, np.bincount(labels[is_selected & (labels >= 0)]))
    np.testing.assert_array_equal(collected.indices, np.flatnonzero(is_selected & (costs > 4)))
    expected = points.cache_locally().compute_statistics(centers, "scan", block_indices)
    np.testing.assert_array_equal(statistics.totals, expected.totals)


def test_compact_totals_equal_whole_tables(open_blocks, rows, monkeypatch):
    _, points = open_blocks(rows, 500, np.random.default_rng(1).random(len(rows)))
    centers = points.build_centers(rows[600:1100] + 0.01)
    expected, expansions, expand = points.compute_statistics(centers), [], CompactStatistics.expand
    monkeypatch.setattr(Points, "_has_compact_totals", lambda *_: True)
    monkeypatch.setattr(CompactStatistics, "expand", lambda each: expansions.append(1) or expand(each))
    statistics = points.compute_statistics(centers)
    assert 0 < len(expansions) <= 1 + len(rows) / len(centers)
    np.testing.assert_allclose(statistics.totals, expected.totals, rtol=1e-12, atol=1e-14)
    assert (statistics.omitted_count, statistics.partly_missing_count) == (2, 2)
    np.testing.assert_array_equal(statistics.totals, points.cache_locally().compute_statistics(centers).totals)
