"""Imports of optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


class MissingExtraError(ImportError):
    """An import failed, and the message names the extra that provides the module."""


@contextmanager
def require_extra(extra: str | None) -> Iterator[None]:
    """Add the command that installs the daskmeans extra `extra`, if any, to an ``ImportError`` of the enclosed code."""
    try:
        yield
    except ImportError as error:
        if extra is None or isinstance(error, MissingExtraError):
            raise
        raise MissingExtraError(
            f"{error.name or 'A module'} cannot be imported ({error}). "
            f'Run pip install ".[{extra}]" in a clone of daskmeans.'
        ) from error


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, which the daskmeans extra `extra` installs."""
    with require_extra(extra):
        return import_module(module)
