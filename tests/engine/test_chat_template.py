import datetime
import json
import shutil
from types import SimpleNamespace

import pytest
import transformers

from benchmarks.synthetic import CHAT_TEMPLATE
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.errors import UserError
from tact_jax.language_model import Prompt
from tact_jax.utils.hashing import hash_json

MESSAGES = [{"role": "system", "content": "Play."}, {"role": "user", "content": "Hi."}]
TURNS = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
REJECT_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
DATE = "{% if strftime_now is defined %}{% set today = strftime_now('%-d %b %Y') %}{% endif %}{{ 'On ' + today }}"
DROP_SYSTEM = TURNS.replace("in messages", "in messages if message.role != 'system'")


@pytest.fixture
def load_tokenizer(models, tmp_path):
    def load_with_template(source):
        directory = shutil.copytree(models.make_random_model("llama"), tmp_path / "model", dirs_exist_ok=True)
        (directory / "chat_template.jinja").write_text(source)
        return ChatTokenizer(directory)

    return load_with_template


def render_prompt(tokenizer, messages=MESSAGES):
    return tokenizer.decode(tokenizer.encode_prompt(Prompt(messages))[0])


@pytest.mark.parametrize(
    ("opening", "expected"),
    [
        ("<think>", "<think>\n\n</think>\n\n"),
        ("{{ '<think>\\n' }}\n", "<think>\n\n</think>\n\n"),
        ("[THINK]", "[THINK]\n\n[/THINK]\n\n"),
        ("<think></think>", "<think></think>"),
    ],
)
def test_open_thinking_block_is_closed(load_tokenizer, opening, expected):
    tokenizer = load_tokenizer(TURNS + "<|im_start|>assistant\n" + opening)
    assert render_prompt(tokenizer).endswith("<|im_start|>assistant\n" + expected)


@pytest.mark.parametrize("source", [REJECT_SYSTEM + TURNS, DROP_SYSTEM])
def test_system_message_joins_first_user_message(load_tokenizer, source):
    tokenizer = load_tokenizer(source)
    assert render_prompt(tokenizer) == "<|im_start|>user\nPlay.\n\nHi.<|im_end|>\n"
    assert render_prompt(tokenizer, MESSAGES[1:]) == "<|im_start|>user\nHi.<|im_end|>\n"
    assert tokenizer.end_of_turn_token_id == tokenizer.vocabulary["<|im_end|>"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ 1 / 0 }}", "refuses a prompt: division by zero"),
        ("{% for %}", "refuses a prompt"),
        (TURNS.replace("message.content", "message.content[0].text"), "drops a message's text"),
        (TURNS + "<|begin_of_thought|>", "opens a thinking block"),
    ],
)
def test_unusable_template_is_refused(load_tokenizer, source, message):
    with pytest.raises(UserError, match=message):
        load_tokenizer(source)


@pytest.mark.parametrize("source", [DATE + CHAT_TEMPLATE, TURNS + "<think>"])
def test_version_1_fingerprint_restores_its_rendering(load_tokenizer, tmp_path, monkeypatch, source):
    tokenizer = load_tokenizer(source)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    training_time = datetime.datetime.now() - datetime.timedelta(days=3)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: training_time))
    options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
    probe = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello there."}]
    spec = json.loads(reference.backend_tokenizer.to_str())
    fingerprint = hash_json(
        [
            sorted(reference.get_vocab().items()),
            spec["model"]["merges"],
            [spec["normalizer"], spec["pre_tokenizer"]],
            reference.apply_chat_template(probe, **options),
        ]
    )
    assert tokenizer.fingerprint != fingerprint
    assert not tokenizer.match_fingerprint("0" * 64)
    assert tokenizer.match_fingerprint(fingerprint)
    assert render_prompt(tokenizer) == reference.apply_chat_template(MESSAGES, **options)


def test_system_message_cannot_give_the_template_a_command(load_tokenizer):
    source = '{% if "/think" in messages[0].content %}THINKING{% endif %}' + TURNS
    prompt = render_prompt(load_tokenizer(source), [{"role": "system", "content": "Say what you feel/think."}])
    assert prompt == "<|im_start|>system\nSay what you feel/think.<|im_end|>\n"
