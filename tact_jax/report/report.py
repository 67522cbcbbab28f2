"""Reads runs and evaluations, and writes their tables and a self-contained HTML page."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from tact_jax.errors import UserError
from tact_jax.evaluation.discovery import find_directories
from tact_jax.evaluation.store import Evaluation
from tact_jax.report import result_tables
from tact_jax.report.entries import read_entries
from tact_jax.report.naming import get_shortest_suffixes
from tact_jax.report.results import Comparison, compare_agents, group_entries
from tact_jax.report.tables import Table, format_csv, format_latex, format_markdown
from tact_jax.report.training import Run, make_training_tables
from tact_jax.runs.directory import RunDirectory
from tact_jax.utils.escaping import escape_control_characters
from tact_jax.utils.storage import resolve_path, write_atomically


@dataclasses.dataclass(frozen=True)
class Report:
    """The tables that `report` wrote, the estimates behind them, and the path of report.html."""

    tables: list[Table]
    comparisons: list[Comparison]
    page: Path


def report(paths: Sequence[str | Path], out: str | Path | None = None, baseline: str | None = None) -> Report:
    """Writes report.html, results.csv, tables.md and tables.tex to `out` (default: `report` in the first path).

    Each path is a run, an evaluation, or a directory that contains some. `baseline` names the evaluation that the
    others are paired with. Raises UserError if a path contains neither, or a record is damaged.
    """
    from tact_jax.report.html_page import render_report_page  # `make_mean_tables` should not import matplotlib.

    runs, evaluations = _find_results(paths)
    entries = read_entries(evaluations)
    groups = group_entries(entries, baseline)
    comparisons = [comparison for group in groups for comparison in compare_agents(group)]
    tables = [table for comparison in comparisons for table in result_tables.make_result_tables(comparison)]
    if entries:
        tables.append(result_tables.make_failure_table(entries))
    tables.extend(make_training_tables(runs))
    csv_rows = [row for comparison in comparisons for row in result_tables.flatten_comparison(comparison)]
    files = {
        "report.html": render_report_page(groups, comparisons, runs),
        "results.csv": format_csv(csv_rows),
        "tables.md": format_markdown(tables),
        "tables.tex": format_latex(tables),
    }
    output_directory = resolve_path(out) if out else resolve_path(paths[0]) / "report"
    for name, text in files.items():
        write_atomically(output_directory / name, text.encode(errors="replace"))
    return Report(tables, comparisons, output_directory / "report.html")


def make_mean_tables(evaluations: Sequence[Evaluation]) -> list[Table]:
    """Returns a table of means for each group of comparable evaluations and each judge. Writes nothing."""
    groups = group_entries(read_entries(evaluations))
    return [result_tables.make_mean_table(comparison) for group in groups for comparison in compare_agents(group)]


def _find_results(paths: Sequence[str | Path]) -> tuple[list[Run], list[Evaluation]]:
    run_directories: dict[Path, RunDirectory] = {}
    evaluations = []
    for path in map(resolve_path, paths):
        path_runs = list(filter(None, map(RunDirectory.open_if_exists, find_directories(path, "metrics.jsonl"))))
        path_evaluations = Evaluation.find_all(path)
        if not (path_runs or path_evaluations):
            raise UserError(f"{path} holds no run and no evaluation.")
        run_directories |= {directory.path.resolve(): directory for directory in path_runs}
        evaluations += path_evaluations
    names = get_shortest_suffixes(list(run_directories))
    runs = [
        Run.from_directory(directory, escape_control_characters(names[path]))
        for path, directory in run_directories.items()
    ]
    return runs, evaluations
