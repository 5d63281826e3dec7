"""Progress of passes: a bar in terminals and notebooks, and plain lines in batch jobs."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

type Advance = Callable[[int], None]
type Reporter = Callable[[str, int], AbstractContextManager[Advance]]

_LINE_INTERVAL_SECONDS = 10

_reporter: ContextVar[Reporter | None] = ContextVar("reporter", default=None)


def track_pass(name: str, row_count: int) -> AbstractContextManager[Advance]:
    """Return a context whose function reports finished rows, if the caller is inside ``show_progress``."""
    reporter = _reporter.get()
    return reporter(name, row_count) if reporter and row_count else nullcontext(lambda _: None)


@contextmanager
def show_progress() -> Iterator[None]:
    """Report each pass with its rate and remaining time on standard error."""
    if _reporter.get() is not None:
        yield
        return
    from rich.console import Console

    console = Console(stderr=True)
    with (
        _draw_bar(console) if console.is_interactive or console.is_jupyter else nullcontext(_LineReporter()) as reporter
    ):
        token = _reporter.set(reporter)
        try:
            yield
        finally:
            _reporter.reset(token)


class _PassClock:
    def __init__(self, row_count: int) -> None:
        self.row_count, self.finished_count, self.start_time = row_count, 0, time.monotonic()

    def describe(self) -> str:
        rate = self.finished_count / max(time.monotonic() - self.start_time, 1e-9)
        remaining = timedelta(seconds=round((self.row_count - self.finished_count) / rate)) if rate else "unknown"
        return f"{self.finished_count / self.row_count:.0%}, {rate:,.0f} rows/s, {remaining} remaining"


class _LineReporter:
    """Prints a line after each pass, and at intervals during a long one."""

    def __init__(self) -> None:
        self.pass_count = 0

    @contextmanager
    def __call__(self, name: str, row_count: int) -> Iterator[Advance]:
        self.pass_count += 1
        clock, print_time = _PassClock(row_count), time.monotonic()

        def advance(count: int) -> None:
            nonlocal print_time
            clock.finished_count += count
            if count and (clock.finished_count == row_count or time.monotonic() > print_time + _LINE_INTERVAL_SECONDS):
                print(f"pass {self.pass_count} ({name}): {clock.describe()}", file=sys.stderr, flush=True)
                print_time = time.monotonic()

        yield advance


@contextmanager
def _draw_bar(console: Console) -> Iterator[Reporter]:
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[status]}")
    with Progress(*columns, console=console, redirect_stdout=False) as bar:
        task, pass_count = bar.add_task("starting", total=None, status=""), 0

        @contextmanager
        def report(name: str, row_count: int) -> Iterator[Advance]:
            nonlocal pass_count
            pass_count += 1
            clock = _PassClock(row_count)
            bar.update(task, description=f"pass {pass_count} ({name})", total=row_count, completed=0, status="")

            def advance(count: int) -> None:
                clock.finished_count += count
                bar.update(task, completed=clock.finished_count, status=clock.describe())

            yield advance

        yield report
