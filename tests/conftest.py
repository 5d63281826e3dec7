import signal
from pathlib import Path

import pytest
from distributed import Client, LocalCluster
from hypothesis import settings

settings.register_profile("default", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("default")

# A shell starts background jobs with SIGINT ignored, and the tests of interruption need it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def data_directory():
    """Public datasets and files written by other software, which are not part of the repository."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.exists():
        pytest.skip(f"{directory} is absent")
    return directory


@pytest.fixture(scope="session")
def cluster():
    with LocalCluster(
        host="127.0.0.1", dashboard_address="127.0.0.1:0", n_workers=2, threads_per_worker=1, memory_limit="1GiB"
    ) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client
