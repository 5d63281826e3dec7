import dask.array as da
import pytest
import scipy.sparse as sp
import zarr


@pytest.fixture(params=["numpy", "dask", "zarr", "sparse", "cluster"])
def convert(request, tmp_path):
    """A function that returns an array as each kind of input."""
    if request.param == "cluster":
        request.getfixturevalue("client")

    def convert(X):
        chunks = (len(X) // 3 + 1, X.shape[1])
        if request.param == "zarr":
            path = tmp_path / f"{len(list(tmp_path.iterdir()))}.zarr"
            zarr.create_array(path, data=X, chunks=chunks)
            return path
        if request.param == "sparse":
            return sp.csr_array(X)
        return X if request.param == "numpy" else da.from_array(X, chunks=chunks)

    return convert
