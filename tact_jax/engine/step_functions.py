"""The engine's jitted functions. The host dispatches them asynchronously, and waits only for the sampled tokens."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Int

from tact_jax.engine.cache_arrays import get_cache_sharding
from tact_jax.engine.sampler import SamplerOutput, SamplingMetadata, sample_tokens
from tact_jax.model.config import ModelConfig
from tact_jax.model.decoder import Hidden, LayerGroupCache, compute_logits, run_layers
from tact_jax.model.layers import Rotary
from tact_jax.model.layout import BLOCK_SIZE, NULL_BLOCK, PagedAttentionMetadata
from tact_jax.model.platform import PlatformProfile
from tact_jax.model.sharding import get_data_sharding, shard_map_over_data
from tact_jax.model.weights import LayerGroup, LMHeadParams

type HeadParams = tuple[LMHeadParams, Int[Array, "states width"]]  # The second item is the grammar's table.


@functools.cache
def get_layer_group_program(profile: PlatformProfile) -> jax.stages.Wrapped:
    """Returns `run_layer_group`, jitted with the profile's compiler options. It donates `hidden` and `caches`."""
    return jax.jit(
        run_layer_group,
        static_argnums=(0, 1, 2),
        donate_argnames=("hidden", "caches"),
        compiler_options=dict(profile.compiler_options),
    )


def run_layer_group(
    config: ModelConfig,
    mesh: Mesh,
    profile: PlatformProfile,
    layers: LayerGroup,
    hidden: Hidden,
    rotary: Rotary,
    metadata: PagedAttentionMetadata,
    caches: LayerGroupCache,
) -> tuple[Hidden, LayerGroupCache]:
    """Applies `layers` on each replica, and returns the hidden states and the updated caches."""
    run_replicas = shard_map_over_data(mesh, lambda layers, inputs: run_layers(config, profile, layers, *inputs))
    outputs = run_replicas(layers, (hidden, rotary, metadata, caches))
    cache_shardings = tuple(get_cache_sharding(mesh, cache) for cache in caches if cache is not None)
    shardings = (get_data_sharding(mesh), cache_shardings)
    sharded_outputs: tuple[Hidden, LayerGroupCache] = jax.lax.with_sharding_constraint(outputs, shardings)
    return sharded_outputs


@functools.partial(jax.jit, static_argnums=0)
def advance_positions(
    mesh: Mesh, positions: Int[Array, " rows"], block_table: Int[Array, "rows width"], limits: Int[Array, " rows"]
) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
    """Returns the next decode step's positions and slot mapping. A row at its limit writes to the null block."""
    is_active = positions + 1 < limits
    positions += is_active
    blocks = jnp.take_along_axis(block_table, positions[:, None] // BLOCK_SIZE, axis=1)[:, 0]
    slot_mapping = jnp.where(is_active, blocks, NULL_BLOCK) * BLOCK_SIZE + positions % BLOCK_SIZE
    return jax.lax.with_sharding_constraint((positions, slot_mapping), get_data_sharding(mesh))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def run_head(
    config: ModelConfig, mesh: Mesh, truncate: bool, params: HeadParams, hidden: Hidden, metadata: SamplingMetadata
) -> tuple[SamplerOutput, SamplingMetadata]:
    """Computes logits and calls `sample_tokens` on each replica. Rows of `hidden` beyond `metadata`'s are ignored."""

    def run_replica(
        params: HeadParams, inputs: tuple[Hidden, SamplingMetadata]
    ) -> tuple[SamplerOutput, SamplingMetadata]:
        lm_head_params, grammar_table = params
        hidden, metadata = inputs
        logits = compute_logits(config, lm_head_params, hidden[: len(metadata.targets)])
        return sample_tokens(logits, grammar_table, metadata, truncate)

    outputs = shard_map_over_data(mesh, run_replica)(params, (hidden, metadata))
    sharded_outputs: tuple[SamplerOutput, SamplingMetadata] = jax.lax.with_sharding_constraint(
        outputs, get_data_sharding(mesh)
    )
    return sharded_outputs
