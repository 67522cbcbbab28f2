"""Replays every call of the paper-sized batch with transformers and PEFT in bf16, at the largest batches that fit."""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import jax
import torch
import transformers

from benchmarks import transformers_baseline
from benchmarks.paper_batch import PaperBatch
from benchmarks.simulator import simulate_batch
from tact_jax.training.planning.machines import MACHINES

# Initial sizes. Scoring 32 prompts already saturates the GPU, and more would only add padding.
_BATCH_SIZES = {"act": 16, "propose": 112, "reply": 336, "goal": 32, "teacher": 32, "update": 4}


def time_largest_batch(run_stage: Callable[[int], Any], batch_size: int) -> tuple[float, int]:
    """Halves `batch_size` until the stage fits. Returns the seconds of that attempt, and its size."""
    while True:
        try:
            return transformers_baseline.measure_seconds(functools.partial(run_stage, batch_size)), batch_size
        except torch.OutOfMemoryError:
            if batch_size == 1:
                raise
            batch_size = math.ceil(batch_size / 2)
        torch.cuda.empty_cache()


def main(workload: PaperBatch) -> int:
    jax.config.update("jax_platforms", "cpu")  # The scripted outputs do not depend on the device.
    if not workload.tiny and not importlib.util.find_spec("fla"):
        raise SystemExit("This baseline needs Triton kernels: pip install flash-linear-attention")
    calls = simulate_batch(workload, MACHINES["h200"]).calls
    with torch.device("cpu" if workload.tiny else "cuda"):
        student, teacher = (
            transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(workload.directory / role).get_text_config(),
                dtype=torch.bfloat16,
            ).eval()
            for role in ("student", "teacher")
        )
    student = transformers_baseline.add_lora(student)
    stages = transformers_baseline.make_stages(student, teacher, calls)
    short_calls = [
        {**call, "token_ids": call["token_ids"][:3], "logprobs": call["logprobs"][:3]}
        for call in calls
        if not call["turn"]
    ]
    warm_up_stages = transformers_baseline.make_stages(student, teacher, short_calls)
    total = 0.0
    for name, run_stage in stages.items():
        warm_up_stages[name](min(_BATCH_SIZES[name], 16))  # Triton compiles and tunes its kernels.
        seconds, batch_size = time_largest_batch(run_stage, _BATCH_SIZES[name])
        total += seconds
        print(f"{name}: {seconds:.1f} s in batches of {batch_size}; {total:.1f} s so far", flush=True)
    return 0
