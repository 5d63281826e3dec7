from contextlib import ExitStack

import dask
import pytest
import zarr

from daskmeans.assignment.metrics import Euclidean
from daskmeans.io.opening import open_source, open_weights
from daskmeans.points.factory import open_points

BLOCK_COUNT = 20


@pytest.fixture(params=["threads-cached", "threads-streamed", "cluster-cached", "cluster-streamed"])
def open_blocks(request, monkeypatch, tmp_path_factory):
    """Return a function that stores rows in `BLOCK_COUNT` blocks, and returns their source and their points."""
    scheduler, residency = request.param.split("-")
    if scheduler == "cluster":
        request.getfixturevalue("client")
    if residency == "streamed":
        monkeypatch.setattr("daskmeans.points.memory_plan._SPILL_FRACTION", 0)
    monkeypatch.setattr("daskmeans.io.arrays.chunking.BLOCK_BYTES", 1)
    with ExitStack() as stack:
        if scheduler == "threads":
            stack.enter_context(dask.config.set(scheduler="threads"))

        def open_rows(rows, n_clusters, weights=None):
            path, chunks = tmp_path_factory.mktemp("store") / "rows.zarr", (len(rows) // BLOCK_COUNT, rows.shape[1])
            zarr.create_array(path, data=rows, chunks=chunks, compressors=None)
            source = open_source(path)
            weights = None if weights is None else open_weights(weights, source)
            points = stack.enter_context(open_points(source, weights, Euclidean(), n_clusters, omits_nan=True))
            assert (points.plan.block_count, points.is_cached) == (BLOCK_COUNT, residency == "cached")
            return source, points

        yield open_rows
