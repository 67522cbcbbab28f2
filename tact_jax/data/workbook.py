"""Tables in Excel workbooks."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import python_calamine as calamine
import xlsxwriter

from tact_jax.data import grid, xlsx_scan
from tact_jax.data.columns import ColumnMap
from tact_jax.data.records import Record
from tact_jax.errors import UserError
from tact_jax.utils.text_files import read_bytes

type _SheetCells = dict[int, dict[int, str | grid.Unreadable]]  # The non-empty cells, by row and column index.


def read_workbook(path: Path, column_map: ColumnMap) -> list[Record]:
    """Reads the one visible sheet that has scenarios. Raises UserError if several sheets have them."""
    content = read_bytes(path)
    try:
        overrides = xlsx_scan.scan_sheets(path, content) if content.startswith(b"PK") else {}  # Empty for .xls.
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = [
            book.get_sheet_by_name(sheet.name, load_merged_cells=True)
            for sheet in book.sheets_metadata
            if (sheet.typ, sheet.visible) == (calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible)
        ]
    except UserError, KeyboardInterrupt:
        raise
    except BaseException as error:  # Corruption raises many types, and a panic in calamine is not an Exception.
        raise UserError(
            f"Cannot read {path} as a workbook ({error}). Open it, and save it as .xlsx with no password."
        ) from None
    cells = {sheet.name: _read_cells(sheet, overrides.get(sheet.name, {})) for sheet in sheets}
    tables = {sheet.name: _read_sheet(path, sheet, cells[sheet.name], column_map) for sheet in sheets}
    if all(records is None for records in tables.values()):
        first_rows = (row for rows in cells.values() for row in itertools.islice(rows.values(), grid.HEADER_ROWS))
        raise grid.make_no_header_error(f"{path}, on each visible sheet,", first_rows)
    if len(names := [name for name, records in tables.items() if records]) > 1:
        raise UserError(f"{path} has scenarios on the sheets {names}. Keep one, and hide or remove the others.")
    return next(filter(None, tables.values()), [])


def serialize_workbook(rows: list[dict[str, str]]) -> bytes:
    """Returns an .xlsx file whose cells are all formatted as text. All rows must have the same keys."""
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        sheet = book.add_worksheet("Scenarios")
        text_format = book.add_format({"num_format": "@", "text_wrap": True, "valign": "top"})
        sheet.set_column(0, len(rows[0]) - 1, 36, text_format)  # Also applies to cells entered later.
        sheet.freeze_panes(1, 0)
        for row_index, cells in enumerate([list(rows[0]), *(row.values() for row in rows)]):
            for column_index, cell in enumerate(cells):
                if cell:
                    sheet.write_string(row_index, column_index, cell)
    return content.getvalue()


def _read_cells(sheet: calamine.CalamineSheet, overrides: xlsx_scan.Overrides) -> _SheetCells:
    rows: _SheetCells = {}
    sheet_rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)
    for row, values in enumerate(sheet_rows):
        for column, value in enumerate(values, sheet.start[1] if sheet.start else 0):
            if not isinstance(value, str) or value.strip():
                rows.setdefault(row, {})[column] = _convert_cell(value)
    for (row, column), cell in overrides.items():
        rows.setdefault(row, {})[column] = cell
    return {row: rows[row] for row in sorted(rows)}


def _read_sheet(
    path: Path, sheet: calamine.CalamineSheet, rows: _SheetCells, column_map: ColumnMap
) -> list[Record] | None:
    """Returns None for a sheet without a header."""
    row_indices = list(rows)
    if (header_index := grid.find_header(rows.values(), column_map)) is None:
        return None
    header_row = row_indices[header_index]
    for (top, left), (bottom, right) in sheet.merged_cell_ranges:
        if top > header_row and left in rows.get(top, ()):
            if any(left < column <= right for column in rows[header_row]):
                rows[top][left] = grid.Unreadable("it is merged with the next column")
            for row in filter(rows.__contains__, range(top + 1, min(bottom, row_indices[-1]) + 1)):
                rows[row][left] = rows[top][left]
    source = f"{path}, sheet {sheet.name!r}"
    return grid.make_records([(f"{source}, row {row + 1}", rows[row]) for row in row_indices], header_index, column_map)


def _convert_cell(value: object) -> str | grid.Unreadable:
    match value:
        case str():
            return value.replace("\r\n", "\n").replace("\r", "\n")
        case calamine.CellError():
            return grid.Unreadable(f"it holds the spreadsheet error {value.value}", value.value)
        case bool():
            return str(value).upper()
        case int() | float() if not abs(value) < 1e15:
            return grid.Unreadable("it is a number too long for a spreadsheet to keep every digit")
    text = f"{value:.15g}" if isinstance(value, int | float) else str(value)
    return grid.Unreadable(f"it is stored as a number, a date or a time ({text}), not as it is displayed", text)
