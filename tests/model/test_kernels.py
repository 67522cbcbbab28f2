"""Kernel selection, and the accelerator code paths with each kernel's reference implementation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.accelerator_schedule import count_operations
from tact_jax.engine.engine import Engine
from tact_jax.engine.settings import EngineConfig
from tact_jax.model import platform
from tact_jax.model.fused_attention import FusedAttention
from tact_jax.model.kernels import check, cudnn, portable
from tact_jax.model.presets import MODEL_PRESETS
from tests.support import reference_kernels, tiny
from tests.support.engine_requests import assert_logprobs_match, make_branching_requests, run_staggered
from tests.support.programs import Programs, make_paper_plan

BFLOAT16 = jnp.dtype("bfloat16")
SMALL_CONFIG = dataclasses.replace(
    next(iter(MODEL_PRESETS.values())),
    num_attention_heads=2,
    num_key_value_heads=1,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
)


@pytest.mark.parametrize("step_name", ["extend", "decode"])
def test_accelerator_layer_group_has_no_dynamic_loop(step_name, use_profile):
    use_profile("portable")
    config, plan = make_paper_plan("h200", lambda config, devices: config.mesh.build_mesh())
    programs = Programs(config, plan).iter_engine_programs("student")
    program, arguments = next((program, arguments) for name, program, arguments in programs if name == step_name)
    counts = count_operations(program.trace(*arguments).jaxpr.jaxpr)
    assert counts["flops"] > 0
    assert counts["dynamic_loops"] == 0


def test_operation_count_multiplies_scans_and_finds_dynamic_loops():
    def run_loops(matrix, count):
        matrix = jax.lax.fori_loop(0, 5, lambda _, product: product @ product, matrix)
        return jax.lax.fori_loop(0, count, lambda _, total: total + 1, matrix)

    counts = count_operations(jax.make_jaxpr(run_loops)(np.ones((3, 3)), 2).jaxpr)
    assert counts == {"flops": 5 * 2 * 3**3, "dynamic_loops": 1}


def select_attention(monkeypatch, kernel):
    monkeypatch.setattr(cudnn, "compute_paged_attention", kernel)
    return check.select_kernels.__wrapped__(SMALL_CONFIG, platform.PROFILES["gpu"], BFLOAT16).describe_kernels()


def test_matching_kernel_is_selected(monkeypatch):
    selected = select_attention(monkeypatch, portable.compute_paged_attention)
    assert selected["attention"] == "cudnn"
    assert selected["failures"] == []


@pytest.mark.parametrize("error", [0.1, np.nan])
def test_kernel_that_is_wrong_for_one_token_is_replaced(monkeypatch, caplog, error):
    selected = select_attention(
        monkeypatch, lambda *arguments: portable.compute_paged_attention(*arguments).at[2].multiply(1 + error)
    )
    assert selected["attention"] == "portable"
    assert "differs from the portable kernel" in selected["failures"][0]
    assert selected["failures"][0] in caplog.text


def test_kernel_that_cannot_compile_is_replaced(monkeypatch):
    selected = select_attention(monkeypatch, cudnn.compute_paged_attention)  # A CPU has no cuDNN.
    assert selected["attention"] == "portable"
    assert "failed to compile or run" in selected["failures"][0]


def test_matching_fused_attention_passes_check():
    assert check.check_fused_attention(SMALL_CONFIG, FusedAttention("splash", None, interpret=True), BFLOAT16) is None


def test_fused_attention_that_cannot_compile_fails_check():
    failure = check.check_fused_attention(SMALL_CONFIG, FusedAttention("cudnn", None), BFLOAT16)
    assert "cudnn failed to compile or run" in failure


@pytest.mark.parametrize(
    ("family", "platform_name", "data", "tensor"),
    [
        ("mistral", "gpu", 1, 2),
        ("mistral", "tpu", 1, 1),
        pytest.param("qwen3_5", "tpu_v6", 2, 2, marks=pytest.mark.reference),
    ],
)
def test_engine_matches_numpy_decoder_with_reference_kernels(
    models, monkeypatch, use_profile, family, platform_name, data, tensor
):
    reference_kernels.install_reference_kernels(monkeypatch)
    use_profile(platform_name, token_buckets=(256,), row_buckets=(8,), interpret_kernels=True)
    engine = Engine(tiny.load_model(models.make_random_model(family), data, tensor), EngineConfig(cache_gib=0.02), 1024)
    expected_kernels = platform.PROFILES[platform_name].describe_kernels()
    assert engine.model.profile.describe_kernels() == expected_kernels
    requests = make_branching_requests(11, 30)
    results = run_staggered(engine, requests)
    assert sum(result.num_cached_tokens for result in results) > 0
    assert_logprobs_match(models, family, requests, results)
