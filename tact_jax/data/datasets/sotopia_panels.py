"""SOTOPIA's evaluation panels and training list, built from the published files.

All, Hard and the training list are the paper's cases. The development panel is a seeded sample.
"""

import collections
import itertools

import pydantic

from tact_jax.data.datasets.downloads import FILES
from tact_jax.data.datasets.registry import Dataset, register_dataset
from tact_jax.data.datasets.sotopia import is_sotopia_record, parse_sotopia_records
from tact_jax.data.held_out import is_in_sotopia_hard
from tact_jax.data.records import Record, read_records, stream_records
from tact_jax.data.table import is_table
from tact_jax.dialogue.scenario import SOTOPIA, Scenario
from tact_jax.errors import UserError
from tact_jax.utils.seeds import shuffle_deterministically

TRAINING_SCENARIO_COUNT = 200
TRAINING_CASE_COUNT = 1129
DEVELOPMENT_CASE_COUNT = 90
SEED = 20360915


class _PiEpisode(pydantic.BaseModel):
    environment_id: str
    agent_ids: tuple[str, str]
    scenario: str
    social_goals: dict[str, str]  # By character name.


def _build_all_panel() -> list[Scenario]:
    paths = (FILES[name].fetch_file() for name in ("environments", "characters", "pairings"))
    return parse_sotopia_records([record for path in paths for record in read_records(path)], "SOTOPIA")


def _build_hard_panel() -> list[Scenario]:
    return list(filter(is_in_sotopia_hard, _build_all_panel()))


def _read_pi_configurations() -> list[Scenario]:
    """Returns every distinct ordered pairing outside All. Only SOTOPIA-pi's episodes list them."""
    characters = read_records(FILES["characters"].fetch_file())
    names = {
        record.fields["agent_id"]: f"{record.fields['first_name']} {record.fields['last_name']}"
        for record in characters
    }
    evaluation_ids = {scenario.source_id for scenario in _build_all_panel()}
    environments: dict[str, Record] = {}
    pairings: dict[str, Record] = {}
    path = FILES["pi_episodes"].fetch_file()
    for record in stream_records(path):
        if record.fields.get("environment_id") in evaluation_ids:
            continue
        episode = record.validate_fields(_PiEpisode)
        pairing_id = "/".join([episode.environment_id, *episode.agent_ids])
        pairing = {"combo_id": pairing_id, "env_id": episode.environment_id, "agent_ids": episode.agent_ids}
        pairings[pairing_id] = Record(record.location, pairing)
        # The first episode with both goals defines the scenario. `parse_sotopia_records` rejects an undefined one.
        goals = [episode.social_goals.get(names.get(agent_id, "")) for agent_id in episode.agent_ids]
        if all(goals):
            environment = {"env_id": episode.environment_id, "scenario": episode.scenario, "agent_goals": goals}
            environments.setdefault(episode.environment_id, Record(record.location, environment))
    if (len(environments), len(pairings)) != (TRAINING_SCENARIO_COUNT, TRAINING_CASE_COUNT):
        raise UserError(
            f"{path} has {len(pairings):,} configurations of {len(environments)} scenarios outside SOTOPIA's All, but "
            f"the published file has {TRAINING_CASE_COUNT:,} of {TRAINING_SCENARIO_COUNT}. "
            "Delete it, and rerun the command."
        )
    return parse_sotopia_records([*characters, *environments.values(), *pairings.values()], str(path))


def _shuffle_by_scenario(configurations: list[Scenario]) -> list[list[Scenario]]:
    """Returns the pairings of each scenario. Both levels are in a seeded order."""
    groups = collections.defaultdict(list)
    for configuration in configurations:
        groups[configuration.source_id].append(configuration)
    shuffled_groups = shuffle_deterministically(groups.values(), SEED, "scenarios")
    return [shuffle_deterministically(group, SEED, group[0].id) for group in shuffled_groups]


def _build_training_list() -> list[Scenario]:
    """Interleaves the scenarios, those with six or more pairings first. A run's manifest hashes this order."""
    groups = sorted(_shuffle_by_scenario(_read_pi_configurations()), key=lambda group: len(group) < 6)
    return [scenario for row in itertools.zip_longest(*groups) for scenario in row if scenario]


def _build_development_panel() -> list[Scenario]:
    """Samples one pairing of each of 90 generated scenarios. The pool shares no scenario with All or SOTOPIA-pi."""
    path = FILES["generated"].fetch_file()
    groups = _shuffle_by_scenario(parse_sotopia_records(read_records(path), str(path)))
    return [group[0] for group in groups[:DEVELOPMENT_CASE_COUNT]]


def _parse_records(records: list[Record], source: str) -> list[Scenario] | None:
    if not any(map(is_sotopia_record, records)):
        return None
    if row := next(filter(is_table, records), None):
        raise UserError(f"{row.location}: {source} mixes table rows with SOTOPIA's records or fields. Separate them.")
    return parse_sotopia_records(records, source)


register_dataset(
    Dataset(
        name=SOTOPIA,
        panels={
            "sotopia_all": _build_all_panel,
            "sotopia_hard": _build_hard_panel,
            "sotopia_dev": _build_development_panel,
            "sotopia_pi": _build_training_list,
        },
        cache_panels=True,
        parse_records=_parse_records,
    )
)
