"""Qwen3.5's Gated DeltaNet layer: a short causal convolution, then the delta rule."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tact_jax.model import convolution, kernels
from tact_jax.model.config import ModelConfig
from tact_jax.model.kernels import portable
from tact_jax.model.layers import apply_projections, apply_rms_norm
from tact_jax.model.layout import AttentionMetadata, RecurrentStates, TreeAttentionMetadata
from tact_jax.model.platform import PlatformProfile
from tact_jax.model.sharding import join_by_shard
from tact_jax.model.weights import LINEAR_ATTENTION_INPUTS, Layer


def apply_delta_net(
    config: ModelConfig,
    profile: PlatformProfile,
    layer: Layer,
    inputs: Float[Array, "tokens hidden"],
    metadata: AttentionMetadata,
    cache: RecurrentStates | None,
) -> tuple[Float[Array, "tokens hidden"], RecurrentStates | None]:
    """Returns the layer's outputs, and `cache` with the states after this step. A prefix tree takes no cache."""
    *qkv, z, b, a = apply_projections(config, profile, layer, LINEAR_ATTENTION_INPUTS, inputs)
    shard_count = profile.get_shard_count(config.linear_num_key_heads)
    conv_inputs = convolution.ConvInputs(
        mixed_qkv=join_by_shard(qkv, shard_count),
        b=b,
        a=a,
        conv_weight=join_by_shard([layer[f"conv1d.{part}"][:, 0].T for part in "qkv"], shard_count),
        a_log=layer["A_log"],
        dt_bias=layer["dt_bias"],
    )
    if isinstance(metadata, TreeAttentionMetadata):
        predecessors = convolution.gather_ancestors(conv_inputs.mixed_qkv, metadata, config.conv_kernel_size - 1)
        rule_inputs = convolution.apply_convolution(config, shard_count, conv_inputs, predecessors)
        states = jnp.zeros((metadata.state_slots, *config.recurrent_state_shape), jnp.float32)
        outputs, _ = portable.apply_delta_rule(rule_inputs, states, metadata.chunks)
    else:
        assert cache is not None
        outputs, cache = kernels.apply_conv_delta_rule(config, profile, conv_inputs, cache, metadata)
    normalized = apply_rms_norm(outputs.astype(jnp.float32), layer["norm"], config.rms_norm_eps)
    gated = (normalized.reshape(z.shape) * jax.nn.silu(z.astype(jnp.float32))).astype(inputs.dtype)
    (outputs,) = apply_projections(config, profile, layer, ("out_proj",), gated)
    return outputs, cache
