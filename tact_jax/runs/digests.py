"""Digests that show whether a stored JSON record has changed since it was written."""

import json
from collections.abc import Mapping
from typing import Any

from tact_jax.errors import UserError
from tact_jax.runs.schema import JsonObject
from tact_jax.utils.hashing import hash_json

DIGEST_KEY = "digest"


def compute_digest(record: Mapping[str, object]) -> str:
    """Hashes the parsed value, so whitespace and key order do not matter."""
    return hash_json(record)[:16]


def add_digest(record: Mapping[str, object]) -> JsonObject:
    """Returns `record` as JSON will read it back, with the digest of all its other keys."""
    content: JsonObject = json.loads(json.dumps(record))
    content.pop(DIGEST_KEY, None)
    return content | {DIGEST_KEY: compute_digest(content)}


def verify_digest(record: object, location: object, required: bool = True) -> Any:
    """Returns `record` without its digest, or raises a UserError that names `location`.

    Format version 1 stored no digest: pass `required=False` for its records.
    """
    if not isinstance(record, dict):
        raise UserError(f"{location} is damaged: it is not a JSON object.")
    content = {key: value for key, value in record.items() if key != DIGEST_KEY}
    if (required or DIGEST_KEY in record) and record.get(DIGEST_KEY) != compute_digest(content):
        raise UserError(f"{location} is damaged or was edited: its content does not match its digest.")
    return content
