"""Escapes the characters of untrusted text that a terminal or a viewer would act on."""

import re

# C0 and C1 controls, line and paragraph separators, bidirectional overrides, surrogates, and XML's noncharacters.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_control_characters(text: str) -> str:
    r"""Returns one line in which each control character is a Python escape, such as `\x1b`. Idempotent."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
