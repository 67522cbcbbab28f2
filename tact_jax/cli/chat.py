"""Talk to an agent in the terminal, as seat B."""

import argparse
import random
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tact_jax.cli import arguments
from tact_jax.cli.data import add_column_argument
from tact_jax.cli.evaluate import add_system_prompt_argument, read_agent_options
from tact_jax.errors import UserError
from tact_jax.utils.escaping import escape_control_characters

if TYPE_CHECKING:
    from tact_jax.dialogue.actions import Action
    from tact_jax.dialogue.environment import Dialogue
    from tact_jax.dialogue.scenario import Role, Scenario
    from tact_jax.inference.agent import Agent
    from tact_jax.language_model import Message

EXAMPLE = "tact chat runs/quickstart"
_ACTION_TYPES = {"/leave": "leave", "/pass": "none", "/do": "action", "/gesture": "non-verbal communication"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_agent_arguments(parser)
    add_system_prompt_argument(parser)
    scenarios_help = "default: none for a chat agent with a literal system prompt, else builtin_heldout"
    parser.add_argument("--scenarios", metavar="FILE_DIR_OR_NAME", help=scenarios_help)
    add_column_argument(parser)
    parser.add_argument("--id", help="of the scenario to play; default: the first")
    parser.add_argument(
        "--max_turns", type=int, default=20, metavar="N", help="of both seats, in a scenario; default: %(default)s"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="default: random")


def run(options: argparse.Namespace) -> int:
    from tact_jax.inference.agent import Agent

    config = read_agent_options(options)
    scenario = _find_scenario(options.scenarios or "builtin_heldout", options.id, config.columns)
    agent = Agent(config.for_benchmark(scenario.benchmark))
    seed = random.randrange(2**31) if options.seed is None else options.seed
    try:
        if options.scenarios or options.id or agent.requires_scenario:
            _play_scenario(agent, agent.start(scenario, options.max_turns), seed)
        else:
            _run_chat(agent, seed)
    except EOFError:
        print()
    return 0


def _find_scenario(source: str, scenario_id: str | None, columns: Mapping[str, str]) -> Scenario:
    from tact_jax.data.sources import load_scenarios

    scenarios = {scenario.id: scenario for scenario in load_scenarios(source, columns)}
    if scenario_id and scenario_id not in scenarios:
        raise UserError(f"{source} has no id {scenario_id!r}. Its first ids are {', '.join(list(scenarios)[:5])}.")
    return scenarios[scenario_id or next(iter(scenarios))]


def _run_chat(agent: Agent, seed: int) -> None:
    print("This is a chat agent, with its system prompt. Type a message, or /leave.\n")
    messages: list[Message] = []
    while isinstance(text := _read_action("You", ("leave",)), str):
        messages.append({"role": "user", "content": text})
        reply = agent.generate_reply(messages, seed)
        messages.append({"role": "assistant", "content": reply})
        _print_lines(f"Agent: {reply}")


def _play_scenario(agent: Agent, dialogue: Dialogue, seed: int) -> None:
    from tact_jax.dialogue.scenario import A, B

    def print_last_turn(dialogue: Dialogue) -> None:
        name = dialogue.scenario.roles[1 - dialogue.active_seat].name
        if agent.config.is_chat:  # A message may have several lines.
            _print_lines(dialogue.raw_lines[-1])
        else:
            print(escape_control_characters(dialogue.lines[-1] or f"{name} passes."), flush=True)

    _, user_role = dialogue.scenario.roles
    action_types = dialogue.rules.for_seat(B).action_types
    _print_role(user_role)
    print(f"Type what you say. The available commands are: {_format_commands(action_types)}.\n")
    if dialogue.actions:  # The opening message.
        print_last_turn(dialogue)
    while not dialogue.end_reasons:
        if dialogue.active_seat == A:
            dialogue = agent.act(dialogue, seed)
            print_last_turn(dialogue)
        else:
            dialogue = agent.hear(dialogue, _read_action(user_role.name, action_types))
    print(f"The dialogue has ended: {', '.join(dialogue.end_reasons)}.")


def _print_role(role: Role) -> None:
    secret = role.secret and f"Your secret: {role.secret}"
    for text in (role.situation, f"You are {role.name}. {role.background}", secret, f"Your goal: {role.goal}"):
        _print_lines(text)


def _print_lines(text: str) -> None:
    for line in text.splitlines():
        print(escape_control_characters(line), flush=True)


def _format_commands(action_types: tuple[str, ...]) -> str:
    commands = [command for command, action_type in _ACTION_TYPES.items() if action_type in action_types]
    return ", ".join(f"{command} TEXT" if command in ("/do", "/gesture") else command for command in commands) or "none"


def _read_action(name: str, action_types: tuple[str, ...]) -> Action | str:
    """Prompts until the user types speech or a valid command. Raises EOFError at the end of the input."""
    from tact_jax.dialogue.actions import Action

    while True:
        # An undecodable byte arrives as a surrogate, which a tokenizer rejects.
        text = input(f"{escape_control_characters(name)}> ").strip().encode(errors="replace").decode()
        command, _, argument = text.partition(" ")
        if _ACTION_TYPES.get(command) in action_types:
            return Action(_ACTION_TYPES[command], argument)
        if command.startswith("/"):
            print(f"The available commands are: {_format_commands(action_types)}.")
        elif text:
            return text
