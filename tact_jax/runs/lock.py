"""An exclusive lock between processes: a file lock on a disk, and a lease in a bucket."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import filelock

from tact_jax.errors import UserError
from tact_jax.utils.storage import is_remote

EXPIRY_SECONDS = 120.0


@contextlib.contextmanager
def acquire_lock(path: Path, activity: str) -> Iterator[Callable[[], None]]:
    """Locks `path`, or raises UserError with `activity` in its message.

    Yields a function to call before each write, which raises if the lock was lost.
    """
    if is_remote(path):
        from tact_jax.runs.lease import Lease

        with Lease(cast(Any, path), activity, EXPIRY_SECONDS) as lease:
            yield lease.check_ownership
        return
    # The operating system releases this lock when the process exits, so it cannot become stale.
    lock = filelock.FileLock(path, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        message = f"Another live process is {activity}. Wait for it, stop it, or choose another directory."
        raise UserError(message) from None
    try:
        yield lambda: None
    finally:
        lock.release()
