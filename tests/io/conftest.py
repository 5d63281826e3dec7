import os
import re
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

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
def http_server(tmp_path):
    """A loopback server of `tmp_path`, with ranges and without listings.

    It first answers with each of its `error_statuses`, and refuses a query other than its `required_query`.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, _, query = self.path.partition("?")
            path = tmp_path / name.lstrip("/")
            if server.error_statuses:
                return self.send_error(server.error_statuses.pop())
            if query != server.required_query or not path.is_file():
                return self.send_error(404 if query == server.required_query else 403)
            content, requested = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            self.send_response(206 if requested else 200)
            self.send_header("ETag", str(path.stat().st_mtime_ns))
            if requested:
                self.send_header("Content-Range", f"bytes {requested[1]}-{requested[2]}/{len(content)}")
                content = content[int(requested[1]) : int(requested[2]) + 1]
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.error_statuses, server.required_query = f"http://127.0.0.1:{server.server_port}", [], ""
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def small_blocks(monkeypatch):
    """Plan blocks of 1 KiB, so that small inputs span several."""
    for name in ("arrays.chunking", "arrays.dask_graph", "arrays.sparse", "tables.csv", "readers.hdf5"):
        monkeypatch.setattr(f"daskmeans.io.{name}.BLOCK_BYTES", 1024)
    monkeypatch.setattr("daskmeans.io.readers.zarr_store.BLOCK_BYTES", 1024)
