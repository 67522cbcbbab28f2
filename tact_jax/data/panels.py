"""Loads the named panels of the registered datasets, through the user's cache directory."""

from pathlib import Path

import filelock

from tact_jax.data.datasets.registry import Dataset, get_datasets
from tact_jax.data.records import Record, read_records
from tact_jax.dialogue.scenario import Scenario
from tact_jax.errors import UserError
from tact_jax.utils.storage import encode_json_lines, get_cache_directory, write_atomically

_CACHE_VERSION = 2  # Increment it whenever the records of a built panel change.


def get_panel_datasets() -> dict[str, Dataset]:
    """Maps each panel name to the dataset that builds it."""
    return {name: dataset for dataset in get_datasets() for name in dataset.panels}


def get_panel_path(name: str) -> Path:
    """Returns the panel's path in the cache directory, whether or not it exists."""
    return get_cache_directory() / "data" / "panels" / f"v{_CACHE_VERSION}" / f"{name}.jsonl"


def load_panel(name: str) -> list[Scenario]:
    """Returns the panel's scenarios. A cached panel is downloaded and built on first use, by each host."""
    dataset = get_panel_datasets()[name]
    if not dataset.cache_panels:
        return dataset.panels[name]()
    path = get_panel_path(name)
    if not path.exists():
        content = encode_json_lines(scenario.to_record() for scenario in dataset.panels[name]())
        with filelock.FileLock(path.with_name(".lock")):  # Processes that share the cache share the temporary file.
            write_atomically(path, content)
    return parse_saved_scenarios(read_records(path))


def parse_saved_scenarios(records: list[Record]) -> list[Scenario]:
    """Validates records written by `Scenario.to_record`. Raises UserError for a duplicate id."""
    scenarios: dict[str, Scenario] = {}
    for record in records:
        scenario = record.validate_fields(Scenario)
        if scenario.id in scenarios:
            raise UserError(f"{record.location}: the id {scenario.id!r} is already used.")
        scenarios[scenario.id] = scenario
    return list(scenarios.values())
