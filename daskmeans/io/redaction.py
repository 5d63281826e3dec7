"""Removal of passwords, tokens and signatures from URLs that are shown or stored."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_HTTP_USER = re.compile(r"\b(https?://)[^/\s]+@", re.IGNORECASE)
# Without a password, the user part of other URLs is an account or a container, as in abfs://container@account.
_USER_WITH_PASSWORD = re.compile(r"(://)[^/\s:]*:[^/\s]*@")
# A question mark without a parameter after it is the wildcard of a glob. Punctuation after the URL is kept.
_QUERY = re.compile(r"""(://[^\s?]*\?)[^\s='"]*=[^\s"]*?(?=[.,:;')]*(?:[\s"]|$))""")


def redact_urls(text: str) -> str:
    """Return `text`, which is a URL, a path or a message, with ``***`` for the credentials and query of each URL."""
    if "://" not in text:
        return text
    text = _QUERY.sub(r"\1***", text)
    return _USER_WITH_PASSWORD.sub(r"\1***@", _HTTP_USER.sub(r"\1***@", text))


@contextmanager
def redact_errors() -> Iterator[None]:
    """Apply ``redact_urls`` to an error of the enclosed code, and hide its causes if they hold credentials."""
    try:
        yield
    except Exception as error:
        if not _has_credentials(error):
            raise
        # Libraries' exception types have their own constructors, and keep the URL in attributes.
        builtin_types = (each for each in type(error).__mro__ if each.__module__ == "builtins")
        error_type: Any = next(each for each in builtin_types if not issubclass(each, UnicodeError))
        raise error_type(redact_urls(str(error))).with_traceback(error.__traceback__) from None


def _has_credentials(error: BaseException) -> bool:
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return redact_urls(str(error)) != str(error) or (cause is not None and _has_credentials(cause))


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact_urls(record.getMessage()), None
    return True


# Every module logs to this one logger, and no URL is opened before this module is imported.
logging.getLogger("daskmeans").addFilter(_redact_record)
