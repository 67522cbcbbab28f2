"""Scans an .xlsx file for what calamine does not report: number formats, uncomputed formulas and memory use."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from xlsxwriter.utility import xl_cell_to_rowcol, xl_rowcol_to_cell

from tact_jax.data.grid import Unreadable
from tact_jax.errors import UserError
from tact_jax.utils.text_files import MAX_FILE_BYTES

MAX_EMPTY_CELLS = 4_000_000  # Calamine allocates 32 bytes for each cell of a sheet's bounding box.
_PLAIN_FORMATS = {"0": "General", "1": "0", "49": "@"}  # Built-in ids and codes that display an integer as its digits.
type Overrides = dict[tuple[int, int], str | Unreadable]  # By row and column index.


def scan_sheets(path: Path, content: bytes) -> dict[str, Overrides]:
    """Returns each visible sheet's plain integers and uncomputed formulas. Rejects a file that exceeds a limit."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    members = {member.filename.lower().replace("\\", "/"): member for member in archive.infolist()}

    def iter_elements(part: str, tag: str) -> Iterator[ElementTree.Element]:
        member = members.get("xl/" + part.lower().removeprefix("/").removeprefix("xl/"))
        for _, element in ElementTree.iterparse(archive.open(member)) if member else ():
            if element.tag.endswith(f"}}{tag}"):
                yield element
                element.clear()

    size_error = UserError(f"{path} unpacks to more than the limit of 1 GiB.")
    if (size := sum(member.file_size for member in archive.infolist())) > MAX_FILE_BYTES:
        raise size_error
    string_lengths = [sum(map(len, string.itertext())) for string in iter_elements("sharedStrings.xml", "si")]
    formats = (number_format.attrib for group in iter_elements("styles.xml", "numFmts") for number_format in group)
    codes = _PLAIN_FORMATS | {attributes["numFmtId"]: attributes["formatCode"] for attributes in formats}
    styles = [codes.get(xf.get("numFmtId", "0")) for xfs in iter_elements("styles.xml", "cellXfs") for xf in xfs]
    # A library that cannot compute formulas saves 0 or nothing as their result, and sets this flag.
    is_stale = any(calc.get("fullCalcOnLoad") in ("1", "true") for calc in iter_elements("workbook.xml", "calcPr"))
    parts = {link.get("Id"): link.attrib["Target"] for link in iter_elements("_rels/workbook.xml.rels", "Relationship")}

    overrides: dict[str, Overrides] = {}
    for sheet in (sheet for sheet in iter_elements("workbook.xml", "sheet") if sheet.get("state") in (None, "visible")):
        cells = overrides[sheet.attrib["name"]] = {}
        part = next(parts[value] for name, value in sheet.items() if name.endswith("}id"))
        cell_count = last_row = last_column = 0
        for row, column, cell in _iter_filled_cells(iter_elements(part, "row")):
            cell_count += 1
            last_row = max(last_row, row)
            last_column = max(last_column, column)
            children = {child.tag.rpartition("}")[2]: child.text or "" for child in cell}
            cell_type = cell.get("t", "n")
            value = children.get("v", "")
            if cell_type == "s" and value:
                size += string_lengths[int(value)]  # Stored once, but copied for each cell.
            elif "f" in children and (value in ("", "0") if is_stale else not value and cell_type != "str"):
                cells[row, column] = Unreadable("it holds a formula whose result was not saved")
            elif cell_type == "n" and value and (number := float(value)).is_integer() and abs(number) < 1e15:
                is_plain = not styles or styles[int(cell.get("s", 0))] in _PLAIN_FORMATS.values()
                if is_plain:
                    cells[row, column] = str(int(number))
        if size > MAX_FILE_BYTES:
            raise size_error
        if (last_row + 1) * (last_column + 1) - cell_count > MAX_EMPTY_CELLS:
            raise UserError(
                f"{path}, sheet {sheet.get('name')!r}: A1:{xl_rowcol_to_cell(last_row, last_column)} exceeds the limit "
                f"of {MAX_EMPTY_CELLS:,} empty cells. Delete the stray cells in its last row and column."
            )
    return overrides


def _iter_filled_cells(rows: Iterator[ElementTree.Element]) -> Iterator[tuple[int, int, ElementTree.Element]]:
    """A row or cell without the attribute `r` follows the previous one."""
    row = -1
    for element in rows:
        row = int(element.get("r", row + 2)) - 1
        column = -1
        for cell in element:
            row, column = xl_cell_to_rowcol(cell.attrib["r"].upper()) if "r" in cell.attrib else (row, column + 1)
            if len(cell):
                yield row, column, cell
