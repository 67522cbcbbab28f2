"""Times prefill, decoding and the update with no shared prefix, against transformers: python -m benchmarks.no_reuse"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import transformers_baseline, workloads
from benchmarks.calls import Call
from tact_jax.engine.request import Request
from tact_jax.language_model import Sampling
from tact_jax.training.examples import Example
from tact_jax.training.update import update_adapter

DECODE_TOKEN_COUNT = 32


def measure_warm_seconds(function: Callable[[], object]) -> float:
    """Returns the seconds of the faster of two calls, after a warm-up call."""
    function()
    return min(transformers_baseline.measure_seconds(function) for _ in range(2))


def make_random_calls(count: int, prompt_length: int, completion_length: int) -> list[Call]:
    """Returns calls with random token ids, so that they share no prefix."""
    rows = np.random.default_rng(0).integers(100, 40_000, (count, prompt_length + completion_length)).tolist()
    logprobs = [-1.0] * completion_length
    return [
        {"prompt_ids": row[:prompt_length], "token_ids": row[prompt_length:], "logprobs": logprobs, "teacher": logprobs}
        for row in rows
    ]


def compare_with_transformers(pair: str, directory: Path) -> None:
    """Prints one table row for each workload, for the student of `pair`."""
    student = workloads.get_model_pair(pair, directory)[0]
    config = workloads.make_batch_config((student, student), max_turns=2, is_scripted=False)
    trainer, inputs = workloads.build_trainer(config, is_scripted=False)
    state = trainer.make_initial_state()
    trainer.sync_rollout_weights(state)
    engine = trainer.student.engine
    model = transformers_baseline.add_lora(transformers_baseline.load_model(inputs.student.checkpoint.directory))

    def run_engine(calls: list[Call], is_sampling: bool) -> None:
        sampling = Sampling(max_tokens=DECODE_TOKEN_COUNT)
        requests = [
            Request(prompt=call["prompt_ids"], targets=None if is_sampling else call["token_ids"], sampling=sampling)
            for call in calls
        ]
        engine.reset()
        engine.run(requests)

    def print_row(name: str, run_tact: Callable[[], object], run_baseline: Callable[[], object]) -> None:
        seconds = measure_warm_seconds(run_tact)
        baseline_seconds = measure_warm_seconds(run_baseline)
        speedup = baseline_seconds / seconds
        print(f"| {pair} | {name} | {seconds:.2f} | {baseline_seconds:.2f} | {speedup:.2f}x |", flush=True)

    model.merge_adapter()
    calls = make_random_calls(2, prompt_length=700, completion_length=1)
    print_row(
        "prefill, 2 x 700 tokens",
        functools.partial(run_engine, calls, is_sampling=False),
        functools.partial(transformers_baseline.score_calls, model, calls, batch_size=2),
    )
    for batch_size in (1, 16):
        calls = make_random_calls(batch_size, prompt_length=16, completion_length=DECODE_TOKEN_COUNT)
        print_row(
            f"decoding, {batch_size} x {DECODE_TOKEN_COUNT} tokens",
            functools.partial(run_engine, calls, is_sampling=True),
            functools.partial(transformers_baseline.generate_completions, model, calls, batch_size),
        )
    model.unmerge_adapter()
    calls = make_random_calls(2, prompt_length=410, completion_length=40)
    examples = [
        Example(
            prompt_ids=call["prompt_ids"], token_ids=call["token_ids"], teacher_logprobs=call["teacher"], dialogue=index
        )
        for index, call in enumerate(calls)
    ]
    print_row(
        "update, 2 x 450 tokens",
        functools.partial(update_adapter, config.update, trainer.loss_and_gradient, state, examples),
        functools.partial(transformers_baseline.update_adapter, model, calls, batch_size=2),
    )


if __name__ == "__main__":
    print("| Student | Work | tact_jax, s | transformers, s | Speed-up |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for pair_name in workloads.PAIRS:
            compare_with_transformers(pair_name, Path(temporary_directory))
