import dataclasses
import math
import re

import jax
import numpy as np
import pytest

from benchmarks import synthetic
from tact_jax.engine.engine import Engine
from tact_jax.engine.grammar import Grammar
from tact_jax.engine.request import Request
from tact_jax.model import decoder, lora
from tact_jax.model.sharding import MeshConfig, get_replicated_sharding, put_on_devices
from tact_jax.runs.checkpoints import CheckpointStore
from tact_jax.training import packing
from tact_jax.training.examples import Example
from tact_jax.training.gradient import LossAndGradient
from tact_jax.training.update import TrainState, UpdateConfig, update_adapter
from tact_jax.utils.compilation import get_compile_timer
from tests.support import oracle, tiny
from tests.support.training import (
    LORA,
    assert_gradient_matches,
    assert_trees_close,
    make_examples,
    make_loss_and_gradient,
)


def compute_example_gradient(directory, **options):
    loss_and_gradient, adapter = make_loss_and_gradient(directory, **options)
    return loss_and_gradient(adapter, make_examples(0.02)).gradient


@pytest.mark.parametrize("family", ["qwen3_5", "mistral"])
def test_packed_scores_and_gradient_match_numpy_decoder(models, family):
    directory = models.make_random_model(family)
    examples = make_examples(0.1)
    loss_and_gradient, adapter = make_loss_and_gradient(directory)
    result = loss_and_gradient(adapter, examples)
    assert result.tokens_computed < 0.7 * sum(len(example.prompt_ids) + len(example.token_ids) for example in examples)
    for example, scores in zip(examples, result.scores, strict=True):
        expected = oracle.compute_logprobs(directory, example.prompt_ids, example.token_ids, adapter=adapter)
        np.testing.assert_allclose(scores.logprobs, expected, atol=1e-4)

    def compute_surrogate_loss(adapter):
        total = 0.0
        for example, scores in zip(examples, result.scores, strict=True):
            logprobs = oracle.compute_policy_logprobs(directory, example.prompt_ids, example.token_ids, adapter)
            total -= 0.1 * np.subtract(example.teacher_logprobs, scores.policy_logprobs) @ logprobs
        return total

    assert_gradient_matches(result.gradient, adapter, compute_surrogate_loss, rel=1e-3)


@pytest.mark.parametrize(
    "options", [{"pack_tokens": 1}, {"data": 2, "tensor": 2, "pack_tokens": 1}, {"data": 4}, {"tensor": 4}]
)
def test_gradient_is_independent_of_packing_and_device_count(models, options):
    directory = models.make_random_model("qwen3_5")
    assert_trees_close(compute_example_gradient(directory, **options), compute_example_gradient(directory), 2e-5)


def test_gradient_is_the_same_with_accelerator_shapes(models, use_profile):
    directory = models.make_random_model("qwen3_5")
    expected = compute_example_gradient(directory)
    use_profile("portable", pack_step=256)
    loss_and_gradient, adapter = make_loss_and_gradient(directory, pack_tokens=512)
    assert len(loss_and_gradient.model.weights.layer_groups) == 1
    assert_trees_close(loss_and_gradient(adapter, make_examples(0.02)).gradient, expected, 2e-5)


@pytest.mark.parametrize("padding_length", [0, 1, 3, 65])
def test_padding_tokens_change_neither_scores_nor_gradient(models, monkeypatch, padding_length):
    loss_and_gradient, adapter = make_loss_and_gradient(models.make_random_model("qwen3_5"))
    prompt_ids = tiny.make_token_ids(125 - padding_length, 0)
    example = Example(prompt_ids=prompt_ids, token_ids=tiny.make_token_ids(4, 1), teacher_logprobs=[-7.0] * 4, weight=1)
    expected = loss_and_gradient(adapter, [example])
    pad_trees, pack_sequences = packing.pad_trees, packing.pack_sequences

    def pad_with_random_tokens(trees, *arguments):
        ((tokens, layout),) = pad_trees(trees, *arguments)
        token_count = len(trees[0].tokens)
        assert len(tokens) - token_count in (padding_length, 128)
        return [(np.array([*trees[0].tokens, *tiny.make_token_ids(128 - token_count, 2)], np.int32), layout)]

    def pack_with_empty_tree(*arguments):
        return [*pack_sequences(*arguments), packing.PrefixTree.from_sequences({})]

    monkeypatch.setattr(packing, "pad_trees", pad_with_random_tokens)
    monkeypatch.setattr(packing, "pack_sequences", pack_with_empty_tree)
    actual = loss_and_gradient(adapter, [example])
    assert actual.scores[0].logprobs == expected.scores[0].logprobs
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(actual.gradient))
    assert_trees_close(actual.gradient, expected.gradient, 1e-7)


def test_gradient_is_zero_if_teacher_equals_student(models):
    loss_and_gradient, adapter = make_loss_and_gradient(models.make_random_model("qwen3_5"))
    examples = make_examples(1.0)
    examples = [
        dataclasses.replace(example, teacher_logprobs=scores.policy_logprobs)
        for example, scores in zip(examples, loss_and_gradient(adapter, examples).scores, strict=True)
    ]
    result = loss_and_gradient(adapter, examples)
    assert result.loss == 0
    assert not any(leaf.any() for leaf in jax.tree.leaves(jax.device_get(result.gradient)))


def test_non_finite_step_is_skipped(models):
    loss_and_gradient, adapter = make_loss_and_gradient(models.make_random_model("qwen3_5"))
    state = TrainState.from_adapter(UpdateConfig(), loss_and_gradient.model.mesh, adapter)
    example = dataclasses.replace(make_examples()[0], teacher_logprobs=[math.nan])
    new_state, report = update_adapter(UpdateConfig(), loss_and_gradient, state, [example])
    assert (new_state.updates, report.skipped_steps, report.loss) == (0, 1, None)
    assert new_state.adapter is state.adapter
    assert new_state.opt_state is state.opt_state


def test_example_from_earlier_snapshot_is_refused(models):
    loss_and_gradient, adapter = make_loss_and_gradient(models.make_random_model("qwen3_5"))
    state = TrainState.from_adapter(UpdateConfig(), loss_and_gradient.model.mesh, adapter)
    state, _ = update_adapter(UpdateConfig(), loss_and_gradient, state, make_examples())
    with pytest.raises(ValueError, match="snapshot 0 cannot update snapshot 1"):
        update_adapter(UpdateConfig(), loss_and_gradient, state, make_examples())


def test_cosine_schedule_warms_up_and_decays():
    config = UpdateConfig(cosine_passes=2, warmup=0.3)
    scales = [config.get_learning_rate_scale(batch_index, batches_per_pass=3) for batch_index in range(6)]
    assert scales == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)


def test_updates_compile_nothing_after_warm_up_or_restore(models, tmp_path):
    config = UpdateConfig()
    loss_and_gradient, adapter = make_loss_and_gradient(models.make_random_model("mistral"), pack_tokens=256)
    mesh = loss_and_gradient.model.mesh
    loss_and_gradient.warm_up(adapter)
    state = TrainState.from_adapter(config, mesh, adapter)
    state, _ = update_adapter(config, loss_and_gradient, state, make_examples())
    program_count = get_compile_timer().program_count
    for seed in range(20):
        if seed == 10:
            arrays = [state.adapter, state.opt_state]
            CheckpointStore(tmp_path).save_tree(0, "state", arrays)
            arrays = CheckpointStore(tmp_path).restore_tree(0, "state", arrays)
            state = TrainState(*put_on_devices(arrays, get_replicated_sharding(mesh)), state.updates)
        examples = [
            dataclasses.replace(example, prompt_ids=tiny.make_token_ids(1 + 10 * seed, seed), snapshot=state.updates)
            for example in make_examples()
        ]
        state, _ = update_adapter(config, loss_and_gradient, state, examples[: 1 + seed % 5])
    assert state.updates == 21
    assert get_compile_timer().program_count == program_count


@pytest.mark.slow
def test_logits_are_computed_in_chunks(tmp_path, monkeypatch):
    config = synthetic.write_config(tmp_path, tiny.FAMILIES["qwen3"] | {"vocab_size": 248_320, "num_hidden_layers": 1})
    model = synthetic.make_random_model(config, MeshConfig(data=1, tensor=1).build_mesh(), np.dtype("float32"))
    row_counts = []
    apply_linear = decoder.apply_linear

    def record_row_count(hidden, *arguments):
        row_counts.append(len(hidden))
        return apply_linear(hidden, *arguments)

    monkeypatch.setattr(decoder, "apply_linear", record_row_count)
    prompt_ids, token_ids = tiny.make_token_ids(200, 0), tiny.make_token_ids(300, 1)
    example = Example(prompt_ids=prompt_ids, token_ids=token_ids, teacher_logprobs=[-9.0] * 300, weight=1.0)
    LossAndGradient(model, 2.0, Grammar(range(248_077)))(lora.init_adapter(config, LORA, model.mesh, 0), [example])
    Engine(model, tiny.ENGINE).run([Request(prompt=prompt_ids, targets=token_ids)])
    assert len(row_counts) >= 2
    assert max(row_counts) <= 128


def run_peft_update(directory, adapter, examples, groups, config):
    """Applies Eq. 6 to 10 as the paper writes them, one sequence at a time.

    Returns the new adapter, the means of the loss and the gradient norm, and every probability ratio.
    """
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype="float32")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    stacks = {projection: {"a": [], "b": []} for projection in adapter}
    for name, parameter in model.named_parameters():
        if match := re.search(r"(\w+)\.lora_([AB])", name):
            projection, factor = match[1], match[2].lower()
            stack = stacks[projection][factor]
            parameter.data = torch.tensor(np.array(adapter[projection][factor])[len(stack)])
            stack.append(parameter)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=config.learning_rate, weight_decay=0.01, eps=config.eps)

    def compute_logprobs(example):
        logits = model(torch.tensor([example.prompt_ids + example.token_ids[:-1]])).logits[0, -len(example.token_ids) :]
        return logits[:, : tiny.TOKENIZER_SIZE].log_softmax(-1)[range(len(logits)), example.token_ids]

    old_logprobs = [compute_logprobs(example).detach() for example in examples]
    step_metrics = []
    ratios = []
    for minibatch in list(np.array_split(range(len(examples)), config.minibatches)) * config.epochs:
        loss = 0
        for group in {groups[index] for index in minibatch}:
            members = [index for index in minibatch if groups[index] == group]
            old = torch.cat([old_logprobs[index] for index in members])
            advantage = torch.cat([torch.tensor(examples[index].teacher_logprobs) for index in members]) - old
            ratio = (torch.cat([compute_logprobs(examples[index]) for index in members]) - old).clamp(-20, 20).exp()
            losses = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
            losses = torch.where(advantage < 0, torch.minimum(losses, -3 * advantage), losses)
            loss += len(members) / len(minibatch) * losses.mean()
            ratios += ratio.tolist()
        optimizer.zero_grad()
        loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        step_metrics.append((loss.item(), grad_norm.item()))
    new_adapter = {
        projection: {factor: torch.stack(stack).detach().numpy() for factor, stack in factors.items()}
        for projection, factors in stacks.items()
    }
    return new_adapter, np.mean(step_metrics, axis=0), ratios


@pytest.mark.reference
@pytest.mark.parametrize(
    ("family", "step_settings"), [("qwen3_5", {}), ("llama", {}), ("llama", {"epochs": 2, "minibatches": 2})]
)
def test_update_matches_peft(models, family, step_settings):
    directory = models.make_random_model(family)
    loss_and_gradient, adapter = make_loss_and_gradient(directory)
    # With the default eps Adam's first step is the gradient's sign, which hides its size and magnifies rounding.
    config = UpdateConfig(learning_rate=0.01, eps=1e-3, group_tokens=150, **step_settings)
    state = TrainState.from_adapter(config, loss_and_gradient.model.mesh, adapter)
    state, report = update_adapter(config, loss_and_gradient, state, make_examples())
    expected, (loss, grad_norm), ratios = run_peft_update(directory, adapter, make_examples(), report.groups, config)
    assert len(set(report.groups)) == 3
    assert grad_norm > config.max_grad_norm
    if step_settings:  # Both ratio clips are active.
        assert min(ratios) < 0.8
        assert max(ratios) > 1.2
    assert (report.loss, report.grad_norm) == pytest.approx((loss, grad_norm), abs=1e-4, rel=1e-4)
    initial = jax.device_get(adapter)
    actual_change = jax.tree.map(np.subtract, jax.device_get(state.adapter), initial)
    assert_trees_close(actual_change, jax.tree.map(np.subtract, expected, initial), 2e-5)
