"""Actions (A.5): one JSON object with exactly the string fields `action_type` and `argument`."""

import dataclasses
import itertools
import json
import re
from collections.abc import Sequence

from tact_jax.dialogue.records import ActionRecord
from tact_jax.language_model import OutputFormat, make_object_schema

# The default order is sorted: SOTOPIA builds its list from a set, whose order depends on the hash seed.
ACTION_TYPES = ("action", "leave", "non-verbal communication", "none", "speak")
# The rest of a JSON string and the closing brace. `\u` escapes are excluded: any character can be written literally.
_ARGUMENT_PATTERN = r'([^"\\\x00-\x1f]|\\["\\/bfnrt])*"\}'
_ACTION_TYPE_VALUE = re.compile(r'(?<!\\)"action_type"\s*:\s*"([^"]+)')


class InvalidAction(ValueError):
    """A model's text is not a legal action."""


@dataclasses.dataclass(frozen=True)
class Action:
    """One turn of a dialogue. For the type `speak`, `argument` is the spoken text."""

    action_type: str
    argument: str = ""

    def as_dict(self) -> ActionRecord:
        return {"action_type": self.action_type, "argument": self.argument}

    def as_json(self) -> str:
        return json.dumps(self.as_dict(), ensure_ascii=False)


def parse_action(text: str, action_types: Sequence[str] = ACTION_TYPES) -> Action:
    """Parses `text` strictly. Raises InvalidAction unless it is exactly one action object of a listed type."""
    try:
        # An object becomes a tuple of pairs, so that a duplicate key is detected.
        pairs = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise InvalidAction("the text is not one JSON value") from error
    if not isinstance(pairs, tuple) or sorted(key for key, _ in pairs) != ["action_type", "argument"]:
        raise InvalidAction("the value is not an object with exactly the keys action_type and argument")
    if not all(isinstance(value, str) for _, value in pairs):
        raise InvalidAction("action_type or argument is not a string")
    action = Action(**dict(pairs))
    if action.action_type not in action_types:
        raise InvalidAction(f"action_type is not one of {', '.join(action_types)}")
    if any("\ud800" <= character <= "\udfff" for character in action.argument):
        raise InvalidAction("argument contains an unpaired surrogate")
    return action


def find_action_type_tokens(token_texts: Sequence[str]) -> list[int]:
    """Returns the indices of the tokens that overlap the value of `action_type`, in a JSON action's tokens."""
    match = _ACTION_TYPE_VALUE.search("".join(token_texts))
    if not match:
        return []
    spans = itertools.pairwise(itertools.accumulate(map(len, token_texts), initial=0))
    return [index for index, (start, end) in enumerate(spans) if start < match.end(1) and end > match.start(1)]


def make_action_format(action_types: Sequence[str]) -> OutputFormat:
    """Returns the constraint under which a model can only write an action of one of `action_types`."""
    openings = tuple(Action(action_type).as_json().removesuffix('"}') for action_type in action_types)
    schema = make_object_schema(action_type={"type": "string", "enum": list(action_types)}, argument={"type": "string"})
    return OutputFormat(openings, _ARGUMENT_PATTERN, schema)
