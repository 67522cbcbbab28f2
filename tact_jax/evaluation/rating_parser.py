"""Extracts the final rating from a judge's answer, which may also contain reasoning, drafts and quotations."""

import dataclasses
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from tact_jax.evaluation.rubric import AnswerLayout, Criterion, CriterionType

MAX_OBJECT_STARTS = 1000  # Each may be decoded to the end of the text, so this keeps the cost linear.
_OBJECT_START = re.compile(r'\{\s*"')
_DECIMAL = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_SCHEMA_KEYS = {"properties", "$defs"}
_REASON_KEYS = ("reason", "reasoning", "analysis")
_BOOLEAN_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}


class InvalidRatingError(ValueError):
    """The answer has no unambiguous, valid score for a criterion. The message is stored as the line's `failure`."""


class SchemaEchoError(InvalidRatingError):
    """The answer is the requested JSON schema instead of an instance of it."""


@dataclasses.dataclass(frozen=True)
class _JsonObject:
    value: dict[str, Any]
    start: int
    end: int
    repeated_keys: list[str]  # At any depth.


@dataclasses.dataclass(frozen=True)
class Rating:
    """Scores, and the reasons that the judge gave for some of them, by the criterion's name."""

    scores: dict[str, float]
    reasons: dict[str, str]


def parse_rating(
    text: str, criteria: Sequence[Criterion], layout: AnswerLayout, names: Sequence[str], utterances: Iterable[str] = ()
) -> Rating:
    """Returns the final rating in `text`. Raises InvalidRatingError unless it has a valid score for each criterion.

    Seats are matched by key or by their `names`, never by position. Extra fields are ignored. A rating that is quoted
    from the dialogue's `utterances` is invalid.
    """
    if layout == AnswerLayout.BY_SEAT:
        keys = ("evaluations", "agent_1", "agent_2", *names)
    elif layout == AnswerLayout.SINGLE:
        keys = (*_get_answer_keys(criteria[0]), "score")
    else:
        keys = tuple(key for criterion in criteria for key in _get_answer_keys(criterion))
    answer = _find_final_rating(text, keys, utterances)
    if answer.keys().isdisjoint(keys):
        raise SchemaEchoError("it repeats the schema")

    def get_value(criterion: Criterion) -> Any:
        container = answer
        if layout == AnswerLayout.BY_SEAT:
            seat_keys = (f"agent_{criterion.seat + 1}", names[criterion.seat])
            container = _get_unique_value(answer.get("evaluations", answer), seat_keys)
        return _get_unique_value(container, keys if layout == AnswerLayout.SINGLE else _get_answer_keys(criterion))

    rating = Rating({}, {})
    for criterion in criteria:
        score, reason = _split_score_and_reason(get_value(criterion))
        rating.scores[criterion.name] = _validate_score(criterion, score)
        if reason := reason or _get_reason(answer):
            rating.reasons[criterion.name] = reason.encode(errors="replace").decode()  # JSON allows lone surrogates.
    return rating


def _get_answer_keys(criterion: Criterion) -> tuple[str, ...]:
    return criterion.answer_keys or (criterion.name,)


def _split_score_and_reason(value: Any) -> tuple[Any, str]:
    """Accepts a score alone, [reason, score], or an object with the key "score"."""
    if isinstance(value, list) and len(value) == 2 and isinstance(value[0], str):
        return value[1], value[0]
    if isinstance(value, dict):
        return value.get("score"), _get_reason(value)
    return value, ""


def _get_reason(container: dict[str, Any]) -> str:
    return next((container[key] for key in _REASON_KEYS if isinstance(container.get(key), str)), "")


def _validate_score(criterion: Criterion, value: Any) -> float:
    """A number may be a decimal string. A boolean may also be 0, 1, "true", "false", "yes" or "no"."""
    is_boolean = criterion.type == CriterionType.BOOLEAN
    if is_boolean and isinstance(value, bool | str):
        value = _BOOLEAN_WORDS.get(str(value).strip().lower(), value)
    if isinstance(value, str) and _DECIMAL.fullmatch(value.strip()):
        value = float(value)
    if type(value) not in (int, float):
        raise InvalidRatingError(f"{criterion.name} has no {'boolean' if is_boolean else 'number'}")
    is_integral = criterion.type != CriterionType.NUMBER
    if not min(criterion.choices) <= value <= max(criterion.choices) or (is_integral and value % 1):
        raise InvalidRatingError(f"{criterion.name} is {value}, which is not on its scale")
    return int(value) if is_integral else float(value)


def _get_unique_value(container: Any, synonyms: tuple[str, ...]) -> Any:
    """Returns the value under any of `synonyms`, or None. Different values are treated as a repeated key."""
    values = [container[key] for key in synonyms if key in container] if isinstance(container, dict) else []
    if any(value != values[0] for value in values[1:]):
        raise InvalidRatingError(f"it gives different values for {' and '.join(synonyms)}")
    return values[0] if values else None


def _find_final_rating(text: str, keys: Collection[str], utterances: Iterable[str]) -> dict[str, Any]:
    """Returns the last JSON object with one of `keys`. An earlier one never replaces a malformed later one."""
    if len(_OBJECT_START.findall(text)) > MAX_OBJECT_STARTS:
        raise InvalidRatingError(f"it has more than {MAX_OBJECT_STARTS:,} JSON objects")
    objects = list(_iterate_objects(text))
    candidates = [item for item in objects if item.value.keys() & {*keys, *_SCHEMA_KEYS}]
    if not candidates:
        raise InvalidRatingError("it has no JSON object with a rating")
    final = candidates[-1]
    index = objects.index(final)
    # The text between the objects, so that tags inside JSON strings do not count.
    offsets = [0, *(offset for item in objects for offset in (item.start, item.end)), len(text)]
    prose = [text[start:end] for start, end in itertools.batched(offsets, 2, strict=True)]
    before = " ".join(prose[: index + 1])
    after = " ".join(prose[index + 1 :])
    if "</think>" in after or before.rfind("<think>") > before.rfind("</think>"):
        raise InvalidRatingError("its only rating is inside <think>")
    key_pattern = "|".join(map(re.escape, keys))
    if re.search(rf"""["']({key_pattern})["']\s*:|\{{\s*({key_pattern})\s*:""", text[final.end :]):
        raise InvalidRatingError("its final rating is not a valid top-level JSON object")
    if final.repeated_keys:
        raise InvalidRatingError(f"it repeats the key {final.repeated_keys[0][:40]!r}")
    is_whole_answer = not re.sub(r"```(json)?", "", before.rpartition("</think>")[2] + after).strip()
    if not (is_whole_answer and len(candidates) == 1):
        quotations = (item.value for utterance in utterances for item in _iterate_objects(utterance))
        if final.value in quotations:
            raise InvalidRatingError("its last rating is a quotation from the dialogue")
    return final.value


def _iterate_objects(text: str) -> Iterator[_JsonObject]:
    """Yields the valid top-level JSON objects in `text`, in order."""
    repeated_keys: list[str] = []

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        value: dict[str, Any] = {}
        for key, item in pairs:
            if key in value:
                repeated_keys.append(key)
            value[key] = item
        return value

    decoder = json.JSONDecoder(strict=False, object_pairs_hook=build_object)
    object_end = 0
    error_offset = 0
    for match in itertools.islice(_OBJECT_START.finditer(text), MAX_OBJECT_STARTS):
        if match.start() < object_end:
            continue
        repeated_keys.clear()
        try:
            value, end = decoder.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            error_offset = max(error_offset, error.pos)
            continue
        except ValueError, RecursionError:  # A number with thousands of digits, or nesting as deep.
            return
        if end > error_offset:  # Otherwise it is nested in a malformed object.
            object_end = end
            yield _JsonObject(value, match.start(), end, repeated_keys.copy())
