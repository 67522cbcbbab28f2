"""SOTOPIA's published episodes: dialogues that another program played and judged."""

import re
from collections.abc import Iterable
from typing import Any

import pydantic

from tact_jax.data.datasets.sotopia import JUDGE, render_for_viewer
from tact_jax.data.records import Record
from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.scenario import A, B, Role, Scenario
from tact_jax.errors import UserError

_ACTION = re.compile(
    r'said: "(?P<speech>.*)"|\[(?P<type>action|non-verbal communication)\] (?P<argument>.*)', re.DOTALL
)
_ACTIONS_WITHOUT_ARGUMENT = {"did nothing": Action("none"), "left the conversation": Action("leave")}


class Episode(pydantic.BaseModel):
    """The fields that are read from one line of SOTOPIA's episode export."""

    episode_id: str
    environment_id: str
    scenario: str
    agents_background: dict[str, str] = pydantic.Field(min_length=2, max_length=2)  # By character name.
    social_goals: dict[str, str]
    raw_messages: list[list[tuple[str, str, str]]] = pydantic.Field(min_length=1)  # Sender, receiver and text, by turn.
    experiment_model_name_pairs: tuple[str, str, str] = ("unknown", "unknown", "unknown")  # Judge, A and B.
    rewards: list[Any] = []


def read_episodes(records: Iterable[Record]) -> dict[str, tuple[Episode, Dialogue]]:
    """Returns the episodes by `episode_id`. Raises UserError for a duplicate id."""
    episodes: dict[str, tuple[Episode, Dialogue]] = {}
    locations: dict[str, str] = {}
    for record in records:
        episode, dialogue = read_episode(record)
        if first_location := locations.get(episode.episode_id):
            raise UserError(
                f"{record.location}: the episode_id {episode.episode_id!r} is already used at {first_location}. "
                "Delete one of the two episodes, or change its id."
            )
        episodes[episode.episode_id] = episode, dialogue
        locations[episode.episode_id] = record.location
    return episodes


def read_episode(record: Record) -> tuple[Episode, Dialogue]:
    """Returns the validated episode and its dialogue. Raises UserError unless the seats alternate, starting with A."""
    episode = record.validate_fields(Episode)
    names = [receiver for sender, receiver, _ in episode.raw_messages[0] if sender == "Environment"]  # A, then B.
    if not sorted(names) == sorted(episode.social_goals) == sorted(episode.agents_background):
        raise UserError(
            f"{record.location}: raw_messages, social_goals and agents_background name different characters."
        )
    actions = []
    for turn, messages in enumerate(episode.raw_messages):
        text_by_sender = {sender: text for sender, _, text in messages if sender in names}
        idle_name = names[1 - turn % 2]
        if text_by_sender.get(idle_name, "did nothing") != "did nothing":
            raise UserError(f"{record.location}: {idle_name} acts out of turn at turn {turn}.")
        if text_by_sender:  # The last entry contains only the agents' observations.
            actions.append(_parse_action(text_by_sender.get(names[turn % 2], ""), f"{record.location}, turn {turn}"))
    return episode, Dialogue(_make_scenario(episode, names), actions=tuple(actions))


def _make_scenario(episode: Episode, names: list[str]) -> Scenario:
    role_a, role_b = (
        Role(
            name=names[seat],
            situation=render_for_viewer(f"agent_{seat}", episode.scenario),
            goal=render_for_viewer(f"agent_{seat}", episode.social_goals[names[seat]]),
            background=episode.agents_background[names[seat]],
        )
        for seat in (A, B)
    )
    goal_a, goal_b = (render_for_viewer(JUDGE, episode.social_goals[name]) for name in names)
    return Scenario(
        id=episode.episode_id,
        source_id=episode.environment_id,
        roles=(role_a, role_b),
        judge_situation=render_for_viewer(JUDGE, episode.scenario),
        judge_goals=(goal_a, goal_b),
    )


def _parse_action(text: str, location: str) -> Action:
    if text in _ACTIONS_WITHOUT_ARGUMENT:
        return _ACTIONS_WITHOUT_ARGUMENT[text]
    if not (match := _ACTION.fullmatch(text)):
        raise UserError(f"{location}: {text[:60]!r} is not a SOTOPIA action.")
    return Action(match["type"], match["argument"]) if match["type"] else Action("speak", match["speech"])
