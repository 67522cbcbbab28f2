"""The schema of the stored call, dialogue and node records.

A record that was read from disk holds plain strings, so compare a status with `==` or `in`, never with `is`.
"""

import enum
from typing import Any, NotRequired, TypedDict

from tact_jax.language_model import Message

ORIGINAL = "original"  # The name of the branch that plays the student's own action.


class _StoredEnum(enum.StrEnum):
    def __repr__(self) -> str:
        """The repr of the stored string, so that a member and its value give the same message and the same seed."""
        return repr(self.value)


class Purpose(_StoredEnum):
    """The purpose of a model call. A turn's calls are stored in this order."""

    ACT = "act"  # A turn of the dialogue.
    PROPOSE = "propose"  # A specialist's proposal.
    REPLY = "reply"  # A turn in a branch.
    GOAL = "goal"  # Goal support (Eq. 2).
    TEACHER = "teacher"  # The teacher's scores of the student's tokens.
    STUDENT = "student"  # The update's scores of the same tokens.


class ActionFailure(_StoredEnum):
    INVALID = "invalid"  # `Rules.read` rejected the text.
    CUT_OFF = "cut_off"  # The text reached `Sampling.max_tokens`.
    TOO_LONG = "too_long"  # The prompt did not fit the context.


class Recovery(_StoredEnum):
    """How evaluation handled a malformed action."""

    REPAIRED = "repaired"
    REPLACED = "replaced"  # By the action `none`.


class NodeStatus(_StoredEnum):
    ADMITTED = "admitted"
    NO_REFERENCE = "no_reference"
    TOO_LONG = "too_long"
    INCOMPLETE = "incomplete"  # A demonstration from a dialogue that a failed action ended.
    OVER_TARGET = "over_target"  # After `Stopping.target_nodes` was reached.


class BranchStatus(_StoredEnum):
    SCORED = "scored"  # Only the original action keeps this status.
    SKIPPED = "skipped"
    ELIGIBLE = "eligible"
    SELECTED = "selected"
    # The proposal is not a legal action.
    INVALID = "invalid"
    CUT_OFF = "cut_off"
    TOO_LONG = "too_long"  # Also when a goal prompt did not fit the context.
    CHANGED_TYPE = "changed_type"
    # The branch has no gain.
    ENDS_DIALOGUE = "ends_dialogue"
    REPLY_INVALID = "reply_invalid"
    REPLY_CUT_OFF = "reply_cut_off"
    REPLY_TOO_LONG = "reply_too_long"
    # The proposal is not eligible.
    SAME_AS_ORIGINAL = "same_as_original"
    NOT_SHORTER = "not_shorter"
    REPEAT = "repeat"  # Of an earlier turn of the dialogue.
    VETOED = "vetoed"  # By one of `Method.filters`.
    ORIGINAL_UNSCORED = "original_unscored"
    NO_GAIN = "no_gain"
    NOT_BETTER = "not_better"


class PreferenceSide(_StoredEnum):
    CHOSEN = "chosen"
    REJECTED = "rejected"


class ActionRecord(TypedDict):
    action_type: str
    argument: str


class CallRecord(TypedDict):
    """A line of calls.jsonl.gz."""

    batch: NotRequired[int]
    id: str
    dialogue: int
    turn: int
    model: str
    purpose: Purpose
    branch: str | None
    snapshot: int
    seed: int | None  # None for a scoring call.
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    policy_logprobs: NotRequired[list[float]]  # Present if they differ from `logprobs`.
    # Present if the model is a chat endpoint, which returns no token ids.
    messages: NotRequired[list[Message]]
    text: NotRequired[str]
    ended: NotRequired[bool]
    token_count: NotRequired[int | None]


class SampleRecord(TypedDict):
    """One sampled action. `cost`, `call` and `seed` are None if no model call returned it."""

    action: ActionRecord | None
    cost: int | None
    call: str | None  # The `id` of a CallRecord.
    seed: int | None
    failure: NotRequired[ActionFailure]
    text: NotRequired[str | None]  # The raw output, after a failure.
    recovery: NotRequired[Recovery]


class TurnRecord(SampleRecord):
    turn: int
    seat: str  # "A" or "B".


class DialogueRecord(TypedDict):
    """A line of dialogues.jsonl.gz."""

    batch: NotRequired[int]
    dialogue: int
    scenario: dict[str, Any]
    turns: list[TurnRecord]
    end_reasons: list[str]


class RolloutRecord(TypedDict):
    turns: list[SampleRecord]
    support: float | None


class BranchRecord(SampleRecord):
    status: BranchStatus
    skipped: bool
    reply: SampleRecord | None
    support: float | None
    gain: float | None  # I_k (Eq. 3).
    gain_over_original: float | None  # G_k (Eq. 4).
    rollouts: NotRequired[list[RolloutRecord]]  # Present if the branch has more than one reply.


class SelectionRecord(TypedDict):
    selected: str | None
    support_before: float | None
    tie_seed: int | None
    branches: dict[str, BranchRecord]


class NodeSide(TypedDict):
    side: NotRequired[PreferenceSide]  # Present if the node belongs to a preference pair.


class NodeRecord(NodeSide, SelectionRecord):
    """A line of nodes.jsonl.gz."""

    batch: NotRequired[int]
    dialogue: int
    turn: int
    admitted: bool
    status: NodeStatus
    loss_group: int | None
