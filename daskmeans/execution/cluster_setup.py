"""What a client does once before its first job: check the installations, and protect its local workers."""

import multiprocessing
import pkgutil
import signal
import socket
import threading
import weakref
from typing import Any

from distributed import Client, WorkerPlugin

_PACKAGE_NAME_REFERENCE = "daskmeans:__name__"  # Resolving it imports the package, with a function that Python has.

_prepared_clients: weakref.WeakSet[Client] = weakref.WeakSet()


class _IgnoreInterrupts(WorkerPlugin):
    """Makes the worker processes that the client's process started ignore SIGINT.

    A terminal or notebook sends SIGINT to the whole process group, and a worker that receives it exits for good.
    """

    idempotent = True

    def __init__(self) -> None:
        self.client_process = socket.gethostname(), multiprocessing.current_process().pid
        self.name = f"daskmeans-ignore-interrupts-{self.client_process}"

    def setup(self, worker: Any) -> None:
        parent = multiprocessing.parent_process()
        is_child = parent is not None and (socket.gethostname(), parent.pid) == self.client_process
        if is_child and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.SIG_IGN)


def _check_installations(client: Client) -> None:
    message = "Cannot import daskmeans on {}: {}. Install the client's version on the scheduler and on every worker."
    try:
        client.run_on_scheduler(pkgutil.resolve_name, _PACKAGE_NAME_REFERENCE)
    except ImportError as error:
        raise ImportError(message.format(f"the scheduler at {client.scheduler.address}", error)) from error
    for address, result in client.run(pkgutil.resolve_name, _PACKAGE_NAME_REFERENCE, on_error="return").items():
        if isinstance(result, ImportError):
            raise ImportError(message.format(f"the worker at {address}", result)) from result


def prepare_cluster(client: Client) -> None:
    """Raise ``ImportError`` unless the scheduler and the workers have daskmeans. Only the first call has an effect."""
    if client in _prepared_clients:
        return
    _check_installations(client)
    if client.cluster is not None or multiprocessing.active_children():
        client.register_plugin(_IgnoreInterrupts())
    _prepared_clients.add(client)
