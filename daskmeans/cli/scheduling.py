"""The flags that choose where a command computes: threads, local worker processes or a running cluster."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from daskmeans.cli.printing import print_notice

if TYPE_CHECKING:
    from distributed import Client, LocalCluster


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Block SIGINT on POSIX. Processes started meanwhile inherit the mask, so Ctrl-C reaches only the client."""
    with ExitStack() as stack:
        if os.name == "posix":
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
        yield


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    workers: Annotated[
        int | None, Option(min=1, metavar="N", help="Start N local worker processes. By default, threads compute.")
    ] = None
    threads_per_worker: Annotated[
        int | None, Option(min=1, metavar="N", help="Threads of each local worker. By default they share all cores.")
    ] = None
    memory_limit: Annotated[
        str | None, Option(metavar="SIZE", help="Memory of each local worker, or else of this process, such as 2GiB.")
    ] = None
    dashboard: Annotated[
        bool, Option("--dashboard", help="Serve the dashboard of the local workers, to every user of this machine.")
    ] = False
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Use the running Dask cluster at tcp://HOST:PORT or tls://HOST:PORT."),
    ] = None
    connect_timeout: Annotated[
        float, Option(min=0.1, metavar="SECONDS", help="Time within which the scheduler must answer.")
    ] = 5

    def __post_init__(self) -> None:
        if self.scheduler is not None and (self.workers or self.threads_per_worker or self.memory_limit):
            raise ValueError("--scheduler cannot be combined with --workers, --threads-per-worker or --memory-limit.")
        if (self.threads_per_worker or self.dashboard) and not self.workers:
            raise ValueError(f"{'--dashboard' if self.dashboard else '--threads-per-worker'} needs --workers.")
        if self.memory_limit is not None:
            from dask.utils import parse_bytes

            try:
                is_valid = parse_bytes(self.memory_limit) >= 2**20
            except ValueError:
                is_valid = False
            if not is_valid:
                raise ValueError(
                    f"--memory-limit must be a size of 1MiB or more, such as 2GiB; got {self.memory_limit!r}."
                )

    @contextmanager
    def connect(self) -> Iterator[Client | None]:
        """Yield the active client, or None for threads. Closing the client cancels its tasks."""
        import dask

        from daskmeans.points.memory_plan import MEMORY_LIMIT_KEY

        with ExitStack() as stack:
            if self.scheduler is not None:
                yield stack.enter_context(self._connect_scheduler())
            elif self.workers:
                # Dask's HTTP servers have no authentication, and show task names and logs.
                roles = ["worker"] if self.dashboard else ["worker", "scheduler"]
                stack.enter_context(dask.config.set({f"distributed.{role}.http.routes": [] for role in roles}))
                with defer_interrupts():
                    cluster = stack.enter_context(self._start_cluster())
                yield stack.enter_context(cluster.get_client())
            else:
                stack.enter_context(dask.config.set({MEMORY_LIMIT_KEY: self.memory_limit} if self.memory_limit else {}))
                yield None

    def _start_cluster(self) -> LocalCluster:
        """Start workers that accept only this job's certificate: whoever can connect to Dask can run code."""
        from distributed import LocalCluster, Security

        from daskmeans.cli import tls

        tls.dask_setup()
        cluster = LocalCluster(
            host="127.0.0.1",
            protocol="tls",
            security=Security.temporary(),
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": self.dashboard},
            n_workers=self.workers,
            threads_per_worker=self.threads_per_worker,
            memory_limit=self.memory_limit or "auto",
            silence_logs=logging.CRITICAL,  # A failed task's error reaches the client, which reports it once.
            # Zarr leaves its S3 sessions open, which asyncio reports as each worker exits.
            preload=[tls.__name__, "import logging; logging.getLogger('asyncio').setLevel(logging.CRITICAL)"],
        )
        dashboard = f" Dashboard: {cluster.dashboard_link}" if self.dashboard else ""
        print_notice(f"Started {self.workers} local workers.{dashboard}")
        return cluster

    def _connect_scheduler(self) -> Client:
        from distributed import Client

        if is_tls := str(self.scheduler).startswith("tls://"):
            from daskmeans.cli import tls

            tls.dask_setup()
        try:
            client = Client(self.scheduler, timeout=self.connect_timeout)
        except (OSError, ValueError, TypeError) as error:
            hint = " Check the certificates in Dask's distributed.comm.tls configuration." if is_tls else ""
            raise ConnectionError(
                f"Cannot connect to the scheduler at {self.scheduler}: {str(error).rstrip('.')}.{hint}"
            ) from error
        if not client.nthreads():
            print_notice("The cluster has no workers yet. Tasks wait until one joins.")
        return client
