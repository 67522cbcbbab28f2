"""Linear layers, norms and rotary embeddings."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from tact_jax.model.config import ModelConfig
from tact_jax.model.platform import PlatformProfile
from tact_jax.model.sharding import split_by_shard
from tact_jax.model.weights import Layer, get_matrices

Rotary = tuple[Float[Array, "tokens frequencies"], Float[Array, "tokens frequencies"]]  # cos and sin.
REMAT_SAVE_NAME = "matmul_output"  # Tags the values that a rematerialization policy may save for the backward pass.
_MAX_TRANSPOSED_ROWS = 128


def apply_linear(
    inputs: Float[Array, "tokens in"], weight: Float[Array, "out in"], dtype: jnp.dtype | None = None
) -> Float[Array, "tokens out"]:
    """Returns `inputs @ weight.T`, in `dtype` if one is given."""
    if inputs.shape[0] > _MAX_TRANSPOSED_ROWS or jax.default_backend() != "cpu":
        return jnp.einsum("ti,oi->to", inputs, weight, preferred_element_type=dtype)
    # XLA's CPU kernel repacks its right operand on every call, so `weight` is the left operand.
    # The barrier stops the compiler from swapping the operands back.
    transposed: Array = jax.lax.optimization_barrier(
        jnp.einsum("oi,ti->ot", weight, inputs, preferred_element_type=dtype)
    )
    return transposed.T


def apply_projections(
    config: ModelConfig,
    profile: PlatformProfile,
    layer: Layer,
    keys: tuple[str, ...],
    inputs: Float[Array, "tokens in"],
) -> list[Float[Array, "tokens out"]]:
    """Applies the projections `keys`, with their biases and LoRA factors. Fused projections share one matmul."""
    outputs = {}
    for name, parts in get_matrices(config, layer).items():
        if parts[0].key not in keys:
            continue
        weight = layer[name].astype(inputs.dtype)
        if layer[name].dtype == jnp.int8:
            unscaled = apply_linear(inputs, weight, jnp.dtype(jnp.float32))
            fused_output = (unscaled * layer[f"{name}.scale"]).astype(inputs.dtype)
        else:
            fused_output = apply_linear(inputs, weight)
        if f"{name}.lora_a" in layer:
            fused_output += apply_linear(apply_linear(inputs, layer[f"{name}.lora_a"]), layer[f"{name}.lora_b"])
        fused_output = checkpoint_name(fused_output, REMAT_SAVE_NAME)
        sizes = [len(part.rows) for part in parts]
        part_outputs = split_by_shard(fused_output, sizes, profile.get_shard_count(*sizes))
        for part, output in zip(parts, part_outputs, strict=True):
            bias = layer.get(f"{part.key}.bias")
            outputs[part.key] = output if bias is None else output + bias.astype(output.dtype)
    return [outputs[key] for key in keys]


def apply_rms_norm(
    inputs: Float[Array, "... size"], scale: Float[Array, " size"], eps: float
) -> Float[Array, "... size"]:
    """RMSNorm over the last axis. It computes in float32 and returns the dtype of `inputs`."""
    inputs_f32 = inputs.astype(jnp.float32)
    variance = jnp.mean(inputs_f32 * inputs_f32, axis=-1, keepdims=True)
    return (inputs_f32 * jax.lax.rsqrt(variance + eps) * scale).astype(inputs.dtype)


def apply_norm(
    config: ModelConfig, inputs: Float[Array, "... size"], weight: Float[Array, " size"]
) -> Float[Array, "... size"]:
    """RMSNorm with the model's epsilon, scaled by `weight + config.norm_offset`."""
    return apply_rms_norm(inputs, weight + config.norm_offset, config.rms_norm_eps)


def compute_rotary_cos_sin(config: ModelConfig, positions: Int[Array, " tokens"]) -> Rotary:
    """Returns the cos and sin of each position's rotary angles, in float32."""
    # Each intermediate is rounded to float32, as in transformers: the rounding is measurable at large positions.
    exponents = np.arange(0, config.rotary_dim, 2, dtype=np.float32) / np.float32(config.rotary_dim)
    frequencies = 1 / (np.float64(config.rope_theta) ** exponents).astype(np.float32)
    if scaling := config.rope_scaling:
        cycle_counts = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
        factor_range = scaling.high_freq_factor - scaling.low_freq_factor
        smooth_factor = np.clip((cycle_counts - scaling.low_freq_factor) / factor_range, 0, 1)
        frequencies = smooth_factor * frequencies + (1 - smooth_factor) * frequencies / scaling.factor
    angles = positions[:, None].astype(jnp.float32) * frequencies
    return jnp.cos(angles), jnp.sin(angles)


def apply_rotary_embedding(
    heads: Float[Array, "tokens heads head_dim"], rotary: Rotary
) -> Float[Array, "tokens heads head_dim"]:
    """Rotates the first `rotary_dim` features of each head, pairing feature i with i + rotary_dim / 2."""
    cos, sin = (table[:, None] for table in rotary)
    frequency_count = cos.shape[-1]
    first, second, unrotated = jnp.split(heads, [frequency_count, 2 * frequency_count], axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin, unrotated]
    return jnp.concatenate(rotated, axis=-1).astype(heads.dtype)
