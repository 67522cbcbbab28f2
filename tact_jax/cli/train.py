"""Train a student with TACT or another method, or resume the run in --run_dir."""

import argparse
import gc
import sys
from pathlib import Path

from tact_jax.cli import arguments
from tact_jax.cli.data import add_column_argument

EXAMPLE = "tact train --gin_file=quickstart.gin --gin_file=chat.gin --scenarios=cases.xlsx --system_prompt=agent.txt"

# The gin parameter that each flag binds.
_FLAG_BINDINGS = {
    "student": "TrainConfig.student",
    "teacher": "TrainConfig.teacher",
    "partner": "TrainConfig.partner",
    "scenarios": "TrainConfig.scenarios",
    "system_prompt": "Templates.system_prompt",
    "partner_system_prompt": "Templates.partner_system_prompt",
    "tracker": "TrainConfig.tracker",
    "learning_rate": "UpdateConfig.learning_rate",
    "max_updates": "Stopping.max_updates",
    "development_panel": "Development.panel",
    "judge": "Development.judge",
    "rubric": "Development.rubric",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_gin_arguments(parser)
    run_dir_help = (
        "given alone, resumes that run with its stored settings; default: runs/NAME, after the first gin file"
    )
    parser.add_argument("--run_dir", metavar="DIR", help=run_dir_help)
    add_model_arguments(parser)
    parser.add_argument("--scenarios", metavar="FILE_DIR_OR_NAME", help="a built-in name, a table, or SOTOPIA records")
    add_column_argument(parser)
    prompt_help = "the agent's system message, which the partner never sees: text, or a template if it ends in .jinja"
    parser.add_argument("--system_prompt", metavar="FILE", help=prompt_help)
    parser.add_argument("--partner_system_prompt", metavar="FILE", help="the same for the partner")
    seeds = parser.add_mutually_exclusive_group()
    seeds.add_argument("--seed", type=int, metavar="N", help="of the data order, the adapter and all sampling")
    seeds_help = "trains one run for each seed, in RUN_DIR/seed_N; reports pool them"
    seeds.add_argument("--seeds", type=_parse_seeds, metavar="N,N,...", help=seeds_help)
    tracker_help = "also sends curves and samples to Trackio or Weights & Biases; TensorBoard's are always written"
    parser.add_argument("--tracker", choices=("tensorboard", "trackio", "wandb"), help=tracker_help)
    parser.add_argument("--learning_rate", type=float, metavar="RATE", help="AdamW's peak learning rate")
    parser.add_argument("--max_updates", type=int, metavar="N", help="stop after this many updates")
    validation = parser.add_argument_group("choice of checkpoint")
    validation.add_argument("--development_panel", metavar="FILE_OR_NAME", help="held-out scenarios to validate on")
    validation.add_argument("--judge", metavar="MODEL", help=f"rates that panel; {arguments.DEFAULT_JUDGE_HELP}")
    rubric_help = "a YAML file or FILE.py:FUNCTION, whose first criterion chooses the checkpoint"
    validation.add_argument("--rubric", metavar="FILE", help=rubric_help)


def _parse_seeds(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(map(str.isdecimal, parts)) or len(set(map(int, parts))) < len(parts):
        raise argparse.ArgumentTypeError(f"expected distinct non-negative integers, such as 0,1,2, not {text!r}")
    return list(map(int, parts))


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds --student, --teacher and --partner."""
    parser.add_argument("--student", metavar="MODEL", help="a model on the Hugging Face hub, or a directory")
    teacher_help = "a model with the student's tokenizer, or MODEL@URL for one under vLLM or `tact serve`"
    parser.add_argument("--teacher", metavar="MODEL", help=teacher_help)
    partner_help = "a frozen partner: a model, a run, an export, `initial` or MODEL@URL; default: the current student"
    parser.add_argument("--partner", metavar="MODEL", help=partner_help)


def run(options: argparse.Namespace) -> int:
    from tact_jax.errors import UserError
    from tact_jax.runs.directory import RunDirectory
    from tact_jax.runs.seeds import find_seed_runs, get_seed_path

    run_dir = options.run_dir or f"runs/{Path(options.gin_file[0]).stem if options.gin_file else 'default'}"
    if not options.seeds:
        return _train_run(options, run_dir, options.run_dir, options.seed)
    if RunDirectory.open_if_exists(run_dir):
        raise UserError(
            f"{run_dir} holds a single run, and --seeds writes to RUN_DIR/seed_N. Choose another --run_dir."
        )
    statuses = []
    for seed in options.seeds:
        print(f"Seed {seed}", file=sys.stderr, flush=True)
        path = get_seed_path(run_dir, seed)
        # A seed that has not started takes the stored settings of the first one.
        stored_run = RunDirectory.open_if_exists(path) or next(iter(find_seed_runs(run_dir)), None)
        statuses.append(
            _train_run(options, path, options.run_dir and str(stored_run.path if stored_run else path), seed)
        )
        gc.collect()  # Engines have reference cycles, and the next run needs their memory.
    return max(statuses)


def _train_run(options: argparse.Namespace, run_dir: str | Path, stored_run_dir: str | None, seed: int | None) -> int:
    """Without gin files or models, the settings are those of the run in `stored_run_dir`."""
    from tact_jax.cli import gin_config, progress, stored_config, summary
    from tact_jax.dialogue.environment import ChatRules
    from tact_jax.errors import UserError
    from tact_jax.training.loop import train

    flags = {name: getattr(options, flag) for flag, name in _FLAG_BINDINGS.items()}
    flags |= {"TrainConfig.columns": options.columns or None, "TrainConfig.seed": seed}
    bindings = options.gin_bindings
    if stored_run_dir and not options.gin_file and not gin_config.has_model_bindings(bindings, flags):
        bindings = [*stored_config.read_stored_bindings(stored_run_dir), *bindings]
    config, config_text = gin_config.read_train_config(options.gin_file, bindings, flags)
    if (options.judge or options.rubric) and not config.development.panel:
        raise UserError("--judge and --rubric choose a checkpoint on held-out scenarios. Add --development_panel.")
    with progress.ProgressCallback(config) as callback:
        result = train(config, run_dir, callback, config_text)
    summary.print_summary(result, is_chat=isinstance(config.rules, ChatRules))
    return 0 if result.succeeded else 1
