import pickle

import dask
import dask.array as da
import numpy as np
import pytest

from daskmeans.io.labeled import attach_coordinates, get_provenance


@pytest.mark.filterwarnings("error:Sending large graph")
def test_provenance_survives_computation_without_a_warning_about_the_graph(client):
    labels = attach_coordinates(da.from_array(np.arange(1000), 500), None, "input.zarr")
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 kB"}):
        computed = labels.compute()
    np.testing.assert_array_equal(computed, np.arange(1000))
    for array in (computed, *dask.compute(labels), labels.persist(), pickle.loads(pickle.dumps(labels))):
        assert get_provenance(array) == "input.zarr"
    assert get_provenance(labels + 1) is None
