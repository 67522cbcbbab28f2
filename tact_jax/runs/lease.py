"""A lock for a bucket: an object that names its owner, who must renew it before it expires.

Every write is a compare-and-swap on the object's generation, so of several concurrent writers exactly one succeeds.
"""

import contextlib
import dataclasses
import json
import socket
import threading
import time
import uuid
from typing import Self

from gcsfs.retry import GenerationMismatchError

from tact_jax.errors import RetryableError, UserError
from tact_jax.utils.bucket import BucketPath, call_with_retries

_RENEWALS_PER_EXPIRY = 6


@dataclasses.dataclass(frozen=True)
class _LeaseState:
    exists: bool = False
    generation: str | None = None
    owner: str | None = None
    remaining_seconds: float = 0.0


class Lease:
    """A context manager that acquires the lease, renews it from a thread, and releases it."""

    def __init__(self, path: BucketPath, activity: str, expiry_seconds: float) -> None:
        self._path = path
        self._activity = activity
        self._expiry_seconds = expiry_seconds
        self._owner = f"{socket.gethostname()} ({uuid.uuid4().hex[:8]})"
        self._released = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_until_released, daemon=True)

    def __enter__(self) -> Self:
        # The read after a write also recognizes a write that succeeded but whose response was lost.
        while (state := self._read_state()).owner != self._owner:
            if state.remaining_seconds > 0:
                raise RetryableError(
                    f"{state.owner} is {self._activity}. "
                    f"If that machine is dead, its lease expires in {state.remaining_seconds:.0f} s."
                )
            self._compare_and_swap(state)
        self._renewal_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewal_thread.join()
        # A lease that cannot be deleted expires. That must not fail a finished command, or hide another error.
        with contextlib.suppress(Exception):
            self._renew_if_older_than(self._expiry_seconds / 2)
            self._path.fs.rm_file(self._path.path)

    def check_ownership(self) -> None:
        """Raises RetryableError if the lease was lost. Otherwise it is valid for at least half of `expiry_seconds`."""
        call_with_retries(lambda: self._renew_if_older_than(self._expiry_seconds / 2))

    def _renew_until_released(self) -> None:
        while not self._released.wait(self._expiry_seconds / _RENEWALS_PER_EXPIRY):
            with contextlib.suppress(Exception):  # The next iteration retries; `check_ownership` reports failures.
                self._renew_if_older_than(0.0)

    def _renew_if_older_than(self, max_age_seconds: float) -> None:
        while (state := self._read_state()).owner == self._owner:
            age_seconds = self._expiry_seconds - state.remaining_seconds
            if age_seconds < max_age_seconds or self._compare_and_swap(state):
                return
        new_owner = state.owner or "another process"
        raise RetryableError(
            f"This process lost the lease {self._path}, and stops writing: {new_owner} is {self._activity}."
        )

    def _read_state(self) -> _LeaseState:
        # The generation is read first: if the content is newer than it, the next compare-and-swap fails.
        try:
            generation = self._path.fs.info(self._path.path).get("generation")
            content = self._path.read_bytes()
        except FileNotFoundError:
            return _LeaseState()
        try:
            record = json.loads(content)
            remaining_seconds = record["renewed"] + self._expiry_seconds - time.time()
            return _LeaseState(True, generation, record["owner"], remaining_seconds)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self._path} is not a lease ({error!r}). Delete it and rerun the command.") from None

    def _compare_and_swap(self, expected: _LeaseState) -> bool:
        """Writes this process's lease. Returns False if the object has changed since `expected` was read."""
        content = json.dumps({"owner": self._owner, "renewed": time.time()}).encode()
        precondition = {"if_generation_match": expected.generation} if expected.exists else {"mode": "create"}
        try:
            self._path.fs.pipe_file(self._path.path, content, **precondition)
        except FileExistsError, GenerationMismatchError:
            return False
        except FileNotFoundError:
            raise UserError(f"Cannot write {self._path}: the bucket does not exist. Create it first.") from None
        return True
