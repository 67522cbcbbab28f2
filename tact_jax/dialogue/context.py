"""The models, prompts and seeds of one rollout, and the record of each model call."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from tact_jax.dialogue.actions import Action, InvalidAction
from tact_jax.dialogue.environment import Dialogue, Rules
from tact_jax.dialogue.prompts import Prompts
from tact_jax.dialogue.records import ActionFailure, CallRecord, Purpose, Recovery, SampleRecord
from tact_jax.dialogue.repair import repair_action
from tact_jax.language_model import (
    Completion,
    ContextLengthError,
    LanguageModel,
    Message,
    Prompt,
    RequestOrigin,
    Sampling,
)
from tact_jax.utils.seeds import derive_seed

PURPOSES = tuple(Purpose)
# Log-probabilities that differ by less than this differ only by the order of summation.
_LOGPROB_TOLERANCE = 1e-5


@dataclasses.dataclass(frozen=True)
class Policy:
    """A model in one role. `name` is the `model` field of its call records."""

    name: str
    model: LanguageModel
    constrain_json: bool = False
    instruction: str | None = None  # The template that is appended to its system message.


@dataclasses.dataclass(frozen=True)
class ModelCall:
    """A finished sampling or scoring call. `seed` is None for a scoring call."""

    origin: RequestOrigin
    model: str
    seed: int | None
    completion: Completion
    messages: list[Message] | None = None  # The prompt, if the completion has no prompt ids.

    @property
    def sort_key(self) -> tuple[int, int, int, str]:
        """Orders the stored calls independently of the order in which they finished."""
        origin = self.origin
        return origin.dialogue, origin.turn, PURPOSES.index(Purpose(origin.purpose)), origin.branch or ""

    def to_record(self) -> CallRecord:
        completion = self.completion
        record: CallRecord = {
            "id": self.origin.id,
            "dialogue": self.origin.dialogue,
            "turn": self.origin.turn,
            "model": self.model,
            "purpose": Purpose(self.origin.purpose),
            "branch": self.origin.branch,
            "snapshot": completion.snapshot,
            "seed": self.seed,
            "prompt_ids": completion.prompt_ids,
            "token_ids": completion.token_ids,
            "logprobs": completion.logprobs,
        }
        pairs = zip(completion.logprobs, completion.policy_logprobs, strict=True)
        if any(abs(raw - policy) > _LOGPROB_TOLERANCE for raw, policy in pairs):
            record["policy_logprobs"] = completion.policy_logprobs
        if self.messages is not None:
            record["messages"] = self.messages
            record["text"] = completion.text
            record["ended"] = completion.ended
            record["token_count"] = completion.token_count
        return record


@dataclasses.dataclass(frozen=True)
class ActionSample:
    """The result of sampling one action. After a `failure`, `action` is None unless there was a `recovery`."""

    action: Action | None
    failure: ActionFailure | None = None
    call: ModelCall | None = None
    recovery: Recovery | None = None

    @property
    def cost(self) -> int | None:
        """The number of generated tokens, including the end token."""
        if self.call is None:
            return None
        return len(self.call.completion.token_ids) or self.call.completion.token_count

    def to_record(self) -> SampleRecord:
        record: SampleRecord = {
            "action": self.action.as_dict() if self.action else None,
            "cost": self.cost,
            "call": self.call.origin.id if self.call else None,
            "seed": self.call.seed if self.call else None,
        }
        if self.failure:
            record["failure"] = self.failure
            record["text"] = self.call.completion.text if self.call else None
        if self.recovery:
            record["recovery"] = self.recovery
        return record


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutContext:
    """Makes the model calls of one dialogue, and passes each finished call to `record_call`."""

    seats: tuple[Policy, Policy]
    prompts: Prompts
    rules: Rules
    sampling: Sampling
    seed: int
    record_call: Callable[[ModelCall], None] = lambda call: None
    recover: bool = False  # Repair a malformed action or play `none`. Otherwise a malformed action ends the dialogue.
    dialogue: int = 0  # The dialogue's index in the run.
    seed_by_dialogue_index: bool = True

    def get_seed(self, turn: int, label: str) -> int:
        """Returns the seed of the random choice that `label` names at `turn`."""
        dialogue_index = self.dialogue if self.seed_by_dialogue_index else 0
        return derive_seed(self.seed, dialogue_index, turn, label)

    def make_origin(self, purpose: str, turn: int, branch: str | None = None) -> RequestOrigin:
        return RequestOrigin(purpose, self.dialogue, turn, branch)

    async def sample_turn(self, dialogue: Dialogue, origin: RequestOrigin, seed: int) -> ActionSample:
        """Samples the next action of the active seat. An opening message is returned without a model call."""
        if scripted_action := dialogue.scripted_action:
            return ActionSample(scripted_action)
        policy = self.seats[dialogue.active_seat]
        prompt = self.prompts.build_action_prompt(dialogue, policy.instruction)
        return await self.sample_action(policy, origin, prompt, seed, dialogue)

    async def sample_action(
        self,
        policy: Policy,
        origin: RequestOrigin,
        prompt: Prompt,
        seed: int,
        dialogue: Dialogue | None = None,
    ) -> ActionSample:
        """Samples one completion of `prompt`, with no resampling.

        It is parsed as the next turn of `dialogue` or, without one, as a proposal for A.
        """
        rules = self.rules.for_seat(dialogue.active_seat) if dialogue else self.rules
        parse = functools.partial(rules.read_turn, dialogue) if dialogue else rules.read
        output_format = rules.output_format() if policy.constrain_json else None
        try:
            completion = await policy.model.sample(prompt, self.sampling, seed, output_format, origin)
        except ContextLengthError:
            return ActionSample(None, ActionFailure.TOO_LONG)
        call = ModelCall(origin, policy.name, seed, completion, None if completion.prompt_ids else prompt.messages)
        self.record_call(call)
        try:
            return ActionSample(parse(completion.text, completion.ended), call=call)
        except InvalidAction:
            failure = ActionFailure.INVALID if completion.ended else ActionFailure.CUT_OFF
        if not self.recover:
            return ActionSample(None, failure, call)
        if completion.ended and (repaired := repair_action(completion.text, rules.action_types)):
            return ActionSample(repaired, failure, call, Recovery.REPAIRED)
        return ActionSample(Action("none"), failure, call, Recovery.REPLACED)

    async def score_tokens(
        self, policy: Policy, origin: RequestOrigin, prompt: Prompt, token_ids: Sequence[int], is_action: bool
    ) -> Completion | None:
        """Scores `token_ids` after `prompt`. Returns None if they do not fit the model's context."""
        output_format = self.rules.output_format() if is_action and policy.constrain_json else None
        try:
            completion = await policy.model.score(prompt, token_ids, output_format, origin)
        except ContextLengthError:
            return None
        self.record_call(ModelCall(origin, policy.name, None, completion))
        return completion
