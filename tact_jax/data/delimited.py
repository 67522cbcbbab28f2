"""Tables in CSV, TSV and other delimited text."""

import csv
import io
import re
from pathlib import Path

from tact_jax.data import grid
from tact_jax.data.columns import REQUIRED, ColumnMap
from tact_jax.data.records import Record
from tact_jax.data.table import MAX_CELL_CHARACTERS
from tact_jax.errors import UserError
from tact_jax.utils.text_files import read_text

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=([^\s"])', re.IGNORECASE)
_FORMULA_START = re.compile(r"'*[=+\-@]")  # An apostrophe before such text keeps a spreadsheet from evaluating it.
_EMPTY_OR_RULE = re.compile(r"[-=+:\s]*")  # Such as the row below a Markdown table's header.
_QUOTING_HINT = 'Put a cell that holds the separator or a quote in double quotes, and write each " inside it as "".'


def read_delimited(path: Path, column_map: ColumnMap, allow_no_header: bool = False) -> list[Record]:
    """Detects the separator and the header row. With `allow_no_header`, returns [] for a file without a header."""
    text = read_text(path).removesuffix("\x1a")  # The end-of-file mark of some Windows tools.
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines = io.StringIO(text).readlines()
    separators = "".join(_SEPARATOR_LINE.findall(text[:6])) + _SEPARATORS
    previews = {separator: _parse_first_lines(lines, separator) for separator in separators}
    scores = {
        separator: max((grid.score_header(cells, column_map) for cells in rows), default=0)
        for separator, rows in previews.items()
    }
    separator = max(scores, key=scores.__getitem__)
    if (header_index := grid.find_header(previews[separator], column_map)) is None:
        if allow_no_header or not text.strip():
            return []
        widest_parses = (max(parses, key=len) for parses in zip(*previews.values(), strict=True))
        raise grid.make_no_header_error(str(path), widest_parses)

    rows = [(f"{path}, row {number}", cells) for number, cells in enumerate(previews[separator][:header_index], 1)]
    widths = []
    reader = csv.reader(lines[header_index:], delimiter=separator, strict=True, skipinitialspace=True)
    row_number = header_index + 1
    location = f"{path}, row {row_number}"
    try:
        for values in reader:
            if not all(map(_EMPTY_OR_RULE.fullmatch, values)):
                rows.append((location, _get_cells(values)))
                widths.append(len(values))
            row_number += 1
            line_number = header_index + reader.line_num + 1
            location = f"{path}, row {row_number}" + (f" (line {line_number})" if line_number != row_number else "")
    except csv.Error as error:
        raise UserError(f"{location}: invalid CSV ({error}). {_QUOTING_HINT}") from None
    _validate_widths(rows[header_index:], widths, column_map)
    return grid.make_records(rows, header_index, column_map)


def serialize_delimited(rows: list[dict[str, str]], separator: str) -> bytes:
    """Returns UTF-8 text with every cell quoted and formulas escaped. All rows must have the same keys."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL)
    for cells in [list(rows[0]), *(list(row.values()) for row in rows)]:
        writer.writerow(f"'{cell}" if _FORMULA_START.match(cell) else cell for cell in cells)
    return text.getvalue().encode("utf-8-sig")  # Without the byte-order mark, Excel misreads non-ASCII text.


def _get_cells(values: list[str]) -> grid.Cells:
    cells = ((index, value) for index, value in enumerate(values) if value.strip())
    return {index: cell[1:] if cell[0] == "'" and _FORMULA_START.match(cell) else cell for index, cell in cells}


def _parse_first_lines(lines: list[str], separator: str) -> list[grid.Cells]:
    """Parses each line separately, so that an unbalanced quote in a title does not consume the header."""
    prefixes = (line[:MAX_CELL_CHARACTERS] for line in lines[: grid.HEADER_ROWS])
    return [_get_cells(next(csv.reader([line], delimiter=separator, skipinitialspace=True))) for line in prefixes]


def _validate_widths(rows: list[tuple[str, grid.Cells]], widths: list[int], column_map: ColumnMap) -> None:
    """Rejects a row whose width differs from the header's (row 0), unless no cell can be in the wrong column."""
    columns = grid.validate_header(*rows[0], column_map)
    last_required = max(index for index, column in columns.items() if column in REQUIRED)
    # An unquoted separator would move a required cell further right. An omitted cell would need an optional one.
    has_no_shift = all(max(cells) <= last_required for _, cells in rows[1:])
    has_no_omission = last_required - min(columns) < len(REQUIRED)
    for (location, _), width in zip(rows, widths, strict=True):
        if width != widths[0] and not (has_no_shift and (width > widths[0] or has_no_omission)):
            raise UserError(
                f"{location} has {width} cells and the header {widths[0]}. "
                f"Give every row one cell for each column, even if it is empty. {_QUOTING_HINT}"
            )
