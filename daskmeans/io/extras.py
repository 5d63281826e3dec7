"""Imports of optional dependencies."""

from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or raise ``ImportError`` with the command that installs the daskmeans extra `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{module} cannot be imported ({error}). Run pip install ".[{extra}]" in a clone of daskmeans.'
        ) from error
