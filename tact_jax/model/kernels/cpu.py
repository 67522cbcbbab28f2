"""The portable arithmetic on one chunk at a time, which fits a CPU's cache and skips padding chunks."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tact_jax.model import delta_rule
from tact_jax.model.config import ModelConfig
from tact_jax.model.kernels.portable import Queries, compute_online_attention
from tact_jax.model.layout import BLOCK_SIZE, ChunkMetadata, KVCache, PagedAttentionMetadata, StatePool, gather_rows
from tact_jax.model.platform import PlatformProfile


def compute_paged_attention(
    config: ModelConfig, profile: PlatformProfile, queries: Queries, cache: KVCache, metadata: PagedAttentionMetadata
) -> Queries:
    """Reads only the KV blocks that each chunk uses, in loops with run-time trip counts."""
    if metadata.chunks.size > 1:
        return _compute_attention_by_chunk(config, profile, queries, cache, metadata)
    # For one token, transposing the KV blocks by head costs more than the arithmetic of a single wide head,
    # in which each query is zero outside the columns of its KV head.
    token_count, kv_head_count, group_size, head_dim = queries.shape
    head_mask = jnp.eye(kv_head_count, dtype=queries.dtype)[:, None, :, None]
    wide_shape = (token_count, 1, kv_head_count * group_size, kv_head_count * head_dim)
    wide_queries = (queries[:, :, :, None] * head_mask).reshape(wide_shape)
    outputs = _compute_attention_by_chunk(config, profile, wide_queries, cache, metadata)
    return (outputs.reshape(token_count, kv_head_count, group_size, kv_head_count, head_dim) * head_mask).sum(axis=3)


def _compute_attention_by_chunk(
    config: ModelConfig, profile: PlatformProfile, queries: Queries, cache: KVCache, metadata: PagedAttentionMetadata
) -> Queries:
    chunk_size = metadata.chunks.size
    sizes = [*(size for size in profile.partial_chunk_sizes if size < chunk_size), chunk_size]

    def compute_first_tokens(size: int, index: Array, outputs: Queries) -> Queries:
        indices = metadata.chunks.token_indices[index, :size][None]
        positions = gather_rows(metadata.positions, indices)
        block_ids = metadata.block_table[index].reshape(1, -1, profile.kv_blocks_per_iteration)
        iteration_count = positions.max() // (profile.kv_blocks_per_iteration * BLOCK_SIZE) + 1
        chunk_queries = queries.at[indices].get(mode="clip")
        chunk_outputs = compute_online_attention(config, chunk_queries, positions, cache, block_ids, iteration_count)
        return outputs.at[indices].set(chunk_outputs, mode="drop")

    def compute_chunk(index: Array, outputs: Queries) -> Queries:
        size_index = (metadata.chunks.lengths[index] > jnp.array(sizes)).sum()
        branches = [functools.partial(compute_first_tokens, size) for size in sizes]
        updated: Queries = jax.lax.switch(size_index, branches, index, outputs)
        return updated

    outputs: Queries = jax.lax.fori_loop(0, metadata.chunks.count[0], compute_chunk, jnp.zeros_like(queries))
    return outputs


def apply_delta_rule(
    inputs: delta_rule.DeltaInputs, states: StatePool, chunks: ChunkMetadata
) -> tuple[Float[Array, "tokens heads value"], StatePool]:
    """Equals `portable.apply_delta_rule`, but has a run-time trip count and so is not differentiable."""
    token_indices = chunks.token_indices

    def apply_rule(chunk: delta_rule.DeltaInputs, state: delta_rule.State) -> tuple[Array, Array]:
        if chunks.size == 1:
            return delta_rule.apply_recurrent_step(chunk, state)
        outputs, new_state = delta_rule.apply_chunk(delta_rule.prepare_chunks(chunk), state[0])
        return outputs.swapaxes(0, 1), new_state[None]

    def apply_chunk(index: Array, carry: tuple[Array, StatePool]) -> tuple[Array, StatePool]:
        outputs, pool = carry
        indices = token_indices[index]
        chunk = jax.tree.map(lambda array: gather_rows(array, indices), inputs)
        # The condition is always true. Without it XLA fuses the arithmetic into the write to `pool`,
        # and does not vectorize that fusion.
        chunk_outputs, state = jax.lax.cond(
            index >= 0,
            apply_rule,
            lambda chunk, state: (chunk.values, state),
            chunk,
            pool[chunks.state_in[index]][None],
        )
        pool = jax.lax.dynamic_update_slice_in_dim(
            pool, state, chunks.state_out[index], 0, allow_negative_indices=False
        )
        return outputs.at[indices].set(chunk_outputs, mode="drop"), pool

    outputs, states = jax.lax.fori_loop(0, chunks.count[0], apply_chunk, (jnp.zeros_like(inputs.values), states))
    return outputs, states
