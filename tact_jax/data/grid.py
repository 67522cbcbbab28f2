"""Finds the header in the rows of a sheet or of delimited text, and converts the rows below it to records."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence

from tact_jax.data.columns import (
    COLUMNS,
    REQUIRED,
    ColumnMap,
    list_headings,
    make_duplicate_column_error,
    normalize_heading,
)
from tact_jax.data.records import Record
from tact_jax.errors import UserError

HEADER_ROWS = 100
# A spreadsheet often turns text that starts with = or - into #NAME?.
_SPREADSHEET_ERRORS = frozenset(
    ("#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#N/A", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!")
)


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """A cell whose displayed text is unknown. Its stored value, if any, is accepted as an id or as metadata."""

    reason: str
    stored_text: str | None = None


type Cells = Mapping[int, str | Unreadable]  # The non-empty cells of a row, by column index.


def score_header(cells: Cells, column_map: ColumnMap) -> int:
    """Returns 0 unless the row is a possible header. One with only `id` and `scenario` merely refers to scenarios."""
    columns = set(_get_columns(cells, column_map).values())
    describes_seat = columns - {"id", "scenario"} or any("goal" in str(cell).lower() for cell in cells.values())
    return 1 + len(columns.intersection(REQUIRED)) if len(columns) > 1 and describes_seat else 0


def find_header(rows: Iterable[Cells], column_map: ColumnMap) -> int | None:
    """Returns the index of the first row with the highest header score."""
    scores = [score_header(cells, column_map) for cells in itertools.islice(rows, HEADER_ROWS)]
    return scores.index(max(scores)) if any(scores) else None


def make_no_header_error(source: str, rows: Iterable[Cells]) -> UserError:
    """Returns an error that lists the probable header: the first row with enough cells, or else the first row."""
    texts = [[cell for cell in cells.values() if isinstance(cell, str)] for cells in rows]
    headings = max(texts, key=lambda cells: min(len(cells), len(REQUIRED)), default=[])
    return UserError(
        f"{source} has no header with the columns {', '.join(REQUIRED)} in its first {HEADER_ROWS} rows. "
        + (f"{list_headings(headings)} " if headings else "")
        + "Rename the headers, or map them as in --column=scenario=HEADER."
    )


def make_records(rows: Sequence[tuple[str, Cells]], header_index: int, column_map: ColumnMap) -> list[Record]:
    """Returns a record, keyed by heading, for each non-empty row below the header.

    Each of `rows` is a source location and its cells. Empty cells are omitted, except in the first record, so that
    `parse_table` sees every heading.
    """
    header_location, header_cells = rows[header_index]
    names = validate_header(header_location, header_cells, column_map)
    headings = {index: str(cell) for index, cell in header_cells.items()}
    for location, cells in rows[:header_index]:
        if {names.get(index) for index in cells} >= set(REQUIRED) and not str(cells.get(0)).startswith("#"):
            raise UserError(f"{location} looks like a scenario, but is above the header. Move it below, or remove it.")
    records: list[Record] = []
    for location, cells in rows[header_index + 1 :]:
        texts = {}
        for index, cell in cells.items():
            is_plain = isinstance(cell, str) and cell not in _SPREADSHEET_ERRORS
            text = str(cell) if is_plain else _read_special_cell(location, index, cell, names.get(index))
            if index in names:
                texts[index] = text
            elif index > 0 or not text.isdigit():  # pandas and R number the rows in an unnamed column.
                raise UserError(f"{location}, column {index + 1}: {text[:40]!r} is in a column that has no header.")
        if texts and not _is_repeated_header(location, texts, headings, column_map):
            fields = {headings[index]: text for index, text in texts.items()}
            if not records:
                fields = dict.fromkeys(headings.values(), "") | fields
            records.append(Record(location, fields))
    return records


def validate_header(location: str, cells: Cells, column_map: ColumnMap) -> dict[int, str]:
    """Returns the column or metadata key at each index. Raises UserError for a missing or an ambiguous column."""
    headings = {}
    for index, cell in cells.items():
        if isinstance(cell, Unreadable):
            raise UserError(f"{location}, column {index + 1}: {cell.reason}. Enter it as text.")
        headings[index] = cell
    column_map.validate_header(location, headings.values())
    names: dict[int, str] = {}
    for index, heading in headings.items():
        column_map.reject_near_miss(location, heading)
        name = column_map.get_name(heading)
        if name in names.values():
            raise make_duplicate_column_error(location, name, heading)
        names[index] = name
    return names


def _get_columns(cells: Cells, column_map: ColumnMap) -> dict[int, str]:
    """Returns the member of COLUMNS that each cell names, for the cells that name one."""
    max_length = column_map.max_heading_length
    texts = ((index, cell) for index, cell in cells.items() if isinstance(cell, str) and len(cell.strip()) < max_length)
    return {index: column for index, text in texts if (column := column_map.get_column(text))}


def _read_special_cell(location: str, index: int, cell: str | Unreadable, name: str | None) -> str:
    """Returns the text of an unreadable cell or of a spreadsheet error, if the column `name` accepts it."""
    is_metadata = name is not None and name not in COLUMNS
    if isinstance(cell, str):
        text = cell
    elif cell.stored_text and (is_metadata or name == "id"):
        text = cell.stored_text
    else:
        raise UserError(f"{location}, column {name or index + 1}: {cell.reason}. Enter it as text.")
    if text in _SPREADSHEET_ERRORS and not is_metadata:
        raise UserError(f"{location}, column {name or index + 1}: it holds the spreadsheet error {text}.")
    return text


def _is_repeated_header(location: str, texts: dict[int, str], headings: dict[int, str], column_map: ColumnMap) -> bool:
    """Returns whether the row repeats the header. Raises UserError if it is a different header."""
    columns = _get_columns(texts, column_map)
    if len(columns) < 2:
        return False
    if all(normalize_heading(text) == normalize_heading(headings[index]) for index, text in texts.items()):
        return True
    has_moved_column = any(column != column_map.get_name(headings[index]) for index, column in columns.items())
    if has_moved_column or set(REQUIRED) <= set(columns.values()):
        raise UserError(f"{location} is a second header, with other columns. Put all rows under one header.")
    return False
