"""Turns recorded conversations into nodes."""

import dataclasses
from collections.abc import Sequence

from tact_jax.data.conversations import Conversation
from tact_jax.dialogue.records import NodeStatus, PreferenceSide
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.language_model import Completion, Message, Prompt
from tact_jax.method.collect import Node


def build_conversation_nodes(
    dialogue_index: int, conversations: Sequence[Conversation], tokenizer: ChatTokenizer, max_context: int
) -> list[Node]:
    """Returns one node for each supervised message of one conversation, or of a chosen and a rejected one.

    A node that exceeds `max_context` is not admitted, and neither is any other node of its preference pair.
    """
    is_paired = len(conversations) > 1
    sides = (PreferenceSide.CHOSEN, PreferenceSide.REJECTED) if is_paired else (None,)
    nodes = []
    for side, conversation in zip(sides, conversations, strict=True):
        for index in conversation.supervised_indices:
            completion = encode_completion(
                tokenizer, conversation.messages[:index], conversation.messages[index]["content"]
            )
            fits = len(completion.prompt_ids) + len(completion.token_ids) <= max_context
            status = NodeStatus.ADMITTED if fits else NodeStatus.TOO_LONG
            nodes.append(Node(dialogue_index, index, completion, status, side=side))
    if is_paired and not all(node.admitted for node in nodes):
        return [dataclasses.replace(node, status=NodeStatus.TOO_LONG) for node in nodes]
    return nodes


def encode_completion(tokenizer: ChatTokenizer, messages: list[Message], text: str) -> Completion:
    """Returns `text` as the assistant's complete reply to `messages`, without scores."""
    return Completion(
        prompt_ids=tokenizer.encode_prompt(Prompt(messages))[0],
        token_ids=[*tokenizer.encode(text), tokenizer.end_of_turn_token_id],
        logprobs=[],
        policy_logprobs=[],
        text=text,
        ended=True,
    )
