"""A Dask preload module that keeps one broken TLS connection from closing the process's other connections.

With recent OpenSSL versions, a failed socket call leaves an entry in the thread's error queue. Python does not
clear it, and reports it again for the next read on any connection: https://github.com/python/cpython/issues/148594.
"""

import ssl
from contextlib import suppress
from typing import Any

from tornado.iostream import IOStream, SSLIOStream


def close_stream(stream: SSLIOStream) -> None:
    IOStream.close_fd(stream)
    with suppress(ssl.SSLError):  # Python has no function to clear the queue, but clears it when this call fails.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("")


def dask_setup(server: Any = None) -> None:
    """Clear the error queue whenever a TLS stream closes, as it does after every socket error."""
    SSLIOStream.close_fd = close_stream  # type: ignore[method-assign, assignment]
