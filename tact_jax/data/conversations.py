"""Recorded conversations in OpenAI's `messages` format or in ShareGPT's: demonstrations, or preference pairs."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AliasChoices, Field

from tact_jax.data.datasets.downloads import FILES
from tact_jax.data.records import Record, make_records, read_records
from tact_jax.data.sources import describe_source
from tact_jax.errors import UserError
from tact_jax.language_model import Message
from tact_jax.utils.hashing import hash_json

SDPO_PREFERENCES = "sdpo_preferences"
DATASET_NAMES = ("sdpo_sft", SDPO_PREFERENCES)
_ROLES = {
    **dict.fromkeys(("human", "customer"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "agent"), "assistant"),
    "developer": "system",
}
_TURNS_KEYS = ("conversations", "messages", "conversation")
_SYSTEM_KEYS = ("system", "system_prompt", "system_message")
# Other trainers put these in the prompt or the loss. Any other key of a conversation is ignored.
_UNSUPPORTED_KEYS = {
    *("tools", "functions", "image", "images", "videos", "audios", "instruction", "history"),
    *("chosen", "rejected", "rejected_response", "kto_tag", "weight", "mask", "loss_mask"),
}
_TEXT_PART_TYPES = ("text", "input_text", "output_text")

type ConversationSource = str | os.PathLike[str] | Sequence[Mapping[str, Any]]


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PART_TYPES and isinstance(part.get("text"), str)


def _join_content_parts(content: object) -> object:
    """Joins text parts with line feeds, as vLLM does for a text-only chat template."""
    if not isinstance(content, list):
        return content
    for part in content:
        if not _is_text_part(part):
            part_type = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise ValueError(f'expected parts such as {{"type": "text", "text": "Hi."}}, found the type {part_type!r}')
    return "\n".join(part["text"] for part in content)


_Content = Annotated[str, pydantic.BeforeValidator(_join_content_parts)]


class _Turn(pydantic.BaseModel, extra="forbid"):
    speaker: str = Field(validation_alias=AliasChoices("from", "role"))
    value: _Content = Field(validation_alias=AliasChoices("value", "content"))
    weight: int | None = Field(None, ge=0, le=1)
    name: str = ""  # OpenAI's participant name, which chat templates ignore.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, turn: object) -> object:
        """A logged API response has keys such as `"tool_calls": null` and `"annotations": []`."""
        if not isinstance(turn, dict):
            return turn
        if turn.get("tool_calls") or turn.get("function_call"):
            raise ValueError("tool calls are not supported in training")
        return {key: value for key, value in turn.items() if value not in (None, [])}

    @property
    def role(self) -> str:
        speaker = self.speaker.strip().lower()
        return _ROLES.get(speaker, speaker)


class _Conversation(pydantic.BaseModel):
    turns: list[_Turn] = Field(min_length=2, validation_alias=AliasChoices(*_TURNS_KEYS))
    system: _Content = Field("", validation_alias=AliasChoices(*_SYSTEM_KEYS))


@dataclasses.dataclass(frozen=True)
class Conversation:
    """An optional system message, then alternating `user` and `assistant` messages."""

    messages: list[Message]
    supervised_indices: Sequence[int]  # The indices of the agent's messages that the loss covers.
    masked_indices: Sequence[int] = ()  # The indices of the agent's messages with `"weight": 0`.


def load_conversations(source: ConversationSource, paired: bool) -> list[tuple[Conversation, ...]]:
    """Returns items of one demonstration each or, if `paired`, of a chosen and a rejected conversation.

    `source` is one of DATASET_NAMES, a file, or a list of dicts. Items with no supervised turn are skipped.
    """
    name = describe_source(source)
    if isinstance(source, str | os.PathLike):
        records = read_records(FILES[name].fetch_file() if name in DATASET_NAMES else Path(name).expanduser())
    else:
        records = make_records(source, name)
    if paired and len(records) % 2:
        raise UserError(f"{records[-1].location}: this rejected conversation has no chosen one after it.")
    pairs = map(_read_pair, records[1::2], records[::2], strict=True)
    items = pairs if paired else ((_read_conversation(record),) for record in records)
    if not (trainable_items := [sides for sides in items if all(side.supervised_indices for side in sides)]):
        raise UserError(f"{name} has no assistant turn to train on{' after a difference in a pair' if paired else ''}.")
    return trainable_items


def compute_conversations_hash(items: Sequence[Sequence[Conversation]]) -> str:
    """Returns the hash that a run's manifest stores for `items`."""
    contents = [
        [[side.messages, side.masked_indices] if side.masked_indices else side.messages for side in item]
        for item in items
    ]
    return hash_json(contents)


def read_messages(record: Record) -> list[Message]:
    """Returns a logged conversation's text messages, in any order of roles. Tool calls and images are skipped."""
    fields = {key.strip().lower(): value for key, value in record.fields.items()}
    turns = next((fields[key] for key in _TURNS_KEYS if key in fields), None)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UserError(f"{record.location}: expected a list of turns under the key `messages` or `conversations`.")
    messages: list[Message] = []
    for turn in turns:
        speaker = str(turn.get("role") or turn.get("from")).strip().lower()
        content = turn.get("content") or turn.get("value")
        if isinstance(content, list):
            content = _join_content_parts(list(filter(_is_text_part, content)))
        if content and isinstance(content, str):
            messages.append({"role": _ROLES.get(speaker, speaker), "content": content})
    return messages


def _read_conversation(record: Record) -> Conversation:
    fields = {key.strip().lower(): value for key, value in record.fields.items() if value not in (None, "", [])}
    if unsupported := _UNSUPPORTED_KEYS & fields.keys():
        raise UserError(f"{record.location}: the key {min(unsupported)!r} is not supported in training. Remove it.")
    conversation = Record(record.location, fields).validate_fields(_Conversation)
    turns = conversation.turns
    system = turns.pop(0).value if turns[0].role == "system" else conversation.system
    system_values = [fields[key] for key in _SYSTEM_KEYS if key in fields]
    if system_values and (conversation.system != system or system_values.count(system_values[0]) < len(system_values)):
        raise UserError(f"{record.location}: it has two different system prompts. Keep one.")

    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    supervised_indices: list[int] = []
    masked_indices: list[int] = []
    has_greeting = turns[0].role == "assistant"
    roles = ("assistant", "user") if has_greeting else ("user", "assistant")
    for index, turn in enumerate(turns):
        if turn.role != roles[index % 2]:
            raise UserError(
                f"{record.location}, turn {index + 1}: the turns must alternate. "
                f"Expected the role {roles[index % 2]!r}, not {turn.speaker!r}."
            )
        if turn.role == "assistant":
            # A greeting is context only: a chat server never generates before the first user message.
            is_masked = turn.weight == 0 or index == 0
            (masked_indices if is_masked else supervised_indices).append(len(messages))
        messages.append({"role": turn.role, "content": turn.value})
    return Conversation(messages, supervised_indices, masked_indices)


def _read_pair(chosen: Record, rejected: Record) -> tuple[Conversation, ...]:
    """The loss covers the agent's turns from the first difference to the end of the shorter side."""
    sides = _read_conversation(chosen), _read_conversation(rejected)
    is_equal = [left == right for left, right in zip(sides[0].messages, sides[1].messages, strict=False)]
    segment = range([*is_equal, False].index(False), len(is_equal))
    first_user_index = next((index for index, message in enumerate(sides[0].messages) if message["role"] == "user"), 0)
    if segment.start <= first_user_index:
        raise UserError(
            f"{chosen.location}: its prompt differs from that of the record before, so they are not a pair."
        )
    return tuple(
        dataclasses.replace(side, supervised_indices=[index for index in side.supervised_indices if index in segment])
        for side in sides
    )
