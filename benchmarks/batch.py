"""Times one warm training batch, then replays its calls on each baseline: python -m benchmarks.batch"""

import argparse
import dataclasses
import gc
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks import compute_bound, workloads
from benchmarks.calls import Call
from tact_jax.cli.compilation_cache import enable_compilation_cache
from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.rollout import play_dialogue
from tact_jax.dialogue.scenario import Scenario
from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.runs.schema import BatchMetrics, BatchRecords
from tact_jax.training.inputs import Inputs
from tact_jax.training.schedule import BatchSampler
from tact_jax.training.sources import Collector
from tact_jax.training.trainer import Trainer
from tact_jax.utils import event_loop
from tact_jax.utils.compilation import get_compile_timer
from tact_jax.utils.memory import get_peak_memory_bytes

IndexedScenarios = list[tuple[int, Scenario]]


def get_stage_seconds(metrics: BatchMetrics) -> dict[str, float]:
    """Returns the seconds of each stage of a batch, and their `total`."""
    return {name: stage["seconds"] for name, stage in metrics["stages"].items()} | {"total": metrics["seconds"]}


def select_full_length_scenarios(trainer: Trainer, candidates: IndexedScenarios, count: int) -> IndexedScenarios:
    """Returns the first `count` scenarios whose dialogues reach max_turns. A small model often exceeds max_tokens."""
    student = trainer.student
    collector = Collector(config=trainer.config, prompts=trainer.prompts, tokenizer=student.tokenizer, student=student)
    selected = []
    for start in range(0, len(candidates), 2 * count):
        group = candidates[start : start + 2 * count]
        dialogues = event_loop.gather(
            play_dialogue(collector.make_context(index), Dialogue(scenario, trainer.config.rules))
            for index, scenario in group
        )
        for candidate, trajectory in zip(group, event_loop.run(dialogues, [student.engine]), strict=True):
            if trajectory.end_reasons == ["max_turns"]:
                selected.append(candidate)
        if len(selected) >= count:
            return selected[:count]
    raise SystemExit(f"Only {len(selected)} dialogues reach the last turn. Lower --dialogues or --turns.")


def print_batch(inputs: Inputs, records: BatchRecords) -> None:
    """Prints the batch's size, its prefix reuse, and its time relative to the compute bound."""
    assert isinstance(inputs.teacher, PretrainedModel)
    metrics = records.metrics
    calls = records.calls
    matmul_rate = compute_bound.measure_matmul_rate(inputs.dtype)
    min_seconds = compute_bound.count_batch_flops(inputs.student.config, inputs.teacher.config, calls) / matmul_rate
    engine_calls = compute_bound.split_calls_by_pass(calls)[:2]
    distinct_count = sum(len(compute_bound.build_prefix_tree(model_calls).tokens) for model_calls in engine_calls)
    computed_count = sum(stage["tokens_computed"] for name, stage in metrics["stages"].items() if name != "update")
    print(f"{metrics['turns']} turns, {metrics['admitted']} of {metrics['nodes']} nodes admitted, {len(calls)} calls")
    print(f"Tokens computed: {computed_count}, {computed_count / distinct_count:.2f}x the distinct prefixes")
    print(f"Batch: {metrics['seconds']:.1f} s, of which compiling {metrics['compile_seconds']:.1f} s")
    print(
        f"Compute bound: {min_seconds:.1f} s at {matmul_rate / 1e9:.0f} GFLOP/s; "
        f"the batch takes {metrics['seconds'] / min_seconds:.2f}x that"
    )
    print(f"Peak memory: {get_peak_memory_bytes() / 1e9:.1f} GB", flush=True)


def time_baselines(
    options: argparse.Namespace, inputs: Inputs, calls: Sequence[Call], directory: Path
) -> dict[str, dict[str, float]]:
    """Returns each baseline's seconds by stage. llama.cpp only samples, so transformers supplies its other stages."""
    from benchmarks import transformers_baseline

    assert isinstance(inputs.teacher, PretrainedModel)
    student_directory = inputs.student.checkpoint.directory
    teacher_directory = inputs.teacher.checkpoint.directory
    sampling_seconds = {}
    if options.llama_server:
        from benchmarks.llama_cpp_baseline import replay_sampling

        sampling_seconds = replay_sampling(options.llama_server, student_directory, teacher_directory, calls, directory)
    student = transformers_baseline.add_lora(transformers_baseline.load_model(student_directory))
    teacher = transformers_baseline.load_model(teacher_directory)
    seconds, max_error = transformers_baseline.replay_batch(student, teacher, calls, options.peer_batch)
    print(f"The teacher's log-probabilities differ from transformers' by at most {max_error:.1e}")
    columns = {"transformers + PEFT": seconds}
    if sampling_seconds:
        columns["llama.cpp + transformers"] = seconds | sampling_seconds
    return {name: column | {"total": sum(column.values())} for name, column in columns.items()}


def main(options: argparse.Namespace, directory: Path) -> None:
    jax.config.update("jax_compilation_cache_dir", str(directory / "compiled"))
    enable_compilation_cache()
    is_scripted = options.pair != "smollm2"
    config = workloads.make_batch_config(workloads.get_model_pair(options.pair, directory), options.turns, is_scripted)
    if options.long_tail:
        config = dataclasses.replace(config, templates=workloads.with_long_tail(config.templates, directory))
    trainer, inputs = workloads.build_trainer(config, is_scripted)
    state = trainer.make_initial_state()
    initial_compile_seconds = get_compile_timer().seconds
    candidates = BatchSampler(inputs.items, len(inputs.items), options.seed).get_batch(0)
    trainer.sync_rollout_weights(state)
    if is_scripted:
        scenarios = candidates[: options.dialogues]
    else:
        scenarios = select_full_length_scenarios(trainer, candidates, options.dialogues)

    trainer.run_batch(state, 0, scenarios)
    print(f"Compiling, cold: {get_compile_timer().seconds - initial_compile_seconds:.1f} s", flush=True)
    records = trainer.run_batch(state, 0, scenarios)[1]
    print_batch(inputs, records)
    if options.reload:
        jax.clear_caches()
        compile_seconds = trainer.run_batch(state, 0, scenarios)[1].metrics["compile_seconds"]
        print(f"Compiling, from the persistent cache: {compile_seconds:.1f} s", flush=True)
    del trainer, state
    gc.collect()

    baselines = {} if options.no_peers else time_baselines(options, inputs, records.calls, directory)
    workloads.print_table({"tact_jax": get_stage_seconds(records.metrics)} | baselines)
    for name, column in baselines.items():
        print(f"{column['total'] / records.metrics['seconds']:.2f}x faster than {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pair", choices=workloads.PAIRS, default="smollm2")
    parser.add_argument("--dialogues", type=int, default=4)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0, help="selects the scenarios")
    parser.add_argument("--long_tail", action="store_true", help="put 250 tokens after the history in every prompt")
    parser.add_argument("--llama_server", metavar="PROGRAM", help="also replay on this llama-server")
    parser.add_argument(
        "--peer_batch", type=int, default=8, help="transformers' batch size; half to score, a quarter to train"
    )
    parser.add_argument("--reload", action="store_true", help="also time compiling from the persistent cache")
    parser.add_argument("--no_peers", action="store_true", help="skip the baselines")
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(parser.parse_args(), Path(temporary_directory))
