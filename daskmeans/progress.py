"""Progress of passes and other stages: live bars in a terminal, and plain lines in notebooks and batch logs."""

import itertools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta
from typing import Self

type Advance = Callable[[int], None]

_LOG_INTERVAL_SECONDS = 10  # between the lines of a running stage, so that a day's log stays below 10,000 lines
_FINISHED_LOG_INTERVAL_SECONDS = 1  # between the lines of finished stages: a pass can take under a millisecond
_NOTEBOOK_INTERVAL_SECONDS = 0.2  # Jupyter sends output to the browser at this interval.
_BAR_WIDTH = 20  # leaves room for the title and the status in 80 columns


def _describe_status(count: int, total: int | None, unit: str, seconds: float) -> str:
    elapsed = f"{timedelta(seconds=round(seconds))} elapsed"
    if total is None or not count:
        return f"{count:,} {unit}, {elapsed}" if count else elapsed
    rate = count / max(seconds, 1e-9)
    remaining = timedelta(seconds=round(max(total - count, 0) / rate))
    return f"{min(count / total, 1):.0%}, {rate:,.{0 if rate >= 10 else 2}f} {unit}/s, {remaining} remaining"


class _Display:
    """The running stages on standard error. Rich draws them in a terminal; in a notebook it would need ipywidgets."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskID, TextColumn

        console = Console(stderr=True)
        title, status = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}"))
        self._is_notebook = console.is_jupyter
        self._is_live = console.is_interactive and not self._is_notebook
        self._bars = Progress(
            title, BarColumn(_BAR_WIDTH), status, console=console, redirect_stdout=False, disable=not self._is_live
        )
        self.pass_numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._free_bars: list[TaskID] = []
        self._finished_names: set[str] = set()
        self._print_time = -math.inf if self._is_notebook else time.monotonic()
        self._skipped_line, self._line_width = "", 0

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bars.stop()
        elif self._skipped_line:
            self._print_line(self._skipped_line, 0)
        if self._line_width:
            print(file=sys.stderr, flush=True)

    @contextmanager
    def track(self, title: str, name: str, total: int | None, unit: str) -> Iterator[Advance]:
        """Show a stage. It reuses the bar of one that has ended, because adding a bar redraws the terminal."""
        start_time, count = time.monotonic(), 0

        def advance(step: int, has_ended: bool = False) -> None:
            nonlocal count
            with self._lock:
                count += step
                status = _describe_status(count, count if has_ended else total, unit, time.monotonic() - start_time)
                fraction = 1 if has_ended else count / (total or math.inf)
                self._bars.update(bar, description=title, completed=fraction, status=status)
                if not self._is_live and (has_ended or count != total):
                    self._print_line(f"{title}: {status}", self._choose_interval(name, has_ended))

        bar = self._free_bars.pop() if self._free_bars else self._bars.add_task(title, total=1, status="")
        try:
            advance(0)
            yield advance
            advance(0, has_ended=True)
        finally:
            self._free_bars.append(bar)

    def _choose_interval(self, name: str, has_ended: bool) -> float:
        """Return the time that must have passed since the last line. The first stage of each name always gets one."""
        if has_ended and name not in self._finished_names:
            self._finished_names.add(name)
            return 0
        if self._is_notebook:
            return _NOTEBOOK_INTERVAL_SECONDS
        return _FINISHED_LOG_INTERVAL_SECONDS if has_ended else _LOG_INTERVAL_SECONDS

    def _print_line(self, line: str, interval_seconds: float) -> None:
        if time.monotonic() < self._print_time + interval_seconds:
            self._skipped_line = line
            return
        self._print_time, self._skipped_line = time.monotonic(), ""
        if self._is_notebook:
            self._line_width = max(self._line_width, len(line))
        text = f"\r{line:<{self._line_width}}" if self._is_notebook else f"{line}\n"
        print(text, end="", file=sys.stderr, flush=True)


_display: ContextVar[_Display | None] = ContextVar("display", default=None)


def is_progress_shown() -> bool:
    return _display.get() is not None


@contextmanager
def show_progress() -> Iterator[None]:
    """Report each pass and stage with its rate and remaining time on standard error."""
    if is_progress_shown():
        yield
        return
    with _Display() as display, _display.set(display):
        yield


def track_pass(name: str, row_count: int) -> AbstractContextManager[Advance]:
    """Yield a function that reports finished rows, if the caller is inside ``show_progress``."""
    if (display := _display.get()) is None or not row_count:
        return nullcontext(lambda _: None)
    return display.track(f"pass {next(display.pass_numbers)} ({name})", name, row_count, "rows")


def track_stage(name: str, total: int | None = None, unit: str = "steps") -> AbstractContextManager[Advance]:
    """Yield a function that reports finished work of a stage that is not a pass, from any thread.

    `total` is the expected amount of work in `unit`, or None if it is unknown. The stage may end before reaching it.
    Stages and passes can be nested.
    """
    if (display := _display.get()) is None:
        return nullcontext(lambda _: None)
    return display.track(name, name, total or None, unit)
