"""Converts a request's output constraint to an automaton, in a subprocess whose running time is limited."""

import asyncio
import collections
import concurrent.futures
import dataclasses
import json
import multiprocessing
import re
from collections.abc import Sequence
from typing import Any

import outlines_core

from tact_jax.engine.automaton import Automaton, TokenVocabulary, compile_pattern
from tact_jax.inference.server.errors import ApiError

STATE_CAPACITY = 1024  # Of the grammar's table, including FREE_TEXT.
_COMPILE_TIMEOUT_SECONDS = 20.0
_CACHE_SIZE = 8
_MAX_INTEGER_RANGE = 1000
_MAX_JSON_DEPTH = 3
_JSON_STRING = r'"([^"\\\x00-\x1f]|\\["\\/bfnrt])*"'
_JSON_SCALAR = rf"({_JSON_STRING}|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null)"
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_SCHEMA_LISTS = ("anyOf", "prefixItems")
# outlines_core silently ignores the keywords that are not listed here.
_SCHEMA_KEYWORDS = frozenset(
    [
        *_SCHEMA_MAPS,
        *_SCHEMA_LISTS,
        *("type", "required", "additionalProperties", "items", "enum", "const", "$ref"),
        *("minLength", "maxLength", "pattern", "format", "minItems", "maxItems"),
        *("$schema", "title", "description", "default", "examples"),
    ]
)


@dataclasses.dataclass(frozen=True)
class Constraint:
    """One of `openings`, if any, then a match of the regular expression `pattern` or of `json_schema`."""

    pattern: str | None = None
    json_schema: str | None = None
    openings: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def create_json_object(cls) -> Constraint:
        """Returns the constraint that allows any JSON object with at most _MAX_JSON_DEPTH levels."""
        # With the repetition first, as in `(x,)*x`, both copies of `x` share their states.
        value = _JSON_SCALAR
        for _ in range(_MAX_JSON_DEPTH):
            member = f"{_JSON_STRING}: ?{value}"
            json_object = rf"\{{(({member}, ?)*{member})?\}}"
            value = rf"({_JSON_SCALAR}|{json_object}|\[(({value}, ?)*{value})?\])"
        return cls(pattern=json_object)

    @classmethod
    def from_regex(cls, regex: str) -> Constraint:
        """The whole output must match, so outer anchors are redundant. outlines_core rejects them."""
        return cls(pattern=re.sub(r"\A\^|(?<!\\)\$\Z", "", regex))

    @classmethod
    def from_choices(cls, choices: Sequence[str]) -> Constraint:
        """Returns the constraint that allows exactly these strings."""
        # A regular expression prefers earlier alternatives, and would never extend one that is a prefix of a later one.
        alternatives = sorted(choices, key=len, reverse=True)
        escaped = ("".join(f"\\x{{{ord(character):x}}}" for character in choice) for choice in alternatives)
        return cls(pattern=f"({'|'.join(escaped)})")


class ConstraintCompiler:
    """Compiles one constraint at a time, and caches the most recently used results. Use it from one event loop."""

    def __init__(self, vocabulary: TokenVocabulary) -> None:
        self._vocabulary = vocabulary
        self._executor = concurrent.futures.ThreadPoolExecutor(1)
        self._futures: collections.OrderedDict[Constraint, asyncio.Future[Automaton]] = collections.OrderedDict()

    async def compile_constraint(self, constraint: Constraint) -> Automaton:
        """Raises ApiError if `constraint` is invalid or too large."""
        if constraint not in self._futures:
            loop = asyncio.get_running_loop()
            self._futures[constraint] = loop.run_in_executor(self._executor, self._compile_in_subprocess, constraint)
        self._futures.move_to_end(constraint)
        future = self._futures[constraint]
        if len(self._futures) > _CACHE_SIZE:
            self._futures.popitem(last=False)
        try:
            return await asyncio.shield(future)  # Other requests may be waiting for the same future.
        except (ValueError, TypeError, TimeoutError, concurrent.futures.BrokenExecutor) as error:
            self._futures.pop(constraint, None)
            reason = str(error) or f"it did not compile in {_COMPILE_TIMEOUT_SECONDS:.0f} s"
            raise ApiError(f"Cannot use the output format: {reason:.500}.", code="invalid_output_format") from None

    def _compile_in_subprocess(self, constraint: Constraint) -> Automaton:
        # The automaton of a short pattern can be exponentially large, and a thread cannot be interrupted.
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                return pool.submit(_compile_automaton, constraint, self._vocabulary).result(_COMPILE_TIMEOUT_SECONDS)
            except TimeoutError:
                pool.kill_workers()
                raise


def _compile_automaton(constraint: Constraint, vocabulary: TokenVocabulary) -> Automaton:
    pattern = constraint.pattern
    if pattern is None:
        assert constraint.json_schema is not None
        schema = _normalize_schema(json.loads(constraint.json_schema))
        pattern = outlines_core.json_schema.build_regex_from_schema(json.dumps(schema))
    return compile_pattern(constraint.openings, pattern, vocabulary, max_states=STATE_CAPACITY - 1)


def _normalize_schema(schema: Any) -> dict[str, Any]:
    """Replaces integer ranges with enums. Raises ValueError for a keyword that outlines_core would not enforce."""
    if not isinstance(schema, dict):
        raise ValueError("each JSON schema must be an object")
    schema = dict(schema)
    minimum = schema.get("minimum")
    maximum = schema.get("maximum")
    is_integer_range = schema.get("type") == "integer" and isinstance(minimum, int) and isinstance(maximum, int)
    if is_integer_range and 0 <= schema["maximum"] - schema["minimum"] <= _MAX_INTEGER_RANGE:
        schema.setdefault("enum", list(range(schema.pop("minimum"), schema.pop("maximum") + 1)))
    if unsupported := sorted(schema.keys() - _SCHEMA_KEYWORDS):
        raise ValueError(f"the JSON schema keyword {unsupported[0]!r} is not supported here")
    if not str(schema.get("$ref", "#")).startswith("#"):
        raise ValueError('a "$ref" must start with "#"')
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            schema[keyword] = {name: _normalize_schema(item) for name, item in value.items()}
        elif keyword in _SCHEMA_LISTS and isinstance(value, list):
            schema[keyword] = [_normalize_schema(item) for item in value]
        elif keyword in ("items", "additionalProperties") and not isinstance(value, bool):
            schema[keyword] = _normalize_schema(value)
    return schema
