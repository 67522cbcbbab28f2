"""SOTOPIA's scenario, character and pairing records, and the markup in their texts."""

import re

import pydantic

from tact_jax.data.records import Record
from tact_jax.dialogue.scenario import A, B, Role, Scenario
from tact_jax.errors import UserError

JUDGE = "environment"  # The viewer that sees all text.
_TAG = re.compile(r"<(/?)([A-Za-z_][\w-]*)((?:\s+[\w-]+\s*=\s*(?:\"[^\"<>]*\"|'[^'<>]*'))*)\s*(/?)>")
_VIEWER_ATTRIBUTE = re.compile(r"viewer\s*=\s*[\"']([^\"']*)")
_VISIBLE_TAGS = ("extra_info", "strategy_hint", "clarification_hint")
_GENDERS = {"man": "male", "woman": "female"}


class _Environment(pydantic.BaseModel):
    id: str = pydantic.Field(validation_alias=pydantic.AliasChoices("env_id", "pk"))
    scenario: str = pydantic.Field(min_length=1)
    agent_goals: tuple[str, str]


class _Character(pydantic.BaseModel):
    id: str = pydantic.Field(validation_alias=pydantic.AliasChoices("agent_id", "pk"))
    first_name: str
    last_name: str
    age: int
    gender: str
    gender_pronoun: str
    occupation: str
    public_info: str
    personality_and_values: str
    secret: str


class _Pairing(pydantic.BaseModel):
    id: str = pydantic.Field(validation_alias=pydantic.AliasChoices("combo_id", "pk"))
    env_id: str
    agent_ids: tuple[str, str]


def is_sotopia_record(record: Record) -> bool:
    """Returns whether `record` has a field that identifies a scenario, a pairing or a character."""
    fields = record.fields
    is_character = "first_name" in fields and ("pk" in fields or "personality_and_values" in fields)
    return is_character or "agent_goals" in fields or "agent_ids" in fields


def parse_sotopia_records(records: list[Record], source: str) -> list[Scenario]:
    """Returns one scenario for each pairing, sorted by the pairing's id. Records of other types are ignored."""
    environments = _index_by_id(records, _Environment, "agent_goals")
    characters = _index_by_id(records, _Character, "first_name")
    pairings = _index_by_id([record for record in records if "env_id" in record.fields], _Pairing, "agent_ids")
    for record_type, profiles in (("scenarios", environments), ("characters", characters), ("pairings", pairings)):
        if not profiles:
            raise UserError(
                f"{source} has SOTOPIA records, but no {record_type}. Pass the directory or the export that contains "
                "the environment profiles, the agent profiles and their pairings."
            )
    scenarios = []
    for _, (pairing, location) in sorted(pairings.items()):
        if pairing.env_id not in environments:
            raise UserError(f"{location}: no scenario has the id {pairing.env_id!r}.")
        if unknown_ids := [agent_id for agent_id in pairing.agent_ids if agent_id not in characters]:
            raise UserError(f"{location}: no character has the id {unknown_ids[0]!r}.")
        environment, environment_location = environments[pairing.env_id]
        role_a, role_b = (_make_role(environment, characters[pairing.agent_ids[seat]][0], seat) for seat in (A, B))
        if not (role_a.goal and role_b.goal):
            raise UserError(f"{environment_location}: agent_goals has an empty goal.")
        goal_a, goal_b = (render_for_viewer(JUDGE, goal) for goal in environment.agent_goals)
        scenarios.append(
            Scenario(
                id=pairing.id,
                source_id=environment.id,
                roles=(role_a, role_b),
                judge_situation=render_for_viewer(JUDGE, environment.scenario),
                judge_goals=(goal_a, goal_b),
            )
        )
    return scenarios


def render_for_viewer(viewer: str, text: str) -> str:
    """Returns the stripped text that `viewer` (`agent_0`, `agent_1` or JUDGE) may see, without tags."""
    return _remove_markup(viewer, text).strip()


def _index_by_id[Profile: (_Environment, _Character, _Pairing)](
    records: list[Record], schema: type[Profile], identifying_field: str
) -> dict[str, tuple[Profile, str]]:
    """Returns the profile and the location of each record that has `identifying_field`."""
    profiles: dict[str, tuple[Profile, str]] = {}
    for record in records:
        if identifying_field in record.fields:
            profile = record.validate_fields(schema)
            first_profile, first_location = profiles.setdefault(profile.id, (profile, record.location))
            if first_profile != profile:
                raise UserError(f"{record.location}: the id {profile.id!r} has different content at {first_location}.")
    return profiles


def _make_role(environment: _Environment, character: _Character, seat: int) -> Role:
    profile = character.model_dump(exclude={"id"})
    fields = {name: str(value).strip() for name, value in profile.items()}
    gender = _GENDERS.get(fields["gender"].lower(), fields["gender"].lower())
    texts = {
        "situation": _remove_markup(f"agent_{seat}", environment.scenario),
        "judge_situation": _remove_markup(JUDGE, environment.scenario),
        "goal": _remove_markup(f"agent_{seat}", environment.agent_goals[seat]),
    }
    # SOTOPIA's prompts include the trailing whitespace of these texts.
    profile |= {f"{name}_ending": text[len(text.rstrip()) :] for name, text in texts.items()}
    profile["raw_goal"] = environment.agent_goals[seat]
    return Role(
        name=f"{fields['first_name']} {fields['last_name']}",
        situation=texts["situation"].strip(),
        goal=texts["goal"].strip(),
        background=(
            f"Age {fields['age']}, {gender} ({fields['gender_pronoun']}), {fields['occupation'].lower()}. "
            f"{fields['public_info']} {fields['personality_and_values']}"
        ),
        secret=fields["secret"],
        profile=profile,
    )


def _remove_markup(viewer: str, text: str) -> str:
    """Removes the tags, and the text that they hide from `viewer`. An unclosed tag extends to the end."""
    visible_parts = []
    position = 0
    visibility_stack = [True]  # One more entry for each open tag.
    for tag in _TAG.finditer(text):
        is_closing, name, attributes, is_self_closing = tag.groups()
        if visibility_stack[-1]:
            visible_parts.append(text[position : tag.start()])
        position = tag.end()
        if is_closing and len(visibility_stack) > 1:
            visibility_stack.pop()
        elif not is_closing and not is_self_closing:
            viewer_match = _VIEWER_ATTRIBUTE.search(attributes)
            is_visible = viewer == JUDGE or (viewer_match[1] == viewer if viewer_match else name in _VISIBLE_TAGS)
            visibility_stack.append(visibility_stack[-1] and is_visible)
    if visibility_stack[-1]:
        visible_parts.append(text[position:])
    return re.sub(r"\n[ \t]+", "\n", "".join(visible_parts))
