"""One function for each operation on the cache. The profile selects its kernel.

Each kernel defines its cache's layout, so only one kernel may access a given cache. The `tpu` module imports Pallas,
so it is imported on first use.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tact_jax.model import convolution
from tact_jax.model.config import ModelConfig
from tact_jax.model.kernels import cpu, cudnn, portable
from tact_jax.model.kernels.portable import Queries
from tact_jax.model.layout import KVCache, PagedAttentionMetadata, RecurrentStates
from tact_jax.model.platform import Kernel, PlatformProfile


def pack_keys_values(
    profile: PlatformProfile, keys: Float[Array, "... kv_heads size"], values: Float[Array, "... kv_heads size"]
) -> KVCache:
    """Returns keys and values as the attention kernel stores them: in two arrays, or in one with interleaved heads."""
    if profile.attention_kernel != Kernel.RAGGED_PAGED_ATTENTION:
        return KVCache((keys, values))
    return KVCache((jax.lax.collapse(jnp.stack([keys, values], axis=-2), -3, -1),))


def compute_paged_attention(
    config: ModelConfig, profile: PlatformProfile, queries: Queries, cache: KVCache, metadata: PagedAttentionMetadata
) -> Queries:
    """Causal attention over `cache`, which already holds this step's keys and values."""
    match profile.attention_kernel:
        case Kernel.CPU:
            return cpu.compute_paged_attention(config, profile, queries, cache, metadata)
        case Kernel.CUDNN:
            return cudnn.compute_paged_attention(config, profile, queries, cache, metadata)
        case Kernel.RAGGED_PAGED_ATTENTION:
            from tact_jax.model.kernels import tpu

            return tpu.compute_paged_attention(config, profile, queries, cache, metadata)
    return portable.compute_paged_attention(config, profile, queries, cache, metadata)


def apply_conv_delta_rule(
    config: ModelConfig,
    profile: PlatformProfile,
    inputs: convolution.ConvInputs,
    cache: RecurrentStates,
    metadata: PagedAttentionMetadata,
) -> tuple[Float[Array, "tokens heads value"], RecurrentStates]:
    """Runs the convolution and the delta rule over each chunk, from its `state_in` slot to its `state_out` slot."""
    if profile.delta_rule_kernel == Kernel.TOKAMAX:
        from tact_jax.model.kernels import tpu

        return tpu.apply_conv_delta_rule(config, profile, inputs, cache, metadata.chunks)
    apply_delta_rule = cpu.apply_delta_rule if profile.delta_rule_kernel == Kernel.CPU else portable.apply_delta_rule
    predecessors, conv_state = convolution.update_conv_states(inputs.mixed_qkv, cache.conv_state, metadata)
    rule_inputs = convolution.apply_convolution(
        config, profile.get_shard_count(config.linear_num_key_heads), inputs, predecessors
    )
    outputs, recurrent_state = apply_delta_rule(rule_inputs, cache.recurrent_state, metadata.chunks)
    return outputs, RecurrentStates(recurrent_state, conv_state)
