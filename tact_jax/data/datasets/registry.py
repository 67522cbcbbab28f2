"""The registry of datasets: the panel names and file formats that `load_scenarios` accepts besides tables."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping

from tact_jax.data import datasets
from tact_jax.data.records import Record
from tact_jax.dialogue.scenario import Scenario


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dataset:
    """The data of one benchmark."""

    name: str  # The `Scenario.benchmark` of its scenarios.
    # Maps a name for `--panel` or `--scenarios` to the function that builds its scenarios.
    panels: Mapping[str, Callable[[], list[Scenario]]] = dataclasses.field(default_factory=dict)
    cache_panels: bool = False  # Whether a built panel is stored in the user's cache directory.
    # Takes a user's records and the name of their source. Returns None if they are not in this dataset's format.
    parse_records: Callable[[list[Record], str], list[Scenario] | None] = lambda records, source: None


DATASETS: dict[str, Dataset] = {}


def register_dataset(dataset: Dataset) -> Dataset:
    """Adds `dataset`, replacing any dataset with the same name, and returns it."""
    DATASETS[dataset.name] = dataset
    return dataset


def get_datasets() -> list[Dataset]:
    """Returns the built-in and the registered datasets, sorted by name."""
    _import_builtin_datasets()
    return [DATASETS[name] for name in sorted(DATASETS)]


@functools.cache
def _import_builtin_datasets() -> None:
    for module in pkgutil.iter_modules(datasets.__path__, f"{datasets.__name__}."):
        importlib.import_module(module.name)
