"""The README.md of an export. A model card may be published, so it holds no local path and no prompt."""

from tact_jax.dialogue.prompts import SYSTEM_PROMPT
from tact_jax.dialogue.templating import get_literal_text
from tact_jax.model.checkpoint import Checkpoint
from tact_jax.runs.export_prompts import PROMPTS_DIRECTORY, SYSTEM_PROMPT_FILE
from tact_jax.runs.identity import is_chat_agent
from tact_jax.runs.merge import MergeNorms
from tact_jax.runs.schema import ExportRecord

_ACTION_LIMITATIONS = (
    "It was trained against a simulated partner to pursue a private goal in few words. That is not the same as "
    "behaving well: it may pressure its partner or promise what it will not do."
)
_CHAT_LIMITATIONS = (
    "It was trained against a simulated customer to resolve requests in few words, with no tools. It may omit or "
    "invent details, or disclose its system prompt, and it behaves differently under another system prompt."
)
_CHAT_EXAMPLE = """\
```python
from pathlib import Path

from {library} import {model_class}
from transformers import AutoTokenizer, GenerationConfig

directory = Path("DIRECTORY")
model = {model_class}.from_pretrained(directory, dtype="float32")
model.generation_config = GenerationConfig.from_pretrained(directory)
tokenizer = AutoTokenizer.from_pretrained(directory)
messages = [
    {{"role": "system", "content": {system_message}}},
    {{"role": "user", "content": "Hello, I need help."}},
]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```"""


def render_model_card(base: Checkpoint, record: ExportRecord, merge_dtype: str | None, norms: MergeNorms) -> str:
    """Returns Markdown with the hub's YAML header. `merge_dtype` is None for an adapter."""
    name = base.name if base.hub_commit else base.short_name
    library = "transformers" if merge_dtype else "peft"
    header = f"base_model: {name}\n" if base.hub_commit else ""
    header += f"library_name: {library}\n"
    is_chat = is_chat_agent(record)
    if is_chat:
        header += "pipeline_tag: text-generation\ntags:\n- conversational\n"
    paragraphs = [
        f"---\n{header}---",
        "# A TACT chat agent" if is_chat else "# A TACT agent",
        f"`{name}` after {record['step']} updates of TACT (arXiv 2609.35749), trained with tact_jax.",
        _describe_loading(merge_dtype, norms),
        _describe_chat_prompting(record, library) if is_chat else _describe_action_prompting(record),
        _CHAT_LIMITATIONS if is_chat else _ACTION_LIMITATIONS,
    ]
    return "\n\n".join(paragraphs) + "\n"


def _describe_loading(merge_dtype: str | None, norms: MergeNorms) -> str:
    if merge_dtype:
        return f"The weights are merged in {merge_dtype}. {norms.describe_rounding()}"
    return (
        "Load it with `AutoPeftModelForCausalLM`. PEFT does not read this directory's `generation_config.json`, "
        "which lists the tokens that end a turn: set `model.generation_config` to "
        "`GenerationConfig.from_pretrained(DIRECTORY)`."
    )


def _describe_action_prompting(record: ExportRecord) -> str:
    description = (
        f"Prompt it with the Jinja templates in `{PROMPTS_DIRECTORY}/`, with thinking off. It answers with one JSON "
        "object, with the strings `action_type` and `argument`."
    )
    if record["settings"]["constrain_json"]:
        description += " It was trained under a JSON grammar, and needs one."
    if SYSTEM_PROMPT in record["templates"]:
        description += f" Start the system message with {_describe_system_prompt(record)}"
    return description


def _describe_chat_prompting(record: ExportRecord, library: str) -> str:
    is_literal = get_literal_text(record["templates"].get(SYSTEM_PROMPT, "")) is not None
    example = _CHAT_EXAMPLE.format(
        library=library,
        model_class="AutoPeftModelForCausalLM" if library == "peft" else "AutoModelForCausalLM",
        system_message=f'(directory / "{SYSTEM_PROMPT_FILE}").read_text("utf-8")' if is_literal else '"SYSTEM MESSAGE"',
    )
    return (
        "It replies in plain text. Send a `system` message, and then the conversation as `user` and `assistant` "
        f"messages. The system message is {_describe_system_prompt(record)}\n\n{example}"
    )


def _describe_system_prompt(record: ExportRecord) -> str:
    source = record["templates"].get(SYSTEM_PROMPT)
    if source is None:
        return f"the Jinja template `{PROMPTS_DIRECTORY}/act_system.jinja`, rendered for the conversation's scenario."
    if get_literal_text(source) is None:
        location = f"the Jinja template `{PROMPTS_DIRECTORY}/{SYSTEM_PROMPT}.jinja`, rendered for the conversation"
    else:
        location = f"the text of `{SYSTEM_PROMPT_FILE}`"
    return f"{location}. `.gitignore` excludes that file from uploads."
