"""A lower bound on a batch's time: the FLOPs of computing each distinct prefix once, at the peak matmul rate."""

import math
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.calls import Call, select_calls
from tact_jax.model.config import FULL_ATTENTION, LINEAR_ATTENTION, ModelConfig
from tact_jax.model.weights import get_layer_specs
from tact_jax.training.packing import PrefixTree


def measure_matmul_rate(dtype: jnp.dtype) -> float:
    """Returns the FLOP/s of the fastest of ten large square matmuls."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    durations = []
    for _ in range(10):
        start_time = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)


def build_prefix_tree(calls: Sequence[Call]) -> PrefixTree:
    """Returns the tree of the input tokens of `calls`, with paths keyed by call index."""
    sequences = {index: np.array(call["prompt_ids"] + call["token_ids"][:-1]) for index, call in enumerate(calls)}
    return PrefixTree.from_sequences(sequences)


def count_forward_flops(config: ModelConfig, calls: Sequence[Call]) -> float:
    """Returns the FLOPs of one forward pass over the distinct prefixes of `calls`."""
    tree = build_prefix_tree(calls)
    specs = [spec for layer_type in config.layer_types for spec in get_layer_specs(config, layer_type)]
    flops_per_token = 2 * sum(math.prod(spec.shape) for spec in specs if spec.is_matrix)
    flops_per_token += 6 * config.layer_types.count(LINEAR_ATTENTION) * math.prod(config.recurrent_state_shape)
    flops_per_key = 4 * config.layer_types.count(FULL_ATTENTION) * config.num_attention_heads * config.head_dim
    logit_indices: set[int] = set()
    for index, path in tree.paths.items():
        logit_indices.update(path[-len(calls[index]["token_ids"]) :].tolist())
    lm_head_flops = 2 * config.vocab_size * config.hidden_size * len(logit_indices)
    return flops_per_token * len(tree.tokens) + flops_per_key * float((tree.positions + 1.0).sum()) + lm_head_flops


def split_calls_by_pass(calls: Sequence[Call]) -> tuple[list[Call], list[Call], list[Call]]:
    """Returns the calls of the student's engine, the teacher's engine and the update."""
    student_calls = [call for call in calls if call["model"] == "student" and call["purpose"] != "student"]
    teacher_calls = [call for call in calls if call["model"] == "teacher"]
    return student_calls, teacher_calls, select_calls(calls, "student")


def count_batch_flops(student: ModelConfig, teacher: ModelConfig, calls: Sequence[Call]) -> float:
    """The update counts twice: a forward pass, and a backward pass with frozen weights."""
    student_calls, teacher_calls, update_calls = split_calls_by_pass(calls)
    return (
        count_forward_flops(student, student_calls)
        + count_forward_flops(teacher, teacher_calls)
        + 2 * count_forward_flops(student, update_calls)
    )
