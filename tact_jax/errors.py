"""The errors that commands show as one message, with no traceback, and which failures are transient."""

import errno
import os
import re
import subprocess
from collections.abc import Iterator

# Qualified names, so that classifying an error imports no HTTP client. Subclasses match too.
_PERMANENT_TYPES = {
    "huggingface_hub.errors.OfflineModeIsEnabled",
    "huggingface_hub.errors.EgressLimitError",
    "ssl.SSLCertVerificationError",
}
_TRANSIENT_TYPES = {
    "builtins.ConnectionError",
    "builtins.TimeoutError",
    "socket.gaierror",
    "subprocess.TimeoutExpired",
    "aiohttp.client_exceptions.ClientConnectionError",
    "aiohttp.client_exceptions.ClientPayloadError",
    "gcsfs.retry.ChecksumError",
    "google.api_core.exceptions.RetryError",
    "google.auth.exceptions.TransportError",
    "httpx2.NetworkError",
    "httpx2.ProxyError",
    "httpx2.RemoteProtocolError",
    "httpx2.TimeoutException",
    "requests.exceptions.ChunkedEncodingError",
    "requests.exceptions.ConnectionError",
    "requests.exceptions.Timeout",
}
_TRANSIENT_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}
# uv and hf_xet are Rust programs. They report the failures of their HTTP client only as text.
_TRANSIENT_TEXT = re.compile(
    r"HTTP status server error|HTTP status client error \((408|429)|error sending request|operation timed out"
    r"|network timeout|error decoding response body|error reading a body from connection"
)
_PERMANENT_TEXT = re.compile(r"invalid peer certificate|CERTIFICATE_VERIFY_FAILED")


class UserError(ValueError):
    """Bad input or settings. The message names the cause and what to change."""


class RetryableError(UserError):
    """A transient error; the CLI exits with status 75."""


class Terminated(KeyboardInterrupt):
    """Raised for SIGTERM. As a KeyboardInterrupt, it passes through `except Exception`."""


def is_transient(error: BaseException) -> bool:
    """Whether `error` or one of its causes is a timeout, a failed connection, or HTTP status 408, 429 or 5xx.

    Covers huggingface_hub, requests, gcsfs, and uv through a CalledProcessError with captured stderr.
    `raise ... from None` hides the cause, and so marks an error as permanent.
    """
    causes = list(_iterate_causes(error))
    if any(isinstance(cause, RetryableError) for cause in causes):
        return True
    type_names = {f"{base.__module__}.{base.__qualname__}" for cause in causes for base in type(cause).__mro__}
    text = "\n".join(_get_native_message(cause) for cause in causes)
    if isinstance(error, BrokenPipeError) or type_names & _PERMANENT_TYPES or _PERMANENT_TEXT.search(text):
        return False
    if type_names & _TRANSIENT_TYPES or _TRANSIENT_TEXT.search(text):
        return True
    if any(isinstance(cause, OSError) and cause.errno in _TRANSIENT_ERRNOS for cause in causes):
        return True
    return any(status in (408, 429) or 500 <= status <= 599 for status in map(_get_http_status, causes))


def make_user_error(message: str, cause: BaseException) -> UserError:
    """Returns RetryableError if `cause` is transient, and otherwise UserError."""
    return RetryableError(message) if is_transient(cause) else UserError(message)


def summarize_error(error: BaseException) -> str:
    """Returns a UserError's message, or the type and the first line of any other error."""
    if isinstance(error, UserError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__module__}.{type(error).__name__}: {first_line}".removeprefix("builtins.").removesuffix(": ")


def _iterate_causes(error: BaseException) -> Iterator[BaseException]:
    """Yields the chain that a traceback would print."""
    visited: set[int] = set()
    current: BaseException | None = error
    while current is not None and id(current) not in visited:
        visited.add(id(current))
        yield current
        current = current.__cause__ if current.__suppress_context__ else current.__context__


def _get_native_message(error: BaseException) -> str:
    """The text of an error from a subprocess or an extension module. A UserError may quote arbitrary input."""
    if isinstance(error, subprocess.CalledProcessError):
        return " ".join(os.fsdecode(error.stderr or "").split())  # uv wraps long lines.
    return str(error) if isinstance(error, RuntimeError | OSError) else ""


def _get_http_status(error: BaseException) -> int:
    """Returns 0 if `error` has no HTTP status. gcsfs and google.api_core store it in `code`."""
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else 0
