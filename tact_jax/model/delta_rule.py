"""The gated delta rule: recurrent for decoding, and chunked for prefill.

Matmul operands have the model's dtype. The state, the decays and all accumulators are float32.
A padding token has `beta` and `log_decay` 0, which leaves the state unchanged.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

State = Float[Array, "... heads key value"]
ChunkValues = Float[Array, "... heads size value"]


class DeltaInputs(NamedTuple):
    """Queries and keys are normalized. Consecutive value heads share one key head."""

    queries: Float[Array, "*tokens key_heads key"]
    keys: Float[Array, "*tokens key_heads key"]
    values: Float[Array, "*tokens heads value"]
    beta: Float[Array, "*tokens heads"]
    log_decay: Float[Array, "*tokens heads"]


class PreparedChunk(NamedTuple):
    """The state-independent terms of a chunk: its state update in the WY representation, and its output terms."""

    u: ChunkValues
    w: Float[Array, "... heads size key"]
    decayed_keys: Float[Array, "... heads size key"]
    decay: Float[Array, "... heads 1 1"]
    decayed_queries: Float[Array, "... heads size key"]
    scores: Float[Array, "... heads size size"]


def _compute_einsum(subscripts: str, left: Array, right: Array, dtype: jnp.dtype) -> Array:
    operands = (left.astype(dtype), right.astype(dtype))
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None
    return jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type=jnp.float32)


def apply_recurrent_step(inputs: DeltaInputs, state: State) -> tuple[Float[Array, "... heads value"], State]:
    """The recurrence for one token. A multiply and a reduce, unlike a matmul, fuse with the gather of `state`."""
    group_size = inputs.values.shape[-2] // inputs.keys.shape[-2]
    query = jnp.repeat(inputs.queries, group_size, axis=-2).astype(jnp.float32)[..., None]
    key = jnp.repeat(inputs.keys, group_size, axis=-2).astype(jnp.float32)[..., None]
    decay = jnp.exp(inputs.log_decay)[..., None]
    new_value = inputs.beta[..., None] * (inputs.values - (key * state).sum(axis=-2) * decay)
    output = (query * state).sum(axis=-2) * decay + (query * key).sum(axis=-2) * new_value
    return output.astype(inputs.values.dtype), state * decay[..., None] + key * new_value[..., None, :]


def prepare_chunks(inputs: DeltaInputs) -> PreparedChunk:
    """Computes the terms that do not depend on the state. The last token axis of `inputs` spans one chunk."""
    dtype = inputs.values.dtype
    queries = inputs.queries.swapaxes(-2, -3)
    keys = inputs.keys.swapaxes(-2, -3)
    values = inputs.values.swapaxes(-2, -3)
    beta = inputs.beta.mT

    def expand_heads(array: Array) -> Array:
        return jnp.repeat(array, values.shape[-3] // keys.shape[-3], axis=-3)

    def compute_scores(left: Array, right: Array) -> Array:
        return expand_heads(_compute_einsum("...ik,...jk->...ij", left, right, dtype))

    cumulative_log_decay = jnp.cumsum(inputs.log_decay.mT, axis=-1)[..., None]
    # Mask before the exp: above the diagonal the difference is positive and overflows.
    is_causal = np.tri(keys.shape[-2], dtype=bool)
    decay_mask = jnp.exp(jnp.where(is_causal, cumulative_log_decay - cumulative_log_decay.mT, -jnp.inf))
    key_scores = compute_scores(keys, keys) * beta[..., None] * decay_mask
    wy_matrix = _invert_unit_lower(key_scores, dtype) * beta[..., None, :]
    u = _compute_einsum("...ij,...jv->...iv", wy_matrix, values, dtype)
    w = _compute_einsum("...ij,...jk->...ik", wy_matrix * jnp.exp(cumulative_log_decay).mT, expand_heads(keys), dtype)
    return PreparedChunk(
        u=u,
        w=w.astype(dtype),
        decayed_keys=(expand_heads(keys) * jnp.exp(cumulative_log_decay[..., -1:, :] - cumulative_log_decay)).astype(
            dtype
        ),
        decay=jnp.exp(cumulative_log_decay[..., -1:, :]),
        decayed_queries=(expand_heads(queries) * jnp.exp(cumulative_log_decay)).astype(dtype),
        scores=(compute_scores(queries, keys) * decay_mask).astype(dtype),
    )


def _is_between_blocks(
    row: Int[np.ndarray, "..."], column: Int[np.ndarray, "..."], level: int
) -> Bool[np.ndarray, "..."]:
    """Whether an entry joins two diagonal blocks of size 2**level into one of twice that size."""
    return ((row ^ column) >> level == 1) & (row > column)


def _invert_unit_lower(lower: Float[Array, "... size size"], dtype: jnp.dtype) -> Float[Array, "... size size"]:
    """Inverts I plus the strictly lower part of `lower` with matmuls only, by merging diagonal blocks in pairs."""
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else jax.lax.Precision.HIGH
    row, column = np.indices(lower.shape[-2:])
    inverse = jnp.eye(len(row)) - jnp.where(_is_between_blocks(row, column, 0), lower, 0)
    for level in range(1, (len(row) - 1).bit_length()):
        off_diagonal = jnp.where(_is_between_blocks(row, column, level), lower, 0)
        inverse -= jnp.matmul(inverse, jnp.matmul(off_diagonal, inverse, precision=precision), precision=precision)
    return inverse


def apply_chunk(chunk: PreparedChunk, state: State) -> tuple[ChunkValues, State]:
    """Returns the chunk's outputs and its final state, from the four matmuls that depend on `state`."""
    dtype = chunk.w.dtype
    new_values = chunk.u - _compute_einsum("...tk,...kv->...tv", chunk.w, state, dtype)
    outputs = _compute_einsum("...tk,...kv->...tv", chunk.decayed_queries, state, dtype)
    outputs += _compute_einsum("...ij,...jv->...iv", chunk.scores, new_values, dtype)
    new_state = state * chunk.decay + _compute_einsum("...tk,...tv->...kv", chunk.decayed_keys, new_values, dtype)
    return outputs.astype(dtype), new_state
