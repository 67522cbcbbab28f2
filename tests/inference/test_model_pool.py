import gc
import weakref

import jax
import numpy as np
import pytest
import safetensors.numpy

from tact_jax.engine.request import Request
from tact_jax.errors import UserError
from tact_jax.evaluation.config import EvalConfig
from tact_jax.inference.model_pool import ModelPool
from tact_jax.model import lora
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.export import export
from tests.support import oracle, tiny
from tests.support.runs import CALL, write_run

LORA = lora.LoraConfig(rank=4, alpha=8)


def test_run_export_and_merged_export_give_equal_scores(models, tmp_path):
    expected = write_run(models, "qwen3_5", tmp_path / "run")
    pool = ModelPool(tiny.HARDWARE)
    export(tmp_path / "run", tmp_path / "adapter")
    export(tmp_path / "run", tmp_path / "merged", merge="float32")
    initial = oracle.compute_logprobs(models.make_random_model("qwen3_5"), *CALL)
    for name, step, scores in [
        ("run", 1, expected[0]),
        ("run", 0, initial),
        *((name, None, expected[1]) for name in ("run", "adapter", "merged")),
    ]:
        engine = pool.acquire_local(AgentCheckpoint.from_name(str(tmp_path / name), step)).engine
        np.testing.assert_allclose(
            engine.run([Request(prompt=CALL[0], targets=CALL[1])])[0].logprobs, scores, atol=1e-4
        )
        assert EvalConfig.for_agent(str(tmp_path / name)).rules.max_turns == 4
        pool.release_all()

    tensors = safetensors.numpy.load_file(file := tmp_path / "adapter/adapter_model.safetensors")
    safetensors.numpy.save_file(tensors | {"base_model.model.lm_head.lora_A.weight": np.ones((4, 64))}, file)
    with pytest.raises(UserError, match=r"lm_head\.lora_A\.weight is not a LoRA factor"):
        AgentCheckpoint.from_name(str(tmp_path / "adapter"))


@pytest.mark.reference
def test_peft_adapter_gives_peft_scores(models, tmp_path):
    import peft
    import torch
    import transformers

    from benchmarks.transformers_baseline import compute_logprobs

    torch.manual_seed(0)
    options = {
        "rank_pattern": {"v_proj": 2},
        "alpha_pattern": {"q_proj": 1},
        "use_rslora": True,
        "init_lora_weights": False,
    }
    base = transformers.AutoModelForCausalLM.from_pretrained(str(models.make_random_model("qwen2")), dtype="float32")
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=4, lora_alpha=3, target_modules=["q_proj", "v_proj", "down_proj"], **options)
    )
    model.save_pretrained(tmp_path)
    agent = AgentCheckpoint.from_name(str(tmp_path))
    actual = oracle.compute_logprobs(
        models.make_random_model("qwen2"), *CALL, adapter=agent.adapter, scale=agent.settings.scale
    )
    np.testing.assert_allclose(
        actual, compute_logprobs(model, [{"prompt_ids": CALL[0], "token_ids": CALL[1]}])[0].detach(), atol=1e-4
    )
    assert np.abs(actual - oracle.compute_logprobs(models.make_random_model("qwen2"), *CALL)).max() > 0.1


def test_acquire_reuses_created_engine_and_release_restores_its_weights(models):
    pool = ModelPool(tiny.HARDWARE)
    initial = AgentCheckpoint.from_name(str(models.make_action_model(0)))
    weights = pool.load_weights(initial.base)
    created = pool.create_local_model(weights, initial.base.tokenizer)
    adapter = jax.tree.map(np.asarray, lora.init_adapter(weights.config, LORA, pool.mesh, 0))

    assert pool.acquire_local(AgentCheckpoint(initial.base, LORA, adapter)) is created
    assert created.engine.model.weights is not weights.weights
    assert pool.acquire_local(initial) is not created
    pool.release_all()
    assert created.engine.model.weights is weights.weights


def test_unload_on_exit_frees_only_what_the_block_created(models):
    pool = ModelPool(tiny.HARDWARE)
    student, judge = (AgentCheckpoint.from_name(str(models.make_action_model(seed))) for seed in (0, 1))
    student_model = pool.acquire_local(student)
    with pool.unload_on_exit():
        judge_engine = weakref.ref(pool.acquire_local(judge).engine)
        judge_weights = weakref.ref(pool.load_weights(judge.base))
    gc.collect()
    assert judge_engine() is None
    assert judge_weights() is None
    assert pool.acquire_local(student) is student_model
