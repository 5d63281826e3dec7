"""Translation of library errors into ``OSError``, which a retry may cure, and ``ValueError`` for corrupt data."""

from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile

from daskmeans.io.redaction import redact_errors

_HTTP_ERROR_TYPES = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError, 410: FileNotFoundError}
_NETWORK_PACKAGES = ("aiobotocore", "aiohttp", "botocore", "fsspec")


@contextmanager
def translate_errors(subject: str, *, requires_errno: bool = False) -> Iterator[None]:
    """Name `subject`, without its credentials, in any error of the enclosed read.

    h5py and pyarrow report corrupt data as a plain ``OSError`` without an errno; their callers set `requires_errno`.
    """
    with redact_errors():
        try:
            yield
        except ImportError, MemoryError:
            raise
        except Exception as error:
            error_type, reason = _classify_error(error, requires_errno)
            raise error_type(f"Cannot read {subject}: {reason}") from error


def _classify_error(error: BaseException, requires_errno: bool) -> tuple[type[Exception], str]:
    # fsspec reports every failed HTTP request as a missing file, with the real error as its cause.
    if isinstance(error, FileNotFoundError) and _is_from_package(error.__cause__, "aiohttp"):
        error = error.__cause__ or error
    if _is_from_package(error, "aiohttp") and (status := getattr(error, "status", None)):
        error_type = _HTTP_ERROR_TYPES.get(status, OSError)
        reason = f"HTTP status {status} ({getattr(error, 'message', '')})."
        return error_type, "no such file." if error_type is FileNotFoundError else reason
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError, "no such file."
    if isinstance(error, PermissionError):
        return PermissionError, str(error)
    is_corrupt = isinstance(error, IsADirectoryError | NotADirectoryError | BadGzipFile) or (
        requires_errno and type(error) is OSError and error.errno is None
    )
    is_transient = isinstance(error, OSError) or _is_from_package(error, *_NETWORK_PACKAGES)
    return OSError if is_transient and not is_corrupt else ValueError, str(error)


def _is_from_package(error: BaseException | None, *packages: str) -> bool:
    return type(error).__module__.startswith(packages)
