"""Totals, labels and collected results of a pass, on every kind of points."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskmeans import KMeans
from daskmeans.assignment.statistics import CompactStatistics
from daskmeans.points.base import Points
from daskmeans.points.blocks import BlockLoader
from daskmeans.points.row_maps import collect_labels
from daskmeans.points.segment import Origin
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


def test_kept_labels_outlive_their_source_but_not_a_rewrite(tmp_path):
    np.save(path := tmp_path / "rows.npy", rows := np.arange(40.0).reshape(20, 2))
    labels = KMeans(2, init=rows[[0, -1]]).fit(path).labels_
    np.save(path, rows[:10])
    with pytest.raises(ValueError, match="changed"):
        labels.compute()
    path.unlink()
    np.testing.assert_array_equal(labels, np.arange(20) // 10)


def test_labels_beyond_the_memory_plan_are_read_again(open_blocks, rows, monkeypatch):
    monkeypatch.setattr("daskmeans.points.memory_plan._MAX_LABEL_BYTES", len(rows) - 1)
    source, points = open_blocks(rows, 4)
    points.compute_statistics(centers := points.build_centers(rows[:4]))
    assert (points.keeps_labels, points.latest_labels) == (False, None)
    np.testing.assert_array_equal(collect_labels(points, source, centers), compute_labels(rows, centers))


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 4), st.integers(0, 2)), min_size=1, max_size=3), st.data())
def test_rows_of_a_block_are_located_in_the_source(axes, data):
    """Each axis has a length before the block, within it and after it."""
    shape, region = tuple(map(sum, axes)), tuple(slice(start, start + size) for start, size, _ in axes)
    indices = np.arange(np.prod(shape))
    expected = indices.reshape(shape)[region].ravel()
    start = data.draw(st.integers(0, len(expected) - 1))
    stop = data.draw(st.integers(start + 1, len(expected)))
    np.testing.assert_array_equal(indices[Origin(region, shape).locate(range(start, stop))], expected[start:stop])
