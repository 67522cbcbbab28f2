"""Converts between table rows and scenarios. Cells are literal text: no markup or template syntax is parsed."""

import dataclasses
import itertools
import json
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any, Literal

import pydantic

from tact_jax.data.columns import COLUMNS, ColumnMap, make_duplicate_column_error
from tact_jax.data.records import Record, iter_records
from tact_jax.dialogue.scenario import A, B, Role, Scenario
from tact_jax.errors import UserError

MAX_CELL_CHARACTERS = 1_000_000
# Unicode's White_Space, which decides the scenarios' hashes. A plain `str.strip` also removes U+001C to U+001F.
_WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_COLUMN_SET = frozenset(COLUMNS)
_ROLE_FIELDS = ("name", "goal", "background", "secret")
_DESCRIPTIVE_KEYS = ("title", "name", "description", "version", "author", "license", "notes", "comment", "$schema")
_ERROR_MESSAGES = {
    "missing": "it is empty or missing, and every scenario needs it",
    "string_too_long": f"it is longer than the limit of {MAX_CELL_CHARACTERS:,} characters",
    "string_type": "it must be text, so put it in quotes",
    "literal_error": "it must be a (the agent) or b (its partner)",
}
_Speaker = Annotated[Literal["a", "b"], pydantic.BeforeValidator(lambda cell: str(cell).strip().lower())]


class _Row(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True, str_max_length=MAX_CELL_CHARACTERS)

    scenario: str
    goal_a: str
    goal_b: str
    id: str = ""
    name_a: str = "Person A"
    name_b: str = "Person B"
    background_a: str = ""
    background_b: str = ""
    secret_a: str = ""
    secret_b: str = ""
    opening_message: str = ""
    first_speaker: _Speaker | None = None
    metadata: dict[str, str]

    def make_scenario(self, scenario_id: str) -> Scenario:
        first_speaker = self.first_speaker or ("b" if self.opening_message else "a")
        return Scenario(
            id=scenario_id,
            source_id=scenario_id,
            roles=(
                self._make_role(self.name_a, self.goal_a, self.background_a, self.secret_a),
                self._make_role(self.name_b, self.goal_b, self.background_b, self.secret_b),
            ),
            judge_situation=self.scenario,
            judge_goals=(self.goal_a, self.goal_b),
            first_seat=A if first_speaker == "a" else B,
            first_speaker=self.first_speaker,
            opening_message=self.opening_message,
            metadata=self.metadata,
        )

    def _make_role(self, name: str, goal: str, background: str, secret: str) -> Role:
        return Role(name=name, situation=self.scenario, goal=goal, background=background, secret=secret)


def parse_table(records: list[Record], column_map: ColumnMap = ColumnMap()) -> list[Scenario]:
    """Returns one scenario for each non-empty row. Raises UserError with the location of an invalid row.

    All scenarios have the same metadata keys, with "" for an empty cell, or none if every metadata cell is empty.
    """
    records = [_flatten_metadata(record) for record in records]
    headings = dict.fromkeys(itertools.chain.from_iterable(record.fields for record in records))
    if not headings:
        return []
    column_map.validate_header(records[0].location, headings)
    names = {heading: column_map.get_name(heading) for heading in headings}
    scenarios: list[Scenario] = []
    locations: dict[str, str] = {}
    for record in records:
        if not (row := _parse_row(record, names, column_map)):
            continue
        scenario_id = row.id or f"row-{len(scenarios) + 1}"
        if scenario_id in locations:
            raise UserError(
                f"{record.location}, column id: {scenario_id!r} is already used at {locations[scenario_id]}."
            )
        locations[scenario_id] = record.location
        if row.name_a == row.name_b:
            raise UserError(
                f"{record.location}, column name_b: name_a and name_b are both {row.name_a!r}. They must differ."
            )
        scenarios.append(row.make_scenario(scenario_id))
    if not any(scenario.metadata for scenario in scenarios):
        return scenarios
    empty_metadata = {name: "" for name in names.values() if name not in COLUMNS}
    return [dataclasses.replace(scenario, metadata=empty_metadata | scenario.metadata) for scenario in scenarios]


def convert_to_row(scenario: Scenario) -> dict[str, str]:
    """Returns the scenario's cells by column. `opening_message` and `first_speaker` are omitted if empty."""
    row = {"id": scenario.id, "scenario": scenario.judge_situation}
    for field in _ROLE_FIELDS:
        row[f"{field}_a"] = getattr(scenario.roles[A], field)
        row[f"{field}_b"] = getattr(scenario.roles[B], field)
    if scenario.opening_message:
        row["opening_message"] = scenario.opening_message
    if scenario.first_speaker:
        row["first_speaker"] = scenario.first_speaker
    return row | scenario.metadata


def make_rows(scenarios: Sequence[Scenario]) -> list[dict[str, str]]:
    """Returns rows that all have the same keys: the columns that are in use, then the metadata keys."""
    rows = [convert_to_row(scenario) for scenario in scenarios]
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    columns = [name for name in names if name in COLUMNS and any(row.get(name) for row in rows)]
    columns += [name for name in names if name not in COLUMNS]
    return [{name: row.get(name, "") for name in columns} for row in rows]


def unwrap_rows(record: Record, column_map: ColumnMap, aliased_keys: Collection[str] = ()) -> Iterable[Record]:
    """Returns the rows under a key such as `scenarios`, or the rows indexed by key, or else the record itself."""
    fields = record.fields
    if is_row(fields, column_map):
        return [record]
    table_keys = [key for key, value in fields.items() if _contains_rows(value, column_map)]
    if not table_keys:
        if _contains_rows(fields, column_map):
            return iter_records(fields, record.location, "")
        # The goal columns are unmapped. Unwrap any list of objects, so that the error lists its headings.
        table_keys = [key for key, value in fields.items() if _is_list_of_objects(value)]
        return iter_records(fields[table_keys[0]], record.location, "") if table_keys else [record]
    for key in fields:
        is_definition = key in aliased_keys and not column_map.get_column(key)
        if key in table_keys[1:] or not (key in table_keys or is_definition or key.lower() in _DESCRIPTIVE_KEYS):
            raise UserError(
                f"{record.location}: {key!r} is beside the rows in {table_keys[0]!r}. Move it into the rows."
            )
    return iter_records(fields[table_keys[0]], f"{record.location}, key {table_keys[0]!r}", "")


def is_table(record: Record, column_map: ColumnMap = ColumnMap()) -> bool:
    """Returns whether the record is a row, or contains rows under a key."""
    fields = record.fields
    return is_row(fields, column_map) or any(_contains_rows(value, column_map) for value in fields.values())


def is_row(value: object, column_map: ColumnMap) -> bool:
    """Returns whether `value` is an object with a goal column."""
    return isinstance(value, dict) and any(column_map.get_column(key) in ("goal_a", "goal_b") for key in value)


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _contains_rows(value: object, column_map: ColumnMap) -> bool:
    if not isinstance(value, list | dict):
        return False
    return any(is_row(item, column_map) for item in (value.values() if isinstance(value, dict) else value))


def _flatten_metadata(record: Record) -> Record:
    """Treats the entries of a nested `metadata` object as columns, unless one would shadow another key."""
    metadata = record.fields.get("metadata")
    if not isinstance(metadata, dict) or metadata.keys() & {*record.fields, *COLUMNS}:
        return record
    fields = {key: value for key, value in record.fields.items() if key != "metadata"}
    return Record(record.location, fields | {str(key): value for key, value in metadata.items()})


def _parse_row(record: Record, names: dict[str, str], column_map: ColumnMap) -> _Row | None:
    """Returns None for an empty row. `names` maps each heading to its column or metadata key."""
    cells: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    for heading, value in record.fields.items():
        if isinstance(value, str):
            value = value.strip(_WHITESPACE)  # pydantic's own stripping would copy every cell.
            if not value or value.isspace():
                continue
        elif _is_null(value):
            continue
        name = names[heading]
        if name in cells or name in metadata:
            raise make_duplicate_column_error(record.location, name, heading)
        if name in _COLUMN_SET:
            cells[name] = value
        else:
            column_map.reject_near_miss(record.location, heading)
            metadata[name] = _format_metadata(value)
    if not (cells or metadata):
        return None
    cells["metadata"] = metadata
    try:
        return _Row.model_validate(cells)
    except pydantic.ValidationError as error:
        detail = error.errors(include_input=False)[0]
        problem = _ERROR_MESSAGES.get(detail["type"], detail["msg"])
        raise UserError(f"{record.location}, column {detail['loc'][-1]}: {problem}.") from None


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas uses NaN for an empty cell.


def _format_metadata(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else str(value)
