"""Run one of the paper's Tables 1 to 5 from training to report, and print our figures beside the paper's."""

import argparse

from tact_jax.cli import arguments

EXAMPLE = "tact reproduce 1 --dry_run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tables", nargs="+", type=int, choices=range(1, 6), metavar="TABLE", help="1 to 5")
    parser.add_argument(
        "--out", default="runs/reproduce", metavar="DIR", help="all tables share it; default: %(default)s"
    )
    parser.add_argument("--dry_run", action="store_true", help="list the steps, and run none")
    arguments.add_judge_argument(parser)
    arguments.add_gin_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from tact_jax.cli.reproduction import Reproducer

    reproducer = Reproducer(
        gin_files=options.gin_file or ["paper.gin"],
        gin_bindings=options.gin_bindings,
        judges=options.judge,
        out=options.out,
        dry_run=options.dry_run,
    )
    is_complete = True
    for table_number in options.tables:
        is_complete &= reproducer.reproduce_table(table_number)
    return 0 if is_complete else 1
