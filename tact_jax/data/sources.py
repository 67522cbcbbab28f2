"""Resolves the value of `--scenarios` or `--panel` to scenarios."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tact_jax.data import formats, panels
from tact_jax.data.columns import ColumnMap
from tact_jax.data.datasets.registry import get_datasets
from tact_jax.data.held_out import is_in_sotopia_all
from tact_jax.data.records import Record, make_records, read_records
from tact_jax.data.table import is_row, parse_table, unwrap_rows
from tact_jax.dialogue.fingerprint import compute_fingerprint
from tact_jax.dialogue.scenario import SOTOPIA, Scenario
from tact_jax.errors import UserError

BUILTIN_FILES = {"builtin": "train.jsonl", "builtin_heldout": "heldout.jsonl", "builtin_test": "test.jsonl"}


type ScenarioSource = str | os.PathLike[str] | Sequence[Mapping[str, Any] | Scenario]


def load_scenarios(source: ScenarioSource, columns: Mapping[str, str] | None = None) -> list[Scenario]:
    """Returns at least one scenario, with unique ids, or raises UserError.

    `source` is a built-in name, a panel name, a list of rows or of scenarios, or the path of a table, of a dataset's
    records or of saved scenarios. `columns` maps column names to a table's headings, as in `{"scenario": "Situation"}`.
    It has no effect on other sources.
    """
    column_map = ColumnMap(columns)
    name = describe_source(source)
    if not isinstance(source, str | os.PathLike):
        records = make_records((row.to_record() if isinstance(row, Scenario) else row for row in source), name)
    elif name in BUILTIN_FILES:
        scenarios = parse_table(read_records(Path(__file__).parent / "builtin" / BUILTIN_FILES[name]))
        return [variant for scenario in scenarios for variant in (scenario, scenario.with_seats_swapped())]
    elif (path := Path(name).expanduser()).exists():
        records = formats.read_source(path, column_map)
    elif name in panels.get_panel_datasets():
        return panels.load_panel(name)
    else:
        names = ", ".join([*BUILTIN_FILES, *panels.get_panel_datasets()])
        raise UserError(f"Scenarios {name!r}: no such file or directory. The built-in names are {names}.")
    scenarios = _parse_records(records, name, column_map) if records else []
    if not scenarios:
        raise UserError(f"{name} contains no scenario.")
    return scenarios


def describe_source(source: ScenarioSource) -> str:
    """Returns the name or path, or a label such as "<12 rows>" for a list."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if not isinstance(source, Sequence):
        raise UserError(
            f"Scenarios must be a name, a path or a list of dicts, not {type(source).__name__}. "
            'For a DataFrame, pass frame.to_dict("records").'
        )
    return f"<{len(source):,} rows>"


def _parse_records(records: list[Record], source: str, column_map: ColumnMap) -> list[Scenario]:
    if "judge_goals" in records[0].fields:
        return panels.parse_saved_scenarios(records)
    # Rows come first, because the name of a metadata column can also be a field of a dataset.
    distinct_headers = {tuple(record.fields): record.fields for record in records}
    if all(is_row(fields, column_map) for fields in distinct_headers.values()):
        return parse_table(records, column_map)
    for dataset in get_datasets():
        if (scenarios := dataset.parse_records(records, source)) is not None:
            return scenarios
    return parse_table([row for record in records for row in unwrap_rows(record, column_map)], column_map)


def find_evaluation_scenarios(
    scenarios: list[Scenario], development_panel: ScenarioSource | None = None, columns: Mapping[str, str] | None = None
) -> Iterator[tuple[Scenario, str]]:
    """Yields each of `scenarios` that is in an evaluation panel, with the panel's name."""
    panel_by_fingerprint = {
        compute_fingerprint(scenario): describe_source(source)
        for source in filter(None, ("builtin_heldout", "builtin_test", development_panel))
        for scenario in load_scenarios(source, columns)
    }
    for scenario in scenarios:
        if scenario.benchmark != SOTOPIA:
            yield scenario, scenario.benchmark
        elif is_in_sotopia_all(scenario):
            yield scenario, "sotopia_all"
        elif panel := panel_by_fingerprint.get(compute_fingerprint(scenario)):
            yield scenario, panel


def reject_evaluation_scenarios(
    scenarios: list[Scenario],
    source: ScenarioSource,
    development_panel: ScenarioSource | None,
    columns: Mapping[str, str] | None = None,
) -> None:
    """Raises UserError if any of `scenarios`, which were loaded from `source`, is in an evaluation panel."""
    for scenario, panel in find_evaluation_scenarios(scenarios, development_panel, columns):
        raise UserError(
            f"{describe_source(source)} has a scenario of the evaluation panel {panel} ({scenario.id!r}), and training "
            "on it would invalidate the scores on that panel. Remove it or, if you will not evaluate on that panel, "
            "set TrainConfig.allow_evaluation_scenarios = True."
        )
