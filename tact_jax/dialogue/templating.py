"""Named Jinja templates. Scenario and dialogue text is always a variable's value, never template source."""

import functools
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jinja2
import jinja2.sandbox

from tact_jax.dialogue import official
from tact_jax.dialogue.escaping import escape_line_breaks, format_json
from tact_jax.errors import UserError
from tact_jax.utils.hashing import hash_json
from tact_jax.utils.text_files import read_text

BUILTIN_TEMPLATES = {path.stem: path for path in (Path(__file__).parent / "templates").iterdir()}
# The stored source of a system prompt starts with one of these, so that its kind does not depend on its text.
_LITERAL_PREFIX = "{# literal text #}\n"
_TEMPLATE_PREFIX = "{# template #}"


class TemplateSet:
    """Compiled templates, keyed by their use (such as `act_system`). `sources` holds their text."""

    def __init__(
        self, names: Mapping[str, str], escape_history: bool = True, literal_uses: Collection[str] = ()
    ) -> None:
        """`names` maps each use to a built-in name, a file's path or, if it has a line break, the source itself.

        The text for one of `literal_uses` is never evaluated, unless it comes from a `.jinja` file.
        """
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined, trim_blocks=True)
        jinja.filters["json"] = functools.partial(format_json, escape=escape_history)
        jinja.filters["one_line"] = escape_line_breaks
        self.sources = {
            use: _read_system_prompt(use, name) if use in literal_uses else _read_source(use, name)
            for use, name in names.items()
        }
        self._names = {use: use if "\n" in name else name for use, name in names.items()}
        self._templates: dict[str, jinja2.Template] = {}
        for use, source in self.sources.items():
            if get_literal_text(source) is not None:
                continue
            try:
                self._templates[use] = jinja.from_string(source)
            except jinja2.TemplateSyntaxError as error:
                raise UserError(f"Template {self._names[use]}, line {error.lineno}: {error.message}") from None
            except RecursionError, SyntaxError:  # Limits of Jinja's parser and of Python's compiler.
                raise UserError(f"Template {self._names[use]} is nested too deeply to compile.") from None

    def render_template(self, use: str, variables: Mapping[str, Any]) -> str:
        """Returns the stripped text. Any error in the template becomes a UserError with its name and line."""
        if (literal_text := get_literal_text(self.sources[use])) is not None:
            return literal_text
        try:
            return self._templates[use].render(variables).strip()
        except jinja2.UndefinedError as error:
            location = self._format_location(use, error)
            raise UserError(f"{location}: {error}. It can use {', '.join(variables)}.") from None
        except Exception as error:  # A template's expressions can raise any exception.
            raise UserError(f"{self._format_location(use, error)}: {type(error).__name__}: {error}") from None

    def _format_location(self, use: str, error: Exception) -> str:
        """Jinja adds a traceback frame with the line number in the template."""
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<template>"]
        return f"Template {self._names[use]}" + (f", line {lines[-1]}" if lines else "")

    def get_identity(self, *uses: str) -> dict[str, str]:
        """Returns the name and the hash of the prompt set that the templates for `uses` form."""
        texts = {use: self.sources[use].strip() for use in uses}
        digest = hash_json(texts)[:16]
        builtin_texts = {path.read_text(encoding="utf-8").strip() for path in BUILTIN_TEMPLATES.values()}
        external_texts = [text for text in texts.values() if text not in builtin_texts]
        if not external_texts:
            name = "tact"
        elif all(map(official.is_official, external_texts)):
            name = official.PROMPT_SET_NAME
        else:
            name = f"custom-{digest[:8]}"
        return {"name": name, "hash": digest}


def get_literal_text(source: str) -> str | None:
    """Returns the message for the stored source of a literal system prompt, or None for a template's source."""
    return source.removeprefix(_LITERAL_PREFIX).strip() if source.startswith(_LITERAL_PREFIX) else None


def _read_system_prompt(use: str, name: str) -> str:
    if not isinstance(name, str):
        raise UserError(f"Templates.{use} must be a path or text in quotes, not {name!r}.")
    if "\n" in name and name.startswith((_LITERAL_PREFIX, _TEMPLATE_PREFIX)):  # Restored from a run or an export.
        return name
    try:
        text = name if "\n" in name else read_text(Path(name).expanduser())
    except UserError as error:
        raise UserError(f"Cannot read the {use}: {error} To pass its text instead, add a line break.") from None
    if not text.strip():
        raise UserError(f"The {use} {name!r} is empty.")
    is_template = "\n" not in name and name.lower().endswith(".jinja")
    return f"{_TEMPLATE_PREFIX if is_template else _LITERAL_PREFIX}{text.rstrip()}\n"


def _read_source(use: str, name: str) -> str:
    if not isinstance(name, str):
        raise UserError(f"The template {use} must be a name or a path in quotes, not {name!r}.")
    if "\n" in name:
        return name
    if name in official.TEMPLATES:
        return official.get_template(name)
    try:
        return read_text(BUILTIN_TEMPLATES.get(name, Path(name).expanduser()))
    except UserError as error:
        raise UserError(f"The template {use} = {name!r} is not a shipped name or a readable file: {error}") from None
