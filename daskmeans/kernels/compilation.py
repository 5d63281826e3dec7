"""Decorators that compile the kernels."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache

from daskmeans.kernels.simd import LANES

# Numba invalidates a cached function only when its own file changes, but kernels inline code from other files, and
# their layout of memory depends on LANES.
_SOURCES = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))
_BUILD_DIGEST = hashlib.sha256(_SOURCES + bytes([LANES])).hexdigest()
_CACHE_ERRORS = OSError, EOFError, pickle.UnpicklingError

_ENTRY_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_INTERNAL_OPTIONS: dict[str, Any] = _ENTRY_OPTIONS | {"nogil": False, "no_cpython_wrapper": True, "_nrt": False}


class _OptionalCache(FunctionCache):
    """Numba's disk cache, which compiles again rather than fail if its files are truncated or its disk is full.

    Numba has no public hook for this; ``tests/kernels/test_compilation.py`` checks the private one.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except _CACHE_ERRORS:
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(*_CACHE_ERRORS):
            super().save_overload(sig, data)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile an entry point. It releases the GIL, and is cached on disk where a directory is writable."""
    function.__qualname__ += f"_{_BUILD_DIGEST[:8]}"
    dispatcher: Any = njit(**_ENTRY_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = _OptionalCache(function)
    return dispatcher


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call. It counts no references, so it cannot allocate arrays."""
    return njit(**_INTERNAL_OPTIONS)(function)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a subroutine that LLVM always inlines."""
    return njit(forceinline=True, **_INTERNAL_OPTIONS)(function)
