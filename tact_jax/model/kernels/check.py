"""Compares a platform's kernels with the portable ones on first use, and replaces any that fails."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tact_jax.model import convolution, kernels
from tact_jax.model.config import ModelConfig
from tact_jax.model.fused_attention import FusedAttention
from tact_jax.model.layout import (
    BLOCK_SIZE,
    ZERO_STATE_SLOT,
    ChunkMetadata,
    ChunkRange,
    PagedAttentionMetadata,
    RecurrentStates,
)
from tact_jax.model.platform import Kernel, PlatformProfile
from tact_jax.model.sharding import TENSOR
from tact_jax.utils import hosts

_TOLERANCE = 0.03  # Relative to the norm of each token's output. Rounding to bfloat16 gives about 0.005.
_PREFILL_TOKEN_COUNT = 256
_PREFILL_CHUNK_COUNT = 5
_DECODE_BATCH_SIZE = 16
_BLOCK_COUNT = 64
_STATE_SLOT_COUNT = 8
_SUPPORTED_HEAD_DIMS = {
    Kernel.CUDNN: (64, 128, 256),
    Kernel.RAGGED_PAGED_ATTENTION: (128, 256),
}
_logger = logging.getLogger(__name__)
Outputs = Float[np.ndarray, "tokens features"]


@functools.cache
def select_kernels(config: ModelConfig, profile: PlatformProfile, dtype: jnp.dtype) -> PlatformProfile:
    """Returns `profile` with the portable kernel substituted for each that is unsupported, fails or disagrees."""
    for field in ("attention_kernel", "delta_rule_kernel"):
        kernel = getattr(profile, field)
        if kernel in (Kernel.PORTABLE, Kernel.CPU):  # These share their arithmetic, and the test suite runs them.
            continue
        fallback = _use_portable_kernel(profile, field)
        if not is_supported(field, config, profile, dtype):
            profile = fallback
        elif reason := hosts.broadcast_from_leader(_find_failure(field, config, profile, dtype)):
            failure = _report_failure(f"{field} {kernel}", reason)
            profile = dataclasses.replace(fallback, kernel_failures=(*profile.kernel_failures, failure))
    return profile


def is_supported(field: str, config: ModelConfig, profile: PlatformProfile, dtype: jnp.dtype) -> bool:
    """Whether the kernel that the profile's `field` names supports this dtype, head shape and sharding."""
    if field == "attention_kernel":
        head_count = config.num_cached_kv_heads
        has_supported_shape = config.head_dim in _SUPPORTED_HEAD_DIMS[profile.attention_kernel]
    else:
        head_count = config.linear_num_key_heads
        has_supported_shape = config.linear_key_head_dim == config.linear_value_head_dim == 128
    return has_supported_shape and dtype == jnp.bfloat16 and head_count % profile.tensor_shard_count == 0


def check_fused_attention(config: ModelConfig, fused: FusedAttention, dtype: jnp.dtype) -> str | None:
    """Compares the update's attention kernel, and its gradients, with XLA's on a tree of two branches.

    Returns the failure to record, if any.
    """
    shard_count = fused.mesh.shape[TENSOR] if fused.mesh else 1
    token_count = 2 * _PREFILL_TOKEN_COUNT
    rng = np.random.default_rng(0)

    def make_random_heads(head_count: int) -> Array:
        return jnp.asarray(rng.standard_normal((token_count, head_count // shard_count, config.head_dim)), dtype)

    queries = make_random_heads(config.num_attention_heads)
    keys = make_random_heads(config.num_cached_kv_heads)
    values = make_random_heads(config.num_cached_kv_heads)
    cotangent = make_random_heads(config.num_attention_heads)
    branches = np.digitize(np.arange(token_count), [100, 300])  # 0 is the shared prefix.
    mask = np.tri(token_count, dtype=bool) & ((branches == 0) | (branches == branches[:, None]))

    def run_example(kernel: Callable[..., Any]) -> Outputs:
        @jax.jit
        def compute_outputs_and_gradients(inputs: list[Array], mask: Any) -> Array:
            outputs, vjp_fn = jax.vjp(lambda *heads: kernel(*heads, mask), *inputs)
            return jnp.concatenate([outputs, *vjp_fn(cotangent)], axis=1)

        results = compute_outputs_and_gradients([queries, keys, values], mask)
        return np.asarray(results, np.float32).reshape(token_count, -1)

    def compute_xla_attention(queries: Array, keys: Array, values: Array, mask: Array) -> Array:
        return jax.nn.dot_product_attention(queries, keys, values, mask=mask[None], implementation="xla")

    local_kernel = dataclasses.replace(fused, mesh=None)
    local_reason = _compare_outputs(lambda: run_example(local_kernel), lambda: run_example(compute_xla_attention))
    reason = hosts.broadcast_from_leader(local_reason)
    return _report_failure(f"update's attention kernel {fused.name}", reason) if reason else None


def _use_portable_kernel(profile: PlatformProfile, field: str) -> PlatformProfile:
    return dataclasses.replace(profile, **{field: Kernel.PORTABLE})  # type: ignore[arg-type]


def _find_failure(field: str, config: ModelConfig, profile: PlatformProfile, dtype: jnp.dtype) -> str | None:
    """Runs one tensor shard of the heads on one local device, and describes the failure, if any."""
    shard_count = profile.tensor_shard_count
    config = dataclasses.replace(
        config,
        num_attention_heads=config.num_attention_heads // shard_count,
        num_key_value_heads=config.num_cached_kv_heads // shard_count,
        linear_num_key_heads=config.linear_num_key_heads // shard_count,
        linear_num_value_heads=config.linear_num_value_heads // shard_count,
    )
    profile = dataclasses.replace(profile, mesh=None)
    run_example = _run_attention_example if field == "attention_kernel" else _run_delta_rule_example
    steps = _make_example_steps(config, profile)
    return _compare_outputs(
        lambda: run_example(config, profile, dtype, steps),
        lambda: run_example(config, _use_portable_kernel(profile, field), dtype, steps),
    )


def _compare_outputs(run_kernel: Callable[[], Outputs], run_portable: Callable[[], Outputs]) -> str | None:
    """Describes how the kernel fails or differs, if it does."""
    try:
        actual = run_kernel()
    except Exception as error:  # Imports, tracing, Pallas, Mosaic and XLA each raise different types.
        first_line = str(error).strip().partition("\n")[0]
        return f"failed to compile or run ({type(error).__name__}: {first_line[:200]})"
    expected = run_portable()
    difference = np.max(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))
    return None if difference <= _TOLERANCE else f"differs from the portable kernel by {difference:.1%}"


def _report_failure(name: str, reason: str) -> str:
    """Logs that a kernel is not used, and returns the text to record."""
    _logger.warning("The %s %s. The portable kernel replaces it, and is slower.", name, reason)
    return f"{name} {reason}"


def _make_example_steps(config: ModelConfig, profile: PlatformProfile) -> list[PagedAttentionMetadata]:
    """Returns two prefill steps with partial chunks and forks, then two decode steps."""
    rng = np.random.default_rng(0)

    def make_step(
        ranges: list[ChunkRange], *, chunk_count: int, chunk_size: int, token_count: int
    ) -> PagedAttentionMetadata:
        positions = np.zeros(token_count, np.int32)
        for (start, end, _, _), first_position in zip(ranges, (0, 330, 63, 17), strict=False):
            positions[start:end] = first_position + np.arange(end - start)
        window_length = max(config.conv_kernel_size - 1, 0)
        arrays: dict[str, Any] = {
            **dict.fromkeys(("slot_mapping", "copy_sources", "copy_targets"), np.zeros(0, np.int32)),
            **convolution.index_windows(ranges, chunk_count=chunk_count, token_count=token_count, length=window_length),
            "positions": positions,
            "block_table": rng.integers(_BLOCK_COUNT, size=(chunk_count, profile.min_table_width), dtype=np.int32),
        }
        chunks = ChunkMetadata.from_ranges(ranges, capacity=chunk_count, size=chunk_size, token_count=token_count)
        return PagedAttentionMetadata(chunks=chunks, **arrays)

    size = profile.get_chunk_size(config.recurrent)
    prompt_ranges = [(0, size, ZERO_STATE_SLOT, 2), (size, size + 21, 2, 2), (size + 21, size + 59, ZERO_STATE_SLOT, 3)]
    fork_ranges = [(0, 1, 2, 4), (1, 31, 2, 5)]
    if profile.supports_state_chaining:
        fork_ranges += [(31, 40, 5, 6), (40, 47, 4, 7)]
    decode_ranges = [(index, index + 1, slot, slot) for index, slot in enumerate((5, 3, 4))]
    decode_step = make_step(decode_ranges, chunk_count=_DECODE_BATCH_SIZE, chunk_size=1, token_count=_DECODE_BATCH_SIZE)
    prefill_steps = [
        make_step(ranges, chunk_count=_PREFILL_CHUNK_COUNT, chunk_size=size, token_count=_PREFILL_TOKEN_COUNT)
        for ranges in (prompt_ranges, fork_ranges)
    ]
    return [*prefill_steps, decode_step, decode_step]


def _strip_padding(outputs: Array, step: PagedAttentionMetadata) -> Outputs:
    return np.asarray(outputs, np.float32).reshape(len(outputs), -1)[: step.chunks.lengths.sum()]


def _run_attention_example(
    config: ModelConfig, profile: PlatformProfile, dtype: jnp.dtype, steps: list[PagedAttentionMetadata]
) -> Outputs:
    rng = np.random.default_rng(0)
    kv_head_count = config.num_key_value_heads
    keys, values = rng.standard_normal((2, _BLOCK_COUNT, BLOCK_SIZE, kv_head_count, config.head_dim)).astype(dtype)
    cache = kernels.pack_keys_values(profile, keys, values)
    run_kernel = jax.jit(functools.partial(kernels.compute_paged_attention, config, profile))
    outputs = []
    for step in steps[:-1]:  # The second decode step only checks state updates.
        shape = (len(step.positions), kv_head_count, config.num_attention_heads // kv_head_count, config.head_dim)
        queries = rng.normal(0, 2, shape).astype(dtype)
        outputs.append(_strip_padding(run_kernel(queries, cache, step), step))
    return np.concatenate(outputs)


def _run_delta_rule_example(
    config: ModelConfig, profile: PlatformProfile, dtype: jnp.dtype, steps: list[PagedAttentionMetadata]
) -> Outputs:
    rng = np.random.default_rng(0)
    head_count = config.linear_num_value_heads
    conv_dim = config.linear_num_key_heads * config.conv_dim_per_key_head
    conv_state_shape = (_STATE_SLOT_COUNT, config.conv_kernel_size - 1, conv_dim)
    cache = RecurrentStates(
        recurrent_state=jnp.zeros((_STATE_SLOT_COUNT, *config.recurrent_state_shape)),
        conv_state=jnp.zeros(conv_state_shape, profile.get_conv_state_dtype(dtype)),
    )
    conv_weight = jnp.asarray(rng.normal(0, 0.5, (config.conv_kernel_size, conv_dim)), jnp.float32)
    a_log, dt_bias = (jnp.asarray(row, jnp.float32) for row in rng.normal(-2, 0.5, (2, head_count)))
    run_kernel = jax.jit(functools.partial(kernels.apply_conv_delta_rule, config, profile))
    outputs = []
    for step in steps:
        token_count = len(step.positions)
        inputs = convolution.ConvInputs(
            mixed_qkv=jnp.asarray(rng.standard_normal((token_count, conv_dim)), dtype),
            b=jnp.asarray(rng.standard_normal((token_count, head_count)), dtype),
            a=jnp.asarray(rng.standard_normal((token_count, head_count)), dtype),
            conv_weight=conv_weight,
            a_log=a_log,
            dt_bias=dt_bias,
        )
        step_outputs, cache = run_kernel(inputs, cache, step)
        outputs.append(_strip_padding(step_outputs, step))
    return np.concatenate(outputs)
