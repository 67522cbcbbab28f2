"""Tables in YAML. Every scalar is read as text, so `no`, `007` and `1:30` are not converted."""

import re
from pathlib import Path
from typing import Any, cast

import yaml

from tact_jax.data.columns import ColumnMap
from tact_jax.data.records import Record, iter_records
from tact_jax.data.table import unwrap_rows
from tact_jax.errors import UserError
from tact_jax.utils.text_files import MAX_FILE_BYTES, read_text

MAX_DEPTH = 50
_TAG = "tag:yaml.org,2002:"
_HASH_WITHOUT_SPACE = re.compile(r":?[ \t]*(?:\n(?P<indent> *))?#\S")
_QUOTING_HINT = "Put text in quotes if it holds ': ' or ' #', or starts with a sign such as { [ \" ' # * & or !."


class _Mapping(dict[str, Any]):
    line_number: int
    aliased_keys: list[str]  # An alias elsewhere refers to their values.


def read_yaml(path: Path, column_map: ColumnMap) -> list[Record]:
    """Returns the rows of every document in the file, each with its line number."""
    try:
        documents = [document for document in yaml.load_all(read_text(path), _Loader) if document is not None]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", error)
        location = f"{path}, line {mark.line + 1}, column {mark.column + 1}" if mark else path
        raise UserError(f"{location}: invalid YAML ({problem}). Indent with plain spaces. {_QUOTING_HINT}") from None
    records = (record for document in documents for record in iter_records(document, str(path), "top level"))
    rows = (
        row.fields
        for record in records
        for row in unwrap_rows(record, column_map, cast(_Mapping, record.fields).aliased_keys)
    )
    return [Record(f"{path}, line {cast(_Mapping, row).line_number}", row) for row in rows]


def serialize_yaml(rows: list[dict[str, str]]) -> bytes:
    """Returns a YAML list with a blank line between rows."""
    items = (yaml.dump([row], Dumper=yaml.CSafeDumper, allow_unicode=True, sort_keys=False, width=100) for row in rows)
    return "\n".join(items).encode()


def _make_error(problem: str, node: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


class _Loader(yaml.CBaseLoader):
    """Adds null and `<<` to the loader that keeps scalars as text, and rejects syntax that drops text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text
        self._aliased_offsets: set[int] = set()
        self._validate_events()

    def _validate_events(self) -> None:
        """Runs before the composer, which discards anchors and has no limit on recursion."""
        anchors: dict[str, tuple[Any, int]] = {}
        open_nodes: list[tuple[Any, int]] = []
        size = 0  # In characters, with aliases expanded.
        for event in yaml.parse(self._text, yaml.CBaseLoader):
            if isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent):
                open_nodes.append((event, size))
                size += 1 + len(getattr(event, "value", ""))
                if event.tag not in (None, f"{_TAG}str", f"{_TAG}map", f"{_TAG}seq"):
                    raise _make_error(f"{event.tag!r} is read as a tag", event)
            if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
                start, start_size = open_nodes.pop()
                if start.anchor:
                    anchors[start.anchor] = start, size - start_size
            elif isinstance(event, yaml.AliasEvent) and event.anchor in anchors:
                start, alias_size = anchors[event.anchor]
                self._aliased_offsets.add(start.start_mark.index)
                size += alias_size
            if len(open_nodes) > MAX_DEPTH or size > MAX_FILE_BYTES:
                raise _make_error(f"over the limit of {MAX_DEPTH} levels, or of 1 GiB with aliases expanded", event)
        for name, (start, _) in anchors.items():
            if start.start_mark.index not in self._aliased_offsets and isinstance(start, yaml.ScalarEvent):
                raise _make_error(f"'&{name}' is read as an anchor, which no alias uses", start)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = _Mapping()
        mapping.line_number = node.start_mark.line + 1
        mapping.aliased_keys = [key.value for key, item in node.value if item.start_mark.index in self._aliased_offsets]
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _make_error("expected the name of a column", key)
            if key.value in mapping:
                raise _make_error(f"the key {key.value!r} occurs twice; does a row lack its '- '?", key)
            if isinstance(value, yaml.ScalarNode) and not value.style:
                if node.flow_style and not value.value:
                    raise _make_error(f"{key.value[:40]!r} has no value; is it text after a comma?", key)
                for mark in (key.end_mark, value.end_mark):
                    match = _HASH_WITHOUT_SPACE.match(self._text, mark.index)
                    if match and (match["indent"] is None or len(match["indent"]) > key.start_mark.column):
                        raise _make_error("text from '#' on is dropped; a comment starts with '# '", value)
            mapping[key.value] = self.construct_object(value)
        merged = mapping.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise _make_error("'<<' must name a mapping", node)
            mapping.update(defaults | mapping)
        return mapping


_Loader.add_implicit_resolver(f"{_TAG}null", re.compile(r"(?:~|null|Null|NULL|)\Z"), ["~", "n", "N", ""])
_Loader.add_constructor(f"{_TAG}null", lambda loader, node: None)
