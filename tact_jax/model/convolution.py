"""From a Gated DeltaNet layer's projections to the delta rule's inputs: the causal convolution, norms and gates."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tact_jax.model.config import ModelConfig
from tact_jax.model.delta_rule import DeltaInputs
from tact_jax.model.layout import (
    PAD_SLOT_ID,
    ChunkRange,
    ConvStatePool,
    PagedAttentionMetadata,
    TreeAttentionMetadata,
    gather_rows,
)
from tact_jax.model.sharding import split_by_shard

MixedQKV = Float[Array, "tokens conv_dim"]  # Queries, keys and values, joined by shard.


class ConvInputs(NamedTuple):
    """A Gated DeltaNet layer's projected inputs, and the parameters of its convolution and decay."""

    mixed_qkv: MixedQKV
    b: Float[Array, "tokens heads"]
    a: Float[Array, "tokens heads"]
    conv_weight: Float[Array, "kernel_size conv_dim"]
    a_log: Float[Array, " heads"]
    dt_bias: Float[Array, " heads"]


def apply_convolution(
    config: ModelConfig, shard_count: int, inputs: ConvInputs, predecessors: list[MixedQKV]
) -> DeltaInputs:
    """Returns the delta rule's inputs. `predecessors` holds `mixed_qkv` of the preceding tokens, oldest first."""
    token_count = len(inputs.mixed_qkv)
    dtype = inputs.mixed_qkv.dtype
    window = zip([*predecessors, inputs.mixed_qkv], inputs.conv_weight, strict=True)
    activations = jax.nn.silu(sum(mixed_qkv * weight for mixed_qkv, weight in window))
    key_dim = config.linear_num_key_heads * config.linear_key_head_dim
    value_dim = config.linear_num_value_heads * config.linear_value_head_dim
    queries, keys, values = split_by_shard(activations, [key_dim, key_dim, value_dim], shard_count)

    def normalize_heads(flat_heads: Float[Array, "tokens key_dim"]) -> Float[Array, "tokens key_heads key"]:
        heads = flat_heads.reshape(token_count, config.linear_num_key_heads, -1)
        return heads * jax.lax.rsqrt((heads * heads).sum(axis=-1, keepdims=True) + 1e-6)

    return DeltaInputs(
        queries=(normalize_heads(queries) * config.linear_key_head_dim**-0.5).astype(dtype),
        keys=normalize_heads(keys).astype(dtype),
        values=values.reshape(token_count, config.linear_num_value_heads, -1).astype(dtype),
        beta=jax.nn.sigmoid(inputs.b.astype(jnp.float32)),
        log_decay=-jnp.exp(inputs.a_log) * jax.nn.softplus(inputs.a + inputs.dt_bias),
    )


def gather_ancestors(mixed_qkv: MixedQKV, metadata: TreeAttentionMetadata, depth: int) -> list[MixedQKV]:
    """Returns each token's `depth` predecessors in the prefix tree, oldest first. A missing one is zero."""
    predecessors = []
    indices = metadata.parents
    for _ in range(depth):
        predecessors.append(gather_rows(mixed_qkv, indices))
        indices = metadata.parents.at[indices].get(mode="fill", fill_value=len(mixed_qkv))
    return predecessors[::-1]


def update_conv_states(
    mixed_qkv: MixedQKV, conv_states: ConvStatePool, metadata: PagedAttentionMetadata
) -> tuple[list[MixedQKV], ConvStatePool]:
    """Returns each token's predecessors, oldest first, and `conv_states` with the windows after this step."""
    stored_windows = conv_states[metadata.chunks.state_in].astype(mixed_qkv.dtype)
    if metadata.chunks.size == 1:  # Chunk i is token i, so no gather is needed.
        predecessors = list(stored_windows.swapaxes(0, 1))
        new_windows = jnp.concatenate([stored_windows[:, 1:], mixed_qkv[:, None]], axis=1)
    else:
        sources = jnp.concatenate([mixed_qkv, stored_windows.reshape(-1, mixed_qkv.shape[1])])

        def gather_sources(indices: Int[Array, "..."]) -> Array:
            return sources.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)

        predecessors = [gather_sources(indices) for indices in metadata.conv_sources.T]
        new_windows = gather_sources(metadata.window_sources)
    return predecessors, conv_states.at[metadata.window_slots].set(new_windows.astype(conv_states.dtype))


def index_windows(
    ranges: Sequence[ChunkRange], *, chunk_count: int, token_count: int, length: int
) -> dict[str, Int[np.ndarray, "..."]]:
    """Returns the three convolution fields of PagedAttentionMetadata, for windows of `length` tokens."""
    conv_sources = np.zeros((token_count, length), np.int32)
    window_sources = np.zeros((chunk_count, length), np.int32)
    window_slots = np.full(chunk_count, PAD_SLOT_ID, np.int32)
    last_writers: dict[int, int] = {}  # State slot -> chunk index.
    for index, (start, end, state_in, state_out) in enumerate(ranges if length else ()):
        stored_window = token_count + index * length + np.arange(length)
        window = window_sources[last_writers[state_in]] if state_in in last_writers else stored_window
        sequence = np.concatenate([window, np.arange(start, end)])
        conv_sources[start:end] = sequence[np.arange(end - start)[:, None] + np.arange(length)]
        window_sources[index] = sequence[-length:]
        last_writers[state_out] = index
    window_slots[list(last_writers.values())] = list(last_writers)
    return {"conv_sources": conv_sources, "window_sources": window_sources, "window_slots": window_slots}
