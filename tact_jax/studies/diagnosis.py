"""The tables of the continuation study: whether a gain measured on one reply predicts the final Goal score."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tact_jax.dialogue.records import ORIGINAL
from tact_jax.dialogue.scenario import SOTOPIA
from tact_jax.evaluation.benchmark import get_benchmark
from tact_jax.method.funnel import get_eligible_proposals, get_proposals
from tact_jax.report.bootstrap import Bootstrap
from tact_jax.report.tables import Table, format_estimate
from tact_jax.studies.continuations import StudyNode, format_case_id, get_played_branches

type _Record = Mapping[str, Any]


class _Outcome(NamedTuple):
    """Means over an action's continuations. The remaining tokens and turns include the action."""

    goal: float
    remaining_tokens: float
    remaining_turns: float


@dataclasses.dataclass(frozen=True)
class _Pair:
    """A candidate and its original, both with rated continuations."""

    cluster: str
    third: int
    gain_difference: float | None  # G_k (Eq. 4).
    goal_difference: float
    is_eligible: bool


type _NodeOutcomes = tuple[StudyNode, dict[str, _Outcome]]


def build_diagnosis_tables(
    nodes: Sequence[StudyNode],
    repeat_count: int,
    dialogues: Mapping[str, _Record],
    scores: Mapping[str, Mapping[str, float]],
) -> list[Table]:
    """Returns Tables 20 to 22. An action is included only if all its continuations were played and rated."""
    results = [(node, _compute_outcomes(node, repeat_count, dialogues, scores)) for node in nodes]
    bootstrap = Bootstrap((node["cluster"] for node in nodes), get_benchmark(SOTOPIA).bootstrap_seed)
    pairs = [
        _Pair(
            cluster=node["cluster"],
            third=node["third"],
            gain_difference=branch["gain_over_original"],
            goal_difference=outcomes[name].goal - outcomes[ORIGINAL].goal,
            is_eligible=name in get_eligible_proposals(node),
        )
        for node, outcomes in results
        for name, branch in get_proposals(node).items()
        if ORIGINAL in outcomes and name in outcomes and get_played_branches(node)[name] != ORIGINAL
    ]
    return [
        _build_gain_table(pairs, bootstrap),
        _build_selector_table(results, bootstrap),
        _build_correlation_table(pairs, results, bootstrap),
    ]


def _compute_outcomes(
    node: StudyNode, repeat_count: int, dialogues: Mapping[str, _Record], scores: Mapping[str, Mapping[str, float]]
) -> dict[str, _Outcome]:
    outcomes = {}
    for name, played_branch in get_played_branches(node).items():
        cases = [format_case_id(node, played_branch, repeat_index) for repeat_index in range(repeat_count)]
        if not all(case in scores and case in dialogues for case in cases):
            continue
        continuations = [dialogues[case]["turns"][node["turn"] + 1 :] for case in cases]
        token_counts = [sum(turn["cost"] for turn in turns if turn["seat"] == "A") for turns in continuations]
        outcomes[name] = _Outcome(
            goal=statistics.fmean(scores[case]["goal"] for case in cases),
            remaining_tokens=(node["branches"][name]["cost"] or 0) + statistics.fmean(token_counts),
            remaining_turns=1 + statistics.fmean(map(len, continuations)),
        )
    return outcomes


def _build_gain_table(pairs: list[_Pair], bootstrap: Bootstrap) -> Table:
    positive = [(pair, pair.gain_difference) for pair in pairs if pair.gain_difference and pair.gain_difference > 0]
    thresholds = {
        third: np.percentile([difference for pair, difference in positive if pair.third == third], 75)
        for third in {pair.third for pair, _ in positive}
    }
    groups = {
        "All pairs": pairs,
        "Positive G": [pair for pair, _ in positive],
        "Upper quartile of positive G": [pair for pair, difference in positive if difference >= thresholds[pair.third]],
    }
    series = [[(pair.cluster, pair.goal_difference) for pair in group] for group in groups.values()]
    rows = [
        [name, str(mean.cases), format_estimate(mean, sign="+")]
        for name, mean in zip(groups, bootstrap.estimate_means(series), strict=True)
    ]
    return Table("Goal, candidate minus original (Table 20)", ["Pairs", "Count", "Goal"], rows)


def _select_best(branches: Mapping[str, _Record], key: Callable[[_Record], float]) -> list[str]:
    best_value = max(map(key, branches.values()))
    return [name for name, branch in branches.items() if key(branch) == best_value]


def _apply_selectors(node: StudyNode) -> dict[str, list[str]]:
    """Returns the branches that each selector may choose. A tie or a random draw counts as their mean."""
    legal = {name: node["branches"][name] for name in get_played_branches(node)}
    eligible = get_eligible_proposals(node)
    return {
        "Shortest legal action": _select_best(legal, lambda branch: -branch["cost"]),
        "IG-only": _select_best(eligible, lambda branch: branch["gain"]),
        "Random among the eligible": list(eligible),
        "TACT": _select_best(eligible, lambda branch: branch["gain"] / branch["cost"]),
    }


def _build_selector_table(results: list[_NodeOutcomes], bootstrap: Bootstrap) -> Table:
    complete = [(node, outcomes) for node, outcomes in results if outcomes.keys() == get_played_branches(node).keys()]
    rows = []
    for selector in _apply_selectors(results[0][0]):
        series: list[list[tuple[str, float]]] = [[] for _ in _Outcome._fields]
        for node, outcomes in complete:
            chosen = [outcomes[name] for name in _apply_selectors(node)[selector]]
            for index, points in enumerate(series):
                difference = statistics.fmean(outcome[index] for outcome in chosen) - outcomes[ORIGINAL][index]
                points.append((node["cluster"], difference))
        estimates = [format_estimate(mean, sign="+") for mean in bootstrap.estimate_means(series)]
        rows.append([selector, str(len(complete)), *estimates])
    headings = ["Selector", "Nodes", "Goal", "Remaining tokens", "Remaining turns"]
    return Table("The selector's choice minus the original (Table 21)", headings, rows)


def _build_correlation_table(pairs: list[_Pair], results: list[_NodeOutcomes], bootstrap: Bootstrap) -> Table:
    scored = [
        (pair, (pair.cluster, pair.gain_difference, pair.goal_difference))
        for pair in pairs
        if pair.gain_difference is not None
    ]
    groups = {
        "Candidate minus original": [point for _, point in scored],
        "Eligible candidate minus original": [point for pair, point in scored if pair.is_eligible],
    }
    specialists = list(get_proposals(results[0][0]))
    if len(specialists) > 1:
        first, second = specialists[:2]
        groups[f"{first} minus {second}".capitalize()] = _compare_specialists(results, first, second)
    rows = [
        [name, str(len(points)), format_estimate(bootstrap.estimate_spearman(points), sign="+")]
        for name, points in groups.items()
    ]
    return Table("Rank correlation of gain with Goal (Table 22)", ["Difference", "Count", "Spearman"], rows)


def _compare_specialists(results: list[_NodeOutcomes], first: str, second: str) -> list[tuple[str, float, float]]:
    """Returns (cluster, gain difference, Goal difference) for each node where the two proposals differ."""
    points = []
    for node, outcomes in results:
        played = get_played_branches(node)
        if not {first, second} <= outcomes.keys() or played[first] == played[second]:
            continue
        first_gain = node["branches"][first]["gain"]
        second_gain = node["branches"][second]["gain"]
        if first_gain is not None and second_gain is not None:
            points.append((node["cluster"], first_gain - second_gain, outcomes[first].goal - outcomes[second].goal))
    return points
