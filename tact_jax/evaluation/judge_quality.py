"""How well local models judge, as `python -m benchmarks.judges` measures it, and the default judge that follows."""

import dataclasses
from pathlib import PurePath

from tact_jax.evaluation.judge_prompts import EXPECTED_SCORE_SUFFIX
from tact_jax.evaluation.records import JudgeRecord

# A mean score shows only this percentage of a change in the success rate, so a lower one lets a worse agent pass.
_MIN_SEPARATION = 50


@dataclasses.dataclass(frozen=True, kw_only=True)
class JudgeQuality:
    """The figures on 60 model-written chats whose outcome is known, in percentage points."""

    agreement: float  # Chance is 50.
    separation: float  # The mean score of the successes minus that of the failures.
    length_bias: float  # The mean score of the long chats minus that of the short ones, which have the same outcomes.

    @property
    def is_reliable(self) -> bool:
        return self.separation >= _MIN_SEPARATION


MEASURED_JUDGES = {
    "HuggingFaceTB/SmolLM2-360M-Instruct": JudgeQuality(agreement=50.0, separation=0.3, length_bias=2.3),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": JudgeQuality(agreement=86.7, separation=20.4, length_bias=8.2),
    "HuggingFaceTB/SmolLM3-3B": JudgeQuality(agreement=90.0, separation=70.7, length_bias=13.4),
}
BEST_LOCAL_JUDGE = max(MEASURED_JUDGES, key=lambda name: MEASURED_JUDGES[name].separation)


def _find_quality(name: str) -> JudgeQuality | None:
    """`name` is a hub id, with or without a revision, or a directory that is named after the model."""
    qualities = {PurePath(model).name: quality for model, quality in MEASURED_JUDGES.items()}
    return qualities.get(PurePath(name.partition("@")[0]).name)


def select_default_judge(teacher: str | None) -> str:
    """Returns `teacher`, unless there is none or it is a local model that was measured to be unreliable."""
    if not teacher:
        return BEST_LOCAL_JUDGE
    quality = None if "://" in teacher else _find_quality(teacher)
    return BEST_LOCAL_JUDGE if quality and not quality.is_reliable else teacher


def get_quality_notes(judge: JudgeRecord) -> list[str]:
    """Returns what is known about the scores of a local judge."""
    if judge["parameters"] is None:
        return []
    name = judge["name"]
    quality = _find_quality(name) if judge["identity"]["prompts"]["name"].endswith(EXPECTED_SCORE_SUFFIX) else None
    if quality is None:
        return [f"{name} has not been measured as a judge. Check some of its ratings by hand."]
    note = (
        f"On model-written chats with known outcomes, {name} is right in {quality.agreement:.0f}%. It scores successes "
        f"{quality.separation:+.1f} points against failures, and long replies {quality.length_bias:+.1f} against short "
        "ones with the same outcome."
    )
    return [note if quality.is_reliable else f"{note} Do not rely on its scores: use {BEST_LOCAL_JUDGE} or better."]
