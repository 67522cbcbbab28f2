"""An exported chat template must render as in training when a server passes it only the messages."""

import json
import shutil

import pytest
import transformers

from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.runs.export_prompts import write_tokenizer

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi."},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Bye."},
]
TURNS = "{% for message in messages %}{{ message.content }}|{% endfor %}"


def export_template(models, tmp_path, source):
    """Stores `source` in tokenizer_config.json, as older models do. Returns the export's directory."""
    student = shutil.copytree(models.make_random_model("llama"), tmp_path / "student")
    (student / "chat_template.jinja").unlink()
    config = json.loads((student / "tokenizer_config.json").read_text())
    (student / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": source}))
    directory = tmp_path / "export"
    directory.mkdir()
    write_tokenizer(directory, PretrainedModel.from_name(str(student)), is_chat=True)
    return directory


def render_messages(directory, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    return tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True, **options)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("\n" + TURNS + "{% if enable_thinking is not false %}<think>{% endif %}", "\nBe brief.|Hi.|Hello.|Bye.|"),
        ('{{ strftime_now("%d %b %Y") }}|' + TURNS, "26 Jul 2024|Be brief.|Hi.|Hello.|Bye.|"),
        (TURNS + "<think>", "Be brief.|Hi.|Hello.|Bye.|<think>\n\n</think>\n\n"),
    ],
    ids=["optional thinking", "date", "forced thinking"],
)
def test_template_needs_no_arguments(models, tmp_path, source, expected):
    directory = export_template(models, tmp_path, source)
    assert render_messages(directory) == expected
    assert "chat_template" not in json.loads((directory / "tokenizer_config.json").read_text())


@pytest.mark.real_data
def test_qwen3_5_template_has_thinking_off(models, data, tmp_path):
    directory = export_template(models, tmp_path, (data / "models/Qwen3.5-4B/chat_template.jinja").read_text())
    assert render_messages(directory) == render_messages(tmp_path / "student", enable_thinking=False)
    assert render_messages(directory) != render_messages(tmp_path / "student")
