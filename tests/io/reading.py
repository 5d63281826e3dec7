"""Oracle checks that the reading tests share."""

import math
import pickle
from itertools import accumulate, pairwise, product

import numpy as np
from scipy import sparse

from daskmeans.io.source import ReadableSource, flatten_block


def make_values(shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).uniform(0, 100, shape).astype(dtype)


def convert_to_dense(rows):
    """Return `rows` as float64, with -inf for masked values so that comparisons distinguish them from NaN."""
    return rows.toarray().astype("f8") if sparse.issparse(rows) else np.ma.filled(rows.astype("f8"), -np.inf)


def iterate_regions(source):
    return product(*([slice(*pair) for pair in pairwise([0, *accumulate(sizes)])] for sizes in source.row_chunks))


def assert_rows_equal(source, expected):
    """Compare each way to read `source` with `expected`, whose last axis holds the features."""
    expected = convert_to_dense(expected)
    assert (*source.row_shape, source.feature_count) == expected.shape
    assert all(size > 0 for sizes in source.row_chunks for size in sizes)
    lazy = source.to_dask()
    assert lazy.chunks == (*source.row_chunks, (source.feature_count,))
    for block, region in zip(lazy.to_delayed().flat, iterate_regions(source), strict=True):
        rows = flatten_block(block.compute(scheduler="synchronous"))
        assert sparse.issparse(rows) == source.is_sparse
        np.testing.assert_array_equal(convert_to_dense(rows), flatten_block(expected[region]))
    if isinstance(source, ReadableSource):
        inner_region = tuple(slice(length // 3, math.ceil(length * 0.8)) for length in source.row_shape)
        for reader in (source, pickle.loads(pickle.dumps(source))):
            for region in (*iterate_regions(source), inner_region):
                rows = reader.read(region)
                assert rows.dtype == source.dtype
                np.testing.assert_array_equal(convert_to_dense(rows), flatten_block(expected[region]))
