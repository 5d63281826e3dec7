"""Decorators that compile the kernels."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

# Numba invalidates a cached function only when its own file changes, but kernels inline code from other files.
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()

_ENTRY_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_INTERNAL_OPTIONS: dict[str, Any] = _ENTRY_OPTIONS | {"nogil": False, "no_cpython_wrapper": True, "_nrt": False}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile an entry point. It releases the GIL, and is cached on disk where a directory is writable."""
    function.__qualname__ += f"_{_SOURCE_DIGEST[:8]}"
    dispatcher: Any = njit(**_ENTRY_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):
        dispatcher.enable_caching()
    return dispatcher


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call. It counts no references, so it cannot allocate arrays."""
    return njit(**_INTERNAL_OPTIONS)(function)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a subroutine that LLVM always inlines."""
    return njit(forceinline=True, **_INTERNAL_OPTIONS)(function)
