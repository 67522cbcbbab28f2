"""Splits scenarios into a training set and a held-out set that share no situation."""

import collections
import dataclasses

from tact_jax.dialogue.fingerprint import compute_fingerprint
from tact_jax.dialogue.scenario import Scenario
from tact_jax.errors import UserError
from tact_jax.utils.seeds import shuffle_deterministically


def compute_situation_key(scenario: Scenario) -> str:
    """Returns a hash of the situation that ignores letter case, spacing and punctuation."""
    return compute_fingerprint(dataclasses.replace(scenario, judge_goals=("", "")))


def split_scenarios(scenarios: list[Scenario], heldout_size: float, seed: int) -> tuple[list[Scenario], list[Scenario]]:
    """Returns the training and the held-out scenarios, both non-empty and in their original order.

    `heldout_size` is a count or, below 1, a fraction. It is exceeded only if every situation has more scenarios.
    """
    keys = [compute_situation_key(scenario) for scenario in scenarios]
    counts = collections.Counter(keys)
    if len(counts) < 2:
        raise UserError("All the scenarios have the same situation, and a split needs two or more situations.")
    if heldout_size >= len(scenarios):
        raise UserError(f"Holding out {heldout_size:g} of {len(scenarios)} scenarios leaves none to train on.")
    if heldout_size >= 1:
        remaining_count = int(heldout_size)
    else:
        remaining_count = min(round(heldout_size * len(scenarios)), len(scenarios) - 1)

    shuffled_keys = shuffle_deterministically(sorted(counts), seed, "split")
    heldout_keys = set()
    for key in shuffled_keys:
        if counts[key] <= remaining_count:
            heldout_keys.add(key)
            remaining_count -= counts[key]
    if not heldout_keys:
        heldout_keys.add(min(shuffled_keys, key=counts.__getitem__))

    train = [scenario for scenario, key in zip(scenarios, keys, strict=True) if key not in heldout_keys]
    heldout = [scenario for scenario, key in zip(scenarios, keys, strict=True) if key in heldout_keys]
    return train, heldout
