"""Rate stored dialogues with one or more judges. Existing ratings are kept."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tact_jax.cli import arguments
from tact_jax.cli.evaluate import format_cases, print_means
from tact_jax.errors import UserError
from tact_jax.utils.escaping import escape_control_characters

if TYPE_CHECKING:
    from tact_jax.evaluation.config import Hardware, JudgeConfig
    from tact_jax.evaluation.store import Evaluation

EXAMPLE = "tact judge runs/quickstart --rubric=rubric.yaml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    path_help = "an evaluation, a directory that contains some (such as a run), or a file of SOTOPIA episodes"
    parser.add_argument("paths", nargs="+", metavar="PATH", help=path_help)
    arguments.add_judge_argument(parser)
    rubric_help = "a YAML file of criteria, FILE.py:FUNCTION, or a benchmark's name; default: the benchmark's rubric"
    parser.add_argument("--rubric", metavar="FILE", help=rubric_help)
    parser.add_argument("--out", metavar="DIR", help="for a file of episodes; default: runs/evaluations/NAME")
    arguments.add_gin_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from tact_jax.cli import gin_config
    from tact_jax.evaluation.config import Hardware

    gin_config.parse_config(options.gin_file, options.gin_bindings, models=options.judge)
    judges = gin_config.read_judges(options.judge)
    if options.rubric:
        judges = [dataclasses.replace(config, rubric=options.rubric) for config in judges]
    evaluations = _find_evaluations(options.paths, options.out)
    _, is_complete = run_judges(evaluations, judges, gin_config.build_configurable(Hardware))
    print_means(evaluations)
    return 0 if is_complete else 1


def _find_evaluations(paths: Sequence[str], import_directory: str | None) -> list[Evaluation]:
    """Returns each evaluation once. A file of episodes is imported first."""
    from tact_jax.evaluation.episode_import import import_episodes
    from tact_jax.evaluation.store import Evaluation
    from tact_jax.utils.storage import resolve_path

    evaluations = []
    for path in map(resolve_path, paths):
        if path.is_file():
            evaluations.append(import_episodes(path, import_directory or Path("runs/evaluations") / path.stem))
        elif stored_evaluations := Evaluation.find_all(path):
            evaluations += stored_evaluations
        else:
            raise UserError(f"{path} holds no evaluation. Create one with `tact evaluate`.")
    return list({evaluation.path.resolve(): evaluation for evaluation in evaluations}.values())


def run_judges(
    evaluations: Sequence[Evaluation], judges: Sequence[JudgeConfig], hardware: Hardware
) -> tuple[list[str], bool]:
    """Judges with a progress bar and prints a summary. Returns the judges' keys, and whether no rating is missing."""
    from tact_jax.cli import gin_config
    from tact_jax.cli.terminal import show_progress_bar
    from tact_jax.evaluation.judge import get_default_judge_name, judge
    from tact_jax.inference.endpoint import split_model_at_url

    if split_model_at_url(default_name := get_default_judge_name(evaluations)):
        # A remote teacher gets the gin settings of Endpoint, such as `api_key_env`.
        teacher = gin_config.resolve_model(default_name)
        judges = [dataclasses.replace(config, model=config.model or teacher) for config in judges]
    with show_progress_bar("Ratings") as progress:
        keys = judge(evaluations, judges, progress, hardware=hardware)
    is_complete = True
    for key, evaluation in zip(keys, list(evaluations) * len(judges), strict=True):
        is_complete &= _print_ratings_summary(evaluation, key)
    return keys, is_complete


def _print_ratings_summary(evaluation: Evaluation, judge_key: str) -> bool:
    """Returns whether the evaluation has dialogues, and all of them are rated."""
    from tact_jax.evaluation.records import RatingStatus, get_rating_status
    from tact_jax.evaluation.store import merge_scores
    from tact_jax.report.result_tables import get_rating_notes

    dialogues = evaluation.read_dialogues()
    ratings = evaluation.read_ratings(judge_key, dialogues)
    rated_cases = evaluation.select_complete_scores(merge_scores(ratings), judge_key).keys()
    judge = evaluation.read_judges()[judge_key]
    label = f"rubric {judge['rubric']['name']}" if "rubric" in judge else judge["identity"]["prompts"]["name"]
    messages = [f"{judge['name']} ({label}) rated {len(rated_cases)} of {len(dialogues)} in {evaluation.path}"]
    messages += get_rating_notes(judge["name"], ratings)
    failures = [
        line for line in ratings if line["case"] not in rated_cases and get_rating_status(line) != RatingStatus.VALID
    ]
    if failures:
        messages.append(
            f"  Missing until you rerun the command: {format_cases(dialogues.keys() - rated_cases)}. "
            f"The last failure: {failures[-1].get('failure') or failures[-1]['outage']}"
        )
    print(*map(escape_control_characters, messages), sep="\n")
    return 0 < len(rated_cases) == len(dialogues)
