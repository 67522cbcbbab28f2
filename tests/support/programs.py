"""Every jitted program of a planned run, with abstract arguments."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from tact_jax.cli.gin_config import read_train_config
from tact_jax.engine import batching, cache_arrays, step_functions, top_logprobs
from tact_jax.engine.grammar import Grammar
from tact_jax.engine.settings import Buckets
from tact_jax.evaluation import divergence
from tact_jax.model import decoder, lora, weights
from tact_jax.model.presets import MODEL_PRESETS
from tact_jax.model.sharding import DATA, TENSOR, get_data_sharding, get_replicated_sharding, make_sharding
from tact_jax.training import gradient, head, packing, update
from tact_jax.training.losses import SampledLoss
from tact_jax.training.planning.machines import MACHINES
from tact_jax.training.planning.plan import make_plan

_LORA_SCALE = 2.0
_GRAMMAR_TABLE_SHAPE = (64, 248_832)


def make_paper_plan(machine, build_mesh=lambda config, devices: config.mesh.build_abstract_mesh(devices), bindings=()):
    """Returns the config and the plan of `paper.gin` on one of MACHINES."""
    config, _ = read_train_config(["paper.gin", f"machines/{machine}.gin"], bindings, {})
    mesh = build_mesh(config, MACHINES[machine].mock_devices)
    student, teacher = MODEL_PRESETS[config.student], MODEL_PRESETS[config.teacher]
    return config, make_plan(config, student, teacher, MACHINES[machine], mesh)


def _make_abstract_tree(tree, sharding, replica_count=1):
    def make_abstract_array(array):
        shape = (replica_count * array.shape[0], *array.shape[1:]) if array.shape else ()
        return jax.ShapeDtypeStruct(shape, array.dtype, sharding=sharding)

    return jax.tree.map(make_abstract_array, tree)


class Programs:
    """Each `iter_*` method yields triples of a name, a jitted function and its arguments."""

    def __init__(self, config, plan):
        self._config = config
        self._plan = plan
        self._mesh = plan.mesh
        make_zeros = functools.partial(lora.make_zero_adapter, plan.student.config, config.lora.rank)
        adapter = jax.eval_shape(lambda: jax.tree.map(lambda array: jnp.zeros(array.shape), make_zeros()))
        self._adapter = self._make_replicated(adapter)
        self._group_index = lora.get_group_indices(plan.student)[0]
        group_adapter = jax.eval_shape(lora.take_group_adapter, self._adapter, self._group_index)
        self._group_adapter = self._make_replicated(group_adapter)
        table_sharding = make_sharding(plan.mesh, _GRAMMAR_TABLE_SHAPE, (None, TENSOR))
        self._grammar_table = jax.ShapeDtypeStruct(_GRAMMAR_TABLE_SHAPE, np.int16, sharding=table_sharding)

    def iter_engine_programs(self, role):
        model = getattr(self._plan, role)
        mesh = self._mesh
        indices, metadata = self._make_per_replica(batching.prepare_head_inputs([], 128, 128))
        block_table = self._make_per_replica(np.zeros((128, 128), np.int32))
        group_program = step_functions.get_layer_group_program(model.profile)
        lm_head = (model.weights.lm_head_params, self._grammar_table)
        head_arguments = (model.config, mesh, False, lm_head, self._make_hidden(model, 128), metadata)
        yield "embed", decoder.embed_tokens, (model.config, mesh, model.weights.embedding, indices, indices)
        yield "extend", group_program, self._make_group_arguments(role, is_decode=False)
        yield "decode", group_program, self._make_group_arguments(role, is_decode=True)
        yield "advance", step_functions.advance_positions, (mesh, indices, block_table, indices)
        yield "gather", decoder.gather_hidden_states, (mesh, self._make_hidden(model, 2048), indices)
        yield "head", step_functions.run_head, head_arguments

    def iter_evaluation_programs(self):
        models = (self._plan.student, self._plan.teacher)
        configs = tuple(model.config for model in models)
        lm_heads = tuple(model.weights.lm_head_params for model in models)
        hidden = tuple(jax.ShapeDtypeStruct((64, model.config.hidden_size), model.dtype) for model in models)
        hidden, states = self._make_replicated((hidden, np.zeros(64, np.int32)))
        yield "kl", divergence._compute_reverse_kl, (configs, lm_heads, self._grammar_table, hidden, states)
        yield "rank", top_logprobs._rank_tokens, (configs[0], lm_heads[0], hidden[0], states)

    def iter_update_programs(self, fused):
        model = self._plan.student
        mesh = self._mesh
        token_count = self._plan.pack_tokens
        layers = model.weights.layer_groups[0]
        hidden = self._make_hidden(model, token_count)
        rotary = self._make_rotary(model, token_count)
        ((_, layout),) = packing.pad_trees([packing.PrefixTree.from_sequences({0: np.arange(token_count)})], 1024, 64)
        layout = dataclasses.replace(self._make_per_replica(layout), fused=fused)
        static_arguments = (model.config, mesh, model.profile, _LORA_SCALE)

        @jax.jit
        def run_forward_and_backward(layers, rotary, layout, adapter, hidden):
            save_matmuls = bool(self._plan.max_saved_matmul_tokens)
            run = functools.partial(gradient._run_layer_group, *static_arguments, save_matmuls, layers, rotary, layout)
            output, vjp_function = jax.vjp(run, adapter, hidden)
            return vjp_function(output)

        yield "_run_layer_group", run_forward_and_backward, (layers, rotary, layout, self._group_adapter, hidden)

        loss_head = head.ChunkedLossHead(SampledLoss(), 1.0, model, None, Grammar([0]), 512)
        inputs = self._make_per_replica(loss_head.stack_rows([]))
        row_hidden = self._make_hidden(model, 512)
        head_arguments = ((model.config,) * 2, mesh, (model.weights.lm_head_params,) * 2, self._grammar_table)
        yield "loss", head._compute_hidden_gradient, (SampledLoss(), 1.0, *head_arguments, row_hidden, inputs)
        yield "scatter", gradient._scatter_add_rows, (mesh, hidden, inputs.hidden_indices, row_hidden)
        yield "take", lora.take_group_adapter, (self._adapter, self._group_index)
        yield "add", lora.add_group_adapter, (self._adapter, self._group_index, self._group_adapter)
        yield "serve", lora.make_inference_weights, (*static_arguments, False, layers, self._group_adapter)

        opt_state = self._make_replicated(jax.eval_shape(self._config.update.build_optimizer().init, self._adapter))
        yield "step", update._apply_gradient, (self._config.update, mesh, self._adapter, opt_state, self._adapter, 1.0)

        matrix = self._plan.teacher.weights.layer_groups[0][0]["gate_proj+up_proj"]
        scale_sharding = make_sharding(mesh, matrix.shape[:1], (TENSOR,))
        yield "int8", weights._quantize_per_channel, (matrix, (matrix.sharding, scale_sharding))
        yield "fuse", weights._join_rows, ([matrix, matrix], mesh.shape[TENSOR], matrix.sharding)

    def _make_replicated(self, tree):
        return _make_abstract_tree(tree, get_replicated_sharding(self._mesh))

    def _make_per_replica(self, tree):
        return _make_abstract_tree(tree, get_data_sharding(self._mesh), self._mesh.shape[DATA])

    def _make_hidden(self, model, token_count):
        return self._make_per_replica(jax.ShapeDtypeStruct((token_count, model.config.hidden_size), model.dtype))

    def _make_rotary(self, model, token_count):
        angles = jax.ShapeDtypeStruct((token_count, model.config.rotary_dim // 2), np.float32)
        return self._make_per_replica((angles, angles))

    def _make_group_arguments(self, role, is_decode):
        """Returns the arguments of the first layer group, in the engine's largest step."""
        model = getattr(self._plan, role)
        layers = model.weights.layer_groups[0]
        buckets = Buckets(model.config, model.profile, None)
        row_count = buckets.row_counts[-1]
        shape = (
            buckets.make_decode_shape(row_count) if is_decode else buckets.make_prefill_shape(buckets.token_counts[-1])
        )
        budget = self._plan.engines[role].get_cache_bytes(self._mesh)
        cache_size = cache_arrays.CacheSize.from_memory_budget(model, budget, self._config.max_context, row_count)
        layer_types = model.config.layer_types[: len(layers)]
        if role == "student":
            layers = tuple(map(self._add_lora_factors, layers, self._group_adapter, strict=True))
        return (
            model.config,
            self._mesh,
            model.profile,
            layers,
            self._make_hidden(model, shape.token_count),
            self._make_rotary(model, shape.token_count),
            self._make_per_replica(batching.prepare_inputs([], shape)[1]),
            tuple(cache_arrays.make_abstract_cache(model, layer_type, cache_size) for layer_type in layer_types),
        )

    def _add_lora_factors(self, layer, layer_adapter):
        model = self._plan.student
        make_factors = functools.partial(lora.make_factors, model.config, model.profile, _LORA_SCALE)
        factors = {}
        for name, factor in jax.eval_shape(make_factors, layer, layer_adapter).items():
            row_axis, column_axis = layer[name.rpartition(".")[0]].sharding.spec
            axes = (None, column_axis) if name.endswith("a") else (row_axis, None)
            factors[name] = factor.update(sharding=make_sharding(self._mesh, factor.shape, axes))
        return layer | factors
