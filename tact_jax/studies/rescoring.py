"""Scores recorded calls again with a run's saved weights."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from tact_jax.dialogue.records import CallRecord
from tact_jax.engine.request import Request
from tact_jax.inference.hardware import Hardware
from tact_jax.inference.model_pool import ModelPool
from tact_jax.model.sharding import is_cpu_mesh
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.training.config import TrainConfig

# For each call, the recomputed log-probabilities minus the recorded ones.
LogprobErrors = Sequence[Float[np.ndarray, " tokens"]]

_CPU_FLOAT32_TOLERANCE = 2e-3  # A different batch composition rounds differently.
REDUCED_PRECISION_TOLERANCE = 0.5  # An accelerator multiplies even float32 in fewer bits.
_MIN_ERROR_RATIO = 2.0
_FLOAT32_NOISE = 1e-4


class Rescorer:
    """Recomputes log-probabilities in the run's dtype. `tolerance` bounds the error that rounding explains."""

    def __init__(self, config: TrainConfig, hardware: Hardware) -> None:
        self._pool = ModelPool(dataclasses.replace(hardware, dtype=config.dtype, max_context=config.max_context))
        is_cpu_float32 = config.dtype == "float32" and is_cpu_mesh(self._pool.mesh)
        self.tolerance = _CPU_FLOAT32_TOLERANCE if is_cpu_float32 else REDUCED_PRECISION_TOLERANCE

    def compute_errors(self, agent: AgentCheckpoint, calls: Sequence[CallRecord], int8: bool = False) -> LogprobErrors:
        """Scores each call's `token_ids` after its `prompt_ids`. `int8` quantizes `agent`, which has no adapter."""
        if int8:
            model = self._pool.create_local_model(self._pool.load_weights(agent.base, int8=True), agent.base.tokenizer)
        else:
            model = self._pool.acquire_local(agent)
        requests = [Request(prompt=call["prompt_ids"], targets=call["token_ids"]) for call in calls]
        try:
            outputs = model.engine.run(requests)
        finally:
            self._pool.release_all()
        return [np.subtract(output.logprobs, call["logprobs"]) for output, call in zip(outputs, calls, strict=True)]


def is_better_fit(errors: LogprobErrors, other_errors: LogprobErrors) -> bool:
    """Whether the RMS of `other_errors` exceeds both float32 noise and _MIN_ERROR_RATIO times that of `errors`.

    One update can move scores by less than a fixed tolerance allows for rounding. Rounding adds about the same error
    to both models, so a ratio of their errors needs no such tolerance.
    """
    return _compute_rms(other_errors) > max(_MIN_ERROR_RATIO * _compute_rms(errors), _FLOAT32_NOISE)


def _compute_rms(errors: LogprobErrors) -> float:
    return float(np.sqrt(np.mean(np.square(np.concatenate(errors)))))
