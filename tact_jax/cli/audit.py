"""Check a run from its records: hashes, selections, privacy, supervised ids and a sample of scores."""

import argparse

from tact_jax.cli import arguments
from tact_jax.errors import UserError
from tact_jax.utils.escaping import escape_control_characters

EXAMPLE = "tact audit runs/quickstart"
_MAX_PRINTED_LINES = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("--sample", type=int, default=4, metavar="N", help="nodes to score again; 0 loads no weights")
    for role in ("student", "teacher", "partner"):
        parser.add_argument(f"--{role}", metavar="NAME_OR_DIR", help=f"the {role}'s files, if they have moved")
    arguments.add_gin_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from tact_jax.cli import gin_config
    from tact_jax.cli.terminal import show_progress_bar
    from tact_jax.inference.hardware import Hardware
    from tact_jax.studies.audit import audit_run

    if options.sample < 0:
        raise UserError(f"--sample must be at least 0, not {options.sample}.")
    gin_config.parse_config(options.gin_file, options.gin_bindings)
    with show_progress_bar("Batches") as progress:
        result = audit_run(
            options.run_dir,
            options.sample,
            student=options.student,
            teacher=options.teacher,
            partner=options.partner,
            hardware=gin_config.build_configurable(Hardware),
            progress=progress,
        )
    counts = result.counts
    print(f"Checked {counts['dialogues']} dialogues, {counts['nodes']} nodes and {counts['calls']} calls.")
    if counts["rescored"]:
        print(f"Scored {counts['rescored']} calls again. The largest difference is {result.max_logprob_error:.2g}.")
    for check in result.unchecked[:_MAX_PRINTED_LINES]:
        print(escape_control_characters(f"Not checked: {check}"))
    for finding in result.findings[:_MAX_PRINTED_LINES]:
        print(escape_control_characters(finding))
    print(f"Failed, with {len(result.findings)} findings." if result.findings else "Passed.")
    return 1 if result.findings else 0
