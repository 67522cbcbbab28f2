"""The loss at the sampling temperature, against the float64 NumPy decoder."""

import dataclasses

import numpy as np
import pytest
from scipy.special import log_softmax

from tact_jax.engine.engine import Engine
from tact_jax.engine.grammar import Grammar
from tact_jax.engine.request import Request
from tact_jax.errors import UserError
from tact_jax.language_model import Sampling
from tact_jax.method.settings import Method
from tact_jax.training.examples import Example
from tact_jax.training.gradient import LossAndGradient
from tact_jax.training.loop import train
from tact_jax.training.losses import ExactKLLoss, SampledLoss, TopKLoss
from tests.support import oracle, tiny
from tests.support.training import (
    LORA,
    assert_loss_and_gradient_match,
    assert_trees_close,
    make_loss_and_gradient,
    run_first_batch,
)

VOCABULARY = [5, 17, 300, 800, tiny.TOKENIZER_SIZE - 1]


@pytest.mark.parametrize("temperature", [0.7, 1.0])
def test_expected_sampled_gradient_equals_exact_kl_gradient(models, temperature):
    prompt = tiny.make_token_ids(40, 0)
    grammar = Grammar(VOCABULARY)
    base, adapter = make_loss_and_gradient(models.make_random_model("mistral"))
    teacher = tiny.load_model(models.make_random_model("qwen3_5"))

    def compute_logprobs(family, adapter=None):
        logits = oracle.compute_log_distributions(models.make_random_model(family), prompt, adapter)
        return log_softmax(logits[-1, VOCABULARY] / temperature)

    def compute_kl(adapter):
        student_logprobs = compute_logprobs("mistral", adapter)
        return np.exp(student_logprobs) @ (student_logprobs - compute_logprobs("qwen3_5"))

    # Each possible action is one example, weighted by its probability: the batch gradient is the expectation.
    sampling = Sampling(temperature=temperature)
    requests = [Request(prompt=prompt, targets=[token], sampling=sampling, keep_hidden=True) for token in VOCABULARY]
    teacher_scores = Engine(teacher, tiny.ENGINE, 1024, grammar).run(requests)
    probabilities = np.exp(compute_logprobs("mistral", adapter))
    examples = [
        Example(
            prompt_ids=prompt,
            token_ids=[token],
            teacher_logprobs=scores.policy_logprobs,
            teacher_hidden=np.stack(scores.hidden),
            weight=probability,
        )
        for token, scores, probability in zip(VOCABULARY, teacher_scores, probabilities, strict=True)
    ]

    def compute_gradient(loss, examples):
        options = {"loss": loss, "temperature": temperature, "teacher": teacher}
        return LossAndGradient(base.model, LORA.scale, grammar, **options)(adapter, examples)

    sampled = compute_gradient(
        SampledLoss(), [dataclasses.replace(example, teacher_hidden=None) for example in examples]
    )
    assert_loss_and_gradient_match(sampled, adapter, compute_kl)
    for loss in (ExactKLLoss(), TopKLoss()):
        assert_trees_close(compute_gradient(loss, examples).gradient, sampled.gradient, 2e-5)


def test_batch_scores_actions_at_sampling_temperature_and_goals_at_one(models):
    records = run_first_batch(models.make_train_config(sampling=Sampling(temperature=0.7, max_tokens=64)), 3)[-1]

    def compute_logprobs(call, temperature):
        model = models.make_action_model(int(call["model"] == "teacher"))
        return oracle.compute_policy_logprobs(model, call["prompt_ids"], call["token_ids"], temperature=temperature)

    student, teacher = (
        np.concatenate([compute_logprobs(call, 0.7) for call in records.calls if call["purpose"] == purpose])
        for purpose in ("student", "teacher")
    )
    assert records.metrics["loss"] == pytest.approx((student - teacher).mean(), abs=1e-4)
    node = next(node for node in records.nodes if node["admitted"])
    call = next(call for call in records.calls if call["id"] == f"{node['dialogue']}/{node['turn']}/goal/before")
    expected = oracle.compute_logprobs(models.make_action_model(0), call["prompt_ids"], call["token_ids"]).mean()
    assert node["support_before"] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(("name", "value"), [("top_p", 0.9), ("top_k", 50), ("temperature", 0.0)])
def test_biased_sampling_is_refused_unless_the_teacher_samples(models, tmp_path, name, value):
    config = models.make_train_config(sampling=Sampling(**{name: value}))
    with pytest.raises(UserError, match=f"Sampling.{name}"):
        train(config, tmp_path / "run")
    assert dataclasses.replace(config, method=Method(source="teacher")).get_loss_temperature() == 1
