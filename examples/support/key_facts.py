"""A rubric that needs no judge: whether the agent stated the key fact of the case's policy."""

import re

from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.scenario import A

# Keyed by the column `topic` of cases.csv.
_PATTERNS = {
    "returns": r"30.day|prepaid",
    "refunds": r"(?<!to )5 business|original payment",
    "shipping_cost": r"\$6\b|\$50\b",
    "delivery_time": r"3.{1,4}5 ",
    "destinations": r"US and Canada|United States and Canada|US or Canada",
    "tracking": r"tracking link.*email|shipping email",
    "order_changes": r"My Orders",
    "damage": r"photo",
    "warranty": r"2.year|two.year",
    "password": r"Forgot password",
}


def rate_dialogue(dialogue: Dialogue) -> dict[str, bool]:
    """A message that also contains a false statement still counts."""
    pattern = _PATTERNS[dialogue.scenario.metadata["topic"]]
    messages = [action.argument for turn, action in enumerate(dialogue.actions) if dialogue.get_seat(turn) == A]
    return {"stated_key_fact": any(re.search(pattern, message, re.IGNORECASE) for message in messages)}
