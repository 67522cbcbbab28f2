"""The criteria that a judge scores, the prompts that ask for them, and the metrics that a report derives."""

import collections
import dataclasses
import enum
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.scenario import A
from tact_jax.errors import UserError

MAX_CRITERIA = 32
MAX_NAME_LENGTH = 64
MAX_SCALE_WIDTH = 100  # A JSON schema lists every score, and a local judge computes the probability of each.
# The metrics that a report computes without a judge.
RESERVED_NAMES = frozenset(
    (
        "tokens",
        "turns",
        "speak_tokens",
        "repeats",
        "reverse_kl",
        "speak",
        "empty",
        "gesture",
        "none",
        "leave",
        "malformed",
    )
)
_DEFAULT_TEMPLATES = {"rating": "rubric_judge", "reason": "rubric_reason", "single_score": "rubric_score"}

type RubricFunction = Callable[[Dialogue], Any]


class CriterionType(enum.StrEnum):
    """The values of a score. A boolean is stored as 0 or 1, or as a local judge's probability of 1."""

    BOOLEAN = "boolean"
    INTEGER = "integer"
    NUMBER = "number"


class AnswerLayout(enum.StrEnum):
    """The JSON object that an endpoint is asked for."""

    BY_CRITERION = "by_criterion"  # {KEY: {"reason": text, "score": score}, ...}
    SINGLE = "single"  # {"reason": text, KEY: score}, for a template with one criterion.
    BY_SEAT = "by_seat"  # {"evaluations": {"agent_1": {KEY: [reason, score], ...}, "agent_2": {...}}}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Criterion:
    """One score of a rating; higher is better. `name` is its key in a stored rating's `scores`.

    A boolean has the limits 0 and 1. Only the numbers of a rubric function have no limits.
    """

    name: str
    question: str = ""  # Empty if the rubric's own templates describe the criterion.
    type: CriterionType = CriterionType.BOOLEAN
    minimum: int | None = None
    maximum: int | None = None
    answer_keys: tuple[str, ...] = ()  # Its key in the judge's answer, then accepted synonyms. Default: `name`.
    template: str = "rating"  # The key in `Rubric.templates` of the prompt that asks for it.
    seat: int = A  # The seat that it rates.

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isprintable() or not 0 < len(self.name) <= MAX_NAME_LENGTH:
            raise UserError(
                f"A criterion's name must be 1 to {MAX_NAME_LENGTH} printable characters, not {self.name!r}."
            )
        if self.name in RESERVED_NAMES:
            raise UserError(f"The criterion name {self.name!r} is reserved for a built-in metric. Rename it.")
        if self.type not in list(CriterionType):
            raise UserError(f"The type of {self.name!r} must be one of {', '.join(CriterionType)}, not {self.type!r}.")
        object.__setattr__(self, "type", CriterionType(self.type))
        limits = (self.minimum, self.maximum)
        if self.type == CriterionType.BOOLEAN:
            if limits not in ((None, None), (0, 1)):
                raise UserError(f"The criterion {self.name!r} is a boolean, which has no minimum or maximum.")
            object.__setattr__(self, "minimum", 0)
            object.__setattr__(self, "maximum", 1)
        elif self.question or limits != (None, None):
            self._validate_limits()

    def _validate_limits(self) -> None:
        if type(self.minimum) is not int or type(self.maximum) is not int:
            raise UserError(f"The criterion {self.name!r} needs an integer minimum and maximum.")
        if not 0 < self.maximum - self.minimum <= MAX_SCALE_WIDTH:
            raise UserError(
                f"The maximum of {self.name!r} must exceed its minimum by 1 to {MAX_SCALE_WIDTH}, but they are "
                f"{self.maximum} and {self.minimum}."
            )

    @property
    def answer_key(self) -> str:
        return self.answer_keys[0] if self.answer_keys else self.name

    @property
    def limits(self) -> tuple[float, float] | None:
        """The minimum and the maximum, if it has them."""
        return None if self.minimum is None or self.maximum is None else (self.minimum, self.maximum)

    @functools.cached_property
    def choices(self) -> list[float]:
        """The scores that a judge model can give. A number has steps of 0.1."""
        if self.type == CriterionType.BOOLEAN:
            return [True, False]
        if self.minimum is None or self.maximum is None:
            raise UserError(f"A judge model needs a minimum and a maximum for the criterion {self.name!r}.")
        if self.type == CriterionType.NUMBER:
            return [tenths / 10 for tenths in range(10 * self.minimum, 10 * self.maximum + 1)]
        return list(range(self.minimum, self.maximum + 1))

    @property
    def scale(self) -> str:
        """Describes the valid scores in a prompt."""
        if self.type == CriterionType.BOOLEAN:
            return "true or false"
        noun = "an integer" if self.type == CriterionType.INTEGER else "a number"
        return f"{noun} from {self.minimum} to {self.maximum}"


@dataclasses.dataclass(frozen=True)
class Metric:
    """A column of a report: the mean of the scores named in `criteria`, times `scale`."""

    name: str
    heading: str
    criteria: tuple[str, ...]
    scale: int = 1
    is_summary: bool = True  # Whether the table of confidence intervals includes it.

    @classmethod
    def from_criterion(cls, criterion: Criterion) -> Self:
        """A boolean becomes a percentage."""
        heading = criterion.name[0].upper() + criterion.name[1:].replace("_", " ")
        if criterion.type == CriterionType.BOOLEAN:
            return cls(criterion.name, f"{heading} %", (criterion.name,), scale=100)
        return cls(criterion.name, heading, (criterion.name,))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rubric:
    """What a judge is asked about each dialogue. A rating is complete when it has a score for every criterion.

    An endpoint gets one request for each template that the criteria name. A local model gets that template for each
    criterion, followed by `single_score`. The template `reason`, if there is one, then asks for its evidence.
    """

    name: str = "custom"
    criteria: Sequence[Criterion]
    metrics: Sequence[Metric] = ()  # A report's columns; the first is primary. Default: one for each criterion.
    # Each value is a built-in template's name, a file's path, or text with a line break.
    templates: Mapping[str, str] = dataclasses.field(default_factory=_DEFAULT_TEMPLATES.copy)
    # Replacements in `templates` for dialogues that were played with the named prompt set.
    templates_by_prompt_set: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    answer_layout: AnswerLayout = AnswerLayout.BY_CRITERION
    # The defaults for an endpoint.
    temperature: float = 0.0
    max_tokens: int = 4096

    def __post_init__(self) -> None:
        if not 1 <= len(self.criteria) <= MAX_CRITERIA:
            raise UserError(f"A rubric must have 1 to {MAX_CRITERIA} criteria, not {len(self.criteria)}.")
        ((name, count),) = collections.Counter(criterion.name for criterion in self.criteria).most_common(1)
        if count > 1:
            raise UserError(f"The rubric has {count} criteria named {name!r}.")
        object.__setattr__(self, "criteria", tuple(self.criteria))
        object.__setattr__(self, "metrics", tuple(self.metrics or map(Metric.from_criterion, self.criteria)))

    @property
    def primary(self) -> Criterion:
        """The criterion of the first metric. It selects checkpoints and decides comparisons."""
        return next(criterion for criterion in self.criteria if criterion.name == self.metrics[0].criteria[0])

    def is_complete(self, scores: Mapping[str, float]) -> bool:
        return all(criterion.name in scores for criterion in self.criteria)

    def compute_metrics(self, scores: Mapping[str, float]) -> dict[str, float]:
        """Returns the value of each metric for one complete rating."""
        return {
            metric.name: metric.scale * statistics.fmean(scores[name] for name in metric.criteria)
            for metric in self.metrics
        }

    def to_record(self) -> dict[str, Any]:
        """Returns the fields that are needed to read and report ratings. Templates and sampling are omitted."""
        return {
            "name": self.name,
            "criteria": [dataclasses.asdict(criterion) for criterion in self.criteria],
            "metrics": [dataclasses.asdict(metric) for metric in self.metrics],
            "answer_layout": self.answer_layout,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            name=record["name"],
            criteria=[Criterion(**item | {"answer_keys": tuple(item["answer_keys"])}) for item in record["criteria"]],
            metrics=[Metric(**item | {"criteria": tuple(item["criteria"])}) for item in record["metrics"]],
            answer_layout=AnswerLayout(record["answer_layout"]),
        )
