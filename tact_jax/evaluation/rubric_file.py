"""Loads a rubric from a YAML file, or a rubric function from a Python file."""

import contextlib
import difflib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

from tact_jax.errors import UserError
from tact_jax.evaluation.benchmark import get_benchmark, list_benchmark_names
from tact_jax.evaluation.rubric import Criterion, CriterionType, Rubric, RubricFunction
from tact_jax.evaluation.rubric_function import format_user_exception
from tact_jax.utils.hashing import hash_text
from tact_jax.utils.text_files import read_text

type RubricSource = str | os.PathLike[str] | Rubric | RubricFunction

MAX_RUBRIC_CHARACTERS = 100_000
_CRITERION_KEYS = ("name", "question", "type", "minimum", "maximum")
_TYPES = (CriterionType.BOOLEAN, CriterionType.INTEGER)
_INTEGER = re.compile(r"[+-]?[0-9]{1,9}")
_TRUNCATING_HASH = re.compile(r"[ \t]+#\S")
_QUOTING_ADVICE = "Put a question in quotes if it contains ': ' or ' #', starts with a symbol, or is inside braces."


def load_rubric(source: RubricSource) -> Rubric | RubricFunction:
    """Resolves a YAML file, `FILE.py:FUNCTION`, a benchmark's name, a Rubric or a function. Raises UserError.

    `FILE.py:FUNCTION` runs that file. A function's criteria are known only after it has rated a dialogue.
    """
    if isinstance(source, Rubric) or inspect.isfunction(source):
        return source
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"A rubric must be a file's path, a Rubric or a plain function, not {source!r}.")
    name = os.fspath(source)
    if match := re.fullmatch(r"(.*\.py)(?::(.*))?", name):
        return _import_function(Path(match[1]).expanduser(), match[2])
    if name in list_benchmark_names():
        return get_benchmark(name).rubric
    return _RubricReader(Path(name).expanduser()).read_rubric()


def _import_function(path: Path, function_name: str | None) -> RubricFunction:
    if not function_name:
        raise UserError(f"Name the rubric's function: {path}:FUNCTION.")
    module_name = f"tact_rubric_{hash_text(read_text(path))[:16]}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec is not None  # The path ends in .py.
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        try:
            # A loader would use cached bytecode after an edit that keeps the file's size and second of modification.
            exec(compile(read_text(path), path.absolute(), "exec"), vars(module))
        except Exception as error:
            del sys.modules[module_name]
            raise UserError(f"Cannot import the rubric: {format_user_exception(error, str(path.absolute()))}") from None
    function = getattr(sys.modules[module_name], function_name, None)
    if not inspect.isfunction(function):
        raise UserError(f"{path} defines no function named {function_name!r}.")
    return function


class _RubricReader:
    """Reads YAML nodes instead of values, so that errors have a line and `no` or `1:30` stay text."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = read_text(path)

    def read_rubric(self) -> Rubric:
        root = self._compose_document()
        criteria_node = self._read_mapping(root, ("criteria",), required=("criteria",))["criteria"]
        if not isinstance(criteria_node, yaml.SequenceNode):
            raise self._make_error(criteria_node, "criteria must be a list. Start each criterion with '- name:'.")
        criteria: dict[str, Criterion] = {}
        for node in criteria_node.value:
            criterion = self._read_criterion(node)
            if criterion.name in criteria:
                raise self._make_error(node, f"an earlier criterion is also named {criterion.name!r}.")
            criteria[criterion.name] = criterion
        with self._locate_errors(criteria_node):
            return Rubric(name=self._path.stem, criteria=list(criteria.values()))

    def _compose_document(self) -> yaml.Node:
        if len(self._text) > MAX_RUBRIC_CHARACTERS:
            raise UserError(f"{self._path} exceeds a rubric's limit of {MAX_RUBRIC_CHARACTERS:,} characters.")
        try:
            root: yaml.Node | None = yaml.compose(self._text, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            location = f"{self._path}, line {error.problem_mark.line + 1}" if error.problem_mark else self._path
            problem = ", ".join(filter(None, (error.context, error.problem)))
            raise UserError(f"{location}: invalid YAML ({problem}). Indent with spaces. {_QUOTING_ADVICE}") from None
        except yaml.reader.ReaderError as error:
            line_number = self._text.count("\n", 0, error.position) + 1
            raise UserError(f"{self._path}, line {line_number}: invalid YAML ({error.reason}).") from None
        except RecursionError:
            raise UserError(f"{self._path} is nested too deeply to be a rubric.") from None
        if root is None:
            raise UserError(f"{self._path} is empty. A rubric has the key criteria, with a list.")
        return root

    def _read_criterion(self, node: yaml.Node) -> Criterion:
        fields = self._read_mapping(node, _CRITERION_KEYS, required=("name", "question", "type"))
        texts = {key: self._read_scalar(key, value) for key, value in fields.items()}
        criterion_type = texts["type"].lower()
        if criterion_type not in _TYPES:
            raise self._make_error(fields["type"], f"type must be {' or '.join(_TYPES)}, not {texts['type']!r}.")
        limits = {}
        for key in ("minimum", "maximum"):
            if key in texts:
                if not _INTEGER.fullmatch(texts[key]):
                    raise self._make_error(fields[key], f"{key} must be an integer, not {texts[key]!r}.")
                limits[key] = int(texts[key])
        with self._locate_errors(node):
            return Criterion(
                name=texts["name"],
                question=texts["question"],
                type=CriterionType(criterion_type),
                minimum=limits.get("minimum"),
                maximum=limits.get("maximum"),
            )

    def _read_mapping(self, node: yaml.Node, keys: tuple[str, ...], required: tuple[str, ...]) -> dict[str, yaml.Node]:
        expected_keys = ", ".join(keys)
        if not isinstance(node, yaml.MappingNode):
            raise self._make_error(node, f"expected 'KEY: VALUE' lines with the keys: {expected_keys}.")
        fields: dict[str, yaml.Node] = {}
        for key_node, value_node in node.value:
            key = self._read_scalar("a key", key_node).lower()
            if key not in keys:
                matches = difflib.get_close_matches(key, keys, n=1)
                advice = f"Did you mean {matches[0]}?" if matches else f"The keys here are: {expected_keys}."
                raise self._make_error(key_node, f"unknown key {key[:60]!r}. {advice}")
            if key in fields:
                raise self._make_error(key_node, f"the key {key} occurs twice. Does a criterion lack its '- '?")
            fields[key] = value_node
        if missing_keys := [key for key in required if key not in fields]:
            raise self._make_error(node, f"missing key: {', '.join(missing_keys)}.")
        return fields

    def _read_scalar(self, key: str, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self._make_error(node, f"{key} must be one value, not a list or a mapping. {_QUOTING_ADVICE}")
        if not node.value.strip():
            raise self._make_error(node, f"{key} is empty.")
        if key == "question":
            # YAML reads a leading !word or &word as a tag or an anchor, and " #word" as a comment.
            loses_start = self._text[node.start_mark.index] in "!&"
            if not node.style and (loses_start or _TRUNCATING_HASH.match(self._text, node.end_mark.index)):
                raise self._make_error(node, f"YAML drops part of this question. {_QUOTING_ADVICE}")
        return str(node.value.strip())

    def _make_error(self, node: yaml.Node, message: str) -> UserError:
        return UserError(f"{self._path}, line {node.start_mark.line + 1}: {message}")

    @contextlib.contextmanager
    def _locate_errors(self, node: yaml.Node) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise self._make_error(node, str(error)) from None
