"""A JSON Lines log in which each line has a digest, and the hash of the identity that produced it."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from tact_jax.errors import UserError
from tact_jax.evaluation.log import JsonlLog
from tact_jax.evaluation.records import is_version_1_line
from tact_jax.runs.digests import add_digest, verify_digest


class VerifiedLog[Line: Mapping[str, Any]](JsonlLog):
    """Reading raises UserError for a line that is damaged, or whose identity hash is not `get_identity_hash()`."""

    def __init__(self, path: Path, get_identity_hash: Callable[[], str]) -> None:
        super().__init__(path)
        self._get_identity_hash = get_identity_hash

    def read_lines(self) -> list[Line]:
        return cast(list[Line], self.read_records())

    def open_writer(self) -> contextlib.AbstractContextManager[Callable[[Line], None]]:
        """Holds the log's lock, and yields the function that appends a line."""
        return cast(contextlib.AbstractContextManager[Callable[[Line], None]], self.open_for_append())

    def encode_record(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return add_digest({**record, "identity_hash": self._get_identity_hash()})

    def verify_record(self, record: dict[str, Any]) -> None:
        if is_version_1_line(record):
            return
        try:
            verify_digest(record, self.path)
        except UserError:
            raise ValueError("its digest does not match its content") from None
        if record["identity_hash"] != self._get_identity_hash():
            raise ValueError("it belongs to another evaluation or judge")
