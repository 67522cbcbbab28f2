"""The hosts of a pod. All run the same program, and only host 0, the leader, writes files and sends requests.

A collective blocks until every host has called it. With one host, each is a local call.
"""

import contextlib
import pickle
import threading
from collections.abc import Iterator
from typing import Protocol

from tact_jax.errors import Terminated

GPU_MEMORY_FRACTION = 0.92  # The CLI's default for XLA_PYTHON_CLIENT_MEM_FRACTION. JAX's default is 0.75.


class ProcessGroup(Protocol):
    """The collectives between hosts."""

    index: int

    def broadcast_bytes(self, message: bytes) -> bytes:
        """Returns the leader's `message` on every host."""

    def reduce_any(self, flag: bool) -> bool:
        """Returns whether `flag` is true on any host."""


process_group: ProcessGroup | None = None  # Set by `distributed.join`, if there are several hosts.
termination_requested = threading.Event()  # Set by SIGTERM on this host.
_thread_state = threading.local()


def is_leader() -> bool:
    """Whether this is host 0, or the only host."""
    return process_group is None or process_group.index == 0


def get_active_process_group() -> ProcessGroup | None:
    """Returns None with one host, and inside `suspend_collectives`."""
    return None if getattr(_thread_state, "is_suspended", False) else process_group


@contextlib.contextmanager
def suspend_collectives() -> Iterator[None]:
    """Makes this thread's collectives local calls, for code that the other hosts do not run. Not reentrant."""
    _thread_state.is_suspended = True
    try:
        yield
    finally:
        _thread_state.is_suspended = False


def broadcast_from_leader[T](value: T) -> T:
    """A collective that returns the leader's `value`, which must be picklable."""
    group = get_active_process_group()
    if group is None:
        return value
    message = group.broadcast_bytes(pickle.dumps(value if is_leader() else None))
    return value if is_leader() else pickle.loads(message)


def raise_if_terminated() -> None:
    """A collective that raises Terminated on every host if any received SIGTERM. Call it between device calls."""
    if process_group is None and termination_requested.is_set():  # The signal handler's exception was caught.
        raise Terminated
    group = get_active_process_group()
    if group is not None and group.reduce_any(termination_requested.is_set()):
        raise Terminated
