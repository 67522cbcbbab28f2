"""Keeps the control characters of names, paths and model output from reaching the terminal."""

import logging
import re
from typing import Any, TextIO

from tact_jax.utils.escaping import escape_control_characters

_TEXT_BETWEEN_BREAKS = re.compile(r"[^\n\t]+")


def escape_lines(text: str) -> str:
    """Escapes every control character except line feeds and tabs."""
    return _TEXT_BETWEEN_BREAKS.sub(lambda match: escape_control_characters(match[0]), text)


class EscapingLogRecord(logging.LogRecord):
    """A log record whose message has its control characters escaped."""

    def getMessage(self) -> str:
        return escape_lines(super().getMessage())


class EscapingStream:
    """Replaces sys.stdout during a command, so that no call of `print` has to escape its arguments."""

    def __init__(self, unescaped_stream: TextIO) -> None:
        self.unescaped_stream = unescaped_stream

    def write(self, text: str) -> int:
        self.unescaped_stream.write(escape_lines(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unescaped_stream, name)
