"""Print the tables for runs and evaluations, and write them as HTML, CSV, Markdown and LaTeX."""

import argparse

EXAMPLE = "tact report runs/quickstart"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a run, an evaluation or a directory that contains some"
    )
    parser.add_argument("--out", metavar="DIR", help="default: `report` in the first PATH")
    parser.add_argument("--baseline", metavar="NAME", help="the agent that others are paired with; default: initial")


def run(options: argparse.Namespace) -> int:
    from tact_jax.cli.terminal import print_tables
    from tact_jax.report.report import report

    result = report(options.paths, options.out, options.baseline)
    print_tables(result.tables)
    print(f"\nThe page is {result.page}, beside results.csv, tables.md and tables.tex.")
    return 0
