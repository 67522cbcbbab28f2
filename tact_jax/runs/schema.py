"""The types of the JSON records that a run and an export store. docs/run-folder.md describes each key.

The records of calls, dialogues and nodes are in `dialogue.records`. The types omit the key `digest`, which
`digests.add_digest` adds on writing and `digests.verify_digest` removes on reading. A key that format version 1 lacks
is NotRequired.
"""

import dataclasses
import enum
from typing import Any, NotRequired, TypedDict

from tact_jax.dialogue.records import CallRecord, DialogueRecord, NodeRecord

FORMAT_VERSION = 2

JsonObject = dict[str, Any]
FileDigests = dict[str, str]  # The SHA-256 of each file, by its relative path.


class RecordKind(enum.StrEnum):
    """The files of a batch, each named KIND.jsonl.gz."""

    CALLS = "calls"
    DIALOGUES = "dialogues"
    NODES = "nodes"


class ManifestHashes(TypedDict):
    """Hashes of the inputs that are compared by content, so that their files can move."""

    tokenizer: str
    templates: dict[str, str]
    scenarios: str
    raw_goals: NotRequired[str]  # With Method.score_raw_goal.
    start: NotRequired[str]  # With TrainConfig.start_from.


class RunIdentity(TypedDict):
    """Everything that determines a run's results. A resumed run must have the same identity."""

    revisions: dict[str, str]  # By role, such as "student".
    hashes: ManifestHashes
    settings: JsonObject  # Fields of TrainConfig.


class RunDescription(TypedDict):
    """What later commands need to use a run. It may change on resume."""

    names: dict[str, str]  # The location of each model and data file, by TrainConfig field.
    templates: dict[str, str]  # The source of each template, by Templates field.
    start_fingerprints: NotRequired[list[str]]  # Of the scenarios that TrainConfig.start_from was trained on.
    columns: NotRequired[dict[str, str]]  # TrainConfig.columns, unless it is empty.
    validation_names: NotRequired[dict[str, str]]  # The absolute path of each file that Development names.


class Manifest(RunIdentity, RunDescription):
    """manifest.json."""

    format_version: int
    id: NotRequired[str]
    version_1_batch_count: NotRequired[int]  # The leading batches that format version 1 wrote.
    packages: dict[str, str]


class StageUsage(TypedDict):
    """The cost of one stage of a batch."""

    seconds: float
    tokens_computed: int
    tokens_reused: int


class Collapse(TypedDict):
    """A rise in the rate of a behaviour that ended the run."""

    behaviour: str  # "leave", "repeat" or "invalid".
    rate_before: float
    rate_after: float
    first_batch: int  # Of `rate_after`.
    last_good_step: int


class Diagnostics(TypedDict, total=False):
    """The metrics that show how the student changes. A value is None if the batch has no action to measure it on."""

    learning_rate: float
    entropy: float | None  # In nats per token, estimated from the sampled tokens of A.
    teacher_kl: float | None  # In nats per token, from student to teacher, estimated from the admitted tokens.
    speak_tokens: float | None  # The mean cost of A's `speak` actions.
    # Fractions of A's actions.
    leave_rate: float | None
    repeat_rate: float | None
    invalid_rate: float | None
    action_counts: dict[str, list[int]]  # For "total" and each behaviour, the count in each dialogue in which A acted.
    peak_memory_bytes: int
    collapse: Collapse


class BatchMetrics(Diagnostics):
    """A batch's metrics.json, and its line in metrics.jsonl."""

    batch: int
    updates: int  # Cumulative.
    dialogues: int
    turns: int
    nodes: int
    admitted: int
    loss: float | None
    grad_norm: float | None
    skipped_steps: int
    action_tokens: float | None
    sampler_gap: float | None
    endings: dict[str, int]
    node_statuses: dict[str, int]
    funnel: dict[str, dict[str, int]]
    stages: dict[str, StageUsage]
    kernels: NotRequired[JsonObject]
    seconds: float
    compile_seconds: float


@dataclasses.dataclass(frozen=True)
class BatchRecords:
    """The output of one batch, for `RunWriter.commit_batch`."""

    metrics: BatchMetrics
    calls: list[CallRecord]
    dialogues: list[DialogueRecord]
    nodes: list[NodeRecord]


class BatchDigests(TypedDict):
    """A batch's digests.json. Each list has one digest for each record."""

    run: NotRequired[str]  # The manifest's `id`.
    checkpoints: NotRequired[dict[str, FileDigests]]  # By "STEP/PART".
    metrics: list[str]
    calls: list[str]
    dialogues: list[str]
    nodes: list[str]


class StepScore(TypedDict):
    """One checkpoint's result on the development panel."""

    step: int
    goal: float | None  # The mean of the rubric's primary criterion.
    criterion: NotRequired[str]  # Its name, unless that is "goal".
    tokens: NotRequired[float | None]  # The agent's, per dialogue.
    below_initial: NotRequired[bool]  # Whether `goal` is clearly below that of step 0. Absent without that score.
    rated: int
    cases: int
    judge: str
    comparable: str  # Equal for steps that were evaluated under the same conditions.


class CheckpointChoice(TypedDict):
    """development/choice.json: the best step, and the result of every evaluated step."""

    step: int
    goal: float | None
    panel: str
    steps: list[StepScore]


class ExportRecord(TypedDict):
    """An export's tact_agent.json."""

    format_version: NotRequired[int]
    run: NotRequired[str | None]
    step: int
    model_revisions: NotRequired[list[str]]  # Of the student or, after a merge, of the exported model.
    adapter_digest: NotRequired[str | None]
    training_fingerprints: NotRequired[list[str]]
    names: NotRequired[dict[str, str]]  # The run's student, teacher and partner, except endpoints.
    columns: NotRequired[dict[str, str]]  # The run's column mapping.
    settings: JsonObject
    templates: dict[str, str]


# Both have the `settings` and `templates` that an agent was trained with.
TrainingRecord = Manifest | ExportRecord
