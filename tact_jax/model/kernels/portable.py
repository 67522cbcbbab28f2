"""Plain XLA with static shapes and trip counts, for any accelerator. The other kernels are checked against it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tact_jax.model import delta_rule
from tact_jax.model.config import ModelConfig
from tact_jax.model.layout import BLOCK_SIZE, ChunkMetadata, KVCache, PagedAttentionMetadata, StatePool, gather_rows
from tact_jax.model.platform import PlatformProfile

Queries = Float[Array, "tokens kv_heads group head_dim"]
ChunkQueries = Float[Array, "chunks size kv_heads group head_dim"]
MASK_VALUE = -1e30  # Finite, so that a fully masked row gives no NaN.


def make_causal_mask(
    config: ModelConfig, query_positions: Int[Array, "..."], key_positions: Int[Array, "..."]
) -> Bool[Array, "..."]:
    """Returns whether each query attends to each key, within the sliding window if there is one. It broadcasts."""
    is_causal = key_positions <= query_positions
    if config.sliding_window is None:
        return is_causal
    return is_causal & (key_positions > query_positions - config.sliding_window)


def compute_paged_attention(
    config: ModelConfig, profile: PlatformProfile, queries: Queries, cache: KVCache, metadata: PagedAttentionMetadata
) -> Queries:
    """Computes all chunks at once, over the full width of the block table."""
    indices = metadata.chunks.token_indices
    chunk_count, max_block_count = metadata.block_table.shape
    outputs = compute_online_attention(
        config,
        queries=gather_rows(queries, indices),
        positions=gather_rows(metadata.positions, indices),
        cache=cache,
        block_ids=metadata.block_table.reshape(chunk_count, -1, profile.kv_blocks_per_iteration),
        iteration_count=max_block_count // profile.kv_blocks_per_iteration,
    )
    return metadata.chunks.flatten_tokens(outputs)


def compute_online_attention(
    config: ModelConfig,
    queries: ChunkQueries,
    positions: Int[Array, "chunks size"],
    cache: KVCache,
    block_ids: Int[Array, "chunks iterations blocks"],
    iteration_count: int | Int[Array, ""],
) -> ChunkQueries:
    """Attention with an online softmax over the KV blocks `block_ids[:, :iteration_count]`."""
    chunk_count, chunk_size, kv_head_count, group_size, head_dim = queries.shape
    key_count = block_ids.shape[2] * BLOCK_SIZE  # In one iteration.
    row_count = chunk_size * group_size
    query_rows = queries.transpose(0, 2, 1, 3, 4).reshape(chunk_count, kv_head_count, row_count, head_dim)
    query_columns = query_rows.mT
    row_positions = jnp.repeat(positions, group_size, axis=1)[:, None, :, None]

    def accumulate_blocks(iteration: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        running_max, running_sum, outputs = carry
        ids = jax.lax.dynamic_index_in_dim(block_ids, iteration, axis=1, keepdims=False, allow_negative_indices=False)
        keys, values = (
            pool.at[ids]
            .get(mode="promise_in_bounds", wrap_negative_indices=False)
            .reshape(chunk_count, key_count, kv_head_count, head_dim)
            .astype(queries.dtype)
            for pool in cache.arrays
        )
        if chunk_size == 1:
            # With `keys` as the left operand, XLA transposes the small score array instead of the large key array.
            scores = jnp.einsum("ckhd,chdq->chkq", keys, query_columns, preferred_element_type=jnp.float32)
            scores = jax.lax.optimization_barrier(scores).mT
        else:
            scores = jnp.einsum("chqd,ckhd->chqk", query_rows, keys, preferred_element_type=jnp.float32)
        mask = make_causal_mask(config, row_positions, iteration * key_count + jnp.arange(key_count))
        scores = jnp.where(mask, scores * config.head_dim**-0.5, MASK_VALUE)
        new_max = jnp.maximum(running_max, scores.max(axis=-1, keepdims=True))
        weights = jnp.exp(scores - new_max)
        rescale_factor = jnp.exp(running_max - new_max)
        weighted_values = jnp.einsum(
            "chqk,ckhd->chqd", weights.astype(queries.dtype), values, preferred_element_type=jnp.float32
        )
        new_sum = running_sum * rescale_factor + weights.sum(axis=-1, keepdims=True)
        return new_max, new_sum, outputs * rescale_factor + weighted_values

    zeros = jnp.zeros((chunk_count, kv_head_count, row_count, 1), jnp.float32)
    initial_carry = (zeros + MASK_VALUE, zeros, jnp.zeros(query_rows.shape, jnp.float32))
    _, weight_sum, outputs = jax.lax.fori_loop(0, iteration_count, accumulate_blocks, initial_carry)
    outputs = (outputs / weight_sum).astype(queries.dtype)
    return outputs.reshape(chunk_count, kv_head_count, chunk_size, group_size, head_dim).transpose(0, 2, 1, 3, 4)


def apply_delta_rule(
    inputs: delta_rule.DeltaInputs, states: StatePool, chunks: ChunkMetadata
) -> tuple[Float[Array, "tokens heads value"], StatePool]:
    """Returns the outputs, and `states` with each chunk's final state in its `state_out` slot. Differentiable.

    In a decode step, chunk i is token i, and no chunk may read a slot that another writes.
    """
    if chunks.size == 1:
        outputs, new_states = delta_rule.apply_recurrent_step(inputs, states[chunks.state_in])
        return outputs, states.at[chunks.state_out].set(new_states)

    def scan_chunk(pool: StatePool, item: tuple[delta_rule.PreparedChunk, Array, Array]) -> tuple[StatePool, Array]:
        chunk, state_in, state_out = item
        state = jax.lax.dynamic_index_in_dim(pool, state_in, keepdims=False, allow_negative_indices=False)
        outputs, state = delta_rule.apply_chunk(chunk, state)
        pool = jax.lax.dynamic_update_index_in_dim(pool, state, state_out, axis=0, allow_negative_indices=False)
        return pool, outputs

    indices = chunks.token_indices
    prepared = delta_rule.prepare_chunks(jax.tree.map(lambda array: gather_rows(array, indices), inputs))
    states, outputs = jax.lax.scan(scan_chunk, states, (prepared, chunks.state_in, chunks.state_out))
    return chunks.flatten_tokens(outputs.swapaxes(1, 2)), states
