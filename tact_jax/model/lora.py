"""LoRA on every projection.

An adapter is float32, in the checkpoint's layout, with each projection's factors stacked over the layers that have
it. It is therefore independent of the mesh, and the optimizer and the checkpoints handle at most 24 arrays.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int
from pydantic import PositiveFloat, PositiveInt

from tact_jax.model.config import ModelConfig
from tact_jax.model.platform import PlatformProfile
from tact_jax.model.sharding import get_replicated_sharding, join_by_shard, make_sharding, put_on_devices
from tact_jax.model.weights import Layer, LayerGroup, Model, ParameterSpec, get_layer_specs, get_matrices
from tact_jax.utils.validation import validate_fields

Adapter = dict[str, dict[str, Array]]  # Projection -> "a": [layers, rank, in] and "b": [layers, out, rank].
LayerGroupAdapter = tuple[Adapter, ...]  # One for each layer, without the layer axis.
LayerGroupIndices = tuple[dict[str, Int[np.ndarray, ""]], ...]  # For each layer: projection -> index in its stack.


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """The adapter adds `alpha / rank * B @ A` to each projection. Its repr is part of a stored agent's identity."""

    rank: PositiveInt = 32
    alpha: PositiveFloat = 64.0

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def iter_projections(config: ModelConfig) -> Iterator[tuple[ParameterSpec, list[int]]]:
    """Yields each projection's spec with the indices of the layers that have it."""
    layer_indices: dict[ParameterSpec, list[int]] = {}
    for index, layer_type in enumerate(config.layer_types):
        for spec in get_layer_specs(config, layer_type):
            if spec.is_matrix:
                layer_indices.setdefault(spec, []).append(index)
    yield from layer_indices.items()


def count_adapter_parameters(config: ModelConfig, lora: LoraConfig) -> int:
    """Returns the number of elements in all A and B factors."""
    return sum(len(layers) * lora.rank * sum(spec.shape) for spec, layers in iter_projections(config))


def make_zero_adapter(config: ModelConfig, rank: int) -> dict[str, Any]:
    """Returns an adapter of writable NumPy zeros."""
    return {
        spec.key: {
            "a": np.zeros((len(layers), rank, spec.shape[1]), np.float32),
            "b": np.zeros((len(layers), spec.shape[0], rank), np.float32),
        }
        for spec, layers in iter_projections(config)
    }


def init_adapter(config: ModelConfig, lora: LoraConfig, mesh: Mesh, seed: int) -> Adapter:
    """Returns an adapter that is replicated on `mesh`, with B zero and A uniform within 1 / sqrt(fan_in)."""
    rng = np.random.default_rng(seed)
    adapter = make_zero_adapter(config, lora.rank)
    for factors in adapter.values():
        shape = factors["a"].shape
        factors["a"][:] = rng.uniform(-1, 1, shape) * shape[-1] ** -0.5
    device_adapter: Adapter = put_on_devices(adapter, get_replicated_sharding(mesh))
    return device_adapter


def get_group_indices(model: Model) -> list[LayerGroupIndices]:
    """Returns, for each layer group, the `indices` argument of `take_group_adapter` and `add_group_adapter`."""
    stacks = list(iter_projections(model.config))

    def get_stack_indices(layer: int) -> dict[str, Int[np.ndarray, ""]]:
        return {spec.key: np.array(layers.index(layer), np.int32) for spec, layers in stacks if layer in layers}

    return [tuple(map(get_stack_indices, group)) for group in model.group_layer_indices]


@jax.jit
def take_group_adapter(adapter: Adapter, indices: LayerGroupIndices) -> LayerGroupAdapter:
    """Returns the factors of one layer group. `indices` is traced, so all groups share one program."""
    return tuple(
        {key: {name: stack[index] for name, stack in adapter[key].items()} for key, index in stack_indices.items()}
        for stack_indices in indices
    )


@functools.partial(jax.jit, donate_argnums=0)
def add_group_adapter(total: Adapter, indices: LayerGroupIndices, increment: LayerGroupAdapter) -> Adapter:
    """Adds one layer group's `increment` to `total`, which is donated."""
    total = dict(total)
    for stack_indices, layer in zip(indices, increment, strict=True):
        for key, index in stack_indices.items():
            total[key] = {name: stack.at[index].add(layer[key][name]) for name, stack in total[key].items()}
    return total


def make_factors(config: ModelConfig, profile: PlatformProfile, scale: float, layer: Layer, adapter: Adapter) -> Layer:
    """Returns the entries to add to `layer` so that `apply_projections` applies that layer's `adapter`.

    A fused matrix gets its projections' A factors stacked, and their B factors as one block-diagonal matrix.
    """
    entries = {}
    for name, parts in get_matrices(config, layer).items():
        keys = list(dict.fromkeys(part.spec.key for part in parts))
        blocks = []
        for part in parts:
            block = adapter[part.spec.key]["b"][part.rows.start : part.rows.stop] * scale
            index = keys.index(part.spec.key)
            rank = block.shape[1]
            blocks.append(jnp.pad(block, ((0, 0), (index * rank, (len(keys) - 1 - index) * rank))))
        shard_count = profile.get_shard_count(*(len(part.rows) for part in parts))
        entries[f"{name}.lora_a"] = jnp.concatenate([adapter[key]["a"] for key in keys]).astype(layer[name].dtype)
        entries[f"{name}.lora_b"] = join_by_shard(blocks, shard_count, axis=0).astype(layer[name].dtype)
    return entries


def should_merge_adapter(model: Model) -> bool:
    """Merging saves two matmuls for each projection, but in bf16 it would round small updates to zero."""
    return model.dtype == jnp.float32 and model.profile.merge_adapter


def apply_adapter(model: Model, lora: LoraConfig, adapter: Adapter) -> Model:
    """Returns a model for inference with `adapter` applied. Unless it is merged, the base weights are shared."""
    static_arguments = (model.config, model.mesh, model.profile, lora.scale, should_merge_adapter(model))
    layer_groups = []
    for group, indices in zip(model.weights.layer_groups, get_group_indices(model), strict=True):
        group_entries = make_inference_weights(*static_arguments, group, take_group_adapter(adapter, indices))
        layer_groups.append(tuple(layer | entries for layer, entries in zip(group, group_entries, strict=True)))
    return dataclasses.replace(model, weights=dataclasses.replace(model.weights, layer_groups=tuple(layer_groups)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def make_inference_weights(
    config: ModelConfig,
    mesh: Mesh,
    profile: PlatformProfile,
    scale: float,
    merge: bool,
    layers: LayerGroup,
    adapter: LayerGroupAdapter,
) -> LayerGroup:
    """Returns each layer's merged matrices if `merge`, and otherwise its LoRA factors, sharded as the matrices are."""

    def constrain_sharding(array: Array, axes: tuple[str | None, ...]) -> Array:
        sharded: Array = jax.lax.with_sharding_constraint(array, make_sharding(mesh, array.shape, axes))
        return sharded

    group_entries = []
    for layer, layer_adapter in zip(layers, adapter, strict=True):
        factors = make_factors(config, profile, scale, layer, layer_adapter)
        entries = {}
        for name, parts in get_matrices(config, layer).items():
            lora_a = factors[f"{name}.lora_a"]
            lora_b = factors[f"{name}.lora_b"]
            output_axis, input_axis = parts[0].spec.axes
            if merge:
                entries[name] = constrain_sharding(layer[name] + lora_b @ lora_a, (output_axis, input_axis))
            else:
                entries[f"{name}.lora_a"] = constrain_sharding(lora_a, (None, input_axis))
                entries[f"{name}.lora_b"] = constrain_sharding(lora_b, (output_axis, None))
        group_entries.append(entries)
    return tuple(group_entries)
