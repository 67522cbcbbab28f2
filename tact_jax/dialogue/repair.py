"""Evaluation's recovery rule (D.4): a malformed action is repaired only if its content is preserved exactly."""

import json
import re
from collections.abc import Sequence

from tact_jax.dialogue.actions import Action, InvalidAction, parse_action

_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_WRAPPER = re.compile(r'\{\s*"(?:properties|action)"\s*:\s*(\{.*\})\s*\}', re.DOTALL)
_TYPE = r'"action_type"\s*:\s*"(?P<type>[^"]*)"'
_ARGUMENT = r'"argument"\s*:\s*"(?P<argument>.*)"'
_OBJECT_PATTERNS = [
    re.compile(rf"\{{\s*{fields}(?:\s*,)?(?:\s*\}})*", re.DOTALL)
    for fields in (rf"{_TYPE}\s*,\s*{_ARGUMENT}", rf"{_ARGUMENT}\s*,\s*{_TYPE}", _TYPE)
]
# An escape sequence, or an unescaped quote or backslash.
_SPECIAL = re.compile(r"""\\["'\\/bfnrt]|\\u[0-9a-fA-F]{4}|["\\]""")
_CORRECTIONS = {'"': '\\"', "\\": "\\\\", "\\'": "'"}
# An opening quote starts a word and a closing quote ends one. Any other unescaped quote may end the JSON string.
_QUOTATION = re.compile(r'(?<![^\s(\[])"\w[^"]*(?<!\s)"(?![\w"]|\s*[:}])')


def repair_action(text: str, action_types: Sequence[str]) -> Action | None:
    """Returns the action in `text`, or None if its content is incomplete or ambiguous.

    Repairs a code fence, a wrapper object, closing braces, a trailing comma, the letter case of the type,
    and unescaped quotes and line breaks.
    """
    text = text.strip()
    for envelope in (_FENCE, _WRAPPER):
        if match := envelope.fullmatch(text):
            text = match[1].strip()
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _OBJECT_PATTERNS)), None)
    if match is None:
        return None
    action_type = match["type"].strip().lower()
    raw_argument = match.groupdict().get("argument")
    if raw_argument is None and action_type not in ("leave", "none"):
        return None
    argument = _decode_argument(raw_argument or "")
    if argument is None:
        return None
    try:
        return parse_action(Action(action_type, argument).as_json(), action_types)
    except InvalidAction:
        return None


def _decode_argument(source: str) -> str | None:
    """Decodes the text between the argument's outer quotes. Returns None if it has more than one reading."""
    specials = list(_SPECIAL.finditer(source))
    if specials and specials[-1][0] == "\\" and specials[-1].end() == len(source):
        return None  # The last quote is escaped, so the string is unterminated.
    kinds = {match[0] for match in specials}
    if "\\" in kinds and kinds - {"\\", '"'}:
        return None  # In `C:\dir\new` the backslashes are literal, so `\n` need not be an escape sequence.
    without_escapes = _SPECIAL.sub(lambda match: '"' if match[0] == '"' else "_", source)
    if '"' in _QUOTATION.sub("_", without_escapes):
        return None
    escaped = _SPECIAL.sub(lambda match: _CORRECTIONS.get(match[0], match[0]), source)
    return str(json.loads(f'"{escaped}"', strict=False))
