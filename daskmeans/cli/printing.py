"""Terminal output, in which paths and column names are never markup or control sequences."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from daskmeans.progress import show_progress
from daskmeans.reports.text import escape_text, format_value


def report_progress(is_verbose: bool) -> AbstractContextManager[Any]:
    """Return the context in which all passes of a command share one progress display."""
    return show_progress() if is_verbose else nullcontext()


def print_notice(message: str) -> None:
    from daskmeans.io.redaction import redact_urls

    print("\n".join(map(escape_text, redact_urls(message).strip().split("\n"))), file=sys.stderr, flush=True)


@dataclass(frozen=True, kw_only=True)
class Printer:
    """Prints results for people, and with ``--json`` one object for programs, which then has stdout to itself."""

    json: Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout, and all else on stderr.")] = (
        False
    )

    def print_fields(self, fields: Mapping[str, Any]) -> None:
        """Print a line for each value that is not None or empty."""
        for name, value in fields.items():
            if value not in (None, ""):
                self._print_line(f"{name + ':':<18}{format_value(value)}")

    def print_table(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        from rich.cells import cell_len

        lines = [list(map(format_value, row)) for row in (header, *rows)]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            self._print_line(
                "  ".join(" " * (width - cell_len(cell)) + cell for cell, width in zip(line, widths, strict=True))
            )

    def print_text(self, text: str) -> None:
        for line in text.splitlines():
            self._print_line(escape_text(line))

    def print_json(self, result: Mapping[str, Any]) -> None:
        if self.json:
            print(json.dumps(result, default=lambda value: value.tolist()))

    def _print_line(self, line: str) -> None:
        print(line, file=sys.stderr if self.json else sys.stdout, flush=True)
