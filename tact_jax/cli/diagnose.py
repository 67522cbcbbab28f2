"""Run the continuation study: do the gains that selected the references predict the final Goal?"""

import argparse
import dataclasses

from tact_jax.cli import arguments

EXAMPLE = "tact diagnose runs/quickstart --nodes=30 --gap_nodes=0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument(
        "--nodes", type=int, metavar="N", help="sampled evenly from the thirds of training; default: 300"
    )
    parser.add_argument(
        "--gap_nodes", type=int, metavar="N", help="additional nodes where the specialists differ most; default: 100"
    )
    arguments.add_judge_argument(parser)
    parser.add_argument("--out", metavar="DIR", help="default: RUN_DIR/diagnosis")
    arguments.add_gin_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from tact_jax.cli import gin_config
    from tact_jax.cli.judge import run_judges
    from tact_jax.cli.terminal import print_tables, show_progress_bar
    from tact_jax.evaluation.config import Hardware
    from tact_jax.evaluation.store import Evaluation
    from tact_jax.report.result_tables import get_setting_notes
    from tact_jax.report.tables import format_markdown
    from tact_jax.runs.directory import RunDirectory
    from tact_jax.studies.continuations import Study, play_continuations
    from tact_jax.studies.diagnosis import build_diagnosis_tables
    from tact_jax.utils.storage import write_atomically

    gin_config.parse_config(options.gin_file, options.gin_bindings, models=options.judge)
    study = gin_config.build_configurable(Study, nodes=options.nodes, gap_nodes=options.gap_nodes)
    judges = gin_config.read_judges(options.judge)
    hardware = gin_config.build_configurable(Hardware)
    with show_progress_bar("Continuations") as progress:
        evaluation, nodes = play_continuations(RunDirectory(options.run_dir), study, options.out, hardware, progress)
    judge_keys, is_complete = run_judges([evaluation], judges, hardware)

    dialogues = evaluation.read_dialogues()
    tables = []
    for judge_key in judge_keys:
        scores = evaluation.read_scores(judge_key)
        judge_record = evaluation.read_judges()[judge_key]
        coverage = (
            f"{len(nodes)} nodes. Of {len(evaluation.cases)} continuations, {len(dialogues)} reached their end and "
            f"{len(scores)} were rated by {judge_record['name']}. The intervals are 95%, over scenarios."
        )
        notes = [coverage, *get_setting_notes(evaluation.manifest, judge_record)]
        *first_tables, last_table = build_diagnosis_tables(nodes, study.continuations, dialogues, scores)
        tables += [*first_tables, dataclasses.replace(last_table, notes=notes)]
    markdown = format_markdown(tables).encode()
    Evaluation.write_derived_files(lambda: write_atomically(evaluation.path / "tables.md", markdown))
    print_tables(tables)
    return 0 if is_complete else 1
