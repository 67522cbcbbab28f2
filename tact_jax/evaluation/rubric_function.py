"""Rates dialogues with a user's Python function instead of a judge model."""

import inspect
import marshal
import math
import numbers
import traceback
from collections.abc import Mapping
from types import FunctionType
from typing import Any, cast

import numpy as np

from tact_jax.dialogue.environment import Dialogue
from tact_jax.errors import UserError
from tact_jax.evaluation.rating_parser import Rating
from tact_jax.evaluation.records import Identity
from tact_jax.evaluation.rubric import Criterion, CriterionType, Rubric, RubricFunction
from tact_jax.utils.hashing import hash_json


class FunctionJudge:
    """Wraps a function that takes a Dialogue, and returns a score or a dict of scores by criterion.

    A score is a bool, a finite number, or {"score": ..., "reason": text}. The result for `example` defines `rubric`.
    An exception or an invalid result raises UserError.
    """

    def __init__(self, function: RubricFunction, example: Dialogue | None) -> None:
        self._function = cast(FunctionType, function)
        self.name = self._function.__name__.strip("<>")
        values = self._call_function(example)[0] if example else {self.name: 0.0}
        criteria = [
            Criterion(name=name, type=CriterionType.BOOLEAN if isinstance(value, bool) else CriterionType.NUMBER)
            for name, value in values.items()
        ]
        self.rubric = Rubric(name=self.name, criteria=criteria)

    @property
    def identity(self) -> Identity:
        """Changes with the function's source file, its default arguments and the values that it captures."""
        function = self._function
        try:
            source: object = inspect.findsource(function)
        except OSError:
            source = marshal.dumps(function.__code__).hex()
        captured = [cell.cell_contents for cell in function.__closure__ or ()]
        arguments = repr((captured, function.__defaults__, function.__kwdefaults__))
        return {"function": function.__qualname__, "source": hash_json([source, arguments])[:16]}

    def rate_dialogue(self, dialogue: Dialogue) -> Rating:
        values, reasons = self._call_function(dialogue)
        names = [criterion.name for criterion in self.rubric.criteria]
        if values.keys() != set(names):
            raise self._make_error(dialogue, f"returned the criteria {list(values)}, but {names} before")
        for criterion in self.rubric.criteria:
            if criterion.type == CriterionType.BOOLEAN and values[criterion.name] not in (0, 1):
                problem = f"returned {values[criterion.name]} for {criterion.name!r}, but a bool before"
                raise self._make_error(dialogue, problem)
        return Rating(
            {name: int(value) if isinstance(value, bool) else value for name, value in values.items()}, reasons
        )

    def _call_function(self, dialogue: Dialogue) -> tuple[dict[str, float], dict[str, str]]:
        """Returns the scores, with booleans intact, and the reasons."""
        try:
            result = self._function(dialogue)
        except Exception as error:
            description = format_user_exception(error, self._function.__code__.co_filename)
            raise self._make_error(dialogue, f"failed: {description}") from error
        is_single_score = not isinstance(result, Mapping) or result.keys() == {"score", "reason"}
        values: dict[str, float] = {}
        reasons = {}
        for name, value in ({self.name: result} if is_single_score else result).items():
            if isinstance(value, Mapping):
                if value.get("reason"):
                    reasons[name] = str(value["reason"])
                value = value.get("score")
            values[name] = self._validate_value(dialogue, name, value)
        return values, reasons

    def _validate_value(self, dialogue: Dialogue, name: str, value: Any) -> float:
        if isinstance(value, bool | np.bool_):
            return bool(value)
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise self._make_error(dialogue, f"returned {value!r} for {name!r}, instead of a bool or a finite number")
        return float(value)

    def _make_error(self, dialogue: Dialogue, problem: str) -> UserError:
        return UserError(f"On the scenario {dialogue.scenario.id!r}, the rubric function {self.name} {problem}.")


def format_user_exception(error: Exception, file_name: str) -> str:
    """Returns the error's type and message, after the innermost line of `file_name` in its traceback."""
    line_numbers = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file_name]
    location = f"{file_name}, line {line_numbers[-1]}" if line_numbers else file_name
    return f"{location}: {type(error).__name__}: {error}"
