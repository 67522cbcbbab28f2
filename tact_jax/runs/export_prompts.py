"""Writes what an export needs to build its prompts: the tokenizer, the chat template and the system prompt."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from tact_jax.dialogue.prompts import AGENT_TEMPLATES, SYSTEM_PROMPT, SYSTEM_PROMPTS
from tact_jax.dialogue.templating import get_literal_text
from tact_jax.engine.chat_template import ChatTemplate
from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.model.checkpoint import TOKENIZER_FILES
from tact_jax.model.config import read_json_object
from tact_jax.runs.agents import AGENT_FILE
from tact_jax.runs.merge import write_json

SYSTEM_PROMPT_FILE = "system_prompt.txt"
PROMPTS_DIRECTORY = "prompts"
_STRFTIME_CALL = re.compile(r"""strftime_now\(\s*(['"])(?P<format>.*?)\1\s*\)""")


def write_tokenizer(directory: Path, base: PretrainedModel, is_chat: bool) -> None:
    """Copies the tokenizer, with the chat template that training used."""
    for name in TOKENIZER_FILES:
        if (base.checkpoint.directory / name).is_file():
            shutil.copyfile(base.checkpoint.directory / name, directory / name)
    config_path = directory / "tokenizer_config.json"
    config = read_json_object(config_path)
    # Without a config.json, AutoTokenizer follows `tokenizer_class`. Qwen3.5's names Qwen2's class, which splits
    # combining marks differently.
    if ChatTokenizer(directory).class_name != base.tokenizer.class_name:
        config["tokenizer_class"] = base.tokenizer.class_name
    template = base.tokenizer.template
    source = _bind_template_arguments(template) if is_chat else template.source
    if template.is_amended or source != template.source:
        (directory / "chat_template.jinja").write_text(source, encoding="utf-8")
        config.pop("chat_template", None)  # llama.cpp's converter would prefer it to the file.
    if config != read_json_object(config_path):
        write_json(config_path, config)


def _bind_template_arguments(template: ChatTemplate) -> str:
    """Returns a source that renders as in training for a server that passes only the messages."""
    source = _STRFTIME_CALL.sub(lambda call: repr(template.date.strftime(call["format"])), template.source)
    if "enable_thinking" not in source:
        return source
    # The empty expression keeps `trim_blocks` from removing a line break at the start of `source`.
    return "{% set enable_thinking = false %}{{ '' }}" + source


def select_agent_templates(templates: Mapping[str, str]) -> dict[str, str]:
    """Returns those of a run's templates that the two seats use, without the specialists' and the goal scorer's."""
    return {name: templates[name] for name in (*AGENT_TEMPLATES, *SYSTEM_PROMPTS) if name in templates}


def write_prompts(directory: Path, templates: Mapping[str, str], is_chat: bool) -> None:
    """Writes the files from which a client builds A's prompt.

    A system prompt may be confidential, so a .gitignore excludes the files that contain one. git and the Hugging Face
    hub's upload both apply it.
    """
    literal_prompt = get_literal_text(templates.get(SYSTEM_PROMPT, ""))
    if literal_prompt is None:
        names = [name for name in (*AGENT_TEMPLATES, SYSTEM_PROMPT) if name in templates]
    else:
        (directory / SYSTEM_PROMPT_FILE).write_text(literal_prompt, encoding="utf-8")
        names = [] if is_chat else list(AGENT_TEMPLATES)
    for name in names:
        (directory / PROMPTS_DIRECTORY).mkdir(exist_ok=True)
        (directory / PROMPTS_DIRECTORY / f"{name}.jinja").write_text(templates[name], encoding="utf-8")
    if any(name in templates for name in SYSTEM_PROMPTS):
        private_files = (AGENT_FILE, SYSTEM_PROMPT_FILE, f"{PROMPTS_DIRECTORY}/{SYSTEM_PROMPT}.jinja")
        lines = ["# These files can contain a system prompt.", *private_files]
        (directory / ".gitignore").write_text("\n".join(lines) + "\n")
