"""Environments: how a model's text becomes an action, what the other seat sees of it, and when a dialogue ends."""

import dataclasses
import itertools
import re
from typing import Self

from pydantic import PositiveInt

from tact_jax.dialogue import behaviour
from tact_jax.dialogue.actions import ACTION_TYPES, Action, InvalidAction, make_action_format, parse_action
from tact_jax.dialogue.escaping import escape_line, format_json
from tact_jax.dialogue.scenario import A, B, Scenario
from tact_jax.errors import UserError
from tact_jax.language_model import Message, OutputFormat
from tact_jax.utils.validation import validate_fields

REFERENCE_TAG = "teacher_only_reference"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rules:
    """The environment of SOTOPIA 0.1.5, with round-robin turns. Other environments are subclasses."""

    max_turns: PositiveInt = 20
    max_stale_turns: PositiveInt = 2
    action_types: tuple[str, ...] = ACTION_TYPES  # Prompts list them in this order.
    partner_action_types: tuple[str, ...] | None = None  # Those of seat B. None: `action_types`.

    def __post_init__(self) -> None:
        validate_fields(self)
        for field in ("action_types", "partner_action_types"):
            if (action_types := getattr(self, field)) is None:
                continue
            if not action_types or not set(action_types) <= set(ACTION_TYPES):
                raise UserError(f"Rules.{field} must list some of {ACTION_TYPES}, not {action_types!r}.")
            object.__setattr__(self, field, tuple(dict.fromkeys(action_types)))

    def for_seat(self, seat: int) -> Self:
        """Returns the rules whose `action_types`, `output_format` and `read` apply to the turns of `seat`."""
        if seat == A or self.partner_action_types is None:
            return self
        return dataclasses.replace(self, action_types=self.partner_action_types)

    def output_format(self) -> OutputFormat | None:
        """Returns the constraint for constrained sampling, or None if any text is allowed."""
        return make_action_format(self.action_types)

    def read(self, text: str, ended: bool) -> Action:
        """Parses a model's text, or raises InvalidAction. `ended` is false if the text reached the token limit."""
        if not ended:
            raise InvalidAction("the text reached the token limit")
        return parse_action(text, self.action_types)

    def read_turn(self, dialogue: Dialogue, text: str, ended: bool = True) -> Action:
        """`read` for the next turn of `dialogue`. A specialist's proposal is parsed by `read` itself."""
        return self.read(text, ended)

    def get_first_seat(self, scenario: Scenario) -> int:
        return scenario.first_seat

    def format_reference(self, reference: Action, escape: bool) -> str:
        """Returns the text that the teacher sees between the reference tags. It must not contain the closing tag."""
        content = {REFERENCE_TAG: {"reference_action": reference.as_dict(), "status": "unexecuted_alternative"}}
        # The escape leaves the JSON value unchanged.
        return format_json(content, escape, sort_keys=True).replace(f"{REFERENCE_TAG}>", f"{REFERENCE_TAG}\\u003e")

    def describe(self, name: str, action: Action) -> str:
        """Returns the line of the history that both seats and the judge see."""
        match action.action_type:
            case "none":
                return ""
            case "leave":
                return f"{name} left the conversation"
            case "speak":
                return f'{name} said: "{action.argument}"'
            case action_type:
                return f"{name} [{action_type}] {action.argument}"

    def chat_history(self, dialogue: Dialogue, seat: int) -> list[Message]:
        """Returns the messages that follow the templates' messages. Empty if the templates contain the history."""
        return []

    def end_reasons(self, dialogue: Dialogue) -> list[str]:
        """Returns the reasons why `dialogue` has ended. Empty while it continues."""
        # SOTOPIA logs both seats at every step, and the inactive seat's forced `none` counts as stale.
        # Hence one `none` by B ends a dialogue, and one by A does not.
        is_idle = [
            seat != dialogue.get_seat(turn) or action.action_type == "none"
            for turn, action in enumerate(dialogue.actions)
            for seat in (A, B)
        ]
        stale_count = len(list(itertools.takewhile(bool, reversed(is_idle))))
        conditions = {
            "max_turns": dialogue.turn >= self.max_turns,
            "leave": any(action.action_type == "leave" for action in dialogue.actions),
            "stale": stale_count > self.max_stale_turns,
        }
        return [reason for reason, is_met in conditions.items() if is_met]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AgentSenseRules(Rules):
    """The environment of AgentSense: plain messages. A message that reaches the token limit is kept."""

    action_types: tuple[str, ...] = ("speak",)
    leave_marker: str = "[LEAVE]"

    def output_format(self) -> None:
        return None

    def read(self, text: str, ended: bool) -> Action:
        return Action("speak", text)

    def describe(self, name: str, action: Action) -> str:
        text = action.argument.replace(self.leave_marker, "").strip()
        return f"{name}: {text.removeprefix(f'{name}:').lstrip()}"

    def chat_history(self, dialogue: Dialogue, seat: int) -> list[Message]:
        # AgentSense shows the speakers only the first line of each message.
        return [
            {
                "role": "assistant" if dialogue.get_seat(turn) == seat else "user",
                "content": dialogue.escape_line(turn, line.partition("\n")[0]),
            }
            for turn, line in enumerate(dialogue.raw_lines)
        ]

    def end_reasons(self, dialogue: Dialogue) -> list[str]:
        conditions = {
            "max_turns": dialogue.turn >= self.max_turns,
            "leave": any(self.leave_marker in action.argument for action in dialogue.actions),
        }
        return [reason for reason, is_met in conditions.items() if is_met]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatRules(Rules):
    """A chat between an agent (A) and a customer (B), in plain messages. Use it with `Templates.for_chat`.

    B speaks first by default, and ends the chat with `end_marker`. A's messages are kept exactly as generated.
    """

    action_types: tuple[str, ...] = ("speak", "leave")
    end_marker: str = "[END]"  # Matched in any letter case.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.partner_action_types is not None:
            raise UserError("ChatRules.partner_action_types has no effect, since a chat has plain messages. Remove it.")
        if not isinstance(self.end_marker, str) or not self.end_marker.strip():
            raise UserError(f"ChatRules.end_marker must be a string that is not blank, not {self.end_marker!r}.")

    def output_format(self) -> None:
        return None

    def read(self, text: str, ended: bool) -> Action:
        if not ended or not text.strip():
            raise InvalidAction("the text is empty or reached the token limit")
        return Action("speak", text.strip())

    def read_turn(self, dialogue: Dialogue, text: str, ended: bool = True) -> Action:
        """Accepts any text, as a chat server does, including text that reached the token limit."""
        if dialogue.active_seat == A:
            return Action("speak", text)
        marker = re.compile(re.escape(self.end_marker), re.IGNORECASE)
        has_marker = bool(marker.search(text))
        while marker.search(text):  # Removing a marker can join the halves of another.
            text = marker.sub("", text)
        # The first message cannot end the chat: A would have no turn to train on or to rate.
        return Action("leave" if has_marker and dialogue.turn > 0 else "speak", text.strip())

    def get_first_seat(self, scenario: Scenario) -> int:
        return scenario.first_seat if scenario.first_speaker else B

    def format_reference(self, reference: Action, escape: bool) -> str:
        text = reference.argument.replace(f"{REFERENCE_TAG}>", f"{REFERENCE_TAG}&gt;")
        return f"A better reply, not yet sent:\n{text}"

    def describe(self, name: str, action: Action) -> str:
        if action.action_type != "leave":
            return f"{name}: {action.argument.strip()}"
        return f"{name}: {action.argument} (leaves the chat)" if action.argument else super().describe(name, action)

    def chat_history(self, dialogue: Dialogue, seat: int) -> list[Message]:
        return [
            {"role": "assistant" if dialogue.get_seat(turn) == seat else "user", "content": action.argument}
            for turn, action in enumerate(dialogue.actions)
        ]


@dataclasses.dataclass(frozen=True)
class Dialogue:
    """A scenario and the actions played so far. It is immutable, so branches can share a history."""

    scenario: Scenario
    rules: Rules = Rules()
    actions: tuple[Action, ...] = ()
    escape_history: bool = True

    @classmethod
    def start(cls, scenario: Scenario, rules: Rules = Rules()) -> Self:
        """Returns the dialogue before the first model call. Its scenario has the first seat that `rules` chooses."""
        dialogue = cls(dataclasses.replace(scenario, first_seat=rules.get_first_seat(scenario)), rules)
        opening = dialogue.scripted_action
        return dialogue.with_action(opening) if opening else dialogue

    @property
    def scripted_action(self) -> Action | None:
        """The scenario's opening message, if the next turn is B's first."""
        if not (self.scenario.opening_message and self.active_seat == B and self.turn < 2):
            return None
        if isinstance(self.rules, ChatRules):
            return self.rules.read_turn(self, self.scenario.opening_message)
        return Action("speak", self.scenario.opening_message)

    @property
    def turn(self) -> int:
        """The index of the next turn."""
        return len(self.actions)

    def get_seat(self, turn: int) -> int:
        return (self.scenario.first_seat + turn) % 2

    @property
    def active_seat(self) -> int:
        return self.get_seat(self.turn)

    def is_repeat(self, action: Action) -> bool:
        """Returns whether `action` would repeat an earlier turn of either seat."""
        return behaviour.is_repeat(action.argument, (earlier.argument for earlier in self.actions))

    def with_action(self, action: Action) -> Self:
        """Returns a copy in which the active seat has played `action`."""
        return dataclasses.replace(self, actions=(*self.actions, action))

    def truncate_to(self, turn: int) -> Self:
        """Returns a copy with only the actions before `turn`."""
        return dataclasses.replace(self, actions=self.actions[:turn])

    @property
    def end_reasons(self) -> list[str]:
        return self.rules.end_reasons(self)

    @property
    def lines(self) -> list[str]:
        """One line for each turn, as the models read it. A `none` is an empty line."""
        return [self.escape_line(turn, line) for turn, line in enumerate(self.raw_lines)]

    def escape_line(self, turn: int, line: str) -> str:
        """Escapes `line`, the description of `turn`, so that it cannot be read as several turns."""
        if not self.escape_history:
            return line
        seat = self.get_seat(turn)
        return escape_line(line, self.scenario.roles[seat].name, self.scenario.roles[1 - seat].name)

    @property
    def raw_lines(self) -> list[str]:
        """`Rules.describe` of each turn, unescaped: an entry may contain line breaks."""
        names = [role.name for role in self.scenario.roles]
        return [self.rules.describe(names[self.get_seat(turn)], action) for turn, action in enumerate(self.actions)]
