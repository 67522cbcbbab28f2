"""Renders a model's chat template, amended so that it keeps the system message and opens no thinking block."""

import dataclasses
import datetime
import re
from collections.abc import Iterator
from typing import Any

from tact_jax.errors import UserError
from tact_jax.language_model import Message

_PROBE_SYSTEM_TEXT, _PROBE_USER_TEXT = "Be brief.", "Hello there."
PROBE_MESSAGES: list[Message] = [
    {"role": "system", "content": _PROBE_SYSTEM_TEXT},
    {"role": "user", "content": _PROBE_USER_TEXT},
]
# The date for `strftime_now`. Llama 3's template uses the same one when that function is undefined.
DEFAULT_DATE = datetime.date(2024, 7, 26)
_EARLIEST_RUN_DATE = datetime.date(2026, 1, 1)
_MERGE_SYSTEM_MESSAGE = (
    "{% if messages | length > 1 and messages[0]['role'] == 'system' and messages[1]['role'] == 'user' %}"
    "{% set messages = [{'role': 'user', 'content': messages[0]['content'] ~ '\\n\\n' ~ messages[1]['content']}]"
    " + messages[2:] %}{% endif %}{{ '' }}"
)
# Shadows the `strftime_now` of transformers, which reads the clock. It is a macro because callables cannot be passed.
_FIXED_STRFTIME = (
    "{% macro strftime_now(format) %}{% set result = namespace(text=format) %}"
    "{% for code, value in strftime_values.items() %}{% set result.text = result.text.replace(code, value) %}"
    "{% endfor %}{{ result.text }}{% endmacro %}{{ '' }}"
)
_STRFTIME_CODE = re.compile(r"%-?[A-Za-z]")
_OPEN_THINKING_TAG = re.compile(r"([<\[])([\w:]*(?:think|thought|reason)\w*[>\]])(\s*)$", re.IGNORECASE)
_OPEN_THINKING_TOKEN = re.compile(r"<\|(?![^>]*end)[^>]*(think|thought|reason)[^>]*>\s*$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """A Jinja chat template whose output does not depend on the current date."""

    tokenizer: Any  # The transformers tokenizer, which supplies the Jinja environment and the special tokens.
    source: str
    date: datetime.date = DEFAULT_DATE

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> ChatTemplate:
        """Returns the tokenizer's template, amended if necessary. Raises UserError if it is unusable."""
        template = cls(tokenizer, tokenizer.get_chat_template())
        if not template._supports_system_message():
            template = cls(tokenizer, _MERGE_SYSTEM_MESSAGE + template.source)
        rendered = template.render(PROBE_MESSAGES)
        if _PROBE_SYSTEM_TEXT not in rendered or _PROBE_USER_TEXT not in rendered:
            raise UserError(f"The chat template of {tokenizer.name_or_path} drops a message's text: {rendered!r:.300}")
        if tag := _OPEN_THINKING_TAG.search(rendered):
            bracket, name, whitespace = tag.groups()
            closing = "\n\n".removeprefix(whitespace) + f"{bracket}/{name}\n\n"
            # Jinja drops the final line break of a template.
            source = template.source.removesuffix("\n")
            return cls(tokenizer, source + "{% if add_generation_prompt %}{{ " + repr(closing) + " }}{% endif %}")
        if token := _OPEN_THINKING_TOKEN.search(rendered):
            raise UserError(
                f"The chat template of {tokenizer.name_or_path} opens a thinking block with {token[0].strip()} even "
                "when enable_thinking is false. Use a model or a template that can answer without thinking."
            )
        return template

    @property
    def is_amended(self) -> bool:
        """Whether `source` differs from the tokenizer's template."""
        return bool(self.source != self.tokenizer.get_chat_template())

    def render(self, messages: list[Message]) -> str:
        """Returns the prompt for the assistant's next message. Raises UserError if the template fails."""
        source = self.source
        codes = []
        if "strftime_now" in source:
            codes = _STRFTIME_CODE.findall(source)
            source = _FIXED_STRFTIME + source
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                chat_template=source,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
                strftime_values={code: self.date.strftime(code) for code in codes},
            )
        except Exception as error:  # A template can raise any exception.
            raise UserError(f"The chat template of {self.tokenizer.name_or_path} refuses a prompt: {error}") from error
        return text

    def iter_version_1_templates(self) -> Iterator[ChatTemplate]:
        """Yields the templates that a run of format version 1 may have used: unamended, with each possible date."""
        source = self.tokenizer.get_chat_template()
        today = datetime.date.today()
        day_count = (today - _EARLIEST_RUN_DATE).days if "strftime_now" in source else 0
        for days_ago in range(-1, max(day_count, 0)):  # The run's time zone may be a day ahead.
            template = ChatTemplate(self.tokenizer, source, today - datetime.timedelta(days_ago))
            if template._can_render():
                yield template

    def _can_render(self) -> bool:
        try:
            self.render(PROBE_MESSAGES)
        except UserError:
            return False
        return True

    def _supports_system_message(self) -> bool:
        return self._can_render() and _PROBE_SYSTEM_TEXT in self.render(PROBE_MESSAGES)
