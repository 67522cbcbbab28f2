"""Writes scenarios to new files, and verifies that each file reads back as the same scenarios."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tact_jax.data import formats
from tact_jax.data.records import Record
from tact_jax.data.sources import load_scenarios
from tact_jax.data.table import make_rows, parse_table
from tact_jax.dialogue.scenario import Scenario
from tact_jax.errors import UserError


def save_scenarios(files: Sequence[tuple[Path, list[Scenario]]]) -> None:
    """Writes all of the files or none, in the format of each suffix. Never overwrites a file."""
    validate_output_paths([path for path, _ in files])
    contents = {path: _serialize_scenarios(path, scenarios) for path, scenarios in files}
    with contextlib.ExitStack() as rollback:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                rollback.callback(path.unlink)
                file.write(content)
        rollback.pop_all()


def validate_output_paths(paths: Sequence[Path]) -> None:
    """Raises UserError unless the paths are distinct, do not exist, and have a suffix that can be written."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError(f"{paths[0]} is named twice. Use a different path for each file.")
    for path in paths:
        if path.exists():
            raise UserError(f"{path} already exists. Remove it, or choose another name.")
        if path.suffix.lower() not in formats.WRITERS:
            raise UserError(f"{path}: the name must end in one of {', '.join(formats.WRITERS)}.")


def _serialize_scenarios(path: Path, scenarios: list[Scenario]) -> bytes:
    suffix = path.suffix.lower()
    rows: formats.Rows = make_rows(scenarios)
    has_profiles = any(role.profile for scenario in scenarios for role in scenario.roles)
    if has_profiles or _find_changed_ids(scenarios, parse_table([Record(str(path), row) for row in rows])):
        if suffix not in formats.JSON_SUFFIXES:
            raise UserError(f"{path}: these scenarios have fields that a table has no column for. Use a .jsonl file.")
        rows = [scenario.to_record() for scenario in scenarios]
    content = formats.WRITERS[suffix](rows)
    _verify_round_trip(path, content, scenarios)
    return content


def _verify_round_trip(path: Path, content: bytes, scenarios: list[Scenario]) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        temporary_path = Path(temporary_directory) / path.name
        temporary_path.write_bytes(content)
        try:
            reloaded = load_scenarios(temporary_path)
        except UserError as error:
            reason = str(error).replace(str(temporary_path), str(path))
            raise UserError(f"{path} would not read back, so use a .jsonl file. {reason}") from None
    if changed_ids := _find_changed_ids(scenarios, reloaded):
        raise UserError(f"{path}: a {path.suffix} file would change the text of {changed_ids[0]!r}. Use a .jsonl file.")


def _find_changed_ids(scenarios: list[Scenario], reloaded: list[Scenario]) -> list[str]:
    """Ignores empty metadata, which is dropped from a table that has no other metadata."""
    expected = map(_drop_empty_metadata, scenarios)
    actual = set(map(_drop_empty_metadata, reloaded))
    return [scenario.id for scenario in expected if scenario not in actual]


def _drop_empty_metadata(scenario: Scenario) -> Scenario:
    if all(scenario.metadata.values()):
        return scenario
    return dataclasses.replace(scenario, metadata={key: value for key, value in scenario.metadata.items() if value})
