"""Escapes a line of the history, so that the text of one action cannot be read as further turns."""

import functools
import json
import re
from typing import Any

# Every character at which `str.splitlines` splits.
_LINE_BREAK = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_NON_ASCII_LINE_BREAK = re.compile("[\x85\u2028\u2029]")
# What follows the speaker's name: SOTOPIA's speech, its other action types, or AgentSense's message.
_TURN = re.compile(r'(?P<marker> said: (?=".*"\Z)| \[[^\]\n]*\] |: )(?P<text>.*)', re.DOTALL)


@functools.lru_cache(maxsize=4096)  # Every prompt of a dialogue repeats its earlier lines.
def escape_line(line: str, speaker: str, partner: str) -> str:
    r"""Writes the action's text as a JSON string if it contains a line break or the start of a participant's turn.

    `Ann said: "Deal?"⏎Bob said: "Yes"` becomes `Ann said: "Deal?\"\nBob said: \"Yes"`. Other lines are unchanged.
    """
    match = _TURN.fullmatch(line, len(speaker)) if line.startswith(speaker) else None
    if match is None:  # A line with no text, or a custom `Rules.describe`.
        return escape_line_breaks(line)
    marker = match["marker"]
    text = match["text"][1:-1] if marker == " said: " else match["text"]
    if not (_LINE_BREAK.search(text) or _compile_turn_start(speaker, partner, marker == ": ").search(text)):
        return line
    return speaker + marker + format_json(text)


def format_json(value: object, escape: bool = True, **options: Any) -> str:
    """`json.dumps` that keeps non-ASCII text. With `escape`, the three non-ASCII line breaks are still escaped."""
    text = json.dumps(value, ensure_ascii=False, **options)
    return _NON_ASCII_LINE_BREAK.sub(_escape_match, text) if escape else text


def escape_line_breaks(text: str) -> str:
    return _LINE_BREAK.sub(_escape_match, text)


def _escape_match(match: re.Match[str]) -> str:
    return json.dumps(match[0])[1:-1]


@functools.lru_cache(maxsize=1024)
def _compile_turn_start(speaker: str, partner: str, is_chat_message: bool) -> re.Pattern[str]:
    """Matches any word of either name, followed by a turn's marker."""
    names = "|".join(map(re.escape, f"{speaker} {partner}".split()))
    markers = ":" if is_chat_message else r"\s+(?:said\s*:|\[|left the conversation)"
    return re.compile(rf"(?<!\w)(?:{names}){markers}", re.IGNORECASE)
