"""Times each bucket's step at a paper-sized batch's context length, and lists the kernels that take longest."""

import collections
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from benchmarks.gpu.batch import build_compiled_trainer
from benchmarks.paper_batch import PaperBatch
from tact_jax.engine.engine import Engine
from tact_jax.engine.request import Request, RequestState
from tact_jax.engine.scheduler import ScheduledSpan, Scheduler
from tact_jax.engine.settings import StepShape
from tact_jax.language_model import Sampling
from tact_jax.training.examples import Example
from tact_jax.training.trainer import Trainer
from tact_jax.training.update import TrainState

_HISTORY_TOKENS = 860
_NEW_TOKENS = 340
_DECODE_STEP_COUNT = 8


def _admit_requests(engine: Engine, count: int, computed_tokens: int) -> Scheduler:
    """Returns a scheduler whose requests are marked as computed up to `computed_tokens`, over stale KV blocks."""
    scheduler = Scheduler(engine.cache_size, count)
    rng = np.random.default_rng(0)
    for _ in range(count):
        prompt = rng.integers(4000, size=_HISTORY_TOKENS + _NEW_TOKENS).tolist()
        request = Request(prompt=prompt, cacheable_prefix_length=_HISTORY_TOKENS, sampling=Sampling(max_tokens=16))
        scheduler.add_request(RequestState(request, engine.grammar))
    scheduler.admit_waiting_requests()
    for state in scheduler.running:
        for node in state.allocation.tail.iter_ancestors():
            node.num_computed_tokens = min(len(node.tokens), computed_tokens - node.start)
    return scheduler


def iter_steps(engine: Engine) -> Iterator[tuple[str, Callable[[], object], int]]:
    """Yields a name, a function that launches steps and returns the last one's output, and the step count."""

    def launch_prefill(spans: list[ScheduledSpan], shape: StepShape) -> object:
        return engine.runner.run_prefill([spans], shape)[1]

    def launch_decode(spans: list[ScheduledSpan], shape: StepShape) -> object:
        return engine.runner.run_decode([spans], shape, _DECODE_STEP_COUNT)[-1].sampler_output

    length = _HISTORY_TOKENS + _NEW_TOKENS
    for token_count in engine.buckets.token_counts:
        shape = engine.buckets.make_prefill_shape(token_count, length)
        spans = _admit_requests(engine, 8, _HISTORY_TOKENS).schedule_prefill(shape)
        yield f"prefill {token_count}", functools.partial(launch_prefill, spans, shape), 1
    for row_count in engine.buckets.row_counts:
        shape = engine.buckets.make_decode_shape(row_count, length + _DECODE_STEP_COUNT)
        spans = _admit_requests(engine, row_count, length - 1).schedule_decode()
        yield f"decode {row_count}", functools.partial(launch_decode, spans, shape), _DECODE_STEP_COUNT


def make_update_step(trainer: Trainer, state: TrainState) -> Callable[[], object]:
    """Returns a function that launches the forward and backward pass over one full pack."""
    prompt_length = trainer.loss_and_gradient.pack_tokens // 4 - 40
    prompts = np.random.default_rng(0).integers(4000, size=(4, prompt_length)).tolist()
    examples = [Example(prompt_ids=prompt, token_ids=[5] * 40, dialogue=index) for index, prompt in enumerate(prompts)]
    return lambda: trainer.loss_and_gradient(state.adapter, examples).gradient


def time_step(launch: Callable[[], object], step_count: int, repeat_count: int = 3) -> str:
    """Describes the warm time per step, and the host's share of it."""
    jax.block_until_ready(launch())
    start_time = time.perf_counter()
    outputs = [launch() for _ in range(repeat_count)]
    launch_seconds = time.perf_counter() - start_time
    jax.block_until_ready(outputs)
    total_seconds = time.perf_counter() - start_time
    scale = 1e3 / (repeat_count * step_count)
    return f"{total_seconds * scale:.2f} ms, of which {launch_seconds * scale:.2f} ms to launch"


def print_kernels(launch: Callable[[], object], step_count: int, kernel_count: int = 12) -> None:
    """Profiles one launch, and prints the `kernel_count` GPU kernels with the most time per step."""
    durations = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            jax.block_until_ready(launch())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    for plane in profile.planes:
        for line in plane.lines if plane.name.startswith("/device:") else ():
            for event in line.events if line.name.startswith("Stream") else ():
                durations[event.name].append(event.duration_ns / 1e6 / step_count)
    launch_count = sum(map(len, durations.values())) // step_count
    print(f"  {sum(map(sum, durations.values())):8.2f} ms in {launch_count} kernels")
    for name, times in sorted(durations.items(), key=lambda item: -sum(item[1]))[:kernel_count]:
        print(f"  {sum(times):8.2f} ms {len(times) / step_count:6.0f} x {name[:80]}", flush=True)


def main(workload: PaperBatch) -> int:
    trainer, state = build_compiled_trainer(workload)

    steps = [
        (f"{role}, {step[0]}", *step[1:]) for role, engine in trainer.engines.items() for step in iter_steps(engine)
    ]
    for name, launch, step_count in [*steps, ("update, one pack", make_update_step(trainer, state), 1)]:
        print(f"{name}: {time_step(launch, step_count)}", flush=True)
        print_kernels(launch, step_count)
    return 0
