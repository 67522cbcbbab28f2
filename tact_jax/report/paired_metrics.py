"""The per-case metrics of an agent and its baseline, paired for `tact compare`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tact_jax.dialogue import behaviour
from tact_jax.dialogue.scenario import A, B
from tact_jax.errors import UserError
from tact_jax.evaluation.comparison import Difference, Limits, PairedValues
from tact_jax.evaluation.records import CaseRecord, DialogueLine
from tact_jax.evaluation.rubric import CriterionType, Rubric
from tact_jax.report.bootstrap import Estimate
from tact_jax.report.entries import Entry, Ratings
from tact_jax.report.tables import format_estimate, format_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairedMetric:
    """A metric's values, and how to show them: times `scale`, with `digits` decimals."""

    heading: str
    values: PairedValues
    scale: int = 1
    digits: int = 1

    def format_value(self, value: float | None, sign: str = "") -> str:
        return format_number(self._apply_scale(value), self.digits, sign)

    def scale_difference(self, difference: Difference) -> Estimate:
        values = map(self._apply_scale, (difference.difference, difference.low, difference.high))
        return Estimate(next(values), next(values), next(values), difference.pairs)

    def format_difference(self, difference: Difference) -> str:
        return format_estimate(self.scale_difference(difference), self.digits, "+")

    def _apply_scale(self, value: float | None) -> float | None:
        return None if value is None else value * self.scale


def get_primary_limits(rubric: Rubric, score_range: Limits | None) -> Limits:
    """Returns the scale of the primary criterion: the rubric's, else `score_range`. Raises UserError if neither."""
    criterion = rubric.primary
    if limits := criterion.limits:
        if score_range not in (None, limits):
            raise UserError(f"The rubric gives {criterion.name} the scale {limits}. Omit --score_range.")
        return limits
    if score_range is None:
        raise UserError(
            f"The primary criterion {criterion.name} is a number with no limits, so no interval can rule out a rare, "
            "large loss. Pass --score_range MINIMUM MAXIMUM, or return a bool. Finished work is saved."
        )
    return score_range


def get_only_ratings(entry: Entry) -> Ratings:
    """Returns the ratings of an entry that `read_entry` read."""
    (ratings,) = entry.ratings.values()
    return ratings


def _make_paired_values(
    cases: Sequence[CaseRecord], values: Sequence[Mapping[str, float | None]], limits: Limits | None
) -> PairedValues:
    """`values` has the agent's and the baseline's values, by case."""
    agent, baseline = (np.array([by_case.get(case["id"]) for case in cases], float) for by_case in values)
    clusters = np.array([case["cluster"] for case in cases])
    return PairedValues(clusters=clusters, agent=agent, baseline=baseline, limits=limits)


def collect_criterion_metrics(
    agent: Entry, baseline: Entry, cases: Sequence[CaseRecord], primary_limits: Limits
) -> dict[str, PairedMetric]:
    """Returns a metric for each criterion that the rubric reports, with the primary one first."""
    rubric = get_only_ratings(agent).rubric
    criteria = {criterion.name: criterion for criterion in rubric.criteria}
    metrics = {}
    for metric in rubric.metrics:
        if len(metric.criteria) > 1:  # A mean of several scales, such as SOTOPIA's Avg, is left to `tact report`.
            continue
        criterion = criteria[metric.criteria[0]]
        scores = [
            {case: case_scores[criterion.name] for case, case_scores in get_only_ratings(entry).scores.items()}
            for entry in (agent, baseline)
        ]
        limits = primary_limits if criterion == rubric.primary else criterion.limits
        metrics[criterion.name] = PairedMetric(
            heading=metric.heading,
            values=_make_paired_values(cases, scores, limits),
            scale=metric.scale,
            digits=1 if criterion.type == CriterionType.BOOLEAN else 2,
        )
    return metrics


def collect_dialogue_metrics(agent: Entry, baseline: Entry, cases: Sequence[CaseRecord]) -> dict[str, PairedMetric]:
    """Returns the metrics that need no judge: tokens, turns, and whether a dialogue has a repeat or a leave."""

    def measure_dialogues(
        measure: Callable[[DialogueLine], float | None], limits: Limits | None = None
    ) -> PairedValues:
        values = [{case: measure(line) for case, line in entry.dialogues.items()} for entry in (agent, baseline)]
        return _make_paired_values(cases, values, limits)

    leaving_seat = B if agent.is_chat else A
    return {
        "tokens": PairedMetric(
            heading="Tokens", values=measure_dialogues(lambda line: behaviour.count_agent_tokens(line["turns"]))
        ),
        "turns": PairedMetric(
            heading=agent.evaluation.benchmark.turns_heading,
            values=measure_dialogues(lambda line: len(line["turns"])),
            digits=2,
        ),
        "repeats": PairedMetric(
            heading="Agent repeated %",
            values=measure_dialogues(lambda line: any(behaviour.find_repeats(line["turns"]).values()), (0, 1)),
            scale=100,
        ),
        "leave": PairedMetric(
            heading="Partner left %" if agent.is_chat else "Agent left %",
            values=measure_dialogues(lambda line: behaviour.has_left(line["turns"], leaving_seat), (0, 1)),
            scale=100,
        ),
    }
