"""Processes and clusters in which a job cannot run, or that an interrupt could break."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import dask.array as da
import pytest
from distributed import Client, LocalCluster

from daskmeans import KMeans
from daskmeans.execution.executors import find_executor
from tests.execution.test_dask_internals import IN_PROCESS_OPTIONS

LATE_THREAD = """
import threading
from concurrent.futures import ThreadPoolExecutor
from daskmeans.execution.environment import explain_shutdown_errors

@explain_shutdown_errors()
def submit_late():
    threading.main_thread().join()
    ThreadPoolExecutor().submit(int)

threading.Thread(target=submit_late, name="late").start()
"""


def test_thread_that_outlives_the_main_thread():
    errors = subprocess.run([sys.executable, "-c", LATE_THREAD], capture_output=True, text=True, timeout=60).stderr
    assert errors.endswith("Join the thread 'late' before the main thread ends.\n")


def test_array_expressions_are_refused(monkeypatch):
    monkeypatch.setattr(da, "array_expr_enabled", lambda: True)
    with pytest.raises(RuntimeError, match=r"array\.query-planning"):
        find_executor()


@contextmanager
def hide_package(run):
    """Make daskmeans unimportable in the processes that ``run(function, *arguments)`` reaches."""
    run(exec, "import sys; sys.hidden = sys.modules.get('daskmeans'); sys.modules['daskmeans'] = None", {})
    try:
        yield
    finally:
        run(
            exec,
            "import sys; sys.modules.pop('daskmeans'); sys.hidden and sys.modules.update(daskmeans=sys.hidden)",
            {},
        )


@pytest.mark.parametrize("role", ["scheduler", "worker"])
def test_missing_installation_is_named(client, role):
    from daskmeans.execution.cluster_executor import ClusterExecutor

    with (
        hide_package(client.run if role == "worker" else client.run_on_scheduler),
        pytest.raises(ImportError, match=rf"Cannot import daskmeans on the {role} at tcp://127.*Install"),
    ):
        ClusterExecutor(client)


def test_local_workers_survive_an_interrupt(client):
    find_executor()
    process_ids = client.run(os.getpid)
    assert set(client.run(signal.getsignal, signal.SIGINT).values()) == {signal.SIG_IGN}
    for process_id in process_ids.values():
        os.kill(process_id, signal.SIGINT)
    assert client.run(os.getpid) == process_ids
    assert signal.getsignal(signal.SIGINT) != signal.SIG_IGN


def test_fit_does_not_wait_for_local_workers_that_have_exited():
    with LocalCluster(n_workers=1, **IN_PROCESS_OPTIONS) as cluster, Client(cluster):
        cluster.sync(cluster.workers[0].close)
        with pytest.raises(RuntimeError, match="Every worker of the LocalCluster"):
            KMeans(2).fit(da.ones((10, 2)))
