"""Play a panel with an agent against a partner, or resume such an evaluation."""

import argparse
import dataclasses
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tact_jax.cli import arguments
from tact_jax.cli.data import add_column_argument
from tact_jax.utils.escaping import escape_control_characters

if TYPE_CHECKING:
    from tact_jax.evaluation.config import EvalConfig
    from tact_jax.evaluation.records import DialogueLine
    from tact_jax.evaluation.store import Evaluation

EXAMPLE = "tact evaluate runs/quickstart --panel=heldout.csv"
_MAX_LISTED_CASES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_agent_arguments(parser)
    partner_help = f"`initial`, `self`, {arguments.MODEL_HELP}; default: the run's partner, else `initial`"
    parser.add_argument("--partner", help=partner_help)
    add_system_prompt_argument(parser)
    parser.add_argument("--partner_system_prompt", metavar="FILE", help="replaces the run's system prompt for seat B")
    panel_help = "builtin_heldout (default), builtin_test, sotopia_all, sotopia_hard, sotopia_dev, agentsense or a file"
    parser.add_argument("--panel", "--scenarios", metavar="FILE_DIR_OR_NAME", help=panel_help)
    add_column_argument(parser)
    parser.add_argument("--max_cases", type=int, metavar="N", help="play only a seeded sample of N cases")
    teacher_help = "also measure the reverse KL to this model; with no value, to the run's teacher"
    parser.add_argument("--teacher", nargs="?", const="run", metavar="MODEL", help=teacher_help)
    parser.add_argument("--name", help="the agent's name in reports")
    parser.add_argument("--out", metavar="DIR", help="default: under RUN_DIR/evaluations or runs/evaluations")


def add_system_prompt_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--system_prompt", metavar="FILE", help="replaces the system prompt that the agent trained with"
    )


def run(options: argparse.Namespace) -> int:
    from tact_jax.inference.endpoint import split_model_at_url
    from tact_jax.runs.seeds import find_seed_runs
    from tact_jax.utils.storage import resolve_path

    settings = {name: getattr(options, name) for name in ("teacher", "panel", "max_cases")}
    output_directories = {options.agent: options.out}
    if options.agent and not split_model_at_url(options.agent) and (runs := find_seed_runs(options.agent)):
        output_directories = {str(run.path): options.out and resolve_path(options.out) / run.path.name for run in runs}
    results = []
    for agent, output_directory in output_directories.items():
        config = read_agent_options(argparse.Namespace(**vars(options) | {"agent": agent}), options.partner, **settings)
        results.append(run_evaluation(config, output_directory, options.name))
    print_means([evaluation for evaluation, _ in results])
    return 0 if all(is_complete for _, is_complete in results) else 1


def read_agent_options(options: argparse.Namespace, partner: str | None = None, **settings: Any) -> EvalConfig:
    """Builds the config from the flags for the agent, its system prompts and the columns, and from `settings`."""
    from tact_jax.cli import gin_config

    bindings = list(options.gin_bindings)
    for name in ("system_prompt", "partner_system_prompt"):
        if path := getattr(options, name, None):
            bindings.append(f"Templates.{name} = {path!r}")
    settings |= {name: getattr(options, name) for name in ("step", "base", "concise")}
    config = gin_config.read_eval_config(options.gin_file, bindings, options.agent, partner, **settings)
    return dataclasses.replace(config, columns={**config.columns, **options.columns})


def print_means(evaluations: list[Evaluation]) -> None:
    """Prints the table of means for each panel and judge."""
    from tact_jax.cli.terminal import print_tables
    from tact_jax.report.report import make_mean_tables

    print_tables(make_mean_tables(evaluations))


def run_evaluation(config: EvalConfig, out: str | Path | None, name: str | None) -> tuple[Evaluation, bool]:
    """Evaluates with a progress bar and prints a summary. Also returns whether every case is complete."""
    from tact_jax.cli.terminal import show_progress_bar
    from tact_jax.evaluation.evaluate import evaluate

    with show_progress_bar("Dialogues") as progress:
        evaluation = evaluate(config, out, name, progress)
    lines = list(evaluation.read_last_lines().values())
    for message in (*_summarize_dialogues(evaluation, lines), *_summarize_missing_cases(lines, config)):
        print(escape_control_characters(message))
    return evaluation, sum(line["complete"] for line in lines) == len(evaluation.cases)


def _summarize_dialogues(evaluation: Evaluation, lines: list[DialogueLine]) -> Iterator[str]:
    from tact_jax.dialogue.records import Recovery
    from tact_jax.evaluation.records import is_version_1_line
    from tact_jax.report.result_tables import get_evaluation_notes

    manifest = evaluation.manifest
    complete_lines = [line for line in lines if line["complete"]]
    reused_count = len(evaluation.reused_cases)
    new_count = len(complete_lines) - reused_count
    recoveries = [turn.get("recovery") for line in lines for turn in line.get("turns", ())]
    replaced_count = recoveries.count(Recovery.REPLACED)
    summary = (
        f"Played {len(complete_lines)} of {len(evaluation.cases)} cases ({new_count} new, {reused_count} reused) "
        f"with {manifest['identity']['prompts']['name']} prompts."
    )
    if evaluation.benchmark.has_action_types:
        repaired_count = recoveries.count(Recovery.REPAIRED)
        summary += f" Of {len(recoveries)} actions, {repaired_count} were repaired and {replaced_count} became `none`."
    yield f"{summary} The dialogues are in {evaluation.path}"
    yield from get_evaluation_notes(manifest["name"], manifest, complete_lines)
    uses_endpoint = any("base_url" in manifest["identity"][seat] for seat in ("agent", "partner"))
    if uses_endpoint and (version_1_count := sum(map(is_version_1_line, complete_lines))):
        yield f"{version_1_count} reused dialogues have format version 1, which did not record the endpoint's URL."
    if 2 * replaced_count > len(recoveries):
        yield "Most actions were malformed. A small model needs --gin_bindings=CONSTRAIN_JSON=True."


def _summarize_missing_cases(lines: list[DialogueLine], config: EvalConfig) -> Iterator[str]:
    from tact_jax.evaluation.records import CaseStatus, get_case_status

    if too_long := [line["case"] for line in lines if get_case_status(line) == CaseStatus.TOO_LONG]:
        yield (
            f"{len(too_long)} did not fit the context: {format_cases(too_long)}. Raise Hardware.max_context "
            f"({config.hardware.max_context:,}) and rerun the command or, at the model's own limit, shorten those "
            "scenarios."
        )
    if outages := [line for line in lines if get_case_status(line) == CaseStatus.OUTAGE]:
        yield (
            f"{len(outages)} failed at an endpoint: {format_cases([line['case'] for line in outages])}. "
            f"Rerun the command to retry them. The last failure: {outages[-1]['outage']}"
        )


def format_cases(cases: Collection[str]) -> str:
    """Returns the first ten case ids in sorted order, and the count of the others."""
    listed = ", ".join(sorted(cases)[:_MAX_LISTED_CASES])
    omitted_count = len(cases) - _MAX_LISTED_CASES
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed
