from functools import reduce

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from daskmeans.algorithms.members import Members, _Candidates


@given(st.integers(1, 30), st.integers(1, 200), st.integers(1, 12), st.sampled_from([2, 10**6]), st.integers(0, 99))
def test_merging_in_any_order_keeps_the_lowest_keys(cluster_count, limit, piece_count, key_count, seed):
    generator = np.random.default_rng(seed)
    row_count = generator.choice([50, 20_000])
    labels = generator.integers(-1, cluster_count, row_count).astype(np.int32)
    keys = generator.integers(key_count, size=row_count).astype(np.float64)
    pieces = [
        Members.from_rows(_Candidates(labels[indices], keys[indices], indices), np.full(cluster_count, np.inf), limit)
        for indices in np.array_split(generator.permutation(row_count), piece_count)
    ]
    indices, found_keys = reduce(Members.merge, pieces).to_table()
    for label in range(cluster_count):
        members = np.flatnonzero(labels == label)
        expected = members[np.argsort(keys[members], kind="stable")[:limit]]
        np.testing.assert_array_equal(indices[label], np.r_[expected, np.full(limit - len(expected), -1)])
        np.testing.assert_array_equal(found_keys[label, : len(expected)], keys[expected])
        assert np.isnan(found_keys[label, len(expected) :]).all()
