"""A trained agent for use in programs. It takes seat A, and the caller supplies the turns of seat B."""

import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Self

from tact_jax.data.records import Record
from tact_jax.data.table import parse_table
from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.context import ActionSample, Policy, RolloutContext
from tact_jax.dialogue.environment import ChatRules, Dialogue
from tact_jax.dialogue.prompts import Prompts
from tact_jax.dialogue.scenario import A, B, Scenario
from tact_jax.errors import UserError
from tact_jax.inference.agent_config import AgentConfig
from tact_jax.inference.model_pool import ModelPool
from tact_jax.inference.model_spec import find_model
from tact_jax.inference.request_executor import RequestExecutor
from tact_jax.language_model import (
    ContextLengthError,
    EndpointUnavailableError,
    LanguageModel,
    Message,
    Prompt,
    RequestOrigin,
)
from tact_jax.utils import event_loop
from tact_jax.utils.seeds import derive_seed

_ROLES = ("system", "user", "assistant")


class Agent:
    """Holds a loaded model and no dialogue state, so one agent can serve many dialogues from one thread."""

    def __init__(self, config: AgentConfig) -> None:
        self.config = config
        self._prompts = Prompts(config.templates)
        self._spec = find_model(config.agent, config.step, config.base)
        self._pool = ModelPool(config.hardware)
        self._pool.acquire_model(self._spec, RequestExecutor())  # Loads the weights now instead of in the first turn.

    @classmethod
    def load(cls, name: str, **settings: Any) -> Self:
        """Loads a run, an export, an adapter or a model. `settings` are fields of AgentConfig."""
        return cls(AgentConfig.for_agent(name, **settings))

    def start(self, scenario: Scenario | Mapping[str, str], max_turns: int = 20) -> Dialogue:
        """Returns a new dialogue. `scenario` may be one row of a scenario table, as a dict."""
        if not isinstance(scenario, Scenario):
            scenarios = parse_table([Record("The scenario", dict(scenario))])
            if not scenarios:
                raise UserError("The scenario is empty. It needs scenario, goal_a and goal_b.")
            scenario = scenarios[0]
        return Dialogue.start(scenario, dataclasses.replace(self.config.rules, max_turns=max_turns))

    def act(self, dialogue: Dialogue, seed: int = 0) -> Dialogue:
        """Returns the dialogue with the agent's next action. A malformed action is repaired, or becomes `none`."""
        _require_turn(dialogue, A)

        def sample_turn(model: LanguageModel) -> Awaitable[ActionSample]:
            policy = Policy("agent", model, self.config.constrain_json, self.config.instruction)
            context = RolloutContext(
                seats=(policy, policy),
                prompts=self._prompts,
                rules=dialogue.rules,
                sampling=self.config.sampling,
                seed=seed,
                recover=True,
            )
            origin = context.make_origin("act", dialogue.turn)
            return context.sample_turn(dialogue, origin, context.get_seed(dialogue.turn, "act"))

        action = self._call_model(sample_turn).action
        if action is None:
            raise UserError("The dialogue exceeds the model's context length. Start a new dialogue.")
        return dialogue.with_action(action)

    def hear(self, dialogue: Dialogue, reply: str | Action) -> Dialogue:
        """Returns the dialogue with B's next action. A string is a `speak` action, or a chat message."""
        _require_turn(dialogue, B)
        if isinstance(reply, str) and isinstance(dialogue.rules, ChatRules):
            return dialogue.with_action(dialogue.rules.read_turn(dialogue, reply))
        action = Action("speak", reply) if isinstance(reply, str) else reply
        action_types = dialogue.rules.for_seat(B).action_types
        if action.action_type not in action_types:
            raise UserError(f"The action type must be one of {', '.join(action_types)}, not {action.action_type!r}.")
        return dialogue.with_action(action)

    def generate_reply(self, messages: Sequence[Mapping[str, Any]], seed: int = 0) -> str:
        """Returns the assistant's next message for OpenAI-style `messages`, cut off at `Sampling.max_tokens`.

        The agent's system prompt is prepended unless `messages` starts with a system message. The same messages and
        `seed` give the same reply from a local model. Raises UserError if they exceed the context length.
        """
        prompt = Prompt(self._add_system_prompt(_validate_messages(messages)))
        output_format = self.config.rules.output_format() if self.config.constrain_json else None
        turn_seed = derive_seed(seed, len(prompt.messages))
        origin = RequestOrigin("act")
        try:
            completion = self._call_model(
                lambda model: model.sample(prompt, self.config.sampling, turn_seed, output_format, origin)
            )
        except ContextLengthError as error:
            raise UserError(f"The messages exceed the model's context length: {error}") from None
        return completion.text

    @property
    def requires_scenario(self) -> bool:
        """False for a chat agent with a literal system prompt, whose messages do not depend on a scenario."""
        return not self.config.is_chat or self._prompts.get_literal_system_prompt() is None

    def _add_system_prompt(self, messages: list[Message]) -> list[Message]:
        system_text = self._prompts.get_literal_system_prompt()
        if messages[0]["role"] == "system":
            system_text = messages[0]["content"]
            messages = messages[1:]
        elif system_text is None and self.config.templates.system_prompt is not None:
            raise UserError("The agent's system prompt is a template. Render it, and pass it as the first message.")
        if self.config.instruction:
            instruction = self._prompts.templates.render_template(self.config.instruction, {})
            system_text = f"{system_text}\n\n{instruction}" if system_text else instruction
        return messages if system_text is None else [{"role": "system", "content": system_text}, *messages]

    def _call_model[T](self, call: Callable[[LanguageModel], Awaitable[T]]) -> T:
        with RequestExecutor() as executor:
            model = self._pool.acquire_model(self._spec, executor)
            try:
                return event_loop.run(call(model), self._pool.get_backends(executor))
            except EndpointUnavailableError as error:
                raise UserError(f"The request to the agent's endpoint failed: {error}") from None


def _validate_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise UserError('messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}].')
    validated: list[Message] = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise UserError(f"messages[{index}] must be a dict whose role is one of {', '.join(_ROLES)}.")
        content = message.get("content")
        if not isinstance(content, str):
            raise UserError(f"The content of messages[{index}] must be a string, not {type(content).__name__}.")
        validated.append({"role": message["role"], "content": content.encode(errors="replace").decode()})
    return validated


def _require_turn(dialogue: Dialogue, seat: int) -> None:
    if dialogue.end_reasons:
        raise UserError(f"The dialogue has ended ({', '.join(dialogue.end_reasons)}).")
    if dialogue.active_seat != seat:
        raise UserError(f"It is the turn of {dialogue.scenario.roles[dialogue.active_seat].name}.")
