import os
import uuid

import pytest
import s3fs
from moto.server import ThreadedMotoServer


@pytest.fixture(scope="session")
def s3_filesystem():
    """An S3 server on loopback. This process, and those that it starts later, use it for every s3:// URL."""
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            patch.delenv(name, raising=False)
        for name, value in {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield s3fs.S3FileSystem()
        s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture
def s3_bucket(s3_filesystem):
    """The URL of a new, empty bucket."""
    name = f"bucket-{uuid.uuid4().hex}"
    s3_filesystem.mkdir(name)
    return f"s3://{name}"


@pytest.fixture
def small_blocks(monkeypatch):
    """Plan blocks of 1 KiB, so that small inputs span several."""
    for name in ("arrays.chunking", "arrays.dask_graph", "arrays.sparse", "tables.csv", "readers.hdf5"):
        monkeypatch.setattr(f"daskmeans.io.{name}.BLOCK_BYTES", 1024)
    monkeypatch.setattr("daskmeans.io.readers.zarr_store.BLOCK_BYTES", 1024)
