"""Identifies the scenarios of SOTOPIA's All and Hard panels by fingerprint, without downloading them."""

import functools
from pathlib import Path

from tact_jax.dialogue.fingerprint import compute_fingerprint
from tact_jax.dialogue.scenario import Scenario


@functools.cache
def _read_subset_by_fingerprint() -> dict[str, str]:
    lines = Path(__file__).with_name("sotopia_fingerprints.txt").read_text().splitlines()
    return dict(line.split() for line in lines)


def is_in_sotopia_all(scenario: Scenario) -> bool:
    """Returns whether the situation and goals of `scenario` are those of a scenario in All."""
    return compute_fingerprint(scenario) in _read_subset_by_fingerprint()


def is_in_sotopia_hard(scenario: Scenario) -> bool:
    """Returns whether the situation and goals of `scenario` are those of a scenario in Hard."""
    return _read_subset_by_fingerprint().get(compute_fingerprint(scenario)) == "hard"
