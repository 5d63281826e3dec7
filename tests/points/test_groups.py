"""``Points.map_groups`` against NumPy's selection of each group."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse

from daskmeans.assignment.metrics import Euclidean
from daskmeans.io.opening import open_source
from daskmeans.points.factory import open_points
from daskmeans.points.local import assign_rows
from daskmeans.rows import densify


def split_by_table(segment, groups):
    indices = segment.get_indices()
    return groups[indices], (-indices).astype(np.int32)


def echo_group(row_set, tags, argument):
    return row_set, tags, argument


def check_groups(points, rows, weights, group_count):
    groups = np.random.default_rng(1).integers(-1, group_count - 1, len(rows), np.int32)  # The last group is empty.
    observed, checksums = {}, {}
    points.log.verify_checksums = checksums.update
    results = points.map_groups("echo", split_by_table, groups, echo_group, range(group_count), observed.__setitem__)
    assert points.log.rows_read == len(rows)
    assert len(results) == len(observed) == group_count
    for group, (row_set, tags, argument) in enumerate(results):
        assert argument == group
        np.testing.assert_array_equal(row_set.indices, np.flatnonzero(groups == group))
        np.testing.assert_array_equal(densify(row_set.rows), rows[groups == group])
        np.testing.assert_array_equal(row_set.weights, weights[groups == group])
        np.testing.assert_array_equal(tags, -row_set.indices)
    points.log.verify_checksums = (expected := {}).update
    points.compute_statistics(points.build_unit_centers(1))
    assert checksums == expected


@pytest.mark.parametrize("group_count", [2, 21])  # one stage of the shuffle, and two
def test_groups_have_their_rows_in_index_order(open_blocks, group_count):
    generator = np.random.default_rng(0)
    rows, weights = generator.normal(size=(2000, 3)), generator.random(2000)
    check_groups(open_blocks(rows, 2, weights)[1], rows, weights, group_count)


@pytest.mark.parametrize("kind", ["numpy", "sparse", "tiles"])
@pytest.mark.parametrize("is_reused", [False, True])
def test_groups_of_other_inputs(kind, is_reused, monkeypatch):
    monkeypatch.setattr("daskmeans.io.arrays.dask_graph._RECHUNK_FACTOR", np.inf)
    rows = np.random.default_rng(0).poisson(0.5, (1200, 3)).astype(np.float32)
    X = {"sparse": scipy.sparse.csr_array(rows), "tiles": da.from_array(rows.reshape(40, 30, 3), (20, 10, 3))}
    source = open_source(X.get(kind, rows), feature_axis=-1)
    with open_points(source, None, Euclidean(), 2, False, is_reused=is_reused) as points:
        assert points.plan.block_count == (6 if kind == "tiles" else 1)
        check_groups(points, rows, np.ones(len(rows)), 5)


def test_group_can_make_passes_of_its_own():
    rows = np.random.default_rng(0).normal(size=(400_000, 4))
    points = open_points(open_source(rows), None, Euclidean(), 2, False)
    centers, groups = points.build_centers(rows[:3]), np.arange(len(rows), dtype=np.int32) % 8
    labels = points.map_groups(
        "assign", split_by_table, groups, lambda row_set, *_: assign_rows(row_set.rows, centers)[0], range(8)
    )
    np.testing.assert_array_equal(np.stack(labels, axis=1).ravel(), assign_rows(rows, centers)[0])


def test_spilled_rows_are_removed_after_an_error(tmp_path):
    def fail(*_):
        assert list(tmp_path.glob("daskmeans-*/*"))
        raise ZeroDivisionError

    points = open_points(open_source(da.ones((100, 2))), None, Euclidean(), 2, False, is_reused=False)
    with dask.config.set({"temporary-directory": str(tmp_path)}), pytest.raises(ZeroDivisionError):
        points.map_groups("fail", split_by_table, np.zeros(100, np.int32), fail, [None])
    assert not list(tmp_path.iterdir())
