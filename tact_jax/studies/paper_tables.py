"""The evaluations that each of the paper's Tables 1 to 5 needs, and our results beside the published ones.

`paper_results.csv` contains the figures of Gong et al., arXiv 2609.35749.
"""

import csv
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from tact_jax.dialogue.scenario import AGENTSENSE, SOTOPIA
from tact_jax.report.result_tables import get_setting_notes
from tact_jax.report.results import Comparison
from tact_jax.report.tables import MISSING, Table, format_number

LLAMA = "llama-3.1-8b"
UNTRAINED_METHODS = ("initial", "concise", "sotopia_rl")
_METRIC_NAMES = {"goal_percent": "goal", "messages": "turns"}  # From paper_results.csv's names to a report's.
_PANEL_BENCHMARKS = {"all": SOTOPIA, "hard": SOTOPIA, "agentsense": AGENTSENSE}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reproduction:
    """The models and data that the tables need besides the training config. None keeps the method's gin setting."""

    agentsense_panel: str = "agentsense"
    llama: str = "meta-llama/Llama-3.1-8B-Instruct"
    sotopia_rl: str | None = None
    demonstrations: str | None = None
    preferences: str | None = None

    def get_panel(self, benchmark: str) -> str | None:
        """Returns the panel that replaces `EvalConfig.panel` for `benchmark`, if any."""
        return {AGENTSENSE: self.agentsense_panel}.get(benchmark)


@dataclasses.dataclass(frozen=True)
class EvaluationSpec:
    """One evaluation that a table needs."""

    method: str
    partner: str
    benchmark: str

    @property
    def directory_name(self) -> str:
        return f"{self.method}-{self.benchmark}-vs-{self.partner}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _FigureKey:
    spec: EvaluationSpec
    is_hard: bool
    judge: str
    metric: str


def get_evaluation_specs(table_number: int) -> list[EvaluationSpec]:
    """Returns the table's distinct evaluations, in the paper's order."""
    return list(dict.fromkeys(key.spec for key in _read_published_figures(table_number)))


def make_paper_tables(
    table_number: int, comparisons: Sequence[Comparison], specs: Mapping[Path, EvaluationSpec]
) -> list[Table]:
    """Returns a table for each judged comparison, with cells of the form `ours (the paper's)`.

    `specs` is keyed by evaluation path. A judge that the paper did not use is shown beside the paper's first judge.
    """
    figures = _read_published_figures(table_number)
    paper_judges = list(dict.fromkeys(key.judge for key in figures))
    metrics = list(dict.fromkeys(key.metric for key in figures))
    tables = []
    for comparison in comparisons:
        if not comparison.judge:
            continue
        judge = comparison.judge["name"]
        paper_judge = judge if judge in paper_judges else paper_judges[0]
        formats = comparison.formats
        rows = []
        for row, agent in zip(comparison.rows, comparison.agents, strict=True):
            cells = [row.name]
            for metric in metrics:
                spec = specs[agent.entries[0].evaluation.path]
                key = _FigureKey(spec=spec, is_hard=comparison.subset == "hard", judge=paper_judge, metric=metric)
                value = format_number(row.means[metric].value, formats[metric].digits)
                cells.append(f"{value} ({figures.get(key, MISSING)})")
            rows.append([*cells, f"{row.means[comparison.primary_metric].cases}/{comparison.cases}"])
        manifest = comparison.manifest
        note = f"Ours: {manifest['panel']}, judged by {judge}. The paper's (arXiv 2609.35749): judged by {paper_judge}."
        tables.append(
            Table(
                title=f"Table {table_number}, {comparison.subset}, with {manifest['partner']}: ours (the paper's)",
                columns=["Method", *(formats[metric].heading for metric in metrics), "Rated"],
                rows=rows,
                notes=[note, *get_setting_notes(manifest, comparison.judge)],
            )
        )
    return tables


def _read_published_figures(table_number: int) -> dict[_FigureKey, str]:
    with Path(__file__).with_name("paper_results.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["table"] == str(table_number)]
    return {
        _FigureKey(
            spec=EvaluationSpec(row["method"], row["partner"], _PANEL_BENCHMARKS[row["panel"]]),
            is_hard=row["panel"] == "hard",
            judge=row["judge"],
            metric=_METRIC_NAMES.get(row["metric"], row["metric"]),
        ): row["value"]
        for row in rows
    }
