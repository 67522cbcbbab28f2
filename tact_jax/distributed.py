"""Connects the hosts of a pod through `jax.distributed`."""

import os

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import multihost_utils

from tact_jax.errors import UserError
from tact_jax.utils import hosts

_HEARTBEAT_TIMEOUT_SECONDS = 45  # If a host sends no heartbeat for this long, JAX terminates the others.
_FIRST_ROUND_BYTES = 4096
_LENGTH_BYTES = 8


def join(coordinator: str | None = None, processes: int | None = None, index: int | None = None) -> None:
    """Joins `processes` hosts as host `index`. Call it before any other use of JAX.

    `coordinator` is the HOST:PORT of host 0. Without arguments, JAX detects them from the TPU or the cluster.
    """
    jax.distributed.initialize(
        coordinator,
        processes,
        index,
        cluster_detection_method="deactivate" if coordinator else None,
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        shutdown_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
    )
    if jax.process_count() > 1:
        hosts.process_group = _JaxProcessGroup()


def join_from_environment() -> None:
    """Calls `join` with TACT_COORDINATOR, TACT_PROCESSES and TACT_PROCESS_INDEX, if the first is set."""
    coordinator = os.environ.get("TACT_COORDINATOR")
    if not coordinator:
        join()
        return
    processes = os.environ.get("TACT_PROCESSES", "")
    index = os.environ.get("TACT_PROCESS_INDEX", "")
    if not (processes.isdecimal() and index.isdecimal() and int(index) < int(processes)):
        raise UserError(
            f"TACT_COORDINATOR needs integers with 0 <= TACT_PROCESS_INDEX < TACT_PROCESSES, not {index!r} and "
            f"{processes!r}."
        )
    join(coordinator, int(processes), int(index))


class _JaxProcessGroup:
    def __init__(self) -> None:
        # On a TPU pod this is gcloud's worker number, whereas `jax.process_index()` follows the chips' topology.
        # So the leader is worker 0, which also runs the coordinator and writes the compilation cache.
        self.index = global_state.process_id
        self.reduce_any(False)  # The first collective opens the connections, and times out if a host is late.

    def broadcast_bytes(self, message: bytes) -> bytes:
        """The first round has the length and, usually, the whole message. Power-of-two sizes limit recompilation."""
        first_round = self._broadcast_padded(len(message).to_bytes(_LENGTH_BYTES) + message, _FIRST_ROUND_BYTES)
        length = int.from_bytes(first_round[:_LENGTH_BYTES])
        if _LENGTH_BYTES + length <= _FIRST_ROUND_BYTES:
            return first_round[_LENGTH_BYTES : _LENGTH_BYTES + length]
        return self._broadcast_padded(message, 1 << length.bit_length())[:length]

    def reduce_any(self, flag: bool) -> bool:
        return bool(multihost_utils.process_allgather(np.int32(flag)).any())

    def _broadcast_padded(self, content: bytes, size: int) -> bytes:
        words = np.frombuffer(content[:size].ljust(size), np.uint32)
        return np.asarray(multihost_utils.broadcast_one_to_all(words, is_source=self.index == 0), np.uint32).tobytes()
