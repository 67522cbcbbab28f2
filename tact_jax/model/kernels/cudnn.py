"""Prefill attention as one masked cuDNN call over each chunk's gathered KV blocks."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array

from tact_jax.model.config import ModelConfig
from tact_jax.model.kernels import portable
from tact_jax.model.kernels.portable import Queries
from tact_jax.model.layout import BLOCK_SIZE, KVCache, PagedAttentionMetadata, gather_rows
from tact_jax.model.platform import PlatformProfile
from tact_jax.model.sharding import TENSOR, map_over_heads

_MAX_BLOCKS_PER_SEQUENCE = 256  # With more, the gathered blocks take gigabytes.


def compute_paged_attention(
    config: ModelConfig, profile: PlatformProfile, queries: Queries, cache: KVCache, metadata: PagedAttentionMetadata
) -> Queries:
    """Falls back to the portable kernel for decode steps, and above _MAX_BLOCKS_PER_SEQUENCE."""
    block_table = metadata.block_table
    chunks = metadata.chunks
    if chunks.size == 1 or block_table.shape[1] > _MAX_BLOCKS_PER_SEQUENCE:
        return portable.compute_paged_attention(config, profile, queries, cache, metadata)

    def run_kernel(queries: Array, keys: Array, values: Array, mask: Array) -> Array:
        implementation: Literal["xla", "cudnn"] = "xla" if profile.interpret_kernels else "cudnn"
        return jax.nn.dot_product_attention(queries, keys, values, mask=mask, implementation=implementation)

    query_positions = gather_rows(metadata.positions, chunks.token_indices)[:, None, :, None]
    mask = portable.make_causal_mask(config, query_positions, jnp.arange(block_table.shape[1] * BLOCK_SIZE))
    keys, values = (jax.lax.collapse(pool[block_table], 1, 3).astype(queries.dtype) for pool in cache.arrays)
    chunk_queries = jax.lax.collapse(gather_rows(queries, chunks.token_indices), 2, 4)
    head_spec = PartitionSpec(None, None, TENSOR)
    in_specs = (head_spec, head_spec, head_spec, PartitionSpec())
    outputs = map_over_heads(profile.mesh, run_kernel, in_specs, head_spec)(chunk_queries, keys, values, mask)
    return chunks.flatten_tokens(outputs).reshape(queries.shape)
