"""The result of `tact compare`: its estimates, its explanation, its tables and comparison.json."""

import dataclasses
from collections.abc import Iterator
from typing import Self

import numpy as np

from tact_jax.errors import UserError
from tact_jax.evaluation.comparison import (
    MAX_REQUIRED_CASES,
    Decision,
    Difference,
    Limits,
    Verdict,
    compute_decision,
    resolve_margin,
)
from tact_jax.evaluation.judge_quality import get_quality_notes
from tact_jax.evaluation.records import CaseRecord, CaseStatus, get_case_status
from tact_jax.evaluation.rubric import Criterion
from tact_jax.report import result_tables
from tact_jax.report.entries import Entry, Ratings
from tact_jax.report.paired_metrics import (
    PairedMetric,
    collect_criterion_metrics,
    collect_dialogue_metrics,
    get_only_ratings,
    get_primary_limits,
)
from tact_jax.report.results import get_clustered_cases
from tact_jax.report.slices import find_slices, format_slice
from tact_jax.report.tables import Table
from tact_jax.runs.schema import JsonObject

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class SliceResult:
    """The differences among the cases whose metadata `column` has `value`."""

    column: str
    value: str
    cases: int
    score: Difference
    tokens: Difference


@dataclasses.dataclass(frozen=True, kw_only=True)
class VerdictReport:
    """An agent against its baseline under one judge. Each entry has only that judge's ratings."""

    agent: Entry
    baseline: Entry
    cases: list[CaseRecord]
    metrics: dict[str, PairedMetric]  # The first is the primary criterion.
    decision: Decision
    slices: list[SliceResult]

    @classmethod
    def from_entries(
        cls, agent: Entry, baseline: Entry, margin: float | None = None, score_range: Limits | None = None
    ) -> Self:
        """`score_range` is required if the primary criterion has no limits. Raises UserError for invalid values."""
        cases = get_clustered_cases([agent, baseline])
        rubric = get_only_ratings(agent).rubric
        limits = get_primary_limits(rubric, score_range)
        metrics = collect_criterion_metrics(agent, baseline, cases, limits) | collect_dialogue_metrics(
            agent, baseline, cases
        )
        scores = metrics[rubric.primary.name].values
        tokens = metrics["tokens"].values
        for score in np.concatenate([scores.agent, scores.baseline]):
            if score < limits[0] or score > limits[1]:
                raise UserError(f"A score of {rubric.primary.name} is {score:g}, which is outside --score_range.")
        slices = []
        for (column, value), case_ids in find_slices([agent.dialogues, baseline.dialogues]).items():
            mask = np.array([case["id"] in case_ids for case in cases])
            slices.append(
                SliceResult(
                    column=column,
                    value=value,
                    cases=len(case_ids),
                    score=scores.select_cases(mask).estimate_difference(),
                    tokens=tokens.select_cases(mask).estimate_difference(),
                )
            )
        decision = compute_decision(scores, tokens, resolve_margin(margin, limits))
        return cls(agent=agent, baseline=baseline, cases=cases, metrics=metrics, decision=decision, slices=slices)

    @property
    def ratings(self) -> Ratings:
        return get_only_ratings(self.agent)

    @property
    def criterion(self) -> Criterion:
        return self.ratings.rubric.primary

    @property
    def primary(self) -> PairedMetric:
        return self.metrics[self.criterion.name]

    @property
    def cluster_count(self) -> int:
        return len({case["cluster"] for case in self.cases})

    @property
    def margin_text(self) -> str:
        unit = " points" if self.primary.scale == 100 else ""
        return f"{self.decision.margin * self.primary.scale:g}{unit}"

    @property
    def reasons(self) -> list[str]:
        """The outcome of each condition and, if the verdict is inconclusive, what would decide it."""
        decision = self.decision
        tokens = decision.tokens
        change = f"{abs(tokens.difference / tokens.baseline):.1%} " if tokens.difference and tokens.baseline else ""
        token_outcome = {
            Verdict.PASS: f"uses {change}fewer tokens than",
            Verdict.FAIL: f"uses {change}more tokens than",
            Verdict.INCONCLUSIVE: "is not shown to use fewer tokens than",
        }[decision.token_verdict]
        score_outcome = {
            Verdict.PASS: "is no worse than",
            Verdict.FAIL: "is worse by more than",
            Verdict.INCONCLUSIVE: "may or may not be within",
        }[decision.score_verdict]
        reasons = [
            f"{self.agent.name} {token_outcome} {self.baseline.name}.",
            f"Its `{self.criterion.name}` score {score_outcome} the margin of {self.margin_text}.",
        ]
        if decision.verdict == Verdict.INCONCLUSIVE:
            reasons.append(self._describe_required_cases())
        return reasons

    def _describe_required_cases(self) -> str:
        required_cases = self.decision.required_cases
        if not (self.decision.score.pairs and self.decision.tokens.pairs):
            return "No case has a rating and a token count for both agents."
        if self.cluster_count < 2:
            return "An interval needs at least two scenarios."
        if required_cases is None:
            return f"If these results are typical, even {MAX_REQUIRED_CASES:,} cases would not decide it."
        if required_cases <= len(self.cases):
            return "The missing results would probably decide it. Rerun the command to retry them."
        return (
            f"If these results are typical, about {required_cases:,} cases would decide it, as a "
            f"{self.decision.projected_verdict}. This panel has {len(self.cases):,}; add new scenarios."
        )

    @property
    def notes(self) -> list[str]:
        """Warnings that qualify the verdict."""
        judge = self.ratings.judge
        entries = (self.agent, self.baseline)
        notes = get_quality_notes(judge)
        notes += result_tables.get_rating_notes(
            judge["name"], [*self.ratings.lines, *get_only_ratings(self.baseline).lines]
        )
        scores = self.primary.values
        if missing_count := int((~(scores.is_complete & self.metrics["tokens"].values.is_complete)).sum()):
            notes.append(
                f"{missing_count} of {len(self.cases)} cases lack a dialogue, a rating or a token count. "
                "The intervals allow for the worst and the best values that they could have."
            )
            notes += [f"For {entry.name}, {cause}" for entry in entries for cause in _describe_missing_causes(entry)]
        observed = np.concatenate([scores.agent, scores.baseline])
        if len(set(observed[~np.isnan(observed)])) == 1:
            notes.append(
                f"Every dialogue has the same `{self.criterion.name}` score. Check that the judge can detect a failure."
            )
        if len({entry.evaluation.manifest.get("model") for entry in entries}) > 1:
            notes.append("The agents have different base models, and each one's tokenizer counts its tokens.")
        for entry in entries:
            notes += result_tables.get_evaluation_notes(entry.name, entry.evaluation.manifest, entry.dialogues.values())
        return notes

    def make_metric_table(self) -> Table:
        """Returns each metric's means and paired difference."""
        rows = []
        for metric in self.metrics.values():
            difference = metric.values.estimate_difference()
            rows.append(
                [
                    metric.heading,
                    metric.format_value(difference.baseline),
                    metric.format_value(difference.agent),
                    metric.format_difference(difference),
                    f"{difference.pairs}/{len(self.cases)}",
                ]
            )
        columns = ["Per dialogue", self.baseline.name, self.agent.name, "Difference [95%]", "Pairs"]
        return Table("All metrics", columns, rows)

    def make_tables(self) -> list[Table]:
        """Returns the metrics, the slices if the panel has any, and the failures if any occurred."""
        tables = [self.make_metric_table()]
        if self.slices:
            tokens = self.metrics["tokens"]
            rows = [
                [
                    format_slice(result.column, result.value),
                    str(result.cases),
                    self.primary.format_difference(result.score),
                    tokens.format_difference(result.tokens),
                ]
                for result in self.slices
            ]
            columns = ["Slice", "Cases", self.primary.heading, tokens.heading]
            note = "Slices do not affect the verdict, and their intervals are not corrected for their number."
            tables.append(Table("Differences by slice", columns, rows, [note]))
        if result_tables.has_failures([self.agent, self.baseline]):
            tables.append(result_tables.make_failure_table([self.baseline, self.agent]))
        return tables

    def to_record(self) -> JsonObject:
        """Returns the content of comparison.json. Scores are in the rubric's units: a boolean is from 0 to 1."""
        manifest = self.agent.evaluation.manifest
        return {
            "format_version": FORMAT_VERSION,
            "verdict": self.decision.verdict,
            "reasons": self.reasons,
            "notes": self.notes,
            "criterion": self.criterion.name,
            "margin": self.decision.margin,
            "required_cases": self.decision.required_cases,
            "projected_verdict": self.decision.projected_verdict,
            "agent": _describe_entry(self.agent),
            "baseline": _describe_entry(self.baseline),
            "partner": manifest["partner"],
            "judge": self.ratings.judge["name"],
            "panel": manifest["panel"],
            "cases": len(self.cases),
            "scenarios": self.cluster_count,
            "metrics": {name: vars(metric.values.estimate_difference()) for name, metric in self.metrics.items()},
            "slices": [dataclasses.asdict(result) for result in self.slices],
        }


def _describe_missing_causes(entry: Entry) -> Iterator[str]:
    """Yields the last error of each kind that left a case without a dialogue or a rating."""
    last_lines = {get_case_status(line): line for line in entry.evaluation.read_last_lines().values()}
    if line := last_lines.get(CaseStatus.TOO_LONG):
        yield f"{line['case']} exceeded the context. Raise Hardware.max_context or shorten the scenario."
    if line := last_lines.get(CaseStatus.OUTAGE):
        yield f"{line['case']} failed at an endpoint: {line['outage']}"
    ratings = get_only_ratings(entry)
    for rating in reversed(ratings.lines):
        if rating["case"] not in ratings.scores and (error := rating.get("failure") or rating.get("outage")):
            yield f"the rating of {rating['case']} failed: {error}"
            break


def _describe_entry(entry: Entry) -> JsonObject:
    evaluation = entry.evaluation
    return {"name": entry.name, "model": evaluation.manifest.get("model"), "evaluation": str(evaluation.path)}
