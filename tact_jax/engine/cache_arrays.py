"""The cache's device arrays: blocks of keys and values, and slots of recurrent state, for each data replica."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from tact_jax.model.config import FULL_ATTENTION, LINEAR_ATTENTION
from tact_jax.model.decoder import LayerGroupCache
from tact_jax.model.kernels import pack_keys_values
from tact_jax.model.layout import BLOCK_SIZE, KVCache, RecurrentStates
from tact_jax.model.sharding import DATA, TENSOR, count_bytes_per_device, make_sharded_zeros, make_sharding
from tact_jax.model.weights import Model

_TOKENS_PER_STATE_SLOT = 512  # A typical running request holds two state slots and 1,000 tokens.
_MIN_STATE_SLOTS = 4  # The zero slot, the padding slot, one prefix and one tail.
_MAX_TOKENS_PER_ROW = 4096  # Caps the cache, so that a small model does not allocate the whole budget.

type LayerCache = KVCache | RecurrentStates


@dataclasses.dataclass(frozen=True)
class CacheSize:
    """The capacity of one replica's cache. `num_state_slots` is 0 for a model without recurrent layers."""

    num_blocks: int
    num_state_slots: int

    @classmethod
    def from_memory_budget(cls, model: Model, budget_bytes: int, max_context: int, max_rows: int) -> Self:
        """Returns the largest size within `budget_bytes`, but at least enough for one request of `max_context`."""
        block_bytes = cls(1, 0).count_bytes(model)
        state_bytes = cls(0, 1).count_bytes(model)
        bytes_per_token = block_bytes / BLOCK_SIZE + state_bytes / _TOKENS_PER_STATE_SLOT
        token_count = min(int(budget_bytes / bytes_per_token), _MAX_TOKENS_PER_ROW * max_rows)
        num_blocks = max(token_count // BLOCK_SIZE, max_context // BLOCK_SIZE + 4)
        if not state_bytes:
            return cls(num_blocks, 0)
        remaining_bytes = budget_bytes - num_blocks * block_bytes
        num_state_slots = min(remaining_bytes // state_bytes, token_count // _TOKENS_PER_STATE_SLOT)
        return cls(num_blocks, max(num_state_slots, _MIN_STATE_SLOTS))

    @classmethod
    def from_token_count(cls, token_count: int) -> Self:
        """Returns the size that holds `token_count` tokens, with the usual ratio of state slots."""
        return cls(token_count // BLOCK_SIZE, token_count // _TOKENS_PER_STATE_SLOT)

    def get_max_concurrency(self, prompt_count: int, prompt_length: int) -> int:
        """Returns how many dialogues can each keep `prompt_count` prompts of `prompt_length` tokens cached."""
        block_limit = self.num_blocks * BLOCK_SIZE // (prompt_count * prompt_length)
        if not self.num_state_slots:
            return block_limit
        return min(block_limit, self.num_state_slots // (prompt_count + 2))  # A running request needs two more slots.

    def count_bytes(self, model: Model) -> int:
        """Returns the memory of this cache, summed over the devices of one replica."""
        layer_types = model.config.layer_types
        bytes_per_device = sum(
            layer_types.count(layer_type) * count_bytes_per_device(make_abstract_cache(model, layer_type, self))
            for layer_type in set(layer_types)
        )
        return bytes_per_device * int(model.mesh.shape[TENSOR])


def get_cache_sharding(mesh: Mesh, cache: LayerCache) -> LayerCache:
    """Returns a tree of shardings: blocks and slots over the data axis, and heads over the tensor axis."""

    def shard_by_head(array: jax.Array, head_axis: int) -> NamedSharding:
        return make_sharding(mesh, array.shape, (DATA, *[None] * (head_axis - 1), TENSOR))

    if isinstance(cache, KVCache):
        return KVCache(jax.tree.map(lambda array: shard_by_head(array, 2), cache.arrays))
    return RecurrentStates(shard_by_head(cache.recurrent_state, 1), shard_by_head(cache.conv_state, 2))


def make_abstract_cache(model: Model, layer_type: str, size: CacheSize) -> LayerCache:
    """Returns one layer's cache for all replicas, as shapes and shardings."""
    replica_count = model.mesh.shape[DATA]
    cache: LayerCache
    if layer_type == FULL_ATTENTION:
        cache = _make_abstract_kv_cache(model, size.num_blocks * replica_count)
    else:
        assert layer_type == LINEAR_ATTENTION
        cache = _make_abstract_states(model, size.num_state_slots * replica_count)
    shardings = get_cache_sharding(model.mesh, cache)
    sharded_cache: LayerCache = jax.tree.map(lambda array, sharding: array.update(sharding=sharding), cache, shardings)
    return sharded_cache


def allocate_caches(model: Model, size: CacheSize) -> list[LayerGroupCache]:
    """Returns zeroed device arrays for each layer group."""
    layer_types = model.config.layer_types
    return [
        tuple(make_sharded_zeros(make_abstract_cache(model, layer_types[index], size)) for index in layer_indices)
        for layer_indices in model.group_layer_indices
    ]


def _make_abstract_kv_cache(model: Model, num_blocks: int) -> KVCache:
    config = model.config
    shape = (num_blocks, BLOCK_SIZE, config.num_cached_kv_heads, config.head_dim)
    blocks = jax.ShapeDtypeStruct(shape, jnp.dtype(model.profile.cache_dtype or model.dtype))
    cache: KVCache = jax.eval_shape(functools.partial(pack_keys_values, model.profile), blocks, blocks)
    return cache


def _make_abstract_states(model: Model, num_slots: int) -> RecurrentStates:
    config = model.config
    conv_shape = (num_slots, config.conv_kernel_size - 1, config.linear_num_key_heads * config.conv_dim_per_key_head)
    return RecurrentStates(
        recurrent_state=jax.ShapeDtypeStruct((num_slots, *config.recurrent_state_shape), jnp.float32),
        conv_state=jax.ShapeDtypeStruct(conv_shape, model.profile.get_conv_state_dtype(model.dtype)),
    )
