"""Decides whether an agent uses fewer tokens than its baseline, at a score that is no worse than a margin."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float

from tact_jax.errors import UserError
from tact_jax.evaluation.intervals import ClusteredDifferences, compute_score_lower_bound, compute_t_lower_bound

DEFAULT_MARGIN_FRACTION = 0.05  # Of the primary criterion's scale.
MAX_REQUIRED_CASES = 100_000
_PROJECTION_GROWTH = 1.05  # The ratio of successive panel sizes that `_project_decision` tries.

type Limits = tuple[float, float]  # The minimum and the maximum of a scale.


class Verdict(enum.StrEnum):
    """The outcome of a comparison, or of one of its two conditions."""

    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Difference:
    """The agent's mean minus the baseline's over `pairs` complete pairs, and a 95% interval for the whole panel.

    A value is None if there is no complete pair, and a bound also if the panel has one cluster.
    """

    agent: float | None = None
    baseline: float | None = None
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    pairs: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairedValues:
    """One metric of the agent and of the baseline, for every case of a panel. NaN marks a missing value."""

    clusters: np.ndarray
    agent: Float[np.ndarray, " cases"]
    baseline: Float[np.ndarray, " cases"]
    limits: Limits | None = None  # None for an unbounded metric, such as tokens.

    @property
    def is_complete(self) -> np.ndarray:
        return ~np.isnan(self.agent - self.baseline)

    def select_cases(self, selection: np.ndarray | Sequence[int]) -> Self:
        """Returns the cases at `selection`: a mask or indices."""
        return dataclasses.replace(
            self, clusters=self.clusters[selection], agent=self.agent[selection], baseline=self.baseline[selection]
        )

    def estimate_difference(self, replication: float = 1.0) -> Difference:
        """Each bound takes every missing value at the limit that moves it outward, so none can decide a verdict.

        A bounded metric gets the score interval. An unbounded one gets the t interval, and its observed extremes
        serve as limits. `replication` projects the interval to a panel that is so many times as large.
        """
        pairs = self.select_cases(self.is_complete)
        if not len(pairs.clusters):
            return Difference()
        has_interval = len(set(self.clusters)) > 1
        return Difference(
            agent=float(pairs.agent.mean()),
            baseline=float(pairs.baseline.mean()),
            difference=float((pairs.agent - pairs.baseline).mean()),
            low=self._compute_lower_bound(self.agent, self.baseline, replication) if has_interval else None,
            high=-self._compute_lower_bound(self.baseline, self.agent, replication) if has_interval else None,
            pairs=len(pairs.clusters),
        )

    def _compute_lower_bound(
        self, minuends: Float[np.ndarray, " cases"], subtrahends: Float[np.ndarray, " cases"], replication: float
    ) -> float:
        minimum, maximum = self.limits or (np.nanmin([minuends, subtrahends]), np.nanmax([minuends, subtrahends]))
        worst_case = np.nan_to_num(minuends, nan=minimum) - np.nan_to_num(subtrahends, nan=maximum)
        differences = ClusteredDifferences.from_cases(self.clusters, worst_case, replication)
        if self.limits:
            return compute_score_lower_bound(differences, maximum - minimum)
        return compute_t_lower_bound(differences)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decision:
    """The intervals of the primary criterion and of tokens, and the verdict that follows from them."""

    score: Difference
    tokens: Difference
    margin: float
    # If inconclusive: the panel size that would decide if the complete pairs are typical. None if no size up to
    # MAX_REQUIRED_CASES would. It is at most the current size if only missing values prevent a decision.
    required_cases: int | None = None
    projected_verdict: Verdict | None = None  # The verdict at `required_cases`.

    @property
    def score_verdict(self) -> Verdict:
        if self.score.low is not None and self.score.low > -self.margin:
            return Verdict.PASS
        if self.score.high is not None and self.score.high < -self.margin:
            return Verdict.FAIL
        return Verdict.INCONCLUSIVE

    @property
    def token_verdict(self) -> Verdict:
        if self.tokens.high is not None and self.tokens.high < 0:
            return Verdict.PASS
        if self.tokens.low is not None and self.tokens.low > 0:
            return Verdict.FAIL
        return Verdict.INCONCLUSIVE

    @property
    def verdict(self) -> Verdict:
        verdicts = {self.score_verdict, self.token_verdict}
        if Verdict.FAIL in verdicts:
            return Verdict.FAIL
        return Verdict.PASS if verdicts == {Verdict.PASS} else Verdict.INCONCLUSIVE


def resolve_margin(margin: float | None, limits: Limits) -> float:
    """Returns `margin`, by default 5% of the scale. Raises UserError unless 0 <= margin < the scale's width."""
    width = limits[1] - limits[0]
    if margin is None:
        return round(DEFAULT_MARGIN_FRACTION * width, 12)
    if not 0 <= margin < width:
        hint = " For 5 percentage points of a boolean criterion, use 0.05." if width == 1 else ""
        raise UserError(
            f"--margin must be at least 0 and below {width:g}, the width of the primary criterion's scale, "
            f"not {margin:g}.{hint}"
        )
    return margin


def compute_decision(scores: PairedValues, tokens: PairedValues, margin: float) -> Decision:
    """Tests `scores` for non-inferiority at `margin`, and `tokens` for a reduction. Both cover the same cases."""
    decision = _make_decision(scores, tokens, margin)
    if decision.verdict != Verdict.INCONCLUSIVE:
        return decision
    required_cases, verdict = _project_decision(scores, tokens, margin) or (None, None)
    return dataclasses.replace(decision, required_cases=required_cases, projected_verdict=verdict)


def _make_decision(scores: PairedValues, tokens: PairedValues, margin: float, replication: float = 1.0) -> Decision:
    return Decision(
        score=scores.estimate_difference(replication), tokens=tokens.estimate_difference(replication), margin=margin
    )


def _project_decision(scores: PairedValues, tokens: PairedValues, margin: float) -> tuple[int, Verdict] | None:
    """Returns the smallest panel size at which the distribution of the complete pairs decides, and its verdict."""
    is_complete = scores.is_complete & tokens.is_complete
    pair_count = int(is_complete.sum())
    if not pair_count:
        return None
    scores = scores.select_cases(is_complete)
    tokens = tokens.select_cases(is_complete)
    case_count = len(is_complete)
    while case_count <= MAX_REQUIRED_CASES:
        verdict = _make_decision(scores, tokens, margin, case_count / pair_count).verdict
        if verdict != Verdict.INCONCLUSIVE:
            return case_count, verdict
        case_count = _round_up_to_two_digits(case_count * _PROJECTION_GROWTH)
    return None


def _round_up_to_two_digits(value: float) -> int:
    step = 10 ** max(math.floor(math.log10(value)) - 1, 0)
    return int(math.ceil(value / step) * step)
