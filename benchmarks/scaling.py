"""Measures time per node against dialogue and turn counts, with scripted lengths: python -m benchmarks.scaling"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

from benchmarks import workloads
from tact_jax.engine.model_runner import compile_in_parallel
from tact_jax.engine.settings import GIB
from tact_jax.training.schedule import BatchSampler
from tact_jax.utils.memory import get_peak_memory_bytes


def main(options: argparse.Namespace, directory: Path) -> None:
    config = workloads.make_batch_config(
        workloads.get_model_pair(options.pair, directory), max_turns=6, is_scripted=True
    )
    trainer, inputs = workloads.build_trainer(config, is_scripted=True)
    state = trainer.make_initial_state()
    for engine in trainer.engines.values():
        compile_in_parallel(engine.runner.lower_programs())
        cache_bytes = engine.cache_size.count_bytes(engine.model)
        budget_bytes = config.engine.get_cache_bytes(inputs.mesh)
        print(f"Cache: {cache_bytes / GIB:.2f} GiB of a budget of {budget_bytes / GIB:.2f}")
    print("| Dialogues | Turns | Nodes | Seconds per node, without compiling | Peak memory so far, GB |")
    print("| --- | --- | --- | --- | --- |")
    for dialogue_count, turn_count in ((options.dialogues, 6), (10 * options.dialogues, 6), (options.dialogues, 20)):
        trainer.config = dataclasses.replace(config, rules=dataclasses.replace(config.rules, max_turns=turn_count))
        metrics = trainer.run_batch(state, 0, BatchSampler(inputs.items, dialogue_count, 0).get_batch(0))[1].metrics
        seconds_per_node = (metrics["seconds"] - metrics["compile_seconds"]) / metrics["nodes"]
        peak_gb = get_peak_memory_bytes() / 1e9
        print(
            f"| {dialogue_count} | {turn_count} | {metrics['nodes']} | {seconds_per_node:.2f} | {peak_gb:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pair", choices=workloads.PAIRS, default="smollm2")
    parser.add_argument("--dialogues", type=int, default=2, help="in the smallest batch; at most 6")
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(parser.parse_args(), Path(temporary_directory))
