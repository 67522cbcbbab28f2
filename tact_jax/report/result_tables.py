"""The tables of evaluation results, in the paper's layout, and the notes under them."""

import collections
from collections.abc import Collection, Iterator, Sequence

from tact_jax.dialogue.behaviour import count_agent_tokens
from tact_jax.dialogue.records import Recovery
from tact_jax.evaluation.judge_quality import get_quality_notes
from tact_jax.evaluation.records import (
    CaseStatus,
    DialogueLine,
    JudgeRecord,
    Manifest,
    RatingLine,
    RatingStatus,
    get_case_status,
    get_rating_status,
)
from tact_jax.report import behaviour
from tact_jax.report.bootstrap import Estimate
from tact_jax.report.entries import Entry
from tact_jax.report.results import Comparison
from tact_jax.report.tables import Table, format_estimate, format_number

_MIN_CLUSTER_COUNT = 10
_RECOVERY_HEADINGS = {Recovery.REPAIRED: "Repaired", Recovery.REPLACED: "To none"}
_DEFAULT_TEMPERATURE_NOTE = "accepts no temperature, and sampled at its default."


def describe_comparison(comparison: Comparison) -> str:
    """Returns a title that names the panel, subset, partner and judge."""
    manifest = comparison.manifest
    judged = f"judged by {comparison.judge['name']}" if comparison.judge else "not judged"
    partner = f"{'chats with' if comparison.entries[0].is_chat else 'with'} {manifest['partner']}"
    return f"{manifest['panel']}, {comparison.subset} ({comparison.cases} cases), {partner}, {judged}"


def get_setting_notes(manifest: Manifest, judge: JudgeRecord | None) -> list[str]:
    """Returns a note that names the prompts, and one on the quality of a local `judge`."""
    notes = [f"Prompts: {manifest['identity']['prompts']['name']}."]
    if judge:
        notes[0] += f" Judge's prompts: {judge['identity']['prompts']['name']}."
        notes += get_quality_notes(judge)
    return notes


def get_evaluation_notes(name: str, manifest: Manifest, dialogues: Collection[DialogueLine]) -> list[str]:
    """Returns warnings about training overlap, ignored temperatures and missing token counts."""
    notes = []
    if overlap_count := manifest["trained_on"]:
        notes.append(f"{name} was trained on {overlap_count} of this panel's cases, so it is not held out.")
    turns = [turn for dialogue in dialogues for turn in dialogue["turns"]]
    for seat, speaker in (("A", name), ("B", f"The partner of {name}")):
        if any("default_temperature" in turn for turn in turns if turn["seat"] == seat):
            notes.append(f"{speaker} {_DEFAULT_TEMPERATURE_NOTE}")
    counted = sum(count_agent_tokens(dialogue["turns"]) is not None for dialogue in dialogues)
    if 0 < counted < len(dialogues):
        notes.append(f"Only {counted} of the {len(dialogues)} dialogues of {name} have the endpoint's token counts.")
    return notes


def get_rating_notes(judge_name: str, ratings: Sequence[RatingLine]) -> list[str]:
    """Returns a warning if the judge ignored its temperature."""
    if any("default_temperature" in line for line in ratings):
        return [f"{judge_name} {_DEFAULT_TEMPERATURE_NOTE}"]
    return []


def get_comparison_notes(comparison: Comparison) -> list[str]:
    """Returns the notes on the settings, the judge and each evaluation of `comparison`."""
    notes = get_setting_notes(comparison.manifest, comparison.judge)
    if comparison.judge and (key := comparison.judge_key):
        ratings = [line for entry in comparison.entries if key in entry.ratings for line in entry.ratings[key].lines]
        notes += get_rating_notes(comparison.judge["name"], ratings)
    for agent in comparison.agents:
        if len(agent.entries) > 1:
            seeds = ", ".join(str(entry.evaluation.manifest["seed"]["seed"]) for entry in agent.entries)
            notes.append(f"{agent.name} is the mean of seeds {seeds}. Its intervals cover seeds and scenarios.")
    for entry in comparison.entries:
        notes += get_evaluation_notes(entry.name, entry.evaluation.manifest, entry.dialogues.values())
    return notes


def get_interval_notes(comparison: Comparison) -> list[str]:
    """Returns a warning if the panel has too few scenarios for a percentile bootstrap."""
    if comparison.cluster_count < _MIN_CLUSTER_COUNT:
        return [f"With so few scenarios ({comparison.cluster_count}), these intervals are too narrow."]
    return []


def make_mean_table(comparison: Comparison) -> Table:
    """Returns each agent's means, and how many cases were played and rated."""
    rated_metrics = [metric.name for metric in comparison.rubric.metrics] if comparison.judge else []
    metrics = [*rated_metrics, "tokens", "turns"]
    formats = comparison.formats
    rows = [
        [
            row.name,
            *(format_number(row.means[metric].value, formats[metric].digits) for metric in metrics),
            f"{row.means['turns'].cases}/{comparison.cases}",
            f"{row.means[comparison.primary_metric].cases}/{comparison.cases}",
        ]
        for row in comparison.rows
    ]
    columns = ["Agent", *(formats[metric].heading for metric in metrics), "Played", "Rated"]
    return Table(describe_comparison(comparison), columns, rows, get_comparison_notes(comparison))


def make_result_tables(comparison: Comparison) -> Iterator[Table]:
    """Yields the means, the intervals of the summary metrics the agent's behaviour, and any slices."""
    yield make_mean_table(comparison)
    rated_metrics = [metric.name for metric in comparison.rubric.metrics if metric.is_summary and comparison.judge]
    yield _make_interval_table(
        "95% intervals and paired differences",
        comparison,
        metrics=[*rated_metrics, "tokens", "turns"],
        notes=get_interval_notes(comparison),
    )
    measured_metrics = [
        metric
        for metric in behaviour.HEADINGS
        if metric not in behaviour.ACTION_CATEGORIES and any(row.means[metric].cases for row in comparison.rows)
    ]
    if comparison.benchmark.has_action_types:
        yield _make_interval_table("The agent's actions", comparison, measured_metrics)
        yield _make_interval_table("The mix of the agent's actions", comparison, list(behaviour.ACTION_CATEGORIES))
    elif measured_metrics:
        yield _make_interval_table("The agent's messages", comparison, measured_metrics)
    if comparison.slices:
        yield make_slice_table(comparison)


def make_slice_table(comparison: Comparison) -> Table:
    """Returns the primary metric and tokens of each agent in each slice, and their differences from the baseline."""
    metrics = [comparison.primary_metric, "tokens"] if comparison.judge else ["tokens"]
    formats = comparison.formats
    has_differences = len(comparison.rows) > 1
    columns = ["Slice", "Agent", "Cases", *(formats[metric].heading for metric in metrics)]
    if has_differences:
        columns += [f"{formats[metric].heading} minus {comparison.baseline}" for metric in metrics]
    rows = []
    for subset in comparison.slices:
        for row in subset.rows:
            cells = [subset.subset, row.name, str(subset.cases)]
            cells += [format_estimate(row.means[metric], formats[metric].digits) for metric in metrics]
            if has_differences:
                cells += [
                    format_estimate(row.differences.get(metric, Estimate(None)), formats[metric].digits, "+")
                    for metric in metrics
                ]
            rows.append(cells)
    notes = []
    if any(subset.cluster_count < _MIN_CLUSTER_COUNT for subset in comparison.slices):
        notes.append(f"The intervals of a slice with fewer than {_MIN_CLUSTER_COUNT} scenarios are too narrow.")
    return Table(f"Slices: {describe_comparison(comparison)}", columns, rows, notes)


def _make_interval_table(
    subject: str, comparison: Comparison, metrics: Sequence[str], notes: Sequence[str] = ()
) -> Table:
    formats = comparison.formats

    def format_row(name: str, estimates: dict[str, Estimate], sign: str = "") -> list[str]:
        return [name, *(format_estimate(estimates[metric], formats[metric].digits, sign) for metric in metrics)]

    rows = [format_row(row.name, row.means) for row in comparison.rows]
    rows += [format_row(f"{row.name} minus {comparison.baseline}", row.differences, "+") for row in comparison.rows[1:]]
    columns = ["Agent", *(formats[metric].heading for metric in metrics)]
    return Table(f"{subject}: {describe_comparison(comparison)}", columns, rows, list(notes))


def has_failures(entries: Sequence[Entry]) -> bool:
    """Returns whether `make_failure_table` would show a nonzero count or an unusable judge."""
    counts = (count for entry in entries for count in _count_failures(entry).values())
    has_unusable_judge = any(not ratings.scores for entry in entries for ratings in entry.ratings.values())
    return has_unusable_judge or any(map(any, counts))


def make_failure_table(entries: Sequence[Entry]) -> Table:
    """Returns each evaluation's counts of malformed actions, incomplete dialogues and failed ratings."""
    counts = [_count_failures(entry) for entry in entries]
    headings = list(counts[0])
    notes = []
    if all(entry.is_chat for entry in entries):  # A chat message is never malformed.
        headings = [heading for heading in headings if heading not in _RECOVERY_HEADINGS.values()]
    else:
        notes.append("Malformed actions are counted as agent/partner.")
    rows = []
    for entry, entry_counts in zip(entries, counts, strict=True):
        manifest = entry.evaluation.manifest
        cells = ("/".join(map(str, entry_counts[heading])) for heading in headings)
        rows.append([entry.name, manifest["panel"], manifest["partner"], *cells])
        notes += [
            f"{ratings.judge['name']} has no valid rating for {entry.name} on {manifest['panel']}."
            for ratings in entry.ratings.values()
            if not ratings.scores
        ]
    return Table("What went wrong", ["Agent", "Panel", "Partner", *headings], rows, notes)


def _count_failures(entry: Entry) -> dict[str, list[int]]:
    """Returns the counts by heading: one for each seat for a recovery, and otherwise one."""
    last_lines = {line["case"]: line for line in entry.lines}.values()
    recoveries = collections.Counter(
        (turn.get("recovery"), turn["seat"]) for line in last_lines for turn in line.get("turns", ())
    )
    rating_lines = [line for ratings in entry.ratings.values() for line in ratings.lines]
    rating_statuses = collections.Counter(map(get_rating_status, rating_lines))
    dialogue_outage_count = sum(get_case_status(line) == CaseStatus.OUTAGE for line in entry.lines)
    return {
        **{heading: [recoveries[kind, seat] for seat in "AB"] for kind, heading in _RECOVERY_HEADINGS.items()},
        "Too long": [sum(get_case_status(line) == CaseStatus.TOO_LONG for line in last_lines)],
        "Outages": [dialogue_outage_count + rating_statuses[RatingStatus.OUTAGE]],
        "Bad ratings": [rating_statuses[RatingStatus.INVALID]],
        "Clarified": [sum(line["clarified"] for line in rating_lines)],
    }


def flatten_comparison(comparison: Comparison) -> Iterator[dict[str, object]]:
    """Yields the rows of results.csv: one for each agent and metric, and then the same for each slice."""
    manifest = comparison.manifest
    judge = comparison.judge
    setting = {
        "panel": manifest["panel"],
        "subset": comparison.subset,
        "partner": manifest["partner"],
        "prompts": manifest["identity"]["prompts"]["name"],
        "judge": judge["name"] if judge else None,
        "judge_prompts": judge["identity"]["prompts"]["name"] if judge else None,
        "panel_cases": comparison.cases,
    }
    for row in comparison.rows:
        for metric, mean in row.means.items():
            difference = row.differences.get(metric, Estimate(None))
            yield {
                "agent": row.name,
                **setting,
                "metric": metric,
                **vars(mean),
                "baseline": comparison.baseline,
                **{f"difference_{field}": value for field, value in vars(difference).items()},
            }
    for subset in comparison.slices:
        yield from flatten_comparison(subset)
