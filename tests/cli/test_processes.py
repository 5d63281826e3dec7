"""Behavior that only a real process shows: imports, worker processes, sockets and signals."""

import http.client
import json
import os
import signal
import ssl
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
import zarr

from daskmeans.cli.scheduling import ClusterOptions
from tests.support.faults import wait_until

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parents[2])}


@pytest.fixture
def start_cli():
    processes = []

    def start_cli(command):
        arguments = [sys.executable, "-m", "daskmeans", *command.split()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(arguments, env=ENVIRONMENT, text=True, start_new_session=True, **pipes))
        return processes[-1]

    yield start_cli
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.fixture
def endless_fit():
    """A command whose first pass takes minutes: the store's absent chunks read as 1."""
    zarr.create_array("endless.zarr", shape=(2 * 10**9, 32), chunks=(10**5, 32), dtype="f4", fill_value=1)
    return "fit endless.zarr -k 2 --algorithm lloyd --init random --labels labels.zarr"


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "daskmeans", "--help"]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "predict" in result.stdout
    assert modules & {"typer", "numpy", "dask", "fsspec", "rich.console"} == {"typer"}


def test_local_workers_give_the_same_result(start_cli, run_json):
    command = "fit points.zarr -k 3 --random-state 0"
    process = start_cli(f"{command} --workers 2 --threads-per-worker 1 --memory-limit 1GiB --labels a.zarr --json")
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    assert json.loads(stdout)["inertia"] == run_json(f"{command} --labels b.zarr")["inertia"]
    assert zarr.open_array("a.zarr")[:].tolist() == zarr.open_array("b.zarr")[:].tolist()


def test_ctrl_c_stops_local_workers_that_listen_on_loopback(start_cli, endless_fit):
    process = start_cli(f"{endless_fit} --workers 2")
    next(line for line in process.stderr if line.startswith("Started"))
    children = psutil.Process(process.pid).children(recursive=True)
    connections = []
    for member in psutil.Process(process.pid), *children:
        with suppress(psutil.NoSuchProcess):  # Libraries run short helper programs.
            connections += member.net_connections()
    assert {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    os.killpg(process.pid, signal.SIGINT)  # A terminal signals the whole process group.
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "Traceback" not in stderr
    wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))


def test_local_workers_need_the_jobs_certificate_and_serve_no_pages():
    with ClusterOptions(workers=1).connect() as client:
        scheduler, [nanny] = client.cluster.scheduler, client.cluster.workers.values()
        for address in scheduler.address, nanny.address, nanny.worker_address:
            assert address.startswith("tls://127.0.0.1:")
        assert client.security.get_listen_args("worker")["ssl_context"].verify_mode == ssl.CERT_REQUIRED
        for port in scheduler.http_server.port, *client.run(lambda dask_worker: dask_worker.http_server.port).values():
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", "/health")
                assert connection.getresponse().status == 404


def test_sigterm_cancels_the_tasks_of_a_shared_cluster(start_cli, endless_fit, cluster):
    process = start_cli(f"{endless_fit} --scheduler {cluster.scheduler_address}")
    wait_until(lambda: len(cluster.scheduler.tasks) > 20 or process.poll() is not None)
    process.terminate()
    _, stderr = process.communicate(timeout=60)
    assert (process.returncode, stderr.splitlines()[-1]) == (143, "Stopped by SIGTERM.")
    wait_until(lambda: not cluster.scheduler.tasks)
    assert len(cluster.scheduler.workers) == 2
    assert not Path("labels.zarr").exists()
