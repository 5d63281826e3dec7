"""Ctrl-C, a killed client and a lost scheduler end a fit promptly, and the fit resumes from its checkpoint."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from distributed import Client

from daskmeans import KMeans
from tests.support.faults import assert_identical, wait_until
from tests.support.workload import PARAMETERS

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parents[3])}


@contextmanager
def start_process(*arguments):
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=ENVIRONMENT) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def react_to_blocked_reads(faults, action):
    """Call `action` in another thread once the injected "block" faults have all been triggered."""
    is_injected = threading.Event()

    def react():
        is_injected.wait()
        wait_until(lambda: not faults.count_pending())
        action()

    thread = threading.Thread(target=react, daemon=True)
    thread.start()
    yield is_injected
    thread.join()


def list_running_states(dask_worker):
    return [task.state for task in dask_worker.state.executing]


@pytest.mark.usefixtures("streamed")
def test_interrupt_stops_tasks_within_a_run(
    client, cluster, faulty_array, faults, before_pass, fit_undisturbed, tmp_path, monkeypatch
):
    monkeypatch.setattr("daskmeans.points.tasks.MAX_TASK_COUNT", 3)  # runs of 16 blocks
    model, names = KMeans(**PARAMETERS, checkpoint=tmp_path / "checkpoint.npz"), []
    expected, main_thread = fit_undisturbed(), threading.main_thread().ident
    with react_to_blocked_reads(faults, lambda: signal.pthread_kill(main_thread, signal.SIGINT)) as is_injected:

        def block_workers(name):
            names.append(name)
            if name == "lloyd" and names.count(name) == 2:
                faults.inject("block", count=2)
                is_injected.set()

        before_pass(block_workers)
        with pytest.raises(KeyboardInterrupt):
            model.fit(faulty_array)
    wait_until(lambda: list(client.run(list_running_states).values()) == [["cancelled"]] * 2)
    assert not cluster.scheduler.tasks
    read_count = len(faults.list_reads())
    faults.unblock()
    wait_until(lambda: not any(client.run(list_running_states).values()))
    assert len(faults.list_reads()) == read_count
    assert_identical(model.fit(faulty_array), expected)
    assert names.count("lloyd") == PARAMETERS["max_iter"] + 2  # Only the interrupted pass ran twice.


KILLED_CLIENT = """
import os, signal, sys
from distributed import Client
from daskmeans import KMeans
from daskmeans.points.tasks import GraphPoints
from daskmeans.io.arrays import chunking
from tests.support.workload import CHUNK_ROWS, FEATURE_COUNT, PARAMETERS

def reduce_or_die(points, reduction, regions=None, reduce=GraphPoints._reduce):
    if points.log.rows_read >= 9 * points.row_count:
        os.kill(os.getpid(), signal.SIGKILL)
    return reduce(points, reduction, regions)

chunking.BLOCK_BYTES, GraphPoints._reduce = CHUNK_ROWS * FEATURE_COUNT * 8, reduce_or_die
with Client(sys.argv[1]):
    KMeans(**PARAMETERS, checkpoint=sys.argv[3]).fit(sys.argv[2])
"""


def test_killed_client_resumes(client, cluster, store_path, tmp_path, fit_undisturbed, before_pass):
    expected, path, names = fit_undisturbed(), tmp_path / "checkpoint.npz", []
    with start_process("-c", KILLED_CLIENT, cluster.scheduler_address, store_path, path) as process:
        assert process.wait(120) == -signal.SIGKILL
    wait_until(lambda: not cluster.scheduler.tasks)
    before_pass(names.append)
    assert_identical(KMeans(**PARAMETERS, checkpoint=path).fit(store_path), expected)
    assert names == ["read", "take"] + ["lloyd"] * round(expected.n_passes_ - 9) + ["labels"]


@contextmanager
def start_scheduler(scheduler_file):
    """Yield the process of a scheduler that has one worker and an active client."""
    options = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", scheduler_file
    with ExitStack() as stack:
        scheduler = stack.enter_context(start_process("-m", "dask", "scheduler", "--port", 0, *options))
        stack.enter_context(start_process("-m", "dask", "worker", "--no-nanny", "--nthreads", 1, *options))
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}"))
        stack.enter_context(Client(json.loads(scheduler_file.read_text())["address"], timeout=5))
        yield scheduler


@pytest.mark.usefixtures("streamed")
def test_scheduler_restarted_and_job_resumed(faulty_array, faults, before_pass, fit_undisturbed, tmp_path):
    expected, model, names = fit_undisturbed(), KMeans(**PARAMETERS, checkpoint=tmp_path / "checkpoint.npz"), []
    with start_scheduler(tmp_path / "first.json") as scheduler, react_to_blocked_reads(faults, scheduler.kill) as event:

        def block_worker(name):
            names.append(name)
            if len(names) == 5:
                faults.inject("block")
                event.set()

        before_pass(block_worker)
        for _ in range(2):  # during a pass, and then before one
            with pytest.raises(ConnectionError, match=r"Lost the connection to the Dask scheduler at tcp://127"):
                model.fit(faulty_array)
    with start_scheduler(tmp_path / "second.json"):
        assert_identical(model.fit(faulty_array), expected)
    assert names.count("sample") == 1
