"""Reading configs and weights, and rejecting damaged or unsupported ones."""

import dataclasses
import hashlib
import json
import math
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

from benchmarks import synthetic
from tact_jax.errors import UserError
from tact_jax.model import lora
from tact_jax.model.checkpoint import Checkpoint
from tact_jax.model.config import read_config
from tact_jax.model.weights import get_checkpoint_specs
from tests.support import tiny


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma3"}, "gemma3"),
        ({"is_causal": False}, "is_causal"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"hidden_size": "large"}, "not a valid config"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "yarn"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"model_type": "qwen2", "rope_scaling": None, "use_sliding_window": True}, "use_sliding_window"),
    ],
)
def test_unsupported_feature_is_named(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        synthetic.write_config(tmp_path, tiny.FAMILIES["llama"] | change)


@pytest.fixture
def checkpoint_copy(models, tmp_path):
    return shutil.copytree(models.make_random_model("llama"), tmp_path / "copy")


def test_truncated_weight_file_is_named(checkpoint_copy):
    file = min(checkpoint_copy.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=f"{file.name} is damaged"):
        tiny.load_model(checkpoint_copy)


@pytest.mark.parametrize(
    ("change", "message"), [({"intermediate_size": 81}, "mlp.*81"), ({"num_hidden_layers": 3}, "layers.2")]
)
def test_weights_that_mismatch_config_are_rejected(checkpoint_copy, change, message):
    (checkpoint_copy / "config.json").write_text(json.dumps(tiny.FAMILIES["llama"] | change))
    with pytest.raises(UserError, match=message):
        tiny.load_model(checkpoint_copy)


def test_directory_revision_depends_on_weights_and_not_on_path(models, checkpoint_copy):
    original = Checkpoint.from_name(str(models.make_random_model("llama"))).get_revision()
    assert Checkpoint.from_name(str(checkpoint_copy)).get_revision() == original
    synthetic.write_weights(
        checkpoint_copy, read_config(checkpoint_copy), synthetic.make_random_tensors(read_config(checkpoint_copy), 1)
    )
    assert Checkpoint.from_name(str(checkpoint_copy)).get_revision() != original


def test_revision_covers_one_byte_of_a_large_file_and_is_cached(checkpoint_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    file = checkpoint_copy / "model.safetensors"
    checkpoint = Checkpoint.from_name(str(checkpoint_copy))
    file.write_bytes(bytes(2**25))
    original = checkpoint.get_revision()
    version_1_revision = checkpoint.compute_version_1_revision()
    status = file.stat()
    with file.open("r+b") as stream:
        stream.seek(100_000)  # Between the first two samples of format version 1.
        stream.write(b"\1")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    changed = checkpoint.get_revision()
    assert changed != original
    assert not checkpoint.has_revision(original)
    assert checkpoint.has_revision(version_1_revision)

    with mock.patch.object(hashlib, "file_digest", wraps=hashlib.file_digest) as file_digest:
        assert checkpoint.get_revision() == changed
    hashed_files = [call.args[0].name for call in file_digest.call_args_list]
    assert str(checkpoint_copy / "config.json") in hashed_files
    assert str(file) not in hashed_files


def test_single_weight_file_takes_precedence_over_stale_index(models, checkpoint_copy):
    tensors = {}
    for shard in checkpoint_copy.glob("*.safetensors"):
        tensors |= safetensors.numpy.load_file(shard)
        shard.unlink()
    safetensors.numpy.save_file(tensors, checkpoint_copy / "model.safetensors")
    np.testing.assert_array_equal(
        tiny.load_model(checkpoint_copy).weights.embedding, tensors["model.embed_tokens.weight"]
    )


@pytest.mark.parametrize("content", ["{", "[]", '{"weight_map": {"norm.weight": "../other.safetensors"}}'])
def test_damaged_index_is_named(checkpoint_copy, content):
    (checkpoint_copy / "model.safetensors.index.json").write_text(content)
    with pytest.raises(UserError, match=r"index\.json is damaged"):
        tiny.load_model(checkpoint_copy)


def test_quantized_config_error_is_short(tmp_path):
    quantization = {"quant_method": "fp8", "ignore": [f"model.layers.{index}.mlp" for index in range(2000)]}
    with pytest.raises(UserError, match="use the bf16 model") as raised:
        synthetic.write_config(tmp_path, tiny.FAMILIES["llama"] | {"quantization_config": quantization})
    assert len(str(raised.value).replace(str(tmp_path), "")) < 120


def test_stored_head_unties_embeddings_only_if_it_differs(checkpoint_copy):
    (checkpoint_copy / "config.json").write_text(json.dumps(tiny.FAMILIES["llama"] | {"tie_word_embeddings": True}))
    tensors = synthetic.make_random_tensors(
        dataclasses.replace(read_config(checkpoint_copy), tie_word_embeddings=False), 0
    )
    np.testing.assert_array_equal(tiny.load_model(checkpoint_copy).weights.lm_head, tensors["lm_head.weight"])
    synthetic.write_weights(
        checkpoint_copy, read_config(checkpoint_copy), tensors | {"lm_head.weight": tensors["embed_tokens.weight"]}
    )
    assert tiny.load_model(checkpoint_copy).config.tie_word_embeddings


def test_matrices_are_sharded_over_tensor_axis(models):
    weights = tiny.load_model(models.make_random_model("qwen3_5"), data=2, tensor=2).weights
    matrices = [array for (layer,) in weights.layer_groups for array in layer.values() if array.ndim == 2]
    assert all(2 * array.addressable_shards[0].data.size == array.size for array in [weights.embedding, *matrices])


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("size", "tensors", "parameters", "lora_parameters"),
    [
        ("0.8B", 320, 752_393_024, 21_645_312),
        ("4B", 426, 4_205_751_296, 64_929_792),
        ("27B", 851, 26_895_998_464, 233_455_616),
    ],
)
def test_real_qwen_configs_give_published_counts(data, size, tensors, parameters, lora_parameters):
    config = read_config(data / "models" / f"Qwen3.5-{size}")
    shapes = [tensor.shape for tensor in get_checkpoint_specs(config).values()]
    assert len(shapes) == tensors
    assert sum(map(math.prod, shapes)) == parameters
    assert (
        sum(32 * sum(tensor.shape) * len(layers) for tensor, layers in lora.iter_projections(config)) == lora_parameters
    )


@pytest.mark.real_data
def test_real_4b_config_gives_published_shapes(data):
    tensors = get_checkpoint_specs(read_config(data / "models" / "Qwen3.5-4B"))
    expected = {
        "embed_tokens.weight": (248320, 2560),
        "layers.0.mlp.down_proj.weight": (2560, 9216),
        "layers.0.linear_attn.in_proj_qkv.weight": (8192, 2560),
        "layers.0.linear_attn.in_proj_z.weight": (4096, 2560),
        "layers.0.linear_attn.in_proj_a.weight": (32, 2560),
        "layers.0.linear_attn.conv1d.weight": (8192, 1, 4),
        "layers.0.linear_attn.norm.weight": (128,),
        "layers.3.self_attn.q_proj.weight": (8192, 2560),
        "layers.3.self_attn.k_proj.weight": (1024, 2560),
        "layers.3.self_attn.o_proj.weight": (2560, 4096),
        "layers.3.self_attn.q_norm.weight": (256,),
    }
    assert {name: tensors[name].shape for name in expected} == expected


@pytest.mark.real_data
@pytest.mark.parametrize("size", ["4B", "27B"])
def test_gpu_benchmark_uses_real_shapes(data, tmp_path, size):
    synthetic_config = synthetic.write_config(tmp_path, synthetic.make_qwen35_config(size, 248_320))
    assert synthetic_config == read_config(data / "models" / f"Qwen3.5-{size}")


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "parameters"),
    [("Qwen3-0.6B", 596_049_920), ("Qwen2.5-7B-Instruct", 7_615_616_512), ("Llama-3.1-8B-Instruct", 8_030_261_248)],
)
def test_other_real_configs_give_published_counts(data, name, parameters):
    tensors = get_checkpoint_specs(read_config(data / "models" / name)).values()
    assert sum(math.prod(tensor.shape) for tensor in tensors) == parameters
