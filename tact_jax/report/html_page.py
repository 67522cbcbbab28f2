"""Renders report.html: one file that needs no network, and whose policy allows only its own script."""

import base64
import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from tact_jax.report import charts, result_tables, transcripts
from tact_jax.report.entries import Entry
from tact_jax.report.results import Comparison, PooledAgent, list_entries
from tact_jax.report.slices import find_slices
from tact_jax.report.tables import format_estimate
from tact_jax.report.training import Run, make_training_tables
from tact_jax.report.verdict import VerdictReport
from tact_jax.runs.schema import JsonObject
from tact_jax.utils.escaping import escape_control_characters

_TEMPLATE_DIRECTORY = Path(__file__).parent / "page"
_BASELINE_COLOUR = "#6b7280"
_AGENT_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6a3d9a", "#8c6d31", "#111111")


def render_report_page(
    groups: Sequence[list[PooledAgent]], comparisons: Sequence[Comparison], runs: Sequence[Run]
) -> str:
    """Returns the page of `tact report`. Each of `groups` contains comparable agents, with the baseline first."""
    colours = _assign_colours(groups, runs)
    entry_groups = [list_entries(group) for group in groups]
    entries = list(itertools.chain(*entry_groups))
    results = []
    shown_subsets = set()
    for comparison in comparisons:
        subset_key = (comparison.entries[0].comparability, comparison.subset)
        has_chart = comparison.subset == "all" or len(comparisons) == 1
        results.append(
            {
                "title": result_tables.describe_comparison(comparison),
                "agents": comparison.agents,
                "rows": _format_estimate_rows(comparison, only_rated=subset_key in shown_subsets),
                "notes": result_tables.get_comparison_notes(comparison) + result_tables.get_interval_notes(comparison),
                "slice_table": result_tables.make_slice_table(comparison) if comparison.slices else None,
                "chart": charts.plot_frontier(comparison, colours) if has_chart else None,
            }
        )
        shown_subsets.add(subset_key)
    return _render_template(
        "report.html",
        colours=colours,
        sources=_collect_sources(entry_groups, runs, colours),
        results=results,
        failure_table=result_tables.make_failure_table(entries) if result_tables.has_failures(entries) else None,
        training_tables=list(make_training_tables(runs)),
        training_curves=charts.plot_training_curves(runs, colours) if runs else None,
        funnels={run.name: charts.plot_funnel(run) for run in runs},
    )


def render_verdict_page(report: VerdictReport) -> str:
    """Returns the page of `tact compare`."""
    entries = [report.baseline, report.agent]
    colours = _assign_colours([[PooledAgent(entry.name, [entry]) for entry in entries]], [])
    decision = report.decision
    tokens = report.metrics["tokens"]
    colour = colours[report.agent.name]
    return _render_template(
        "verdict.html",
        colours=colours,
        sources=_collect_sources([entries], [], colours),
        report=report,
        token_chart=charts.plot_difference(tokens.scale_difference(decision.tokens), 0, colour, is_lower_better=True),
        score_chart=charts.plot_difference(
            report.primary.scale_difference(decision.score), -decision.margin * report.primary.scale, colour
        ),
    )


def _assign_colours(groups: Sequence[Sequence[PooledAgent]], runs: Sequence[Run]) -> dict[str, str]:
    """Maps each name to one colour for the whole page. A run has the colour of its first evaluated step."""
    palette = itertools.cycle(_AGENT_COLOURS)
    agent_names = {agent.name for group in groups for agent in group[1:] or group}
    colours = {group[0].name: _BASELINE_COLOUR for group in groups if group[0].name not in agent_names}
    for agent in itertools.chain(*groups):
        if agent.name not in colours:
            colours[agent.name] = next(palette)
        colours |= {entry.name: colours[agent.name] for entry in agent.entries}
    for run in runs:
        step_colours = (colour for name, colour in colours.items() if name.partition("@")[0] == run.name)
        colours[run.name] = colours.get(run.name) or next(step_colours, None) or next(palette)
    return colours


def _format_estimate_rows(comparison: Comparison, only_rated: bool) -> list[tuple[str, list[tuple[str, str]]]]:
    """Returns each measured metric's heading, with every agent's mean and its difference from the baseline.

    `only_rated` omits the metrics that no judge affects, which the first judge's table already shows.
    """
    formats = comparison.formats
    rows = []
    for metric in [metric.name for metric in comparison.rubric.metrics] if only_rated else formats:
        metric_format = formats[metric]
        if not (metric_format.is_shown and any(row.means[metric].cases for row in comparison.rows)):
            continue
        cells = [
            (
                format_estimate(row.means[metric], metric_format.digits),
                format_estimate(row.differences[metric], metric_format.digits, "+") if row.differences else "",
            )
            for row in comparison.rows
        ]
        rows.append((metric_format.heading, cells))
    for heading, metric in (("Played", "turns"), ("Rated", comparison.primary_metric)):
        rows.append((heading, [(f"{row.means[metric].cases}/{comparison.cases}", "") for row in comparison.rows]))
    return rows


def _collect_sources(
    groups: Sequence[list[Entry]], runs: Sequence[Run], colours: Mapping[str, str]
) -> dict[str, JsonObject]:
    """Returns the browser's data for each evaluation and run, by a unique label. Baselines follow their agents."""
    sources: dict[str, JsonObject] = {}
    for baseline, *agents in groups:
        baseline_index = len(sources) + len(agents)
        slices = find_slices(entry.dialogues for entry in (baseline, *agents))
        for entry in (*agents, baseline):
            manifest = entry.evaluation.manifest
            label = escape_control_characters(f"{entry.name} on {manifest['panel']} with {manifest['partner']}")
            if label in sources:
                label += f" ({len(sources) + 1})"
            sources[label] = {
                "name": entry.name,
                "colour": colours[entry.name],
                "isChat": entry.is_chat,
                "baselineIndex": None if entry is baseline else baseline_index,
                **transcripts.describe_evaluation(entry, baseline, slices),
            }
    for run in runs:
        if run.dialogues:
            sources[f"Training of {run.name}"] = {
                "name": run.name,
                "colour": colours[run.name],
                "isChat": run.is_chat,
                "dialogues": transcripts.make_run_transcripts(run),
            }
    return sources


def _render_template(name: str, **variables: object) -> str:
    script = (_TEMPLATE_DIRECTORY / "browser.js").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["json"] = _encode_json
    environment.filters["printable"] = escape_control_characters
    script_hash = hashlib.sha256(script.encode()).digest()
    return environment.get_template(name).render(script=script, script_hash=script_hash, **variables)


def _encode_json(value: object) -> str:
    """Escapes `<`, so that no string can close the script element that contains the JSON."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
