"""Identifies a scenario without its text."""

import re
import unicodedata

from tact_jax.dialogue.scenario import Scenario
from tact_jax.utils.hashing import hash_text


def compute_fingerprint(scenario: Scenario) -> str:
    """Hashes the situation and the goals. Ids, characters, seat order, letter case and spacing are ignored."""
    situation, *goals = (
        re.sub(r"\W+", "", unicodedata.normalize("NFC", text).casefold())
        for text in (scenario.judge_situation, *scenario.judge_goals)
    )
    return hash_text(" ".join([situation, *sorted(goals)]))[:12]
