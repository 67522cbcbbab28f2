import hashlib
import json

import pytest

from tact_jax.data.conversations import compute_conversations_hash, load_conversations
from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.errors import UserError
from tact_jax.training.recorded import build_conversation_nodes
from tests.support.samples import make_conversation

SYSTEM_TURN = {"from": "system", "value": "Be brief."}
TURNS = make_conversation("Hi.", "Well, hello.", "Deal?", "No.")["conversations"]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi."},
    {"role": "assistant", "content": "Well, hello."},
    {"role": "user", "content": "Deal?"},
    {"role": "assistant", "content": "No."},
]


def load_records(tmp_path, *records, paired=False):
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, records)))
    return load_conversations(str(tmp_path / "c.jsonl"), paired)


def set_weights(*weights):
    return {"conversations": [turn | {"weight": weight} for turn, weight in zip(TURNS, weights, strict=True)]}


@pytest.mark.parametrize(
    "record",
    [
        {"system": "Be brief.", "conversations": TURNS, "id": 7, "tools": ""},
        {"System_Prompt": "Be brief.", "conversations": TURNS},
        {"conversations": [SYSTEM_TURN, *TURNS], "system": None},
        {"conversations": [SYSTEM_TURN, *TURNS], "system": "Be brief."},
        {"messages": MESSAGES},
    ],
)
def test_system_prompt_is_the_first_message(tmp_path, record):
    ((side,),) = load_records(tmp_path, record)
    assert (side.messages, side.supervised_indices) == (MESSAGES, [2, 4])


@pytest.mark.parametrize("zero", [0, 0.0, "0", False])
def test_zero_weight_masks_a_turn_and_changes_the_hash(tmp_path, zero):
    masked = load_records(tmp_path, set_weights(0, zero, None, 1), set_weights(0, 0, 0, 0))
    assert [(side.messages, side.supervised_indices) for (side,) in masked] == [(MESSAGES[1:], [3])]
    version_1_hash = hashlib.sha256(json.dumps([[MESSAGES[1:]]], sort_keys=True).encode()).hexdigest()
    assert compute_conversations_hash(load_records(tmp_path, set_weights(0, 1, 0, None))) == version_1_hash
    assert compute_conversations_hash(masked) != version_1_hash


def test_openai_log_with_content_parts_and_empty_keys_is_read():
    parts = [{"type": "text", "text": "Hi."}, {"type": "text", "text": "Anyone?"}]
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": "Welcome."},
        {"role": "user", "content": parts, "name": "kim"},
        {"role": "assistant", "content": "Yes.", "refusal": None, "tool_calls": None, "annotations": []},
    ]
    ((conversation,),) = load_conversations([{"messages": messages, "parallel_tool_calls": False}], paired=False)
    assert [(message["role"], message["content"]) for message in conversation.messages] == [
        ("system", "Be brief."),
        ("assistant", "Welcome."),
        ("user", "Hi.\nAnyone?"),
        ("assistant", "Yes."),
    ]
    assert conversation.supervised_indices == [3]


def test_node_prompt_has_system_message_and_masked_turn(tmp_path, models):
    tokenizer = PretrainedModel.from_name(str(models.make_random_model("qwen3_5"))).tokenizer
    (item,) = load_records(tmp_path, set_weights(0, 0, 0, 1) | {"system": "Be brief."})
    (node,) = build_conversation_nodes(0, item, tokenizer, max_context=1000)
    prompt = tokenizer.decode(node.completion.prompt_ids)
    assert prompt.startswith("<|im_start|>system\nBe brief.")
    assert "Well, hello." in prompt
    assert tokenizer.decode(node.completion.token_ids) == "No.<|im_end|>"


def test_pair_with_a_system_prompt_starts_at_the_first_difference(tmp_path):
    rejected = make_conversation("Hi.", "Hello.", "Deal?", "Hmm.", "So?", "Well.") | {"system": "Be brief."}
    chosen = make_conversation("Hi.", "Hello.", "Deal?", "No.", "Oh.", "Bye.", "Bye.", "Bye.") | {"system": "Be brief."}
    ((chosen_side, rejected_side),) = load_records(tmp_path, rejected, chosen, paired=True)
    assert (chosen_side.messages[4]["content"], chosen_side.supervised_indices, rejected_side.supervised_indices) == (
        "No.",
        [4, 6],
        [4, 6],
    )
    for change in ({"system": "Be long."}, {"system": ""}, make_conversation("Hey.", "Hello.")):
        with pytest.raises(UserError, match=r"line 2: .* not a pair"):
            load_records(tmp_path, rejected, chosen | change, paired=True)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"conversations": [SYSTEM_TURN, *TURNS], "system": "Other."}, "line 1: .* two different system prompts"),
        ({"conversations": [*TURNS, SYSTEM_TURN]}, "Expected the role 'user', not 'system'"),
        ({"conversations": [SYSTEM_TURN, TURNS[0]]}, "no assistant turn to train on"),
        ({"conversations": TURNS, "tools": "[search]"}, "'tools' is not supported"),
        ({"conversations": TURNS, "chosen": TURNS[1]}, "'chosen' is not supported"),
        ({"conversations": [TURNS[0], TURNS[1] | {"loss": False}]}, r"conversations\.1\.loss"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}, MESSAGES[2]]}, "the type 'image_url'"),
        ({"messages": [MESSAGES[1], {"role": "assistant", "content": None, "tool_calls": [{}]}]}, "tool calls are not"),
        ({"conversations": TURNS, "system": "One.", "system_prompt": "Two."}, "two different system prompts"),
        (set_weights(0, 0.5, 0, 1), r"conversations\.1\.weight"),
        (set_weights(0, 0, 0, 0), "no assistant turn to train on"),
        (make_conversation("hi \ud83d", "yo"), "line 1: .* unpaired surrogate"),
    ],
)
def test_unsupported_conversation_is_rejected(tmp_path, record, message):
    with pytest.raises(UserError, match=message):
        load_records(tmp_path, record)
