"""AgentSense's instances, and the panel sampled from them."""

import collections

import pydantic

from tact_jax.data.datasets.downloads import FILES
from tact_jax.data.datasets.registry import Dataset, register_dataset
from tact_jax.data.records import Record, read_records
from tact_jax.dialogue.scenario import AGENTSENSE, Role, Scenario
from tact_jax.utils.seeds import shuffle_deterministically

TEMPLATE_COUNT = 100
INSTANCES_PER_TEMPLATE = 5
SEED = 20260924


class _Goal(pydantic.BaseModel):
    goal: str = pydantic.Field(min_length=1)


class _Character(pydantic.BaseModel):
    name: str
    profile: str
    private_info: str
    goals: list[_Goal] = pydantic.Field(min_length=1)


class _Instance(pydantic.BaseModel):
    sample_idx: int
    template_idx: int
    background: str
    description: str
    characters: list[_Character]


def build_agentsense_panel(records: list[Record]) -> list[Scenario]:
    """Samples up to 100 two-person templates, with five instances each. The focal character has seat A."""
    instances = sorted(
        (record.validate_fields(_Instance) for record in records), key=lambda instance: instance.sample_idx
    )
    instances_by_template = collections.defaultdict(list)
    for instance in instances:
        if len(instance.characters) == 2:
            instances_by_template[instance.template_idx].append(instance)
    sampled = []
    for template in shuffle_deterministically(sorted(instances_by_template), SEED, "templates")[:TEMPLATE_COUNT]:
        sampled += shuffle_deterministically(instances_by_template[template], SEED, template)[:INSTANCES_PER_TEMPLATE]
    # The focal character alternates with period 2, so it splits 3/2 in a template and evenly overall.
    # The first speaker alternates with period 4, so all four combinations are equally frequent.
    return [
        _make_scenario(instance, focal_index=index % 2, first_seat=index // 2 % 2)
        for index, instance in enumerate(sampled)
    ]


def _make_scenario(instance: _Instance, focal_index: int, first_seat: int) -> Scenario:
    role_a = _make_role(instance, instance.characters[focal_index])
    role_b = _make_role(instance, instance.characters[1 - focal_index])
    return Scenario(
        id=f"agentsense-{instance.sample_idx}",
        source_id=f"template-{instance.template_idx}",
        roles=(role_a, role_b),
        judge_situation=role_a.situation,
        judge_goals=(role_a.goal, role_b.goal),
        first_seat=first_seat,
        benchmark=AGENTSENSE,
    )


def _make_role(instance: _Instance, character: _Character) -> Role:
    goals = [goal.goal for goal in character.goals]
    return Role(
        name=character.name,
        situation=f"{instance.background} {instance.description}",
        goal=" ".join(goals),
        background=character.profile,
        secret=character.private_info,
        profile={"background": instance.background, "description": instance.description, "goals": goals},
    )


def _parse_records(records: list[Record], source: str) -> list[Scenario] | None:
    return build_agentsense_panel(records) if "template_idx" in records[0].fields else None


register_dataset(
    Dataset(
        name=AGENTSENSE,
        panels={"agentsense": lambda: build_agentsense_panel(read_records(FILES["agentsense"].fetch_file()))},
        cache_panels=True,
        parse_records=_parse_records,
    )
)
