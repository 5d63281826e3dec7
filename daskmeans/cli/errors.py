"""Errors, warnings and signals as one-line messages and exit statuses."""

import logging
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from daskmeans.cli.printing import print_notice
from daskmeans.io.redaction import redact_errors


class Terminated(KeyboardInterrupt):
    """Raised by SIGTERM, so that it runs the same clean-up as Ctrl-C."""


class NoticeHandler(logging.Handler):
    """Prints each distinct message once: the estimator repeats a source's notes in every method."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.messages:
            self.messages.add(message)
            print_notice(f"{record.levelname.lower()}: {message}")


def raise_terminated(*_: Any) -> None:
    raise Terminated


def describe_error(error: Exception) -> str:
    if isinstance(error, ValueError | TypeError | OSError | ImportError | MemoryError) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error} (--traceback shows where it occurred)"


@contextmanager
def report_problems(show_traceback: bool) -> Iterator[None]:
    """Print warnings as they occur. Exit with status 1 after an error, or 128 plus the number of a signal."""
    logger, handler = logging.getLogger("daskmeans"), NoticeHandler()
    logger.addHandler(handler)
    previous_handler = signal.signal(signal.SIGTERM, raise_terminated)
    try:
        with warnings.catch_warnings(), redact_errors():
            warnings.showwarning = lambda message, *_, **__: print_notice(f"warning: {message}")
            yield
    except KeyboardInterrupt as interruption:
        number = signal.SIGTERM if isinstance(interruption, Terminated) else signal.SIGINT
        print_notice(f"Stopped by {number.name}.")
        raise typer.Exit(128 + number) from None
    except Exception as error:
        if show_traceback:
            raise
        print_notice(f"error: {describe_error(error)}")
        raise typer.Exit(1) from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        logger.removeHandler(handler)
