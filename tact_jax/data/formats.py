"""Selects a table's reader and writer by file suffix."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tact_jax.data.columns import ColumnMap
from tact_jax.data.delimited import read_delimited, serialize_delimited
from tact_jax.data.records import Record, read_records
from tact_jax.data.workbook import read_workbook, serialize_workbook
from tact_jax.data.yaml_table import read_yaml, serialize_yaml
from tact_jax.errors import UserError

Rows = list[dict[str, Any]]
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_READERS: dict[str, Callable[[Path, ColumnMap], list[Record]]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls"), read_workbook),
    **dict.fromkeys(JSON_SUFFIXES, lambda path, column_map: read_records(path)),
    **dict.fromkeys((".yaml", ".yml"), read_yaml),
}
_UNSUPPORTED_SUFFIXES = (".ods", ".fods", ".numbers", ".xlsb", ".gsheet", ".parquet", ".arrow", ".feather", ".gz")


def _serialize_json_lines(rows: Rows) -> bytes:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


WRITERS: dict[str, Callable[[Rows], bytes]] = {
    ".csv": functools.partial(serialize_delimited, separator=","),
    ".tsv": functools.partial(serialize_delimited, separator="\t"),
    ".xlsx": serialize_workbook,
    ".json": lambda rows: (json.dumps(rows, ensure_ascii=False, indent=2) + "\n").encode(),
    **dict.fromkeys((".jsonl", ".ndjson"), _serialize_json_lines),
    **dict.fromkeys((".yaml", ".yml"), serialize_yaml),
}


def read_source(path: Path, column_map: ColumnMap) -> list[Record]:
    """Reads a file, or every table directly inside a directory. Skips .txt files without a header."""
    if not path.is_dir():
        return _read_file(path, column_map)
    records = []
    for file in sorted(path.iterdir()):
        suffix = file.suffix.lower()
        is_hidden = file.name.startswith((".", "~$"))  # Excel's lock files start with ~$.
        if suffix in (*_READERS, *_UNSUPPORTED_SUFFIXES) and not is_hidden:
            if suffix == ".txt":
                records += read_delimited(file, column_map, allow_no_header=True)
            else:
                records += _read_file(file, column_map)
    return records


def _read_file(path: Path, column_map: ColumnMap) -> list[Record]:
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"{path}: {suffix} files are not read. Open it, and save or export it as .xlsx or .csv.")
    if suffix not in _READERS:
        raise UserError(f"{path}: expected a file that ends in {', '.join(_READERS)}, or a directory of them.")
    return _READERS[suffix](path, column_map)
