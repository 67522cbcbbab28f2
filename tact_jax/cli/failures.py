"""Maps the exception that ends a command to an exit status and one message."""

import dataclasses
import re

from tact_jax.errors import Terminated, UserError, is_transient, summarize_error

STATUS_USER_ERROR = 2
STATUS_TRANSIENT = 75  # EX_TEMPFAIL.
STATUS_INTERRUPTED = 130
_RESUME_HINT = "Finished work is saved: rerun the command to resume."
_LOST_HOST = re.compile(r"gloo|nccl|UNAVAILABLE|DEADLINE_EXCEEDED|coordination service", re.IGNORECASE)
_BUCKET_CLIENT_MODULES = ("gcsfs.", "google.api_core.", "google.auth.")  # Their errors are not OSErrors.


@dataclasses.dataclass(frozen=True)
class Failure:
    """How a command ends: its exit status, its message for stderr, and whether another host is unreachable."""

    status: int
    message: str
    host_lost: bool = False


TERMINATED = Failure(STATUS_TRANSIENT, f"Stopped by SIGTERM. {_RESUME_HINT}")


def classify_failure(error: BaseException, is_distributed: bool) -> Failure | None:
    """Returns None for a bug, which should show its traceback."""
    if isinstance(error, Terminated):
        return TERMINATED
    if isinstance(error, KeyboardInterrupt):
        return Failure(STATUS_INTERRUPTED, f"Interrupted. {_RESUME_HINT}")
    summary = summarize_error(error)
    if isinstance(error, UserError | OSError) and "No space left" in str(error):
        return Failure(STATUS_USER_ERROR, f"error: The disk is full ({error}). Free some disk space. {_RESUME_HINT}")
    if is_transient(error):
        return Failure(STATUS_TRANSIENT, f"error: {summary}\nThis error is transient. {_RESUME_HINT}")
    if isinstance(error, UserError | OSError):
        return Failure(STATUS_USER_ERROR, f"error: {error}")
    if type(error).__module__.startswith(_BUCKET_CLIENT_MODULES):
        advice = "Check the bucket's name and the credentials (`gcloud auth application-default login`)."
        return Failure(STATUS_USER_ERROR, f"error: Cloud Storage refused a request. {advice} The cause: {summary}")
    if isinstance(error, RuntimeError) and "home directory" in summary:  # From `Path.expanduser`.
        advice = "Write ~/NAME for a file in your home directory, or ./~NAME for a name that starts with a tilde."
        return Failure(STATUS_USER_ERROR, f"error: A path starts with ~USER, and there is no such user. {advice}")
    is_jax_error = isinstance(error, RuntimeError | ValueError)
    if isinstance(error, MemoryError) or (is_jax_error and "RESOURCE_EXHAUSTED" in summary):
        advice = "Lower EngineConfig.cache_gib or TrainConfig.pack_tokens; `tact plan` shows what is needed."
        return Failure(STATUS_USER_ERROR, f"error: Out of memory ({summary}). {advice} {_RESUME_HINT}")
    if is_distributed and is_jax_error and _LOST_HOST.search(summary):
        message = f"error: Another host was lost. {_RESUME_HINT} The cause: {summary}"
        return Failure(STATUS_TRANSIENT, message, host_lost=True)
    return None
