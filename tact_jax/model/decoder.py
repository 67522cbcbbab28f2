"""The decoder's embedding, layers and LM head, as functions that both the engine and the update compile."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from tact_jax.model.attention import apply_attention
from tact_jax.model.config import FULL_ATTENTION, ModelConfig
from tact_jax.model.delta_net import apply_delta_net
from tact_jax.model.layers import Rotary, apply_linear, apply_norm, apply_projections, compute_rotary_cos_sin
from tact_jax.model.layout import AttentionMetadata, KVCache, RecurrentStates
from tact_jax.model.platform import PlatformProfile
from tact_jax.model.sharding import get_data_sharding, shard_map_over_data
from tact_jax.model.weights import MLP_INPUTS, LayerGroup, LMHeadParams, get_layer_type

Hidden = Float[Array, "tokens hidden"]
Logits = Float[Array, "tokens vocab"]
Distribution = Float[Array, "tokens vocab"]  # Log-probabilities, -inf where the grammar forbids a token.
LayerGroupCache = tuple[KVCache | RecurrentStates | None, ...]


@functools.partial(jax.jit, static_argnums=(0, 1))
def embed_tokens(
    config: ModelConfig,
    mesh: Mesh,
    embedding: Float[Array, "vocab hidden"],
    tokens: Int[Array, " tokens"],
    positions: Int[Array, " tokens"],
) -> tuple[Hidden, Rotary]:
    """Returns the embeddings of `tokens` and the rotary cos and sin of `positions`, sharded over the data axis."""
    outputs = (embedding[tokens], compute_rotary_cos_sin(config, positions))
    sharded: tuple[Hidden, Rotary] = jax.lax.with_sharding_constraint(outputs, get_data_sharding(mesh))
    return sharded


def run_layers(
    config: ModelConfig,
    profile: PlatformProfile,
    layers: LayerGroup,
    hidden: Hidden,
    rotary: Rotary,
    metadata: AttentionMetadata,
    caches: LayerGroupCache,
) -> tuple[Hidden, LayerGroupCache]:
    """Returns the residual stream after `layers`, and their updated caches. For a prefix tree each cache is None."""
    new_caches = []
    for layer, cache in zip(layers, caches, strict=True):
        inputs = apply_norm(config, hidden, layer["input_layernorm"])
        if get_layer_type(layer) == FULL_ATTENTION:
            assert not isinstance(cache, RecurrentStates)
            attention_output, cache = apply_attention(config, profile, layer, inputs, rotary, metadata, cache)
        else:
            assert not isinstance(cache, KVCache)
            attention_output, cache = apply_delta_net(config, profile, layer, inputs, metadata, cache)
        new_caches.append(cache)
        hidden += attention_output
        inputs = apply_norm(config, hidden, layer["post_attention_layernorm"])
        gate, up = apply_projections(config, profile, layer, MLP_INPUTS, inputs)
        (mlp_output,) = apply_projections(config, profile, layer, ("down_proj",), jax.nn.silu(gate) * up)
        hidden += mlp_output
    return hidden, tuple(new_caches)


def compute_logits(config: ModelConfig, lm_head_params: LMHeadParams, hidden: Hidden) -> Logits:
    """Applies the final norm and the LM head. The logits are float32."""
    final_norm, lm_head = lm_head_params
    return apply_linear(apply_norm(config, hidden, final_norm), lm_head, jnp.dtype(jnp.float32))


def apply_token_mask(logits: Logits, allowed: Bool[Array, "tokens width"]) -> Float[Array, "tokens width"]:
    """Sets the logits of forbidden tokens to -inf. `allowed` may be wider or narrower than the vocabulary."""
    width = allowed.shape[1]
    resized = jnp.pad(logits[:, :width], ((0, 0), (0, max(width - logits.shape[1], 0))))
    return jnp.where(allowed, resized, -jnp.inf)


def compute_masked_logprobs(logits: Logits, allowed: Bool[Array, "tokens width"]) -> Distribution:
    """Returns log-probabilities that are normalized over the `allowed` tokens."""
    return jax.nn.log_softmax(apply_token_mask(logits, allowed))


def compute_kl(first: Distribution, second: Distribution) -> Float[Array, " tokens"]:
    """Returns KL(first || second) at each position. Both must have the same token mask."""
    allowed = first > -jnp.inf
    return (jnp.exp(first) * (jnp.where(allowed, first, 0.0) - jnp.where(allowed, second, 0.0))).sum(axis=1)


def gather_logprobs(logits: Logits, targets: Int[Array, " tokens"]) -> Float[Array, " tokens"]:
    """Returns the log-probability of each of `targets`."""
    return jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=1)


@functools.partial(jax.jit, static_argnums=0)
def gather_hidden_states(mesh: Mesh, hidden: Hidden, indices: Int[Array, " rows"]) -> Float[Array, "rows hidden"]:
    """Gathers the rows that need logits, so that the LM head compiles once for inputs of every length.

    `indices` are local to each data replica.
    """

    def gather_local_rows(_: tuple[()], local_arguments: tuple[Array, Array]) -> Array:
        local_hidden, local_indices = local_arguments
        return local_hidden[local_indices]

    rows = shard_map_over_data(mesh, gather_local_rows)((), (hidden, indices))
    sharded: Array = jax.lax.with_sharding_constraint(rows, get_data_sharding(mesh))
    return sharded
