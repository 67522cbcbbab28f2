"""SIGTERM stops a command cleanly if it can, and within TIMEOUT_SECONDS in any case."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator

from tact_jax.cli.failures import TERMINATED
from tact_jax.errors import Terminated
from tact_jax.utils import hosts

TIMEOUT_SECONDS = 20.0  # A spot VM is preempted about 30 s after the signal.


@contextlib.contextmanager
def handle_sigterm() -> Iterator[None]:
    """On one host, SIGTERM raises Terminated. On several, `hosts.raise_if_terminated` raises it on all at once."""
    finished = threading.Event()
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=_exit_after_timeout, args=(reader, finished), daemon=True).start()
    with writer, contextlib.ExitStack() as resources:
        resources.callback(hosts.termination_requested.clear)
        resources.callback(finished.set)
        resources.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        resources.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _request_termination))
        yield


def _request_termination(*_: object) -> None:
    hosts.termination_requested.set()
    if hosts.process_group is None:
        raise Terminated


def _exit_after_timeout(reader: socket.socket, finished: threading.Event) -> None:
    """Python runs no signal handler during a compilation or a collective, but still writes to the wakeup socket.

    Exiting without cleanup is safe: every stored file is written atomically or appended to.
    """
    with reader:
        while signal_numbers := reader.recv(64):
            if signal.SIGTERM in signal_numbers and not finished.wait(TIMEOUT_SECONDS):
                with contextlib.suppress(OSError):
                    os.write(2, f"{TERMINATED.message}\n".encode())
                os._exit(TERMINATED.status)
