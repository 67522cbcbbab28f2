"""The schema of an evaluation's stored records. They are plain dicts, and docs/evaluation.md describes the files."""

import enum
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict, Unpack

from tact_jax.data import held_out
from tact_jax.dialogue.records import ActionFailure, TurnRecord
from tact_jax.dialogue.scenario import Scenario, get_clusters

FORMAT_VERSION = 2
INITIAL = "initial"  # The untrained student: its name in reports and, as a partner, the agent's base model.

type Identity = dict[str, Any]  # Every setting that decides a result. Identities are only compared and hashed.
type Scores = dict[str, float]  # By the criterion's name.


class CaseStatus(enum.StrEnum):
    """The outcome of one attempt to play a case."""

    COMPLETE = "complete"
    OUTAGE = "outage"  # An endpoint failed. The next command plays the case again.
    TOO_LONG = "too_long"  # It exceeded a local model's context. It is played again with a larger context.
    FAILED = "failed"  # A malformed action ended it, which happens only in the continuation study.


class RatingStatus(enum.StrEnum):
    """The outcome of one request to a judge."""

    VALID = "valid"
    INVALID = "invalid"
    OUTAGE = "outage"


class CaseRecord(TypedDict):
    """One case of the panel."""

    id: str
    cluster: str  # The bootstrap resamples whole clusters.
    hard: bool  # Whether it is in SOTOPIA-Hard.


class SeedRecord(TypedDict):
    """Identifies the evaluation of one seed of a method. Reports pool those with the same `name` and `method`."""

    name: str  # Of the pooled agent.
    method: str  # A hash of the run's settings, the choice of step and the agent's prompts.
    seed: int
    step: int


class OptionalManifestFields(TypedDict, total=False):
    """The fields that only some manifests have."""

    teacher_revision: str | None
    model: str  # The name of the agent's base model.
    seed: SeedRecord  # Set for a run in RUN_DIR/seed_N.


class Manifest(OptionalManifestFields):
    """The content of evaluation.json."""

    format_version: int
    identity: Identity
    version_1_identity: NotRequired[Identity]  # Absent in format version 1.
    name: str
    partner: str
    panel: str
    benchmark: str
    teacher: str | None  # The teacher of the agent's run, which is the default judge.
    trained_on: int  # The number of cases that the agent was trained on.
    cases: list[CaseRecord]


class Divergence(TypedDict):
    """The reverse KL of one action, summed over its tokens."""

    sum: float
    tokens: int  # Excludes the tokens that the grammar forced.


class EvaluationTurn(TurnRecord, total=False):
    """A run's turn record without `call`, and with the fields that only evaluation adds."""

    default_temperature: bool
    reverse_kl: Divergence


class DialogueLine(TypedDict):
    """A line of dialogues.jsonl. It has either `outage`, or `scenario`, `turns` and `end_reasons`."""

    case: str
    complete: bool
    outage: NotRequired[str]
    permanent: NotRequired[bool]  # Present if the outage was not transient.
    dialogue: NotRequired[int]  # Only in imported episodes.
    scenario: NotRequired[dict[str, Any]]
    turns: NotRequired[list[EvaluationTurn]]
    end_reasons: NotRequired[list[str]]
    system_prompt: NotRequired[str]  # A's, if `Templates.system_prompt` is set.
    max_context: NotRequired[int]  # The limit that it exceeded.


class JudgeDescription(TypedDict):
    """What a report shows of a judge."""

    name: str
    parameters: int | None  # The parameter count of a local model.
    rubric: NotRequired[dict[str, Any]]  # `Rubric.to_record()`. If absent, it is the benchmark's rubric.


class JudgeRecord(JudgeDescription):
    """The content of ratings/KEY.json."""

    identity: Identity
    version_1_key: NotRequired[str]  # Absent in format version 1.


class RatingLine(TypedDict):
    """A line of ratings/KEY.jsonl. `scores` may cover only some criteria, and is None after a failure or outage."""

    case: str
    dialogue_hash: NotRequired[str]  # Absent in format version 1.
    scores: Scores | None
    clarified: bool
    text: NotRequired[str]
    probabilities: NotRequired[dict[str, float]]  # A local judge's, by score.
    reasons: NotRequired[dict[str, str]]  # Only if the judge's record has `rubric`; otherwise they are in `text`.
    default_temperature: NotRequired[bool]
    failure: NotRequired[str]
    outage: NotRequired[str]
    permanent: NotRequired[bool]  # Present if the outage was not transient.


def get_case_status(line: DialogueLine) -> CaseStatus:
    """Derives the status from the stored fields."""
    if line["complete"]:
        return CaseStatus.COMPLETE
    if "outage" in line:
        return CaseStatus.OUTAGE
    return CaseStatus.TOO_LONG if ActionFailure.TOO_LONG in line.get("end_reasons", ()) else CaseStatus.FAILED


def get_rating_status(line: RatingLine) -> RatingStatus:
    """Derives the status from the stored fields."""
    if "outage" in line:
        return RatingStatus.OUTAGE
    return RatingStatus.INVALID if "failure" in line else RatingStatus.VALID


def is_version_1_line(line: Mapping[str, object]) -> bool:
    """Tests two keys, so that damage to one of them cannot disable the verification of a newer line."""
    return "digest" not in line and "identity_hash" not in line


def build_manifest(
    *,
    identity: Identity,
    version_1_identity: Identity | None = None,
    name: str,
    partner: str,
    panel: str,
    benchmark: str,
    scenarios: Mapping[str, Scenario],
    teacher: str | None = None,
    trained_on: int = 0,
    **optional_fields: Unpack[OptionalManifestFields],
) -> Manifest:
    """Returns the manifest for `Evaluation.open_for_writing`. `scenarios` maps each case's id to its scenario."""
    clusters = get_clusters(scenarios.values())
    return {
        "format_version": FORMAT_VERSION,
        "identity": identity,
        "version_1_identity": version_1_identity or identity,
        "name": name,
        "partner": partner,
        "panel": panel,
        "benchmark": benchmark,
        "teacher": teacher,
        **optional_fields,
        "trained_on": trained_on,
        "cases": [
            {"id": case, "cluster": clusters[scenario.source_id], "hard": held_out.is_in_sotopia_hard(scenario)}
            for case, scenario in scenarios.items()
        ],
    }
