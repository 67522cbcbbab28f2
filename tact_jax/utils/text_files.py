"""Reads a user's file as bytes or as text. Every reader of tables, gin files and templates decodes here."""

import codecs
import io
from pathlib import Path

from tact_jax.errors import UserError

MAX_FILE_BYTES = 2**30
_ENCODING_HINT = 'Save it as UTF-8 (in Excel, "CSV UTF-8").'


def read_bytes(path: Path) -> bytes:
    """Returns the file's content. Raises UserError if it is unreadable or larger than MAX_FILE_BYTES."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than the limit of 1 GiB.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    """Decodes UTF-8, or UTF-16 with a byte-order mark, and converts every line ending to a line feed."""
    content = read_bytes(path)
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeDecodeError as error:
        line_number = len((error.object[: error.start].decode(error.encoding) + ".").encode().splitlines())
        raise UserError(
            f"{path}, line {line_number}: invalid {error.encoding} ({error.reason}). {_ENCODING_HINT}"
        ) from None
    if "\0" in text:  # UTF-16 without a byte-order mark is often valid UTF-8.
        line_number = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(
            f"{path}, line {line_number}: it contains a NUL byte, so it is not plain text. {_ENCODING_HINT}"
        )
    return text
