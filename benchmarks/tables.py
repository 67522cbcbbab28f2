"""Times the loading of a large scenario table in each format."""

import argparse
import tempfile
import time
from pathlib import Path

from tact_jax.data import formats
from tact_jax.data.sources import load_scenarios
from tact_jax.data.table import convert_to_row

SUFFIXES = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".yaml")


def make_rows(count: int) -> formats.Rows:
    """Repeats the built-in scenarios. Every cell is unique, because XLSX deduplicates strings."""
    examples = [convert_to_row(scenario) for scenario in load_scenarios("builtin")]
    return [
        {column: f"{cell} é{index}" for column, cell in examples[index % len(examples)].items()}
        for index in range(count)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suffixes", nargs="*", default=SUFFIXES, metavar="SUFFIX")
    parser.add_argument("--rows", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for suffix in options.suffixes:
            path = Path(directory) / f"table{suffix}"
            byte_count = path.write_bytes(formats.WRITERS[suffix](make_rows(options.rows)))
            start_time = time.perf_counter()
            start_cpu_time = time.process_time()
            count = len(load_scenarios(str(path)))
            seconds = time.perf_counter() - start_time
            cpu_seconds = time.process_time() - start_cpu_time
            description = f"{suffix:6} {count:,} scenarios, {byte_count / 1e6:.0f} MB"
            print(
                f"{description}: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU)",
                flush=True,
            )


if __name__ == "__main__":
    main()
