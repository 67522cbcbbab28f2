"""Reading PEFT adapters, and training from them."""

import json

import numpy as np
import pytest
import safetensors.numpy

from tact_jax.errors import UserError
from tact_jax.model import peft as adapters
from tact_jax.model.lora import LoraConfig
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.export import export
from tact_jax.training.loop import train
from tact_jax.training.schedule import Stopping
from tests.support import oracle
from tests.support.runs import CALL, write_run

MODULE = "base_model.model.model.layers.3.self_attn.v_proj"


def write_adapter(directory, base, **options):
    """Writes a rank-2 adapter for one projection of the tiny Qwen3.5, and returns its weight delta."""
    rng = np.random.default_rng(0)
    tensors = {"A": rng.normal(0, 0.3, (2, 64)), "B": rng.normal(0, 0.3, (64, 2))}
    tensors = {f"{MODULE}.lora_{name}.weight": array.astype(np.float32) for name, array in tensors.items()}
    directory.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, directory / adapters.WEIGHTS)
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "lora_alpha": 6}
    (directory / adapters.CONFIG).write_text(json.dumps(config | {"target_modules": ["v_proj"]} | options))
    return 3 * tensors[f"{MODULE}.lora_B.weight"] @ tensors[f"{MODULE}.lora_A.weight"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"init_lora_weights": name}, name) for name in ("pissa", "pissa_niter_4", "olora", "corda", "loftq")),
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"an_option_of_a_later_peft": {"rank": 3}}, "an_option_of_a_later_peft"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"r": 4}, "does not have rank 4"),
        ({"target_modules": ["q_proj"]}, "leave out"),
        ({"exclude_modules": ".*v_proj"}, "leave out"),
        ({"layers_to_transform": 0}, "leave out"),
    ],
)
def test_unsupported_option_is_named(models, tmp_path, options, message):
    write_adapter(tmp_path, models.make_action_model(0), **options)
    with pytest.raises(UserError, match=message):
        AgentCheckpoint.from_name(str(tmp_path))


@pytest.mark.reference
@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "gaussian", "target_modules": "all-linear", "lora_dropout": 0.1},
        {"init_lora_weights": "orthogonal", "target_modules": r".*\.[qv]_proj"},
        {"init_lora_weights": "eva", "target_modules": ["up_proj"], "layers_to_transform": [1]},
        {"target_modules": ["q_proj", "o_proj"], "exclude_modules": ["0.self_attn.q_proj"], "fan_in_fan_out": True},
        {"init_lora_weights": "pissa", "target_modules": ["q_proj"]},
        {"init_lora_weights": "olora", "target_modules": ["q_proj"]},
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_accepted_adapter_gives_peft_scores(models, tmp_path, options):
    import peft
    import torch
    import transformers

    from benchmarks.transformers_baseline import compute_logprobs

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(str(models.make_random_model("llama")), dtype="float32")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **options))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(models.make_random_model("llama")).save_pretrained(tmp_path)
    if options.get("init_lora_weights") in ("pissa", "olora"):
        with pytest.raises(UserError, match="init_lora_weights"):
            AgentCheckpoint.from_name(str(tmp_path))
        return
    reloaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, dtype="float32")
    (expected,) = compute_logprobs(reloaded, [{"prompt_ids": CALL[0], "token_ids": CALL[1]}])
    agent = AgentCheckpoint.from_name(str(tmp_path))
    actual = oracle.compute_logprobs(
        models.make_random_model("llama"), *CALL, adapter=agent.adapter, scale=agent.settings.scale
    )
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)
    assert np.abs(actual - oracle.compute_logprobs(models.make_random_model("llama"), *CALL)).max() > 0.05


@pytest.mark.slow
def test_training_starts_from_peft_adapter_and_updates_every_projection(models, tmp_path):
    expected_delta = write_adapter(tmp_path / "adapter", models.make_action_model(0))
    config = models.make_train_config(start_from=str(tmp_path / "adapter"), stopping=Stopping(max_updates=1))
    train(config, tmp_path / "run")
    start, trained = (AgentCheckpoint.from_name(str(tmp_path / "run"), step) for step in (0, 1))
    factors = start.adapter["v_proj"]
    np.testing.assert_allclose(config.lora.scale * factors["b"][0] @ factors["a"][0], expected_delta, atol=1e-6)
    assert not start.adapter["q_proj"]["b"].any()
    for key, factors in trained.adapter.items():
        assert (factors["b"] != start.adapter[key]["b"]).any(axis=1).all(), key  # In every layer and every rank.


def test_training_starts_from_export_with_any_alpha_and_sufficient_rank(models, tmp_path):
    expected = write_run(models, "qwen3_5", tmp_path / "run")[-1]
    student = models.make_random_model("qwen3_5")
    export(tmp_path / "run", tmp_path / "export")
    start = AgentCheckpoint.find_start(str(tmp_path / "export"), str(student), LoraConfig(rank=8, alpha=3), seed=0)
    np.testing.assert_allclose(
        oracle.compute_logprobs(student, *CALL, adapter=start.adapter, scale=3 / 8), expected, atol=1e-5
    )
    with pytest.raises(UserError, match=r"Set LoraConfig\.rank to at least 4"):
        AgentCheckpoint.find_start(str(tmp_path / "export"), str(student), LoraConfig(rank=2), seed=0)
    with pytest.raises(UserError, match="has no adapter"):
        AgentCheckpoint.find_start(str(student), str(student), LoraConfig(), seed=0)
