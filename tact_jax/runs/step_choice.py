"""Chooses the step of a run that commands use by default."""

import math
from collections.abc import Sequence

from tact_jax.runs.schema import BatchMetrics, CheckpointChoice, StepScore


def select_best_step(scores: Sequence[StepScore]) -> StepScore:
    """Returns the trained step with the highest mean, and the latest of equal ones.

    Step 0 is chosen only if every other step is clearly below it, or has at most half of its cases rated: the aim is
    fewer tokens at the same score, so a small difference from step 0 does not reject a step.
    """

    def get_rank(score: StepScore) -> tuple[bool, bool, bool, float, int]:
        mean = -math.inf if score["goal"] is None else score["goal"]
        is_mostly_rated = 2 * score["rated"] > score["cases"]
        return not score.get("below_initial"), is_mostly_rated, score["step"] > 0, mean, score["step"]

    return max(scores, key=get_rank)


def get_last_good_step(history: Sequence[BatchMetrics]) -> int:
    """Returns the last step before the collapse that ended the run, or else its last step."""
    if not history:
        return 0
    return history[-1]["collapse"]["last_good_step"] if "collapse" in history[-1] else history[-1]["updates"]


def select_default_step(history: Sequence[BatchMetrics], choice: CheckpointChoice | None) -> int:
    """Returns the best validated step up to the last good one.

    If the last good step is not validated yet, it is returned instead, unless the latest score is below step 0's.
    """
    last_good_step = get_last_good_step(history)
    scores = [score for score in choice["steps"] if score["step"] <= last_good_step] if choice else []
    if not (choice and scores):
        return last_good_step
    latest = max(scores, key=lambda score: score["step"])
    if latest["step"] < last_good_step and not latest.get("below_initial"):
        return last_good_step
    if choice["step"] <= last_good_step:
        return choice["step"]
    return select_best_step([score for score in scores if score["comparable"] == latest["comparable"]])["step"]
