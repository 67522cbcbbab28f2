"""Softmax attention, over a paged KV cache or over a prefix tree."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from tact_jax.model import kernels
from tact_jax.model.config import ModelConfig
from tact_jax.model.kernels.portable import MASK_VALUE, Queries, make_causal_mask
from tact_jax.model.layers import REMAT_SAVE_NAME, Rotary, apply_norm, apply_projections, apply_rotary_embedding
from tact_jax.model.layout import (
    BLOCK_SIZE,
    AttentionMetadata,
    KVCache,
    KVPool,
    PagedAttentionMetadata,
    TreeAttentionMetadata,
)
from tact_jax.model.platform import PlatformProfile
from tact_jax.model.weights import ATTENTION_INPUTS, NO_ROPE, Layer

KVHeads = Float[Array, "tokens kv_heads head_dim"]


def apply_attention(
    config: ModelConfig,
    profile: PlatformProfile,
    layer: Layer,
    inputs: Float[Array, "tokens hidden"],
    rotary: Rotary,
    metadata: AttentionMetadata,
    cache: KVCache | None,
) -> tuple[Float[Array, "tokens hidden"], KVCache | None]:
    """Returns the layer's outputs, and `cache` with this step's keys and values. A prefix tree takes no cache."""
    token_count = len(inputs)
    head_dim = config.head_dim
    queries, keys, values = apply_projections(config, profile, layer, ATTENTION_INPUTS, inputs)
    queries, gate = jnp.split(queries.reshape(token_count, config.num_attention_heads, -1), [head_dim], axis=-1)
    keys = keys.reshape(token_count, config.num_key_value_heads, head_dim)
    values = values.reshape(token_count, config.num_key_value_heads, head_dim)
    if config.qk_norm:
        queries = apply_norm(config, queries, layer["q_norm"])
        keys = apply_norm(config, keys, layer["k_norm"])
    if NO_ROPE not in layer:
        queries = apply_rotary_embedding(queries, rotary)
        keys = apply_rotary_embedding(keys, rotary)
    keys = jnp.repeat(keys, config.num_kv_head_replicas, axis=1)
    values = jnp.repeat(values, config.num_kv_head_replicas, axis=1)
    queries = queries.reshape(token_count, keys.shape[1], -1, head_dim)

    if isinstance(metadata, PagedAttentionMetadata):
        assert cache is not None
        new_entries = kernels.pack_keys_values(profile, keys, values)
        cache = jax.tree.map(functools.partial(_write_kv_pool, metadata), cache, new_entries)
        outputs = kernels.compute_paged_attention(config, profile, queries, cache, metadata)
    elif metadata.fused:
        mask = _make_tree_mask(config, metadata, jnp.arange(token_count), token_count)
        outputs = metadata.fused(queries.reshape(token_count, -1, head_dim), keys, values, mask)
    else:
        outputs = checkpoint_name(_compute_tree_attention(config, queries, keys, values, metadata), REMAT_SAVE_NAME)
    outputs = outputs.reshape(token_count, config.num_attention_heads, head_dim)
    if config.attention_gate:
        outputs *= jax.nn.sigmoid(gate)
    (outputs,) = apply_projections(config, profile, layer, ("o_proj",), outputs.reshape(token_count, -1))
    return outputs, cache


def _write_kv_pool(metadata: PagedAttentionMetadata, pool: KVPool, heads: KVHeads) -> KVPool:
    pool = pool.at[jnp.divmod(metadata.slot_mapping, BLOCK_SIZE)].set(heads.astype(pool.dtype))
    if len(metadata.copy_sources):
        targets = jnp.divmod(metadata.copy_targets, BLOCK_SIZE)
        sources = jnp.divmod(metadata.copy_sources, BLOCK_SIZE)
        pool = pool.at[targets].set(pool[sources])
    return pool


def _make_tree_mask(
    config: ModelConfig, metadata: TreeAttentionMetadata, query_indices: Int[Array, " queries"], key_count: int
) -> Bool[Array, "queries keys"]:
    is_preceding = jnp.arange(key_count) <= query_indices[:, None]
    is_ancestor = is_preceding & (query_indices[:, None] < metadata.subtree_ends[:key_count])
    positions = metadata.positions
    return is_ancestor & make_causal_mask(config, positions[query_indices, None], positions[:key_count])


def _compute_tree_attention(
    config: ModelConfig, queries: Queries, keys: KVHeads, values: KVHeads, metadata: TreeAttentionMetadata
) -> Queries:
    """Each chunk of queries reads only the keys before its end index, and saves no scores for the backward pass."""
    token_count, kv_head_count, group_size, head_dim = queries.shape
    chunk_size = max(256, token_count // 8)

    @functools.partial(jax.checkpoint, static_argnums=(0, 1))
    def compute_chunk(start: int, end: int, queries: Queries, keys: KVHeads, values: KVHeads) -> Queries:
        mask = _make_tree_mask(config, metadata, jnp.repeat(jnp.arange(start, end), group_size), end)
        query_rows = queries.transpose(1, 0, 2, 3).reshape(kv_head_count, -1, head_dim)
        scores = jnp.einsum("hqd,khd->hqk", query_rows, keys, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(jnp.where(mask, scores * head_dim**-0.5, MASK_VALUE))
        outputs = jnp.einsum("hqk,khd->hqd", weights.astype(values.dtype), values)
        return outputs.reshape(kv_head_count, -1, group_size, head_dim).transpose(1, 0, 2, 3)

    chunk_outputs = []
    for start in range(0, token_count, chunk_size):
        end = min(start + chunk_size, token_count)
        chunk_outputs.append(compute_chunk(start, end, queries[start:end], keys[:end], values[:end]))
    return jnp.concatenate(chunk_outputs)
