"""Calls JAX's ragged paged attention, and tokamax's fused convolution and delta rule, on each chip's local heads."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from tact_jax.model.config import ModelConfig
from tact_jax.model.convolution import ConvInputs
from tact_jax.model.kernels.portable import Queries
from tact_jax.model.layout import (
    PAD_SLOT_ID,
    ZERO_STATE_SLOT,
    ChunkMetadata,
    KVCache,
    PagedAttentionMetadata,
    RecurrentStates,
)
from tact_jax.model.platform import PlatformProfile
from tact_jax.model.sharding import TENSOR, map_over_heads

# The kernel's pages are KV blocks. With head_dim 256, its default of 128 exceeds a v5e's default VMEM.
_PAGES_PER_BLOCK = 16
_QUERIES_PER_BLOCK = 32


def _shard_axis(axis: int) -> PartitionSpec:
    return PartitionSpec(*[None] * axis, TENSOR)


def _mask_padding(outputs: Float[Array, "tokens ..."], chunks: ChunkMetadata) -> Float[Array, "tokens ..."]:
    """The kernels may leave padding uninitialized, and a NaN there would be written to NULL_BLOCK."""
    is_token = jnp.arange(len(outputs)) < chunks.lengths.sum()
    return jnp.where(is_token.reshape(-1, *[1] * (outputs.ndim - 1)), outputs, 0)


def compute_paged_attention(
    config: ModelConfig, profile: PlatformProfile, queries: Queries, cache: KVCache, metadata: PagedAttentionMetadata
) -> Queries:
    """Each chunk is one of the kernel's sequences."""

    def run_kernel(queries: Array, kv_pool: Array, sequence_arrays: tuple[Array, ...]) -> Array:
        outputs: Array = ragged_paged_attention(
            queries,
            kv_pool,
            *sequence_arrays,
            sm_scale=config.head_dim**-0.5,
            sliding_window=config.sliding_window,
            num_kv_pages_per_block=_PAGES_PER_BLOCK,
            num_queries_per_block=min(_QUERIES_PER_BLOCK, len(queries)),
        )
        return outputs

    chunks = metadata.chunks
    query_starts = jnp.cumulative_sum(chunks.lengths, include_initial=True)
    # A replica with no work gets one sequence of one padding token, since the kernel prefetches before its loop.
    lengths = jnp.maximum(metadata.positions[chunks.starts] + chunks.lengths, 1)
    sequence_arrays = (lengths, metadata.block_table, query_starts.at[1:].max(1), jnp.maximum(chunks.count, 1))
    outputs = map_over_heads(
        profile.mesh, run_kernel, (_shard_axis(1), _shard_axis(2), PartitionSpec()), _shard_axis(1)
    )(queries.reshape(len(queries), -1, config.head_dim), *cache.arrays, sequence_arrays)
    return _mask_padding(outputs, chunks).reshape(queries.shape)


def load_fused_delta_rule() -> Callable[..., Any]:
    """Imports tokamax, which only the `tpu` extra installs."""
    import tokamax

    kernel: Callable[..., Any] = tokamax.ops.tpu.CausalConv1dGatedDeltaRule()
    return kernel


def _join_chunks(
    chunks: ChunkMetadata,
) -> tuple[Int[Array, " chunks+1"], Int[Array, " chunks"], Int[Array, " chunks"], Array]:
    """Joins consecutive chunks of one slot into sequences. Returns their starts, `state_in`, `state_out` and count."""
    capacity = len(chunks.starts)
    is_first = (chunks.lengths > 0) & (
        (jnp.arange(capacity) == 0) | (chunks.state_out != jnp.roll(chunks.state_out, 1))
    )
    (indices,) = jnp.nonzero(is_first, size=capacity, fill_value=capacity)
    ends = jnp.cumulative_sum(chunks.lengths, include_initial=True)
    state_in = jnp.append(chunks.state_in, ZERO_STATE_SLOT)[indices]
    starts = ends[jnp.append(indices, capacity)]
    state_out = jnp.append(chunks.state_out, PAD_SLOT_ID)[indices]
    return starts, state_in, state_out, is_first.sum()


def apply_conv_delta_rule(
    config: ModelConfig, profile: PlatformProfile, inputs: ConvInputs, cache: RecurrentStates, chunks: ChunkMetadata
) -> tuple[Float[Array, "tokens heads value"], RecurrentStates]:
    """No sequence may read a slot that another writes in the same step: see `supports_state_chaining`."""

    def apply_rule(inputs: ConvInputs, cache: RecurrentStates, chunks: ChunkMetadata) -> tuple[Array, RecurrentStates]:
        starts, state_in, state_out, count = _join_chunks(chunks)
        decode_count = count if chunks.size == 1 else 0
        head_count = inputs.a.shape[1]
        (conv_state, recurrent_state), outputs = load_fused_delta_rule()(
            qkv=inputs.mixed_qkv,
            b=inputs.b,
            a=inputs.a,
            conv_state=cache.conv_state,
            recurrent_state=cache.recurrent_state,
            conv_weight=inputs.conv_weight.T[:, None],
            conv_bias=None,
            a_log=inputs.a_log,
            dt_bias=inputs.dt_bias,
            query_start_loc=starts,
            state_indices=state_out,
            distribution=jnp.array([decode_count, decode_count, count], jnp.int32),
            seq_lens=jnp.diff(starts) + (state_in != ZERO_STATE_SLOT),  # Only whether tokens precede the step matters.
            read_state_indices=state_in,
            n_kq=head_count * config.linear_num_key_heads // config.linear_num_value_heads,
            n_v=head_count,
            d_k=config.linear_key_head_dim,
            d_v=config.linear_value_head_dim,
            kernel_size=config.conv_kernel_size,
        )
        return outputs.reshape(len(outputs), head_count, -1), RecurrentStates(recurrent_state, conv_state)

    input_specs = ConvInputs(*map(_shard_axis, (1, 1, 1, 1, 0, 0)))  # type: ignore[arg-type]
    cache_specs = RecurrentStates(_shard_axis(1), _shard_axis(2))  # type: ignore[arg-type]
    outputs, cache = map_over_heads(
        profile.mesh, apply_rule, (input_specs, cache_specs, PartitionSpec()), (_shard_axis(1), cache_specs)
    )(inputs, cache, chunks)
    return _mask_padding(outputs, chunks), cache
