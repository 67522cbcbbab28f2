"""Repeats a dialogue's collection with its recorded model outputs, and compares the result with its records."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tact_jax.dialogue.context import ModelCall
from tact_jax.dialogue.prompts import Prompts
from tact_jax.dialogue.records import CallRecord, DialogueRecord, NodeRecord, NodeStatus, Purpose
from tact_jax.dialogue.rollout import Trajectory
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.language_model import Completion, ContextLengthError, OutputFormat, Prompt, RequestOrigin, Sampling
from tact_jax.method.collect import Node
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.identity import flatten_mapping
from tact_jax.training.config import TrainConfig
from tact_jax.training.sources import STUDENT, Collector
from tact_jax.utils import event_loop

Finding = tuple[int, str]  # A turn, and a description of what is wrong at that turn.


@dataclasses.dataclass(frozen=True)
class StoredDialogue:
    """The records that have one dialogue index."""

    index: int
    dialogues: list[DialogueRecord] = dataclasses.field(default_factory=list)  # One, if the data source plays.
    calls: list[CallRecord] = dataclasses.field(default_factory=list)
    nodes: list[NodeRecord] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class RunModel:
    """The model that had one role in a run."""

    agent: AgentCheckpoint | None  # None for an endpoint, unless the user has located its weights.
    tokenizer: ChatTokenizer | None  # None for a chat endpoint, whose calls have text and no token ids.
    is_endpoint: bool = False


@dataclasses.dataclass(frozen=True)
class _RecordedModel:
    """A LanguageModel that returns the recorded outputs, with the prompt ids and scored ids that it was given."""

    model: RunModel
    max_context: int
    calls: Mapping[str, CallRecord]
    findings: list[Finding]

    def encode(self, text: str) -> list[int]:
        assert self.model.tokenizer
        return self.model.tokenizer.encode(text)

    async def sample(
        self, prompt: Prompt, sampling: Sampling, seed: int, output_format: OutputFormat | None, origin: RequestOrigin
    ) -> Completion:
        return self._make_completion(prompt, origin, sampling.max_tokens, None)

    async def score(
        self, prompt: Prompt, token_ids: Sequence[int], output_format: OutputFormat | None, origin: RequestOrigin
    ) -> Completion:
        return self._make_completion(prompt, origin, len(token_ids), list(token_ids))

    def _make_completion(
        self, prompt: Prompt, origin: RequestOrigin, max_tokens: int, scored_ids: list[int] | None
    ) -> Completion:
        tokenizer = self.model.tokenizer
        prompt_ids = tokenizer.encode_prompt(Prompt(prompt.messages))[0] if tokenizer else []
        call = self._get_call(origin, len(prompt_ids) + max_tokens)
        if tokenizer is None:
            return Completion(
                prompt_ids=[],
                token_ids=[],
                logprobs=[],
                policy_logprobs=[],
                text=call["text"],
                ended=call["ended"],
                token_count=call["token_count"],
            )
        token_ids = scored_ids or call["token_ids"]
        ended = token_ids[-1] in tokenizer.eos_token_ids
        return Completion(
            prompt_ids=prompt_ids,
            token_ids=token_ids,
            logprobs=call["logprobs"],
            policy_logprobs=call.get("policy_logprobs") or call["logprobs"],
            text=tokenizer.decode(token_ids[:-1] if ended else token_ids),
            ended=ended,
        )

    def _get_call(self, origin: RequestOrigin, token_count: int) -> CallRecord:
        """Raises ContextLengthError if the call did not fit the context, or if its record is missing."""
        call = self.calls.get(origin.id)
        if self.model.agent and not self.model.is_endpoint:
            if token_count > min(self.max_context, self.model.agent.base.config.max_position_embeddings):
                raise ContextLengthError
            if call is None:
                self.findings.append((origin.turn, f"the call {origin.id} is missing"))
        # An endpoint's context length is not stored. The turn or node must then record the failure `too_long`.
        if call is None:
            raise ContextLengthError
        return call


def replay_dialogue(
    config: TrainConfig,
    prompts: Prompts,
    models: Mapping[str, RunModel],
    stored: StoredDialogue,
    item: Any,
    snapshot: int,
) -> list[Finding]:
    """Returns each call, turn and node of `stored` that differs from what the data source collects from `item`.

    `models` is keyed by role. `snapshot` is the number of updates before the dialogue's batch.
    """
    findings: list[Finding] = []
    expected_calls: list[ModelCall] = []
    stored_calls = {call["id"]: call for call in stored.calls}
    tokenizer = models[STUDENT].tokenizer
    assert tokenizer
    collector = Collector(
        config=config,
        prompts=prompts,
        tokenizer=tokenizer,
        record=expected_calls.append,
        **{role: _RecordedModel(model, config.max_context, stored_calls, findings) for role, model in models.items()},
    )
    trajectory, nodes = event_loop.run(config.data_source.collect_nodes(collector, stored.index, item), [])
    findings += _compare_calls(expected_calls, stored_calls)
    if trajectory:
        (dialogue,) = stored.dialogues
        findings += _compare_turns(trajectory, dialogue)
    findings += _compare_nodes(nodes, stored, snapshot)
    return findings


def _compare_calls(expected_calls: Sequence[ModelCall], stored_calls: Mapping[str, CallRecord]) -> Iterator[Finding]:
    for call in expected_calls:
        record: Mapping[str, object] = call.to_record()
        expected = {key: record.get(key) for key in ("model", "seed", "prompt_ids", "token_ids", "messages")}
        for key in _find_differing_keys(expected, stored_calls[call.origin.id]):
            yield call.origin.turn, f"{key} of the call {call.origin.id} is not what the method gives"
    expected_ids = {call.origin.id for call in expected_calls}
    for call_id, stored_call in stored_calls.items():
        if call_id not in expected_ids and stored_call["purpose"] != Purpose.STUDENT:
            yield stored_call["turn"], f"the method does not make the call {call_id}"


def _compare_turns(trajectory: Trajectory, stored: DialogueRecord) -> Iterator[Finding]:
    expected = trajectory.to_record()
    for turn, (expected_turn, stored_turn) in enumerate(zip(expected["turns"], stored["turns"], strict=False)):
        for key in _find_differing_keys(expected_turn, stored_turn):
            yield turn, f"the turn's {key} does not follow from its call"
    if len(expected["turns"]) != len(stored["turns"]) or expected["end_reasons"] != stored["end_reasons"]:
        yield trajectory.dialogue.turn, "the dialogue's ending does not follow from its actions"


def _compare_nodes(nodes: Sequence[Node], stored: StoredDialogue, snapshot: int) -> Iterator[Finding]:
    """Compares the selections, and checks that exactly the admitted actions were supervised, with the sampled ids."""
    unmatched_records = {(record["turn"], record.get("side")): record for record in stored.nodes}
    unmatched_calls = {call["id"]: call for call in stored.calls if call["purpose"] == Purpose.STUDENT}
    for node in nodes:
        record = unmatched_records.pop((node.turn, node.side), None)
        if record is None:
            yield node.turn, "the node is missing"
            continue
        # The target and the loss groups depend on the rest of the batch, so the stored values are accepted.
        if node.admitted and record["status"] == NodeStatus.OVER_TARGET:
            node = dataclasses.replace(node, status=NodeStatus.OVER_TARGET)
        if node.admitted:
            node = dataclasses.replace(node, loss_group=record["loss_group"] or 0)
        for key in _find_differing_keys(node.to_record(), record):
            yield node.turn, f"the node's {key} does not follow from its scores"
        if node.admitted:
            call_id = RequestOrigin(Purpose.STUDENT, node.dialogue, node.turn, node.side).id
            expected_call = {
                "prompt_ids": node.completion.prompt_ids,
                "token_ids": node.completion.token_ids,
                "snapshot": snapshot,
            }
            stored_call: Mapping[str, object] | None = unmatched_calls.pop(call_id, None)
            for key in _find_differing_keys(expected_call, stored_call or {}):
                yield node.turn, f"the supervised {key} differ from the action's"
    for record in unmatched_records.values():
        yield record["turn"], "no action of A gives this node"
    for call in unmatched_calls.values():
        yield call["turn"], "an action that was not admitted was supervised"


def _find_differing_keys(expected: Mapping[str, object], actual: Mapping[str, object]) -> list[str]:
    actual_values = dict(flatten_mapping(actual, "."))
    return [key for key, value in flatten_mapping(expected, ".") if actual_values.get(key) != value]
