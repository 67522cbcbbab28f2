"""Each parameter's checkpoint name, shape and sharding, and the model that is built from them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import flax.struct
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, Int

from tact_jax.model.config import FULL_ATTENTION, LINEAR_ATTENTION, ModelConfig
from tact_jax.model.platform import PlatformProfile, get_profile
from tact_jax.model.sharding import TENSOR, join_by_shard, make_sharding

Layer = dict[str, Array]
LayerGroup = tuple[Layer, ...]  # Consecutive layers that run as one program, which is compiled once for all groups.
LMHeadParams = tuple[Float[Array, " hidden"], Float[Array, "vocab hidden"]]  # The final norm and the LM head.
# Creates an array from its checkpoint name, its rows in that tensor, and its shape, dtype and sharding.
ArraySource = Callable[[str, range, jax.ShapeDtypeStruct], Array]

# Megatron's terms, for an [out, in] matrix.
COLUMN_PARALLEL = (TENSOR, None)
ROW_PARALLEL = (None, TENSOR)
# Projections that read the same input. If fused, they form one matrix whose key joins their keys with "+".
ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj")
LINEAR_ATTENTION_INPUTS = ("in_proj_qkv.q", "in_proj_qkv.k", "in_proj_qkv.v", "in_proj_z", "in_proj_b", "in_proj_a")
MLP_INPUTS = ("gate_proj", "up_proj")
# Marks a layer without a rotary embedding. Its value is None, so it is part of the pytree's structure and no array.
NO_ROPE = "no_rope"
_UNQUANTIZED_PROJECTIONS = ("in_proj_a", "in_proj_b")


@dataclasses.dataclass(frozen=True)
class ParameterSpec:
    """One tensor of a checkpoint. A matrix has the layout [out, in]."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[str | None, ...] = ()
    # Key suffixes and row counts. A tensor that is stored fused is split, so that each part shards by head.
    sections: tuple[tuple[str, int], ...] = ()

    @property
    def key(self) -> str:
        """The key in a Layer: `self_attn.q_proj.weight` gives `q_proj`."""
        return (
            self.name.removesuffix(".weight")
            .removeprefix("self_attn.")
            .removeprefix("linear_attn.")
            .removeprefix("mlp.")
        )

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2

    def iter_parts(self) -> Iterator[tuple[str, range]]:
        """Yields the key and the rows of each array that the decoder holds for this tensor."""
        start = 0
        for suffix, row_count in self.sections or (("", self.shape[0]),):
            yield self.key + suffix, range(start, start + row_count)
            start += row_count


@dataclasses.dataclass(frozen=True)
class MatrixPart:
    """The rows of a checkpoint's matrix that form one projection."""

    spec: ParameterSpec
    key: str
    rows: range


@flax.struct.dataclass
class Weights:
    """All of a model's arrays, as a pytree."""

    embedding: Float[Array, "vocab hidden"]
    layer_groups: tuple[LayerGroup, ...]
    final_norm: Float[Array, " hidden"]
    lm_head: Float[Array, "vocab hidden"]  # The same array as `embedding` when they are tied.

    @property
    def lm_head_params(self) -> LMHeadParams:
        return self.final_norm, self.lm_head

    @property
    def arrays(self) -> list[Array]:
        """The arrays, with tied embeddings deduplicated."""
        return list({id(array): array for array in jax.tree.leaves(self)}.values())


@dataclasses.dataclass(frozen=True)
class Model:
    """Sharded weights, with the static arguments of the decoder's functions."""

    config: ModelConfig
    mesh: Mesh
    weights: Weights
    profile: PlatformProfile

    @property
    def dtype(self) -> jnp.dtype:
        return self.weights.embedding.dtype

    @property
    def group_layer_indices(self) -> list[range]:
        return group_layers(self.config, self.profile)


def group_layers(config: ModelConfig, profile: PlatformProfile) -> list[range]:
    """Returns the layer indices of each layer group."""
    group_size = profile.layers_per_group
    layer_count = len(config.layer_types)
    return [range(start, min(start + group_size, layer_count)) for start in range(0, layer_count, group_size)]


def get_layer_type(layer: Mapping[str, object]) -> str:
    """Returns LINEAR_ATTENTION or FULL_ATTENTION, from the keys of `layer`."""
    return LINEAR_ATTENTION if "A_log" in layer else FULL_ATTENTION


def get_matrices(config: ModelConfig, layer: Mapping[str, object]) -> dict[str, list[MatrixPart]]:
    """Returns the key of each weight matrix in `layer`, with the projections that it holds."""
    specs = (spec for spec in get_layer_specs(config, get_layer_type(layer)) if spec.is_matrix)
    parts = {key: MatrixPart(spec, key, rows) for spec in specs for key, rows in spec.iter_parts()}
    return {name: [parts[key] for key in name.split("+")] for name in layer if name.split("+")[-1] in parts}


def get_checkpoint_specs(config: ModelConfig) -> dict[str, ParameterSpec]:
    """Returns every tensor of the text model, by its checkpoint name without the `model.` prefix."""
    specs = {spec.name: spec for spec in _get_top_level_specs(config)}
    for index, layer_type in enumerate(config.layer_types):
        specs |= {f"layers.{index}.{spec.name}": spec for spec in get_layer_specs(config, layer_type)}
    return specs


def get_layer_specs(config: ModelConfig, layer_type: str) -> list[ParameterSpec]:
    """Returns the tensors of one decoder layer, named relative to the layer."""
    hidden_size = config.hidden_size
    iter_attention_specs = _iter_full_attention_specs if layer_type == FULL_ATTENTION else _iter_linear_attention_specs
    return [
        ParameterSpec("input_layernorm.weight", (hidden_size,)),
        *iter_attention_specs(config),
        ParameterSpec("post_attention_layernorm.weight", (hidden_size,)),
        ParameterSpec("mlp.gate_proj.weight", (config.intermediate_size, hidden_size), COLUMN_PARALLEL),
        ParameterSpec("mlp.up_proj.weight", (config.intermediate_size, hidden_size), COLUMN_PARALLEL),
        ParameterSpec("mlp.down_proj.weight", (hidden_size, config.intermediate_size), ROW_PARALLEL),
    ]


def _iter_full_attention_specs(config: ModelConfig) -> Iterator[ParameterSpec]:
    query_dim = config.num_attention_heads * config.head_dim
    kv_dim = config.num_key_value_heads * config.head_dim
    q_proj_dim = 2 * query_dim if config.attention_gate else query_dim
    for name, output_dim in (("q", q_proj_dim), ("k", kv_dim), ("v", kv_dim)):
        yield ParameterSpec(f"self_attn.{name}_proj.weight", (output_dim, config.hidden_size), COLUMN_PARALLEL)
        if config.qkv_bias:
            yield ParameterSpec(f"self_attn.{name}_proj.bias", (output_dim,), (TENSOR,))
    yield ParameterSpec("self_attn.o_proj.weight", (config.hidden_size, query_dim), ROW_PARALLEL)
    if config.qk_norm:
        yield ParameterSpec("self_attn.q_norm.weight", (config.head_dim,))
        yield ParameterSpec("self_attn.k_norm.weight", (config.head_dim,))


def _iter_linear_attention_specs(config: ModelConfig) -> Iterator[ParameterSpec]:
    hidden_size = config.hidden_size
    head_count = config.linear_num_value_heads
    key_dim = config.linear_num_key_heads * config.linear_key_head_dim
    value_dim = head_count * config.linear_value_head_dim
    conv_dim = 2 * key_dim + value_dim
    sections = ((".q", key_dim), (".k", key_dim), (".v", value_dim))
    yield ParameterSpec("linear_attn.in_proj_qkv.weight", (conv_dim, hidden_size), COLUMN_PARALLEL, sections)
    yield ParameterSpec("linear_attn.conv1d.weight", (conv_dim, 1, config.conv_kernel_size), (TENSOR,), sections)
    yield ParameterSpec("linear_attn.in_proj_z.weight", (value_dim, hidden_size), COLUMN_PARALLEL)
    yield ParameterSpec("linear_attn.in_proj_a.weight", (head_count, hidden_size), COLUMN_PARALLEL)
    yield ParameterSpec("linear_attn.in_proj_b.weight", (head_count, hidden_size), COLUMN_PARALLEL)
    yield ParameterSpec("linear_attn.A_log", (head_count,), (TENSOR,))
    yield ParameterSpec("linear_attn.dt_bias", (head_count,), (TENSOR,))
    yield ParameterSpec("linear_attn.norm.weight", (config.linear_value_head_dim,))
    yield ParameterSpec("linear_attn.out_proj.weight", (hidden_size, value_dim), ROW_PARALLEL)


def _get_top_level_specs(config: ModelConfig) -> list[ParameterSpec]:
    embedding_shape = (config.vocab_size, config.hidden_size)
    specs = [
        ParameterSpec("embed_tokens.weight", embedding_shape, COLUMN_PARALLEL),
        ParameterSpec("norm.weight", (config.hidden_size,)),
    ]
    if not config.tie_word_embeddings:
        specs.append(ParameterSpec("lm_head.weight", embedding_shape, COLUMN_PARALLEL))
    return specs


def get_default_dtype(mesh: Mesh) -> jnp.dtype:
    """Returns the dtype of the weights and activations on the platform of `mesh`."""
    return jnp.dtype(get_profile(mesh).default_dtype)


def build_model(config: ModelConfig, mesh: Mesh, dtype: jnp.dtype, source: ArraySource, int8: bool = False) -> Model:
    """Builds a model from the arrays that `source` creates. Matrices have `dtype`, and other arrays are float32.

    With `int8`, each of the layers' large matrices is quantized before the next array is created.
    """
    profile = get_profile(mesh)

    def build_arrays(prefix: str, specs: list[ParameterSpec], quantize: bool) -> Layer:
        arrays = {}
        for spec in specs:
            for key, rows in spec.iter_parts():
                shape = (len(rows), *spec.shape[1:])
                sharding = make_sharding(mesh, shape, spec.axes)
                struct = jax.ShapeDtypeStruct(shape, dtype if spec.is_matrix else jnp.float32, sharding=sharding)
                arrays[key] = source(prefix + spec.name, rows, struct)
                if quantize and spec.is_matrix and spec.key not in _UNQUANTIZED_PROJECTIONS:
                    scale_sharding = make_sharding(mesh, shape[:1], spec.axes)
                    arrays[key], arrays[f"{key}.scale"] = _quantize_weight(arrays[key], sharding, scale_sharding)
        return _fuse_projections(arrays, mesh, profile) if profile.fuse_projections else arrays

    def build_layer(index: int) -> Layer:
        layer = build_arrays(f"layers.{index}.", get_layer_specs(config, config.layer_types[index]), quantize=int8)
        return layer | {NO_ROPE: cast(Array, None)} if index in config.no_rope_layers else layer

    top_level = build_arrays("", _get_top_level_specs(config), quantize=False)
    weights = Weights(
        embedding=top_level["embed_tokens"],
        layer_groups=tuple(tuple(map(build_layer, indices)) for indices in group_layers(config, profile)),
        final_norm=top_level["norm"],
        lm_head=top_level.get("lm_head", top_level["embed_tokens"]),
    )
    replica_count = _count_kv_head_replicas(config, mesh.shape[TENSOR])
    return Model(dataclasses.replace(config, num_kv_head_replicas=replica_count), mesh, weights, profile)


def build_abstract_model(config: ModelConfig, mesh: Mesh, dtype: jnp.dtype, int8: bool = False) -> Model:
    """Returns a model whose leaves are ShapeDtypeStructs with shardings. It allocates no memory."""
    return build_model(config, mesh, dtype, lambda name, rows, struct: cast(Array, struct), int8)


def _count_kv_head_replicas(config: ModelConfig, shard_count: int) -> int:
    if shard_count % config.num_key_value_heads or config.num_attention_heads % shard_count:
        return 1
    return shard_count // config.num_key_value_heads


def _fuse_projections(layer: Layer, mesh: Mesh, profile: PlatformProfile) -> Layer:
    for group in (ATTENTION_INPUTS, LINEAR_ATTENTION_INPUTS, MLP_INPUTS):
        if group[0] not in layer:
            continue
        keys = [key for key in group if layer[key].dtype == layer[group[0]].dtype]
        shard_count = profile.get_shard_count(*(layer[key].shape[0] for key in keys))
        suffixes = ("", ".scale") if layer[keys[0]].dtype == jnp.int8 else ("",)
        for suffix in suffixes:
            parts = [layer.pop(key + suffix) for key in keys]
            shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
            sharding = make_sharding(mesh, shape, COLUMN_PARALLEL)
            if isinstance(parts[0], jax.ShapeDtypeStruct):
                fused = parts[0].update(shape=shape, sharding=sharding)
            else:
                # Blocking frees `parts` before the next matrix is allocated.
                fused = _join_rows(parts, shard_count, sharding).block_until_ready()
            layer["+".join(keys) + suffix] = fused
    return layer


@functools.partial(jax.jit, static_argnums=(1, 2))
def _join_rows(parts: list[Array], shard_count: int, sharding: NamedSharding) -> Array:
    joined: Array = jax.lax.with_sharding_constraint(join_by_shard(parts, shard_count, axis=0), sharding)
    return joined


def _quantize_weight(weight: Any, sharding: NamedSharding, scale_sharding: NamedSharding) -> tuple[Any, Any]:
    if isinstance(weight, jax.ShapeDtypeStruct):
        scale = jax.ShapeDtypeStruct(weight.shape[:1], jnp.float32, sharding=scale_sharding)
        return weight.update(dtype=jnp.int8), scale
    # Blocking keeps only one unquantized matrix in memory at a time.
    return jax.block_until_ready(_quantize_per_channel(weight, (sharding, scale_sharding)))


@functools.partial(jax.jit, static_argnums=1)
def _quantize_per_channel(
    weight: Float[Array, "out in"], shardings: tuple[NamedSharding, ...]
) -> tuple[Int[Array, "out in"], Float[Array, " out"]]:
    weight_f32 = weight.astype(jnp.float32)
    scale = jnp.maximum(jnp.abs(weight_f32).max(axis=1), 1e-30) / 127
    quantized = jnp.round(weight_f32 / scale[:, None]).astype(jnp.int8)
    return jax.lax.with_sharding_constraint((quantized, scale), shardings)
