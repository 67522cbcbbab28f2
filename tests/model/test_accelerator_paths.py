"""Fused attention, KV head replication and int8 weights, on CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import synthetic
from tact_jax.engine.engine import Engine
from tact_jax.engine.grammar import Grammar
from tact_jax.engine.request import Request
from tact_jax.model.config import read_config
from tact_jax.model.fused_attention import FusedAttention
from tact_jax.model.layers import apply_projections
from tact_jax.model.weights import LINEAR_ATTENTION_INPUTS
from tact_jax.training.gradient import LossAndGradient
from tests.support import oracle, tiny
from tests.support.training import LORA, assert_trees_close, make_examples, make_loss_and_gradient


@pytest.fixture(scope="module")
def wide_head_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wide_heads")
    config = synthetic.write_config(directory, tiny.FAMILIES["mistral"] | {"head_dim": 128, "num_hidden_layers": 1})
    synthetic.write_weights(directory, config, synthetic.make_random_tensors(config, 0))
    return directory


@pytest.fixture(scope="module")
def portable_result(wide_head_model):
    loss_and_gradient, adapter = make_loss_and_gradient(wide_head_model)
    return loss_and_gradient(adapter, make_examples(0.02))


@pytest.mark.parametrize(("name", "data", "tensor"), [("splash", 1, 1), ("splash", 2, 4), ("cudnn", 1, 2)])
def test_fused_attention_matches_portable_attention(wide_head_model, portable_result, name, data, tensor, monkeypatch):
    """Splash runs in Pallas's interpreter. cuDNN needs a GPU, so XLA's kernel receives its arguments."""
    monkeypatch.setattr("tact_jax.model.fused_attention._SPLASH_BLOCK_SIZE", 128)
    unfused, adapter = make_loss_and_gradient(wide_head_model, data=data, tensor=tensor)
    fused = FusedAttention(name, unfused.model.mesh, interpret=True)
    loss_and_gradient = LossAndGradient(unfused.model, LORA.scale, Grammar(range(tiny.TOKENIZER_SIZE)), fused=fused)
    result = loss_and_gradient(adapter, make_examples(0.02))
    for actual, expected in zip(result.scores, portable_result.scores, strict=True):
        np.testing.assert_allclose(actual.logprobs, expected.logprobs, atol=1e-4)
    assert_trees_close(result.gradient, portable_result.gradient, 2e-5)
    assert FusedAttention.for_device(read_config(wide_head_model), fused.mesh, jnp.bfloat16, jax.devices()[0]) is None


def test_two_kv_heads_are_sharded_over_four_devices(models):
    engine = Engine(tiny.load_model(models.make_random_model("mistral"), tensor=4), tiny.ENGINE)
    keys = engine.runner.caches[0][0].arrays[0]
    assert keys.shape[2] == 4
    assert keys.sharding.shard_shape(keys.shape)[2] == 1


def test_int8_weights_are_quantized_per_channel(models):
    directory = models.make_random_model("mistral")
    layer = tiny.load_model(directory, tensor=2, int8=True).weights.layer_groups[0][0]
    expected = np.asarray(tiny.load_model(directory).weights.layer_groups[0][0]["down_proj"])
    step_sizes = np.abs(expected).max(axis=1, keepdims=True) / 127
    dequantized = np.asarray(layer["down_proj"]) * np.asarray(layer["down_proj.scale"])[:, None]
    assert layer["down_proj"].dtype == np.int8
    assert (np.abs(dequantized - expected) <= 0.501 * step_sizes).all()


def test_int8_logprob_error_is_small(models):
    directory = models.make_random_model("mistral")
    request = Request(prompt=tiny.make_token_ids(20, 0), targets=tiny.make_token_ids(16, 1))
    (output,) = Engine(tiny.load_model(directory, tensor=2, int8=True), tiny.ENGINE).run([request])
    expected = oracle.compute_logprobs(directory, request.prompt, request.targets)
    assert 1e-3 < np.abs(output.logprobs - expected).max() < 0.1


def test_fused_int8_projections_equal_separate_projections(models, use_profile):
    inputs = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    outputs = []
    for fuse_projections in (False, True):
        use_profile(fuse_projections=fuse_projections)
        model = tiny.load_model(models.make_random_model("qwen3_5"), tensor=2, int8=True)
        layer = model.weights.layer_groups[0][0]
        assert ("in_proj_z" in layer) != fuse_projections
        projections = apply_projections(model.config, model.profile, layer, LINEAR_ATTENTION_INPUTS, inputs)
        outputs.append(np.concatenate(projections, axis=1))
    np.testing.assert_allclose(*outputs, atol=1e-5)
