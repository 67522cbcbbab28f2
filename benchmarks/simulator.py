"""Runs the trainer's real host code for a paper-sized batch, against a simulated device.

The device computes nothing: each step occupies it for its roofline time.
"""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, override
from unittest import mock

import jax.numpy as jnp
import numpy as np

from benchmarks.calls import Call
from benchmarks.paper_batch import PaperBatch
from tact_jax.engine import batching
from tact_jax.engine.model_runner import HeadOutput, ModelRunner, Predictions
from tact_jax.engine.sampler import SamplerOutput
from tact_jax.engine.scheduler import ScheduledSpan
from tact_jax.engine.settings import Buckets, StepShape
from tact_jax.model.sharding import MeshConfig
from tact_jax.model.weights import Model, build_abstract_model
from tact_jax.training.examples import Example, Scores
from tact_jax.training.gradient import LossAndGradient
from tact_jax.training.planning.machines import Machine
from tact_jax.training.planning.plan import Plan
from tact_jax.training.planning.roofline import Cost, estimate_step_cost
from tact_jax.training.update import TrainState, UpdateReport


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """One device program launch, with the sizes that determine its cost."""

    model: Model
    shape: StepShape | None  # None for one pack of the update.
    token_count: int
    padded_token_count: int
    padded_logit_count: int
    sequence_count: int
    context_length: float

    @functools.cached_property
    def cost(self) -> Cost:
        cost = estimate_step_cost(
            self.model,
            token_count=self.padded_token_count,
            logit_count=self.padded_logit_count,
            sequence_count=self.sequence_count,
            context_length=self.context_length,
        )
        return cost if self.shape else Cost(2 * cost.flops, 2 * cost.bytes_moved)  # Forward and backward.


class SimulatedDevice:
    """A queue of steps on a virtual clock, which advances with host time and jumps when the host blocks."""

    plan: Plan
    calls: Sequence[Call]

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.idle_seconds = 0.0  # Time spent waiting for the host.
        self.busy_until = 0.0
        self._clock_offset = 0.0

    def get_time(self) -> float:
        return time.perf_counter() + self._clock_offset

    def set_time(self, seconds: float) -> None:
        self._clock_offset = seconds - time.perf_counter()

    def wait_until(self, seconds: float) -> None:
        self.set_time(max(self.get_time(), seconds))

    def enqueue_step(self, step: Step | None) -> None:
        """Queues `step`. With None, only adds the idle time until now."""
        now = self.get_time()
        self.idle_seconds += max(now - self.busy_until, 0)
        self.busy_until = max(now, self.busy_until)
        if step is not None:
            self.steps.append(step)
            self.busy_until += step.cost.estimate_seconds(self.plan)
        self.set_time(now)  # Excludes the time spent on the estimate.


class _SimulatedRunner(ModelRunner):
    """Builds each step's host arrays. Instead of a device array, it returns the time at which that would be ready."""

    def __init__(self, device: SimulatedDevice, model: Model, _: Any, buckets: Buckets, grammar: Any) -> None:
        self.model = model
        self._buckets = buckets
        self._device = device

    @override
    def run_prefill(self, spans: list[list[ScheduledSpan]], shape: StepShape) -> tuple[list[HeadOutput], Any]:
        predictions = [batching.list_predictions(replica) for replica in spans]
        groups = self.group_predictions(predictions)
        self._enqueue_spans(spans, shape, logit_count=sum(row_count for _, row_count in groups))
        return [self._make_output(group, row_count) for group, row_count in groups], self._device.busy_until

    @override
    def run_decode(self, spans: list[list[ScheduledSpan]], shape: StepShape, step_count: int) -> list[HeadOutput]:
        self._enqueue_spans(spans, shape, logit_count=shape.token_count, step_count=step_count)
        predictions = [batching.list_predictions(replica) for replica in spans]
        return [self._make_output(predictions, shape.token_count)] * step_count

    @override
    def fetch_outputs(self, outputs: list[HeadOutput]) -> list[Any]:
        for output in outputs:
            self.wait_until_ready(output.hidden)
        return [(output.sampler_output, None) for output in outputs]

    @override
    def wait_until_ready(self, hidden: Any) -> None:
        self._device.wait_until(hidden or 0.0)

    @override
    def lower_programs(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        yield from ()

    def _enqueue_spans(
        self, spans: list[list[ScheduledSpan]], shape: StepShape, logit_count: int, step_count: int = 1
    ) -> None:
        (replica,) = spans
        batching.prepare_inputs(replica, shape)
        step = Step(
            model=self.model,
            shape=shape,
            token_count=sum(span.end - span.start for span in replica),
            padded_token_count=shape.token_count,
            padded_logit_count=logit_count,
            sequence_count=len(replica),
            context_length=sum(span.start + span.end for span in replica) / 2 / len(replica),
        )
        for _ in range(step_count):
            self._device.enqueue_step(step)

    def _make_output(self, predictions: Predictions, row_count: int) -> HeadOutput:
        batching.prepare_head_inputs(predictions[0], row_count, self._buckets.row_counts[-1])
        ready_at: Any = self._device.busy_until
        return HeadOutput(predictions, SamplerOutput(np.ones(row_count, np.int32), *np.zeros((2, row_count))), ready_at)  # type: ignore[arg-type]


def _simulate_update(
    device: SimulatedDevice,
    _: Any,
    loss_and_gradient: LossAndGradient,
    state: TrainState,
    examples: Sequence[Example],
    *rest: Any,
) -> tuple[TrainState, UpdateReport]:
    loss_rows = loss_and_gradient.model.profile.loss_rows
    for tree in loss_and_gradient.pack_examples(examples):
        ((tokens, _),) = loss_and_gradient.pad_trees([tree])
        logit_count = sum(len(examples[index].token_ids) for index in tree.paths)
        step = Step(
            model=loss_and_gradient.model,
            shape=None,
            token_count=len(tree.tokens),
            padded_token_count=len(tokens),
            padded_logit_count=math.ceil(logit_count / loss_rows) * loss_rows,
            sequence_count=0,
            context_length=len(tokens),
        )
        device.enqueue_step(step)
        device.wait_until(device.busy_until)
    scores = [Scores([0.0] * len(example.token_ids), [0.0] * len(example.token_ids)) for example in examples]
    return state, UpdateReport(loss=0.0, grad_norm=0.0, groups=[0] * len(examples), old_scores=scores)


def simulate_batch(workload: PaperBatch, machine: Machine) -> SimulatedDevice:
    """Returns the device after the batch. The default mesh of `machine` must have one data replica."""
    device = SimulatedDevice()
    mesh = MeshConfig().build_abstract_mesh(machine.mock_devices)
    dtype = jnp.dtype(jnp.bfloat16)
    replacements = {
        "tact_jax.engine.engine.ModelRunner": functools.partial(_SimulatedRunner, device),
        "tact_jax.engine.engine.select_kernels": lambda config, profile, dtype: profile,
        "tact_jax.training.trainer.update_adapter": functools.partial(_simulate_update, device),
        "tact_jax.training.gradient.LossAndGradient.warm_up": lambda *arguments: None,
        "tact_jax.model.lora.apply_adapter": lambda model, *arguments: model,
    }
    with contextlib.ExitStack() as patches:
        for target, replacement in replacements.items():
            patches.enter_context(mock.patch(target, replacement))
        trainer = workload.build_trainer(lambda config, int8: build_abstract_model(config, mesh, dtype, int8), machine)
        device.plan = trainer.plan
        scenarios = workload.list_scenarios()
        device.set_time(0)
        device.calls = trainer.run_batch(TrainState({}, ()), 0, scenarios)[1].calls
        device.enqueue_step(None)
    return device
