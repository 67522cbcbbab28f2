"""Metrics of an agent's actions that are computed from a dialogue record, with no judge."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tact_jax.dialogue.behaviour import classify_action, count_agent_tokens
from tact_jax.evaluation.records import EvaluationTurn

ACTION_CATEGORIES = {  # Category -> heading. Each action of A is in exactly one.
    "speak": "Speak %",
    "empty": "Empty speech %",
    "gesture": "Action or non-verbal %",
    "none": "None %",
    "leave": "Leave %",
    "malformed": "Malformed %",
}
HEADINGS = {
    "speak_tokens": "Tokens per speak",
    "repeats": "Repeats %",
    "reverse_kl": "KL per token",
    **ACTION_CATEGORIES,
}


class Ratio(NamedTuple):
    """One case's contribution to a metric. The metric is the sum of the numerators over that of the denominators."""

    numerator: float
    denominator: int = 1


def compute_behaviour_metrics(turns: Sequence[EvaluationTurn], repeats: Mapping[int, bool]) -> dict[str, Ratio]:
    """Returns the metrics of `HEADINGS` for seat A, omitting those whose denominator is zero.

    `repeats` is the result of `find_repeats`.
    """
    agent_turns = [turn for turn in turns if turn["seat"] == "A"]
    categories = list(map(classify_action, agent_turns))
    category_counts = collections.Counter(categories)
    divergences = [turn["reverse_kl"] for turn in agent_turns if "reverse_kl" in turn]
    metrics = {
        "repeats": Ratio(100 * sum(repeats.values()), len(repeats)),
        "reverse_kl": Ratio(sum(kl["sum"] for kl in divergences), sum(kl["tokens"] for kl in divergences)),
        **{category: Ratio(100 * category_counts[category], len(agent_turns)) for category in ACTION_CATEGORIES},
    }
    speech_turns = [
        turn for turn, category in zip(agent_turns, categories, strict=True) if category in ("speak", "empty")
    ]
    if (speech_tokens := count_agent_tokens(speech_turns)) is not None:
        metrics["speak_tokens"] = Ratio(speech_tokens, len(speech_turns))
    return {name: ratio for name, ratio in metrics.items() if ratio.denominator}
