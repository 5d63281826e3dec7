"""Transient read errors are retried a bounded number of times, and lasting ones name their chunk."""

import shutil

import dask.array as da
import numpy as np
import pytest
import zarr

from daskmeans import KMeans, write_array
from daskmeans.execution.retries import RETRY_DELAYS
from tests.support.faults import assert_identical
from tests.support.workload import CHUNK_ROWS, PARAMETERS


@pytest.fixture(params=["threads", "cluster"], autouse=True)
def _select_scheduler(request):
    if request.param == "cluster":
        request.getfixturevalue("client")


@pytest.fixture(params=["zarr", "dask"])
def faulty_input(request, faulty_array):
    return faulty_array if request.param == "zarr" else da.from_zarr(faulty_array)


@pytest.mark.usefixtures("residency")
def test_transient_errors_do_not_change_the_result(faulty_input, faults, fit_undisturbed):
    faults.inject("fail", 3, count=2)
    faults.inject("fail", 30)
    assert_identical(KMeans(**PARAMETERS).fit(faulty_input), fit_undisturbed())
    assert not faults.count_pending()


def test_lazy_labels_retry(faulty_array, faults, fit_undisturbed):
    model = KMeans(**PARAMETERS).fit(faulty_array)
    model.labels_ = model.predict(faulty_array)  # The labels that the fit kept would need no read.
    faults.inject("fail", 3, count=2)
    assert_identical(model, fit_undisturbed())
    assert not faults.count_pending()


def test_writing_labels_retries(faulty_input, faults, fit_undisturbed, tmp_path):
    model = KMeans(**PARAMETERS).fit(faulty_input)
    faults.inject("fail", 3, count=2)
    write_array(model.predict(faulty_input), tmp_path / "labels.zarr")
    np.testing.assert_array_equal(zarr.load(tmp_path / "labels.zarr"), fit_undisturbed().labels_)
    assert not faults.count_pending()


def test_lasting_error_names_the_chunk(faulty_input, faults):
    faults.inject("fail", 3, count=100)
    location = r"Dask task .*, 3, 0\)" if isinstance(faulty_input, da.Array) else rf"{3 * CHUNK_ROWS}:.*rows\.zarr"
    with pytest.raises(OSError, match=location):
        KMeans(**PARAMETERS).fit(faulty_input)
    assert faults.count_reads()[3] == len(RETRY_DELAYS) + 1


def test_corrupt_chunk_is_named(store_path, tmp_path):
    path = shutil.copytree(store_path, tmp_path / "corrupt.zarr")
    (path / "c" / "5" / "0").write_bytes(b"not zstd")
    with pytest.raises(ValueError, match=r"chunk c/5/0 of .*corrupt\.zarr"):
        KMeans(**PARAMETERS).fit(path)
