"""Reads JSON and JSON Lines files into records that carry their source location."""

import collections
import dataclasses
import functools
import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic

from tact_jax.errors import UserError
from tact_jax.utils.text_files import read_text

_WHITESPACE = re.compile(r"\s*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_CONSTANTS = {"NaN": None, "Infinity": "Infinity", "-Infinity": "-Infinity"}  # pandas writes an empty cell as NaN.
_get_type_adapter = functools.cache(pydantic.TypeAdapter)


@dataclasses.dataclass(frozen=True)
class Record:
    """One object or table row. `location` is the prefix of error messages, such as "cases.csv, row 3"."""

    location: str
    fields: dict[str, Any]

    def validate_fields[Schema](self, schema: type[Schema]) -> Schema:
        """Returns the fields as an instance of `schema`, or raises a UserError that lists up to five invalid ones."""
        try:
            instance: Schema = _get_type_adapter(schema).validate_python(self.fields)  # type: ignore[arg-type]
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()[:5]]
            raise UserError(f"{self.location}: {'; '.join(problems)}.") from None
        return instance


def read_records(path: Path) -> list[Record]:
    """Reads concatenated JSON objects, an array of objects, or an object whose values are objects."""
    source = str(path)
    return [
        record
        for line_number, value in _read_values(path)
        for record in iter_records(value, source, f"line {line_number}")
    ]


def iter_records(value: Any, source: str, value_position: str) -> Iterator[Record]:
    """Yields the items of a list, the values of an object of objects, or else `value` itself, at `value_position`."""
    if isinstance(value, list):
        items = [(f"item {number}", item) for number, item in enumerate(value, 1) if item is not None]
    elif isinstance(value, dict) and value and all(isinstance(item, dict) for item in value.values()):
        items = [(f"key {key!r}", item) for key, item in value.items()]
    else:
        items = [(value_position, value)]
    for position, item in items:
        if not isinstance(item, dict):
            raise UserError(f"{source}, {position}: expected an object, found {reprlib.repr(item)}.")
        yield Record(f"{source}, {position}", item)


def make_records(rows: Iterable[object], source: str) -> list[Record]:
    """Returns a record for each mapping that a Python caller passed. `source` names them in error messages."""
    records = []
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise UserError(f"{source}, index {index}: expected a dict, found {reprlib.repr(row)}.")
        records.append(Record(f"{source}, index {index}", {str(key): value for key, value in row.items()}))
    return records


def stream_records(path: Path) -> Iterator[Record]:
    """Yields the records of a JSON Lines file one at a time, with no limit on the file's size."""
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield Record(f"{path}, line {line_number}", dict(json.loads(line)))
            except (ValueError, TypeError, RecursionError) as error:
                raise UserError(f"{path}, line {line_number}: not a JSON object ({error}).") from None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} occurs twice")
    return fields


def _read_values(path: Path) -> list[tuple[int, Any]]:
    """Returns each top-level JSON value with the number of its first line."""
    text = read_text(path)
    decoder = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys, parse_constant=_CONSTANTS.get)
    values = []
    line_number = 1
    start = end = 0
    while (whitespace := _WHITESPACE.match(text, end)) and whitespace.end() < len(text):
        line_number += text.count("\n", start, whitespace.end())
        start = whitespace.end()
        try:
            value, end = decoder.raw_decode(text, start)
            if _SURROGATE_ESCAPE.search(text, start, end):
                json.dumps(value, ensure_ascii=False).encode()  # Raises for an unpaired surrogate.
        except UnicodeEncodeError as error:
            excerpt = error.object[max(error.start - 30, 0) : error.end]
            raise UserError(
                f"{path}, from line {line_number}: {excerpt!r} ends in an unpaired surrogate. Remove it."
            ) from None
        except json.JSONDecodeError as error:
            excerpt = text[max(error.pos - 15, 0) : error.pos + 15]
            raise UserError(
                f"{path}, line {error.lineno}, column {error.colno}: invalid JSON ({error.msg}) near {excerpt!r}."
            ) from None
        except ValueError as error:
            raise UserError(f"{path}, in the value that starts on line {line_number}: {error}.") from None
        except RecursionError:
            raise UserError(f"{path}, line {line_number}: the JSON is nested too deeply.") from None
        values.append((line_number, value))
    return values
