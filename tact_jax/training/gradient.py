"""The gradient of the loss with respect to the adapter, one layer group at a time, through the engine's decoder."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from tact_jax.engine.grammar import Grammar
from tact_jax.model import decoder, lora
from tact_jax.model.config import ModelConfig
from tact_jax.model.fused_attention import FusedAttention
from tact_jax.model.layers import REMAT_SAVE_NAME, Rotary
from tact_jax.model.layout import TreeAttentionMetadata
from tact_jax.model.platform import PlatformProfile
from tact_jax.model.sharding import (
    DATA,
    block_on_multi_device_cpu,
    gather_to_host,
    get_data_sharding,
    join_replicas,
    make_sharded_zeros,
    shard_map_over_data,
)
from tact_jax.model.weights import Layer, LayerGroup, Model
from tact_jax.training import packing
from tact_jax.training.examples import Example, GradientResult, Scores
from tact_jax.training.head import ChunkedLossHead
from tact_jax.training.losses import Loss, SampledLoss

type _VjpFunction = Callable[[decoder.Hidden], tuple[lora.LayerGroupAdapter, decoder.Hidden]]


class LossAndGradient:
    """Computes `loss` and its gradient on examples that it packs into prefix trees of about `pack_tokens` tokens.

    `teacher` is read only if the loss needs its distribution. `temperature` divides both models' logits.
    In a pack of more than `max_saved_matmul_tokens` tokens, the backward pass recomputes the matmuls.
    A dialogue of long prompts may fill a pack of up to `max_pack_tokens`; a longer sequence is packed alone.
    """

    def __init__(
        self,
        model: Model,
        lora_scale: float,
        grammar: Grammar,
        *,
        loss: Loss = SampledLoss(),
        temperature: float = 1.0,
        teacher: Model | None = None,
        pack_tokens: int | None = None,
        max_pack_tokens: int = 8192,
        max_saved_matmul_tokens: int = 1536,
        fused: FusedAttention | None = None,
    ) -> None:
        profile = model.profile
        self.model = model
        self.loss = loss
        self.pack_tokens = pack_tokens or profile.pack_tokens
        self._lora_scale = lora_scale
        self._grammar = grammar
        self._min_pack_tokens = self.pack_tokens if profile.pad_packs else 1
        self._max_pack_tokens = max_pack_tokens
        self._max_saved_matmul_tokens = max_saved_matmul_tokens
        self._fused = fused
        self._head = ChunkedLossHead(loss, temperature, model, teacher, grammar, profile.loss_rows)
        self._chunk_size = profile.recurrent_chunk_size if model.config.recurrent else None
        self._group_indices = lora.get_group_indices(model)

    def __call__(self, adapter: lora.Adapter, examples: Sequence[Example], backward: bool = True) -> GradientResult:
        """Sums the token losses, each times its example's weight. With `backward=False` the gradient is zero."""
        mesh = self.model.mesh
        replica_count = mesh.shape[DATA]
        trees = self.pack_examples(examples)
        trees += [packing.PrefixTree.from_sequences({})] * (-len(trees) % replica_count)
        gradient = make_sharded_zeros(adapter)
        group_adapters = [lora.take_group_adapter(adapter, index) for index in self._group_indices]
        loss = 0.0
        scores = [Scores() for _ in examples]
        for start in range(0, len(trees), replica_count):
            replica_trees = trees[start : start + replica_count]
            hidden, vjp_functions = self._run_forward(group_adapters, replica_trees)
            hidden_gradient, pack_loss = self._run_head(hidden, replica_trees, examples, scores)
            loss += pack_loss
            if backward:
                for index in reversed(self._group_indices):
                    group_gradient, hidden_gradient = vjp_functions.pop()(hidden_gradient)
                    gradient = lora.add_group_adapter(gradient, index, group_gradient)
                    block_on_multi_device_cpu(mesh, gradient)
            # Free these activations before the next pack's are allocated.
            del vjp_functions
            jax.block_until_ready(gradient)
        return GradientResult(loss, gradient, scores, sum(len(tree.tokens) for tree in trees))

    def pack_examples(self, examples: Sequence[Example]) -> list[packing.PrefixTree]:
        """Returns trees whose `paths` are keyed by the index in `examples`."""
        sequences = [np.array([*example.prompt_ids, *example.token_ids[:-1]], np.int32) for example in examples]
        dialogues = [example.dialogue for example in examples]
        return packing.pack_sequences(sequences, dialogues, self.pack_tokens, self._max_pack_tokens)

    def pad_trees(self, trees: list[packing.PrefixTree]) -> list[tuple[packing.Ids, TreeAttentionMetadata]]:
        """Pads the trees of one step, one for each replica, to a common bucket."""
        return packing.pad_trees(trees, self.model.profile.pack_step, self._chunk_size, self._min_pack_tokens)

    def warm_up(self, adapter: lora.Adapter, max_tokens: int | None = None) -> None:
        """Compiles every bucket up to `max_tokens` (default: `pack_tokens`). Otherwise each compiles on first use."""
        token_id = self._grammar.padding_token_id
        bucket = 0
        while bucket < (max_tokens or self.pack_tokens):
            bucket = packing.round_up_to_bucket(max(bucket + 1, self._min_pack_tokens), self.model.profile.pack_step)
            self(adapter, [Example(prompt_ids=[token_id] * bucket, token_ids=[token_id])])

    def _run_forward(
        self, group_adapters: list[lora.LayerGroupAdapter], trees: list[packing.PrefixTree]
    ) -> tuple[decoder.Hidden, list[_VjpFunction]]:
        model = self.model
        tokens, layout = join_replicas(model.mesh, self.pad_trees(trees))
        embedding = model.weights.embedding
        hidden, rotary = decoder.embed_tokens(model.config, model.mesh, embedding, tokens, layout.positions)
        layout = dataclasses.replace(layout, fused=self._fused)
        save_matmuls = len(tokens) <= self._max_saved_matmul_tokens * len(trees)
        static_arguments = (model.config, model.mesh, model.profile, self._lora_scale, save_matmuls)
        vjp_functions = []
        for layers, adapter in zip(model.weights.layer_groups, group_adapters, strict=True):
            run_group = functools.partial(_run_layer_group, *static_arguments, layers, rotary, layout)
            hidden, vjp_function = jax.vjp(run_group, adapter, hidden)
            vjp_functions.append(vjp_function)
            block_on_multi_device_cpu(model.mesh, hidden)
        return hidden, vjp_functions

    def _run_head(
        self, hidden: decoder.Hidden, trees: list[packing.PrefixTree], examples: Sequence[Example], scores: list[Scores]
    ) -> tuple[decoder.Hidden, float]:
        """Returns the gradient with respect to `hidden`, and the loss. Appends each example's scores to `scores`."""
        mesh = self.model.mesh
        head = self._head
        replica_rows = [
            [(index, row) for index, path in tree.paths.items() for row in head.build_rows(examples[index], path)]
            for tree in trees
        ]
        gradient = make_sharded_zeros(hidden)
        dispatched = []  # Every chunk is dispatched before the host reads the first.
        for start in range(0, max(map(len, replica_rows)), head.row_count):
            chunks = [rows[start : start + head.row_count] for rows in replica_rows]
            inputs = join_replicas(mesh, [head.stack_rows([row for _, row in chunk]) for chunk in chunks])
            row_hidden = decoder.gather_hidden_states(mesh, hidden, inputs.hidden_indices)
            row_gradient, values = head.compute_gradient(row_hidden, inputs)
            gradient = _scatter_add_rows(mesh, gradient, inputs.hidden_indices, row_gradient)
            block_on_multi_device_cpu(mesh, gradient)
            saved_hidden = row_hidden if self.loss.needs_old_distribution else np.zeros((len(values), 0))
            dispatched.append((chunks, (values, saved_hidden)))

        loss = 0.0
        for chunks, outputs in dispatched:
            host_values, host_hidden = gather_to_host(outputs)
            for replica, chunk in enumerate(chunks):
                for row_index, (example_index, _) in enumerate(chunk, start=replica * head.row_count):
                    token_loss, logprob, policy_logprob = host_values[row_index].tolist()
                    loss += token_loss
                    scores[example_index].logprobs.append(logprob)
                    scores[example_index].policy_logprobs.append(policy_logprob)
                    scores[example_index].hidden.append(host_hidden[row_index])
        return gradient, loss


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _run_layer_group(
    config: ModelConfig,
    mesh: Mesh,
    profile: PlatformProfile,
    lora_scale: float,
    save_matmuls: bool,
    layers: LayerGroup,
    rotary: Rotary,
    layout: TreeAttentionMetadata,
    adapter: lora.LayerGroupAdapter,
    hidden: decoder.Hidden,
) -> decoder.Hidden:
    def run_layer(
        parameters: tuple[Layer, lora.Adapter], local_args: tuple[decoder.Hidden, Rotary, TreeAttentionMetadata]
    ) -> decoder.Hidden:
        layer, layer_adapter = parameters
        adapted_layer = layer | lora.make_factors(config, profile, lora_scale, layer, layer_adapter)
        return decoder.run_layers(config, profile, (adapted_layer,), *local_args, caches=(None,))[0]

    # Each layer is rematerialized separately, so the backward pass holds one layer's activations at a time.
    remat_policy = jax.checkpoint_policies.save_only_these_names(REMAT_SAVE_NAME) if save_matmuls else None
    run = jax.checkpoint(shard_map_over_data(mesh, run_layer), policy=remat_policy, prevent_cse=len(layers) > 1)
    hidden = jax.lax.with_sharding_constraint(hidden, get_data_sharding(mesh))  # Its transpose shards the gradient.
    for layer, layer_adapter in zip(layers, adapter, strict=True):
        hidden = run((layer, layer_adapter), (hidden, rotary, layout))
    return jax.lax.with_sharding_constraint(hidden, get_data_sharding(mesh))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _scatter_add_rows(
    mesh: Mesh, total: decoder.Hidden, indices: Int[Array, " rows"], rows: Float[Array, "rows hidden"]
) -> decoder.Hidden:
    def add_rows(_: tuple[()], local_args: tuple[Array, Array, Array]) -> Array:
        local_total, local_indices, local_rows = local_args
        return local_total.at[local_indices].add(local_rows)

    total = shard_map_over_data(mesh, add_rows)((), (total, indices, rows))
    return jax.lax.with_sharding_constraint(total, get_data_sharding(mesh))
