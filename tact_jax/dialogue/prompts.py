"""The prompts of the two seats, the specialists, the goal scorer and the teacher. Each message has one template."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.environment import REFERENCE_TAG, ChatRules, Dialogue
from tact_jax.dialogue.scenario import A
from tact_jax.dialogue.templating import TemplateSet, get_literal_text
from tact_jax.language_model import Message, Prompt

AGENT_TEMPLATES = ("view", "act_system", "act_user")
# Instructions that some methods append to a system message.
CONCISE = "concise"
TEACHER_INSTRUCTION = "teacher_instruction"
# Optional, and each private to one seat.
SYSTEM_PROMPT = "system_prompt"
PARTNER_SYSTEM_PROMPT = "partner_system_prompt"
SYSTEM_PROMPTS = (SYSTEM_PROMPT, PARTNER_SYSTEM_PROMPT)  # Indexed by seat.
_CHAT_TEMPLATES = {
    "view": "chat_view",
    "act_system": "chat_system",
    "act_user": "chat_user",
    "expression_system": "chat_specialist_system",
    "strategy_system": "chat_specialist_system",
    "specialist_user": "chat_specialist_user",
}
_OPTIONAL_USES = (*SYSTEM_PROMPTS, "reference")
_PLACEHOLDER_ACTION = Action("speak", "...")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Templates:
    """Each field is a built-in template's name, a file's path or, if it has a line break, the source itself."""

    view: str = "view"
    act_system: str = "act_system"
    act_user: str = "act_user"
    expression_system: str = "expression_system"
    strategy_system: str = "strategy_system"
    specialist_user: str = "specialist_user"
    goal_system: str = "goal_system"
    goal_user: str = "goal_user"
    reference: str | None = None  # Appended to the teacher's last user message. None: the paper's tagged block.
    concise: str = CONCISE
    teacher_instruction: str = TEACHER_INSTRUCTION
    # The start of A's and of B's system message: a file's path, or text with a line break.
    # Only a `.jinja` file is a template.
    system_prompt: str | None = None
    partner_system_prompt: str | None = None

    def __post_init__(self) -> None:
        for use, name in vars(self).items():
            if isinstance(name, os.PathLike):
                object.__setattr__(self, use, os.fspath(name))

    @classmethod
    def for_chat(cls, **changes: Any) -> Self:
        """Returns the templates for `ChatRules`, as `chat.gin` binds them."""
        return cls(**_CHAT_TEMPLATES | changes)

    @classmethod
    def from_sources(cls, sources: Mapping[str, str]) -> Self:
        """Restores the templates from the sources that a run or an export stores."""
        uses = {field.name for field in dataclasses.fields(cls)}
        return cls(**{use: make_inline_template(source) for use, source in sources.items() if use in uses})


def make_inline_template(source: str) -> str:
    """Returns `source` with a line break, so that it is not read as a name or a path."""
    return source if "\n" in source else f"{source}\n"


class Prompts:
    """Builds each prompt from one seat's view. No variable holds anything that is private to the other seat."""

    def __init__(
        self,
        templates: Templates = Templates(),
        extra_templates: Mapping[str, str] | None = None,
        escape_history: bool = True,
    ) -> None:
        """`extra_templates` holds the system messages of custom specialists, keyed by `NAME_system`."""
        names = {use: name for use, name in vars(templates).items() if name is not None or use not in _OPTIONAL_USES}
        self.templates = TemplateSet(names | dict(extra_templates or {}), escape_history, SYSTEM_PROMPTS)
        self._escape_history = escape_history

    def get_literal_system_prompt(self) -> str | None:
        """Returns A's system prompt, or None if there is none or it is a template."""
        return get_literal_text(self.templates.sources.get(SYSTEM_PROMPT, ""))

    def render_system_prompt(self, dialogue: Dialogue, seat: int) -> str:
        """Returns the system prompt that is private to `seat`, or an empty string."""
        return str(self._build_variables(dialogue, seat)[SYSTEM_PROMPT])

    def get_system_message(self, dialogue: Dialogue) -> str:
        """Returns A's whole system message, or an empty string."""
        messages = self._build_variables(dialogue, A)["messages"]
        return "".join(message["content"] for message in messages if message["role"] == "system")

    def build_action_prompt(self, dialogue: Dialogue, instruction: str | None = None) -> Prompt:
        """Returns the active seat's prompt. `instruction` names a template to append to its system message."""
        seat = dialogue.active_seat

        def render_messages(state: Dialogue) -> list[Message]:
            variables = self._build_variables(state, seat)
            messages: list[Message] = variables["messages"]
            if instruction is None:
                return messages
            system_texts = [message["content"] for message in messages if message["role"] == "system"]
            system_text = "\n\n".join([*system_texts, self.templates.render_template(instruction, variables)])
            return [{"role": "system", "content": system_text}, *messages[len(system_texts) :]]

        return _make_prompt(dialogue, render_messages)

    def build_proposal_prompt(self, specialist: str, dialogue: Dialogue, original: Action) -> Prompt:
        """Returns the prompt that asks `specialist` for an alternative to A's action `original`."""
        is_repeat = dialogue.is_repeat(original)

        def render_messages(state: Dialogue) -> list[Message]:
            variables = self._build_observer_variables(state)
            variables |= {"specialist": specialist, "action": original.as_dict(), "is_repeat": is_repeat}
            return self._render_messages(f"{specialist}_system", "specialist_user", variables)

        return _make_prompt(dialogue, render_messages)

    def build_goal_prompt(self, dialogue: Dialogue) -> Prompt:
        """Returns the prompt after which A's goal text is scored (Eq. 2)."""

        def render_messages(state: Dialogue) -> list[Message]:
            return self._render_messages("goal_system", "goal_user", self._build_observer_variables(state))

        return _make_prompt(dialogue, render_messages)

    def build_reference_prompt(self, dialogue: Dialogue, reference: Action, instruction: str | None = None) -> Prompt:
        """Returns the teacher's prompt: A's prompt, with `reference` appended to its last user message."""
        if "reference" in self.templates.sources:
            content = self._render_reference(dialogue, reference)
        else:
            text = dialogue.rules.format_reference(reference, self._escape_history)
            content = f"<{REFERENCE_TAG}>\n{text}\n</{REFERENCE_TAG}>"
        prompt = self.build_action_prompt(dialogue, instruction)
        messages = list(prompt.messages)
        if messages and messages[-1]["role"] == "user":  # A chat that A opens has no user message yet.
            content = f"{messages.pop()['content']}\n\n{content}"
        return Prompt([*messages, {"role": "user", "content": content}], prompt.render_next_prompt)

    def get_reference_marker(self, dialogue: Dialogue) -> str:
        """Returns a text that identifies a reference in a prompt: the tag, or the template's longest fixed part.

        Returns an empty string if another template contains that part too.
        """
        if "reference" not in self.templates.sources:
            return REFERENCE_TAG
        content = self._render_reference(dialogue, _PLACEHOLDER_ACTION)
        marker = max(content.split(_PLACEHOLDER_ACTION.argument), key=len)
        is_shared = any(marker in source for use, source in self.templates.sources.items() if use != "reference")
        return "" if is_shared else marker

    def build_sample_prompts(
        self, dialogue: Dialogue, specialists: Iterable[str], instruction: str | None = None
    ) -> list[Prompt]:
        """Returns one prompt of each kind, for both seats, so that a template error is raised before weights load."""
        states = {state.active_seat: state for state in (dialogue, dialogue.with_action(_PLACEHOLDER_ACTION))}
        return [
            *(self.build_action_prompt(state, instruction) for state in states.values()),
            self.build_goal_prompt(states[A]),
            self.build_reference_prompt(states[A], _PLACEHOLDER_ACTION),
            *(self.build_proposal_prompt(name, states[A], _PLACEHOLDER_ACTION) for name in specialists),
        ]

    def _render_reference(self, dialogue: Dialogue, reference: Action) -> str:
        variables = self._build_variables(dialogue, A) | {"reference": reference.as_dict()}
        return self.templates.render_template("reference", variables)

    def _build_variables(self, dialogue: Dialogue, seat: int) -> dict[str, Any]:
        dialogue = dataclasses.replace(dialogue, escape_history=self._escape_history)
        lines = dialogue.lines
        variables: dict[str, Any] = {
            **dialogue.scenario.metadata,  # Later entries replace a column of the same name.
            "metadata": dialogue.scenario.metadata,
            **vars(dialogue.scenario.roles[seat]),
            "partner": dialogue.scenario.roles[1 - seat].name,
            "seat": seat,
            "speaks_first": seat == dialogue.scenario.first_seat,
            "turn": dialogue.turn,
            "turns": lines,
            "history": "\n".join(filter(None, lines)),
            "action_types": list(dialogue.rules.for_seat(seat).action_types),
        }
        if isinstance(dialogue.rules, ChatRules) and seat != A:
            variables["end_marker"] = dialogue.rules.end_marker
        use = SYSTEM_PROMPTS[seat]
        system_prompt = self.templates.render_template(use, variables) if use in self.templates.sources else ""
        variables[SYSTEM_PROMPT] = system_prompt
        variables["view"] = self.templates.render_template("view", variables)
        template_messages = self._render_messages("act_system", "act_user", variables, system_prompt)
        variables["messages"] = template_messages + dialogue.rules.chat_history(dialogue, seat)
        return variables

    def _build_observer_variables(self, dialogue: Dialogue) -> dict[str, Any]:
        """A's variables for the specialists and the goal scorer, whose `view` starts with A's system prompt."""
        variables = self._build_variables(dialogue, A)
        if system_prompt := variables[SYSTEM_PROMPT]:
            variables["view"] = f"Instructions for {variables['name']}:\n{system_prompt}\n\n{variables['view']}"
        return variables

    def _render_messages(
        self, system_use: str, user_use: str, variables: Mapping[str, Any], system_prompt: str = ""
    ) -> list[Message]:
        """A message that renders to an empty string is omitted."""
        system_texts = [system_prompt, self.templates.render_template(system_use, variables)]
        contents = {
            "system": "\n\n".join(filter(None, system_texts)),
            "user": self.templates.render_template(user_use, variables),
        }
        return [{"role": role, "content": content} for role, content in contents.items() if content]


def _make_prompt(dialogue: Dialogue, render_messages: Callable[[Dialogue], list[Message]]) -> Prompt:
    """The prefix cache finds the end of the history by rendering the same prompt one exchange later."""

    def render_next_prompt() -> list[Message]:
        return render_messages(dialogue.with_action(_PLACEHOLDER_ACTION).with_action(_PLACEHOLDER_ACTION))

    return Prompt(render_messages(dialogue), render_next_prompt)
