import dask
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster

from daskmeans import KMeans
from daskmeans.io.opening import open_source
from daskmeans.points import tasks
from tests.io.conftest import s3_bucket, s3_filesystem  # noqa: F401
from tests.support.faults import Faults, open_faulty_array, wait_until
from tests.support.workload import CHUNK_COUNT, CHUNK_ROWS, CLUSTER_OPTIONS, FEATURE_COUNT, PARAMETERS


@pytest.fixture(scope="package")
def cluster():
    """A cluster apart from that of the other tests, because its workers get killed."""
    # LocalCluster gives up a worker that is absent this long after a death, even if it was restarted in between.
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(n_workers=2, **CLUSTER_OPTIONS) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2, timeout=60)
        yield client
        wait_until(lambda: not cluster.scheduler.tasks)  # Every test must release what it puts on the cluster.


@pytest.fixture(autouse=True)
def _plan_small_blocks(monkeypatch):
    """Plan blocks of one chunk."""
    for module in ("dask_graph", "chunking"):
        monkeypatch.setattr(f"daskmeans.io.arrays.{module}.BLOCK_BYTES", CHUNK_ROWS * FEATURE_COUNT * 8)


@pytest.fixture(scope="package")
def rows():
    """float64 rows, whose sums depend on the order of summation."""
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(CHUNK_COUNT * CHUNK_ROWS - 7, FEATURE_COUNT))
    return rows + 2 * generator.normal(size=(9, FEATURE_COUNT))[generator.integers(9, size=len(rows))]


@pytest.fixture(scope="package")
def store_path(rows, tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "rows.zarr"
    zarr.create_array(path, data=rows, chunks=(CHUNK_ROWS, FEATURE_COUNT))
    return path


@pytest.fixture(autouse=True)
def _check_block_count(_plan_small_blocks, store_path):
    assert len(open_source(store_path).row_chunks[0]) == CHUNK_COUNT


@pytest.fixture
def faults(tmp_path):
    faults = Faults(tmp_path / "faults")
    yield faults
    faults.unblock()


@pytest.fixture
def faulty_array(store_path, faults):
    return open_faulty_array(store_path, faults)


@pytest.fixture
def fit_undisturbed(store_path):
    """Return a function that fits the store on threads, and computes the labels."""

    def fit(sample_weight=None, **parameters):
        with dask.config.set(scheduler="threads"):
            model = KMeans(**PARAMETERS | parameters).fit(store_path, sample_weight=sample_weight)
            model.labels_ = model.labels_.compute()
        return model

    return fit


@pytest.fixture
def streamed(monkeypatch):
    """Leave no memory for cached rows."""
    monkeypatch.setattr("daskmeans.points.memory_plan._SPILL_FRACTION", 0)


@pytest.fixture(params=["cached", "streamed"])
def residency(request):
    if request.param == "streamed":
        request.getfixturevalue("streamed")
    return request.param


@pytest.fixture
def before_pass(monkeypatch):
    """Return a function that registers ``callback(name)``, which runs before each graph is submitted."""
    track_pass = tasks.track_pass

    def register(callback):
        monkeypatch.setattr(tasks, "track_pass", lambda name, count: (callback(name), track_pass(name, count))[1])

    return register
