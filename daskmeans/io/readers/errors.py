"""Translation of library errors into ``OSError``, which a retry may cure, and ``ValueError`` for corrupt data."""

from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile

_NETWORK_PACKAGES = ("aiobotocore", "aiohttp", "botocore", "fsspec")


@contextmanager
def translate_errors(subject: str, *, requires_errno: bool = False) -> Iterator[None]:
    """Name `subject` in any error of the enclosed read.

    h5py and pyarrow report corrupt data as a plain ``OSError`` without an errno; their callers set `requires_errno`.
    """
    try:
        yield
    except ImportError, MemoryError:
        raise
    except Exception as error:
        message = f"Cannot read {subject}: {error}"
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(f"Cannot read {subject}: no such file.") from error
        if isinstance(error, PermissionError):
            raise PermissionError(message) from error
        if isinstance(error, IsADirectoryError | NotADirectoryError):
            raise ValueError(message) from error
        if isinstance(error, BadGzipFile) or (requires_errno and type(error) is OSError and error.errno is None):
            raise ValueError(message) from error
        if isinstance(error, OSError) or type(error).__module__.startswith(_NETWORK_PACKAGES):
            raise OSError(message) from error
        raise ValueError(message) from error
