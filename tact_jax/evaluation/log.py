"""The evaluation store's append-only JSON Lines files. A partial last line, from a killed writer, is ignored."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tact_jax.errors import UserError
from tact_jax.runs.lock import acquire_lock
from tact_jax.utils.hosts import is_leader
from tact_jax.utils.leader import run_on_leader_and_broadcast
from tact_jax.utils.storage import append_bytes, encode_json_lines, is_remote

# A bucket accepts one write of an object per second, and each write uploads the whole log.
_UPLOAD_INTERVAL_SECONDS = 10


class JsonlLog:
    """A log of JSON objects. `read_records` and `open_for_append` are collectives, and only the leader writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._buffer: list[object] = []
        self._last_flush_time = 0.0
        self._check_lock: Callable[[], None] = lambda: None

    def encode_record(self, record: Any) -> Mapping[str, object]:
        """Returns what is stored for `record`. For subclasses."""
        return record

    def verify_record(self, record: Any) -> None:
        """Raises ValueError for a damaged record. For subclasses."""

    @run_on_leader_and_broadcast
    def read_records(self) -> list[Any]:
        """Returns [] for a missing file. Raises UserError with the number of a damaged line."""
        records = []
        for line_number, line in enumerate(_remove_partial_line(self._read_bytes()).split(b"\n"), 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                if not isinstance(record, dict):
                    raise ValueError("it is not a JSON object")
                self.verify_record(record)
            except ValueError as error:
                raise UserError(
                    f"{self.path}, line {line_number}, is damaged ({error}). Delete the line and rerun the command."
                ) from None
            records.append(record)
        return records

    def acquire_lock(self) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Excludes other writers. Only the leader may enter it, and `open_for_append` enters it itself."""
        return acquire_lock(self.path.with_name(f".{self.path.name}.lock"), f"writing {self.path}")

    @contextlib.contextmanager
    def open_for_append(self) -> Iterator[Callable[[Any], None]]:
        """Holds the lock, and yields the function that appends a record. Appends to a bucket are buffered."""
        self._buffer = []
        self._last_flush_time = time.monotonic()
        with contextlib.ExitStack() as resources:
            self._lock_and_repair(resources)
            yield self._append_record

    def _read_bytes(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    @run_on_leader_and_broadcast
    def _lock_and_repair(self, resources: contextlib.ExitStack) -> None:
        self._check_lock = resources.enter_context(self.acquire_lock())
        resources.callback(self._flush_buffer)
        content = self._read_bytes()
        complete_lines = _remove_partial_line(content)
        if len(complete_lines) < len(content) and not is_remote(self.path):
            os.truncate(self.path, len(complete_lines))
        elif content and not content.endswith(b"\n"):
            self.read_records()  # Raises for a damaged file, which then stays unchanged.
            append_bytes(self.path, b"\n")

    def _append_record(self, record: Any) -> None:
        if is_leader():
            self._buffer.append(self.encode_record(record))
        if not is_remote(self.path) or time.monotonic() - self._last_flush_time > _UPLOAD_INTERVAL_SECONDS:
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        if not self._buffer:
            return
        self._check_lock()
        content = encode_json_lines(self._buffer)
        if not is_remote(self.path):  # A failed local write may leave a partial line, so it is not repeated.
            self._buffer = []
        append_bytes(self.path, content)
        self._buffer = []
        self._last_flush_time = time.monotonic()


def _remove_partial_line(content: bytes) -> bytes:
    """Keeps an unterminated last line that begins with a whole JSON value: an edit or damage, not a partial write."""
    last_line_start = content.rfind(b"\n") + 1
    try:
        json.JSONDecoder().raw_decode(content[last_line_start:].decode("utf-8-sig", errors="replace"))
    except ValueError:
        return content[:last_line_start]
    return content
