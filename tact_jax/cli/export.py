"""Write a run's agent as a PEFT adapter, or as a merged Hugging Face model."""

import argparse

from tact_jax.cli import arguments

EXAMPLE = "tact export runs/support support-agent --merge"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new or empty directory")
    arguments.add_step_argument(parser)
    parser.add_argument(
        "--merge",
        nargs="?",
        const="float32",
        choices=["float32", "bfloat16"],
        help="write a whole model, in float32 unless told otherwise",
    )
    parser.add_argument("--student", metavar="NAME_OR_DIR", help="where the run's student is, if it has moved")


def run(options: argparse.Namespace) -> int:
    from tact_jax.runs.export import export

    result = export(options.run_dir, options.out_dir, options.step, options.merge, options.student)
    print(
        f"Wrote the {'merged model' if options.merge else 'adapter'} after {result.step} updates to {options.out_dir}"
    )
    if options.merge:
        print(f"The update's norm is {result.update_norm:.3g}.")
        print(f"The norm of the error from rounding it to {options.merge} is {result.error_norm:.3g}.")
        print(result.describe_rounding())
    return 0
