"""Samples a token for each row, or scores a known one, on the device."""

from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tact_jax.engine.automaton import FORBIDDEN
from tact_jax.engine.grammar import WIDTH_MULTIPLE
from tact_jax.model.decoder import apply_token_mask, gather_logprobs

SAMPLE_SENTINEL = -1  # As a target: sample the token.
Logits = Float[Array, "rows width"]


class SamplingRow(NamedTuple):
    """One row of `SamplingMetadata`, on the host. The fields are in the same order."""

    target: int
    grammar_state: int
    seed: int
    output_index: int
    temperature: float
    top_p: float
    top_k: int


@flax.struct.dataclass
class SamplingMetadata:
    """The sampler's parameters for each row of logits."""

    targets: Int[Array, " rows"]  # The token to score, or SAMPLE_SENTINEL.
    grammar_states: Int[Array, " rows"]
    seeds: Int[Array, " rows"]
    output_indices: Int[Array, " rows"]  # Of the token in its completion. The random key is (seed, output index).
    temperatures: Float[Array, " rows"]
    top_p: Float[Array, " rows"]
    top_k: Int[Array, " rows"]


@flax.struct.dataclass
class SamplerOutput:
    """Each row's token and its log-probabilities, as `Completion` defines them."""

    tokens: Int[Array, " rows"]
    logprobs: Float[Array, " rows"]
    policy_logprobs: Float[Array, " rows"]


def sample_tokens(
    logits: Float[Array, "rows vocab"],
    grammar_table: Int[Array, "states width"],
    metadata: SamplingMetadata,
    truncate: bool,
) -> tuple[SamplerOutput, SamplingMetadata]:
    """Also returns the metadata of the next decode step, so that it can start without a transfer to the host.

    `truncate` is static. If it is False, `metadata.top_k` and `metadata.top_p` are ignored.
    """
    policy_logits = apply_token_mask(logits, grammar_table[metadata.grammar_states] != FORBIDDEN)
    # Temperature 0 is the limit of small temperatures: with the maximum at 0, every other probability underflows.
    policy_logits -= policy_logits.max(axis=1, keepdims=True)
    policy_logits /= jnp.maximum(metadata.temperatures, 1e-20)[:, None]
    if truncate:
        policy_logits = _filter_top_tokens(policy_logits, jnp.ones_like(policy_logits), metadata.top_k)
        probabilities = jax.nn.softmax(policy_logits)
        top_p = jnp.where(metadata.top_p < 1, metadata.top_p, jnp.inf)
        policy_logits = _filter_top_tokens(policy_logits, probabilities, top_p)
    blocks = policy_logits.reshape(len(policy_logits), -1, WIDTH_MULTIPLE)
    block_masses = jnp.exp(blocks).sum(axis=2)
    sampled_tokens = jax.vmap(_sample_token)(metadata.seeds, metadata.output_indices, blocks, block_masses)
    tokens = jnp.where(metadata.targets == SAMPLE_SENTINEL, sampled_tokens, metadata.targets)
    token_logits = jnp.take_along_axis(policy_logits, tokens[:, None], axis=1)[:, 0]
    next_metadata = metadata.replace(  # type: ignore[attr-defined]
        targets=jnp.full_like(tokens, SAMPLE_SENTINEL),
        grammar_states=grammar_table[metadata.grammar_states, tokens].astype(jnp.int32),
        output_indices=metadata.output_indices + 1,
    )
    output = SamplerOutput(
        tokens=tokens,
        logprobs=gather_logprobs(logits, tokens),
        policy_logprobs=token_logits - jnp.log(block_masses.sum(axis=1)),
    )
    return output, next_metadata


def _sample_token(
    seed: Int[Array, ""],
    output_index: Int[Array, ""],
    blocks: Float[Array, "blocks size"],
    block_masses: Float[Array, " blocks"],
) -> Int[Array, ""]:
    """Gumbel-max over the blocks, then within one block. It is exact, with about 1% of the random numbers."""
    block_count, block_size = blocks.shape
    key: PRNGKeyArray = jax.random.fold_in(jax.random.key(seed), output_index)
    noise = jax.random.gumbel(key, (block_count + block_size,))
    block_index = jnp.argmax(jnp.log(block_masses) + noise[:block_count])
    return block_index * block_size + jnp.argmax(blocks[block_index] + noise[block_count:])


def _filter_top_tokens(logits: Logits, weights: Logits, threshold: Float[Array, " rows"]) -> Logits:
    """Keeps the most probable tokens until their `weights` sum to `threshold`, and sets the others to -inf.

    It finds the cutoff by bisection, because sorting the vocabulary is slow. `logits` must be at most 0.
    """
    # The bit patterns of non-negative floats have the same order as their values.
    sort_keys = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def set_bit(bit_index: Array, lower_bound: Array) -> Array:
        candidate = lower_bound | (1 << (30 - bit_index))
        reaches_threshold = jnp.where(sort_keys < candidate[:, None], weights, 0).sum(axis=1) >= threshold
        return jnp.where(reaches_threshold, lower_bound, candidate)

    cutoff = jax.lax.fori_loop(0, 31, set_bit, jnp.zeros(len(logits), jnp.int32))
    return jnp.where(sort_keys <= cutoff[:, None], logits, -jnp.inf)
