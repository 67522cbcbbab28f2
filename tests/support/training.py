"""Examples, adapters and comparisons for the tests of training."""

import json

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tact_jax.engine.grammar import Grammar
from tact_jax.model import lora
from tact_jax.model.sharding import get_replicated_sharding
from tact_jax.training.examples import Example
from tact_jax.training.gradient import LossAndGradient
from tact_jax.training.inputs import Inputs
from tact_jax.training.trainer import Trainer
from tests.support import tiny

LORA = lora.LoraConfig(rank=4, alpha=8)


def snapshot_run(run_path):
    """Returns a run's metrics without timings, the bytes of its records, and the bytes of its checkpoints' arrays."""
    history = [json.loads(line) for line in (run_path / "metrics.jsonl").read_text().splitlines()]
    for metrics in history:
        del metrics["seconds"], metrics["compile_seconds"]
        metrics.pop("peak_memory_bytes", None)
        for stage in metrics["stages"].values():
            del stage["seconds"]
    records = {str(path.relative_to(run_path)): path.read_bytes() for path in run_path.glob("batches/*/*.gz")}
    arrays = {}
    with ocp.StandardCheckpointer() as checkpointer:
        for path in run_path.glob("checkpoints/*/*"):
            tree = checkpointer.restore(path)
            arrays[str(path.relative_to(run_path))] = jax.tree.map(lambda array: np.asarray(array).tobytes(), tree)
    return history, records, arrays


def run_first_batch(config, dialogue_count, transform=lambda scenario: scenario):
    """Returns the trainer, the batch's items, the new state and the records. Each item is another situation."""
    inputs = Inputs.from_config(config)
    trainer = Trainer.from_inputs(inputs)
    items = list(enumerate(map(transform, inputs.items[: 2 * dialogue_count : 2])))
    return trainer, items, *trainer.run_batch(trainer.make_initial_state(), 0, items)


def make_examples(weight=0.0):
    """Returns five examples from two dialogues, with actions of 1, 3 and 40 tokens."""
    examples = []
    for index, (history_length, action_length) in enumerate([(31, 1), (33, 3), (65, 40), (20, 3), (64, 1)]):
        dialogue = index // 3
        history = tiny.make_token_ids(70, 1 + dialogue)[:history_length]
        example = Example(
            prompt_ids=tiny.make_token_ids(8, 0) + history + tiny.make_token_ids(3, 9),
            token_ids=tiny.make_token_ids(action_length, 20 + index),
            teacher_logprobs=np.random.default_rng(index).normal(-7.5, 1.5, action_length).tolist(),
            dialogue=dialogue,
            weight=weight,
        )
        examples.append(example)
    return examples


def make_loss_and_gradient(directory, pack_tokens=None, **mesh_sizes):
    """Also returns an adapter whose `b` factors are nonzero, so that both factors get a gradient."""
    model = tiny.load_model(directory, **mesh_sizes)
    adapter = lora.init_adapter(model.config, LORA, model.mesh, 0)
    generator = np.random.default_rng(1)
    for factors in adapter.values():
        values = generator.normal(0, 0.05, factors["b"].shape).astype(np.float32)
        factors["b"] = jax.device_put(values, get_replicated_sharding(model.mesh))
    return LossAndGradient(model, LORA.scale, Grammar(range(tiny.TOKENIZER_SIZE)), pack_tokens=pack_tokens), adapter


def assert_trees_close(actual, expected, atol):
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, atol=atol, rtol=1e-3)


def assert_gradient_matches(gradient, adapter, compute_loss, rel=2e-3):
    """Compares `gradient` with the central difference of the float64 function `compute_loss(adapter)` along it."""
    gradient = jax.device_get(gradient)

    def move_adapter(step):
        return jax.tree.map(lambda array, direction: np.asarray(array, float) + step * direction, adapter, gradient)

    squared_norm = sum(float((leaf**2).sum()) for leaf in jax.tree.leaves(gradient))
    derivative = (compute_loss(move_adapter(1e-7)) - compute_loss(move_adapter(-1e-7))) / 2e-7
    assert squared_norm > 1e-3
    assert derivative == pytest.approx(squared_norm, rel=rel)


def assert_loss_and_gradient_match(result, adapter, compute_loss):
    assert result.loss == pytest.approx(compute_loss(adapter), rel=1e-3)
    assert_gradient_matches(result.gradient, adapter, compute_loss)
