"""Play and judge an agent and its baseline, and decide whether the agent is briefer at no loss of success."""

import argparse
import dataclasses

from tact_jax.cli import arguments
from tact_jax.cli.data import add_column_argument
from tact_jax.cli.evaluate import add_system_prompt_argument, read_agent_options
from tact_jax.utils.escaping import escape_control_characters

EXAMPLE = "tact compare runs/support --panel=heldout.csv --rubric=rubric.yaml"
EXIT_STATUSES = {"pass": 0, "fail": 1, "inconclusive": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_agent_arguments(parser)
    panel_help = "the held-out cases: a table, or a panel's name such as builtin_test"
    parser.add_argument("--panel", required=True, metavar="FILE_DIR_OR_NAME", help=panel_help)
    add_column_argument(parser)
    parser.add_argument("--max_cases", type=int, metavar="N", help="play only a seeded sample of N cases")
    baseline_help = "a run, an export, a model or an endpoint; default: the agent's initial student"
    parser.add_argument("--baseline", metavar="AGENT", help=baseline_help)
    parser.add_argument("--baseline_system_prompt", metavar="FILE", help="gives the baseline another system prompt")
    add_system_prompt_argument(parser)
    partner_help = "the model in seat B, for both agents; default: the run's partner, else the agent's initial student"
    parser.add_argument("--partner", metavar="MODEL", help=partner_help)
    parser.add_argument("--partner_system_prompt", metavar="FILE", help="replaces the run's system prompt for seat B")
    parser.add_argument("--judge", metavar="MODEL", help=f"{arguments.MODEL_HELP}; {arguments.DEFAULT_JUDGE_HELP}")
    rubric_help = "a YAML file of criteria, or FILE.py:FUNCTION; the first criterion decides; default: the benchmark's"
    parser.add_argument("--rubric", metavar="FILE", help=rubric_help)
    margin_help = "the tolerated loss on the first criterion; default: 5%% of its scale, which is 0.05 for a boolean"
    parser.add_argument("--margin", type=float, metavar="X", help=margin_help)
    range_help = "the scale of the first criterion, if a rubric function returns it as a number"
    parser.add_argument("--score_range", type=float, nargs=2, metavar=("MINIMUM", "MAXIMUM"), help=range_help)
    parser.add_argument("--out", metavar="DIR", help="default: under RUN_DIR/comparisons or runs/comparisons")


def run(options: argparse.Namespace) -> int:
    from tact_jax.cli import gin_config
    from tact_jax.cli.terminal import print_tables, show_progress_bar
    from tact_jax.evaluation.baseline import read_model_names
    from tact_jax.inference.endpoint import split_model_at_url
    from tact_jax.report.compare import PAGE_FILE, compare

    config = read_agent_options(options, options.partner, panel=options.panel, max_cases=options.max_cases)
    gin_config.parse_config(options.gin_file, options.gin_bindings, models=(options.baseline, options.judge))
    (judge_config,) = gin_config.read_judges([options.judge] if options.judge else [])
    if not judge_config.model and split_model_at_url(teacher := read_model_names(config).get("teacher", "")):
        # A remote teacher gets the gin settings of Endpoint, such as `api_key_env`.
        judge_config = dataclasses.replace(judge_config, model=gin_config.resolve_model(teacher))
    result = compare(
        config,
        baseline=gin_config.resolve_model(options.baseline),
        baseline_system_prompt=options.baseline_system_prompt,
        judge_config=dataclasses.replace(judge_config, rubric=options.rubric or judge_config.rubric),
        margin=options.margin,
        score_range=(options.score_range[0], options.score_range[1]) if options.score_range else None,
        out=options.out,
        show_progress=show_progress_bar,
    )
    print_tables(result.tables)
    lines = [
        "",
        *(f"Note: {note}" for note in result.record["notes"]),
        f"{result.verdict.upper()}: {' '.join(result.record['reasons'])}",
        f"The report is {result.directory / PAGE_FILE}",
    ]
    print(*map(escape_control_characters, lines), sep="\n")
    return EXIT_STATUSES[result.verdict]
