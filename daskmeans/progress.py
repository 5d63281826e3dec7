"""Progress of passes: a bar in terminals and notebooks, and plain lines in batch jobs."""

import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

type Advance = Callable[[int], None]
type Display = Callable[[_Pass], None]

_LINE_INTERVAL_SECONDS = 10  # between lines during a pass
_FINAL_LINE_INTERVAL_SECONDS = 1  # between lines for finished passes
_NOTEBOOK_INTERVAL_SECONDS = 0.2
_BAR_WIDTH = 20


@dataclass
class _Pass:
    number: int
    name: str
    row_count: int
    start_time: float
    finished_count: int = 0

    @property
    def title(self) -> str:
        return f"pass {self.number} ({self.name})"

    @property
    def fraction(self) -> float:
        return self.finished_count / self.row_count

    def describe_rate(self) -> str:
        rate = self.finished_count / max(time.monotonic() - self.start_time, 1e-9)
        remaining = timedelta(seconds=round((self.row_count - self.finished_count) / rate)) if rate else "unknown time"
        return f"{self.fraction:.0%}, {rate:,.0f} rows/s, {remaining} remaining"


_monitor: ContextVar[tuple[Display, Iterator[int]] | None] = ContextVar("monitor", default=None)


def is_progress_shown() -> bool:
    return _monitor.get() is not None


@contextmanager
def track_pass(name: str, row_count: int) -> Iterator[Advance]:
    """Yield a function that reports finished rows, if the caller is inside ``show_progress``."""
    if (monitor := _monitor.get()) is None or not row_count:
        yield lambda _: None
        return
    display, numbers = monitor
    display(state := _Pass(next(numbers), name, row_count, time.monotonic()))

    def advance(count: int) -> None:
        if count:
            state.finished_count += count
            display(state)

    yield advance


@contextmanager
def show_progress() -> Iterator[None]:
    """Report each pass with its rate and remaining time on standard error."""
    if is_progress_shown():
        yield
        return
    from rich.console import Console

    console = Console(stderr=True)
    opened = _rewrite_line() if console.is_jupyter else _draw_bar(console) if console.is_interactive else _print_lines()
    with opened as display:
        token = _monitor.set((display, itertools.count(1)))
        try:
            yield
        finally:
            _monitor.reset(token)


@contextmanager
def _print_lines() -> Iterator[Display]:
    """Print a line at intervals, and after the first pass of each kind and the last pass."""
    print_time, printed_names, skipped_line = time.monotonic(), set(), ""

    def display(state: _Pass) -> None:
        nonlocal print_time, skipped_line
        if not state.finished_count:
            return
        line, interval = f"{state.title}: {state.describe_rate()}", float(_LINE_INTERVAL_SECONDS)
        if state.fraction == 1:
            interval = _FINAL_LINE_INTERVAL_SECONDS if state.name in printed_names else 0
            printed_names.add(state.name)
        skipped_line = line
        if time.monotonic() >= print_time + interval:
            print(line, file=sys.stderr, flush=True)
            print_time, skipped_line = time.monotonic(), ""

    try:
        yield display
    finally:
        if skipped_line:
            print(skipped_line, file=sys.stderr, flush=True)


@contextmanager
def _rewrite_line() -> Iterator[Display]:
    """Rewrite one line of a notebook's output. Rich's bar would need ipywidgets there."""
    print_time, line = -math.inf, ""

    def display(state: _Pass) -> None:
        nonlocal print_time, line
        bar = "#" * round(_BAR_WIDTH * state.fraction)
        line = f"\r{state.title} [{bar:<{_BAR_WIDTH}}] {state.describe_rate()}".ljust(len(line))
        if time.monotonic() >= print_time + _NOTEBOOK_INTERVAL_SECONDS:
            print(line, end="", file=sys.stderr, flush=True)
            print_time = time.monotonic()

    try:
        yield display
    finally:
        if line:
            print(line, file=sys.stderr, flush=True)


@contextmanager
def _draw_bar(console: Console) -> Iterator[Display]:
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}"), BarColumn(_BAR_WIDTH), TextColumn("{task.fields[status]}")
    with Progress(*columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None, status="")
        yield lambda state: bar.update(
            task, description=state.title, total=1, completed=state.fraction, status=state.describe_rate()
        )
