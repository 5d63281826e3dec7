"""Clear errors for states of the process in which no job can run."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def check_array_implementation() -> None:
    """Raise ``RuntimeError`` if Dask arrays are expressions, which lack the graph interface that jobs use."""
    import dask

    # The setting is fixed when dask.array is imported, which takes longer than a small fit.
    module = sys.modules.get("dask.array")
    if module.array_expr_enabled() if module else dask.config.get("array.query-planning", None):
        raise RuntimeError(
            "daskmeans does not support Dask's experimental array.query-planning. Set it to False, or unset "
            "DASK_ARRAY__QUERY_PLANNING, before dask.array is imported."
        )


@contextmanager
def explain_shutdown_errors() -> Iterator[None]:
    """Name the cause when a thread pool refuses work because the interpreter has begun to shut down."""
    try:
        yield
    except RuntimeError as error:
        # The pools close shortly before the main thread counts as ended.
        if threading.main_thread().is_alive() and "interpreter shutdown" not in str(error):
            raise
        raise RuntimeError(
            "The main thread has exited, after which Python's thread pools accept no work. "
            f"Join the thread {threading.current_thread().name!r} before the main thread ends."
        ) from error
