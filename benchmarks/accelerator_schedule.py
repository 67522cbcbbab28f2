"""A paper-sized batch's steps and roofline time, with no accelerator: python -m benchmarks.accelerator_schedule"""

import argparse
import collections
import functools
import json
import math
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from benchmarks import compute_bound
from benchmarks.paper_batch import PaperBatch
from benchmarks.simulator import SimulatedDevice, Step, simulate_batch
from tact_jax.engine import batching, cache_arrays
from tact_jax.engine.settings import StepShape
from tact_jax.model import decoder, lora
from tact_jax.model.layers import compute_rotary_cos_sin
from tact_jax.model.weights import Model
from tact_jax.training import packing
from tact_jax.training.planning.machines import MACHINES


def count_operations(jaxpr: Any) -> collections.Counter[str]:
    """Returns the matmul `flops` of a jaxpr, and its `dynamic_loops`: those with a run-time trip count."""
    counts = collections.Counter[str]()
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            counts["flops"] += 2 * depth * equation.outvars[0].aval.size
        elif equation.primitive.name == "while":
            counts["dynamic_loops"] += 1
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            inner_counts = count_operations(inner)
            counts["flops"] += inner_counts["flops"] * equation.params.get("length", 1)
            counts["dynamic_loops"] += inner_counts["dynamic_loops"]
    return counts


def trace_layers(model: Model, has_adapter: bool, shape: StepShape | int) -> collections.Counter[str]:
    """Counts the operations of all layers in one step, or in the gradient of a pack of `shape` tokens."""
    config = model.config
    layers = model.weights.layer_groups[0]
    caches: Any = (None,) * len(layers)
    if isinstance(shape, StepShape):
        metadata: Any = batching.prepare_inputs([], shape)[1]
        caches = tuple(
            cache_arrays.make_abstract_cache(model, layer_type, cache_arrays.CacheSize(8, 8))
            for layer_type in config.layer_types[: len(layers)]
        )
    else:
        tree = packing.PrefixTree.from_sequences({0: np.arange(1)})
        ((_, metadata),) = packing.pad_trees([tree], 1, model.profile.recurrent_chunk_size, shape)
    full_adapter = jax.eval_shape(functools.partial(lora.make_zero_adapter, config, lora.LoraConfig().rank))
    adapter = jax.eval_shape(lora.take_group_adapter, full_adapter, lora.get_group_indices(model)[0])

    def run_layer_group(layers: Any, metadata: Any, caches: Any, adapter: Any, hidden: Any) -> Any:
        if has_adapter:
            layers = tuple(
                layer | lora.make_factors(config, model.profile, 1.0, layer, layer_adapter)
                for layer, layer_adapter in zip(layers, adapter, strict=True)
            )
        rotary = compute_rotary_cos_sin(config, metadata.positions)
        outputs, _ = decoder.run_layers(config, model.profile, layers, hidden, rotary, metadata, caches)
        return outputs.astype(jnp.float32).sum()

    hidden = jax.ShapeDtypeStruct((len(metadata.positions), config.hidden_size), model.dtype)
    arguments = (layers, metadata, caches, adapter, hidden)
    program = run_layer_group if isinstance(shape, StepShape) else jax.grad(run_layer_group, argnums=(3, 4))
    unsharded = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arguments)
    counts = count_operations(jax.make_jaxpr(program)(*unsharded).jaxpr)
    return collections.Counter({name: count * len(model.weights.layer_groups) for name, count in counts.items()})


def _get_role(device: SimulatedDevice, step: Step) -> str:
    return "student" if step.model.config == device.plan.student.config else "teacher"


def _get_step_type(step: Step) -> str:
    if step.shape is None:
        return "update"
    return "decode" if step.shape.chunk_size == 1 else "prefill"


def print_schedule(device: SimulatedDevice) -> None:
    """Prints a Markdown table of the steps, by model, type and bucket."""
    groups = collections.defaultdict(list)
    for step in device.steps:
        groups[_get_role(device, step), _get_step_type(step), step.padded_token_count].append(step)
    print(f"\n{device.plan.machine.name}\n")
    print(f"| Model | Step | Steps | Tokens | Fill | GB moved | Roofline, s |\n|{' --- |' * 7}")
    for (role, step_type, bucket), steps in sorted(groups.items()):
        token_count = sum(step.token_count for step in steps)
        gigabytes = sum(step.cost.bytes_moved for step in steps) / 1e9
        seconds = sum(step.cost.estimate_seconds(device.plan) for step in steps)
        print(
            f"| {role} | {step_type} {bucket} | {len(steps)} | {token_count} | {token_count / bucket / len(steps):.0%} "
            f"| {gigabytes:.0f} | {seconds:.2f} |"
        )
    busy_seconds = device.busy_until - device.idle_seconds
    print(f"\nRoofline: {busy_seconds:.1f} s on the device, and {device.idle_seconds:.1f} s waiting for the host")


def summarize_programs(device: SimulatedDevice) -> dict[str, float]:
    """Returns the dynamic loop count, and the traced FLOPs over the compute bound. Needs the portable profile."""
    counts_by_program: dict[Any, collections.Counter[str]] = {}
    flops = 0
    for step in device.steps:
        role = _get_role(device, step)
        shape = step.shape or step.padded_token_count
        if (role, shape) not in counts_by_program:
            counts_by_program[role, shape] = trace_layers(step.model, role == "student", shape)
        lm_head_flops = 2 * step.padded_logit_count * step.model.weights.lm_head.size
        pass_count = 1 if step.shape else 2
        flops += counts_by_program[role, shape]["flops"] + lm_head_flops * pass_count
    assert device.plan.teacher is not None
    min_flops = compute_bound.count_batch_flops(device.plan.student.config, device.plan.teacher.config, device.calls)
    return {
        "dynamic_loop_count": sum(counts["dynamic_loops"] for counts in counts_by_program.values()),
        "flops_over_useful": flops / min_flops,
    }


def main(options: argparse.Namespace, directory: Path) -> None:
    devices = {name: simulate_batch(PaperBatch(directory), MACHINES[name]) for name in ("h200", "v6e-8")}
    for device in devices.values():
        print_schedule(device)
    with mock.patch("tact_jax.model.platform.detect_platform", lambda mesh: "portable"):
        portable = simulate_batch(PaperBatch(directory), MACHINES["h200"])
    summary = summarize_programs(portable) | {"blocking_host_seconds": devices["h200"].idle_seconds}
    print(json.dumps(summary) if options.json else "\n".join(f"{name}: {value:.3g}" for name, value in summary.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the summary as one line of JSON")
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(parser.parse_args(), Path(temporary_directory))
