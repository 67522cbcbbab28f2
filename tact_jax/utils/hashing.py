"""SHA-256 hashes of text and of JSON values. Stored records contain them, so their definitions cannot change."""

import hashlib
import json


def hash_text(text: str) -> str:
    """Returns the hexadecimal SHA-256 of `text` in UTF-8."""
    return hashlib.sha256(text.encode()).hexdigest()


def hash_json(value: object) -> str:
    """Returns the hexadecimal SHA-256 of `value` serialized as JSON with sorted keys."""
    return hash_text(json.dumps(value, sort_keys=True))
