"""Means, intervals and paired differences, for each group of comparable evaluations."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tact_jax.dialogue.scenario import Scenario, get_clusters
from tact_jax.errors import UserError
from tact_jax.evaluation.benchmark import Benchmark
from tact_jax.evaluation.records import INITIAL, CaseRecord, JudgeRecord, Manifest
from tact_jax.evaluation.rubric import Rubric
from tact_jax.report.bootstrap import Bootstrap, Estimate, SeedSeries
from tact_jax.report.entries import CaseMetrics, Entry, Ratings
from tact_jax.report.metrics import MetricFormat, get_metric_formats
from tact_jax.report.naming import make_names_unique
from tact_jax.report.slices import find_slices, format_slice


@dataclasses.dataclass(frozen=True)
class PooledAgent:
    """One agent of a report: an evaluation, or one evaluation for each training seed of a method."""

    name: str
    entries: list[Entry]

    def has_name(self, name: str | None) -> bool:
        """Also true for the name before `make_names_unique`."""
        manifest = self.entries[0].evaluation.manifest
        return name in (self.name, manifest["seed"]["name"] if len(self.entries) > 1 else manifest["name"])


@dataclasses.dataclass(frozen=True)
class Row:
    """One agent's estimates, by metric."""

    name: str
    means: dict[str, Estimate]
    differences: dict[str, Estimate]  # From the baseline, on the cases that both have. Empty for the baseline.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """Agents with the same cases, partner, prompts and judge. `rows` and `agents` start with the baseline."""

    subset: str  # `all`, `hard`, or the label of a slice.
    cases: int
    cluster_count: int
    judge: JudgeRecord | None
    judge_key: str | None
    rubric: Rubric
    rows: list[Row]
    agents: list[PooledAgent]
    slices: list[Comparison] = dataclasses.field(default_factory=list)  # Of the subset `all`, by metadata.

    @property
    def baseline(self) -> str:
        return self.agents[0].name

    @property
    def entries(self) -> list[Entry]:
        return list_entries(self.agents)

    @property
    def manifest(self) -> Manifest:
        return self.entries[0].evaluation.manifest

    @property
    def benchmark(self) -> Benchmark:
        return self.entries[0].evaluation.benchmark

    @property
    def primary_metric(self) -> str:
        return self.rubric.metrics[0].name

    @property
    def formats(self) -> dict[str, MetricFormat]:
        return get_metric_formats(self.benchmark, self.rubric)


def group_entries(entries: Sequence[Entry], baseline: str | None = None) -> list[list[PooledAgent]]:
    """Groups comparable entries. Each group starts with the agent named `baseline`, else `initial`, else its first."""
    entries_by_comparability = collections.defaultdict(list)
    for entry in entries:
        entries_by_comparability[entry.comparability].append(entry)
    groups = [_pool_seeds(group) for group in entries_by_comparability.values()]
    agents = list(itertools.chain(*groups))
    if baseline and not any(agent.has_name(baseline) for agent in agents):
        names = sorted({agent.name for agent in agents})
        raise UserError(f"No evaluation is named {baseline!r}. The names are {', '.join(names)}.")
    for group in groups:
        if candidates := [agent for name in (baseline, INITIAL) for agent in group if agent.has_name(name)]:
            first = min(
                candidates, key=lambda agent: (agent.name != baseline, not agent.has_name(baseline), agent.name)
            )
            group.sort(key=lambda agent: agent is not first)
    return groups


def _pool_seeds(entries: Sequence[Entry]) -> list[PooledAgent]:
    """If one seed has several evaluations, the one of its latest step is pooled, and the others stay separate."""
    pools: dict[tuple[str, str], dict[int, Entry]] = collections.defaultdict(dict)
    seeded_entries = [(record, entry) for entry in entries if (record := entry.evaluation.manifest.get("seed"))]
    for record, entry in sorted(seeded_entries, key=lambda pair: (pair[0]["seed"], pair[0]["step"], pair[1].name)):
        pools[record["name"], record["method"]][record["seed"]] = entry
    agents_by_entry = {entry.name: PooledAgent(entry.name, [entry]) for entry in entries}
    for (name, _), entries_by_seed in pools.items():
        if len(entries_by_seed) > 1:
            agent = PooledAgent(name, list(entries_by_seed.values()))
            agents_by_entry |= {entry.name: agent for entry in agent.entries}
    agents = list({id(agent): agent for agent in agents_by_entry.values()}.values())
    names = make_names_unique([agent.name for agent in agents], [agent.entries[0].path for agent in agents])
    return [PooledAgent(name, agent.entries) for name, agent in zip(names, agents, strict=True)]


def list_entries(agents: Iterable[PooledAgent]) -> list[Entry]:
    return [entry for agent in agents for entry in agent.entries]


def compare_agents(agents: list[PooledAgent]) -> Iterator[Comparison]:
    """Yields a comparison for each subset and each judge that has a valid rating, or unjudged ones if none has."""
    group = list_entries(agents)
    cases = get_clustered_cases(group)
    slices = {
        format_slice(column, value): [case for case in cases if case["id"] in case_ids]
        for (column, value), case_ids in find_slices(entry.dialogues for entry in group).items()
    }
    judges: dict[str | None, Ratings | None] = {
        key: ratings for entry in group for key, ratings in entry.ratings.items() if ratings.scores
    }
    for judge_key, ratings in (judges or {None: None}).items():
        metrics = _compute_group_metrics(group, judge_key)
        compare_cases = functools.partial(_compare_cases, agents, metrics, judge_key, ratings)
        for subset, subset_cases in _split_subsets(cases).items():
            comparison = compare_cases(subset, subset_cases)
            if subset == "all":
                comparison.slices.extend(itertools.starmap(compare_cases, slices.items()))
            yield comparison


def _compare_cases(
    agents: list[PooledAgent],
    metrics: Mapping[str, CaseMetrics],
    judge_key: str | None,
    ratings: Ratings | None,
    subset: str,
    cases: Sequence[CaseRecord],
) -> Comparison:
    evaluation = agents[0].entries[0].evaluation
    rubric = ratings.rubric if ratings else evaluation.get_rubric(None)
    return Comparison(
        subset=subset,
        cases=len(cases),
        cluster_count=len({case["cluster"] for case in cases}),
        judge=ratings.judge if ratings else None,
        judge_key=judge_key,
        rubric=rubric,
        rows=_estimate_rows(agents, metrics, list(get_metric_formats(evaluation.benchmark, rubric)), cases),
        agents=agents,
    )


def get_clustered_cases(group: Sequence[Entry]) -> list[CaseRecord]:
    """Returns the panel's cases, clustered by situation. Format version 1 stored a cluster for each table row."""
    scenarios = {case: dialogue["scenario"] for entry in group for case, dialogue in entry.dialogues.items()}
    clusters = get_clusters(map(Scenario.from_record, scenarios.values()))
    return [{**case, "cluster": clusters.get(case["cluster"], case["cluster"])} for case in group[0].evaluation.cases]


def _split_subsets(cases: list[CaseRecord]) -> dict[str, list[CaseRecord]]:
    hard_cases = [case for case in cases if case["hard"]]
    subsets = {}
    if len(hard_cases) < len(cases):
        subsets["all"] = cases
    if hard_cases:
        subsets["hard"] = hard_cases
    return subsets


def _compute_group_metrics(group: Sequence[Entry], judge_key: str | None) -> dict[str, CaseMetrics]:
    """Returns the metrics by entry name, without a reverse KL to another teacher than the group's first."""
    has_version_1 = any(entry.evaluation.is_version_1 for entry in group)
    teachers = [entry.get_teacher(has_version_1) for entry in group]
    first_teacher = next(filter(None, teachers), None)
    metrics = [entry.compute_metrics(judge_key) for entry in group]
    for teacher, entry_metrics in zip(teachers, metrics, strict=True):
        if teacher != first_teacher:
            entry_metrics["reverse_kl"] = {}
    return {entry.name: entry_metrics for entry, entry_metrics in zip(group, metrics, strict=True)}


def _estimate_rows(
    agents: Sequence[PooledAgent],
    metrics: Mapping[str, CaseMetrics],
    metric_names: Sequence[str],
    cases: Sequence[CaseRecord],
) -> list[Row]:
    def get_series(agent: PooledAgent, name: str, paired_agent: PooledAgent | None = None) -> SeedSeries:
        """With `paired_agent`, only the cases that every seed of both agents has."""
        paired_cases = cases
        for entry in list_entries([agent, paired_agent] if paired_agent else []):
            entry_values = metrics[entry.name][name]
            paired_cases = [case for case in paired_cases if case["id"] in entry_values]
        return [
            [(case["cluster"], *values[case["id"]]) for case in paired_cases if case["id"] in values]
            for values in (metrics[entry.name][name] for entry in agent.entries)
        ]

    # All agents' metrics go into one call, since each call draws every resample.
    baseline = agents[0]
    bootstrap = Bootstrap((case["cluster"] for case in cases), baseline.entries[0].evaluation.benchmark.bootstrap_seed)
    means = iter(
        bootstrap.estimate_pooled_ratios([get_series(agent, name) for agent in agents for name in metric_names])
    )
    pairs = list(itertools.product(agents[1:], metric_names))
    differences = iter(
        bootstrap.estimate_pooled_ratios(
            [get_series(agent, name, baseline) for agent, name in pairs],
            baselines=[get_series(baseline, name, agent) for agent, name in pairs],
        )
    )
    return [
        Row(
            name=agent.name,
            means={name: next(means) for name in metric_names},
            differences={} if agent is baseline else {name: next(differences) for name in metric_names},
        )
        for agent in agents
    ]
