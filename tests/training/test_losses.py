"""Each loss against float64 NumPy, and its gradient against finite differences of that."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_expit, softmax

from tact_jax.data.sources import load_scenarios
from tact_jax.engine.engine import Engine
from tact_jax.engine.grammar import Grammar
from tact_jax.engine.request import Request
from tact_jax.method.settings import Method
from tact_jax.training.gradient import LossAndGradient
from tact_jax.training.inputs import Inputs
from tact_jax.training.losses import (
    CrossEntropyLoss,
    ExactKLLoss,
    ForwardKLLoss,
    Loss,
    Predictions,
    PreferenceLoss,
    SampledLoss,
    TopKLoss,
    compute_anchor_losses,
    compute_clipped_losses,
)
from tact_jax.training.trainer import Trainer
from tact_jax.training.update import TrainState, UpdateConfig, update_adapter
from tests.support import oracle, tiny
from tests.support.training import (
    LORA,
    assert_loss_and_gradient_match,
    assert_trees_close,
    make_examples,
    make_loss_and_gradient,
)

STUDENT_FAMILY = "mistral"
TEACHER_FAMILY = "qwen3_5"  # Its hidden size differs from the student's.


@pytest.fixture(scope="module")
def setup(models):
    """A function from a Loss to its LossAndGradient, an adapter, and examples with the teacher's hidden states."""
    base, adapter = make_loss_and_gradient(models.make_random_model(STUDENT_FAMILY))
    teacher = tiny.load_model(models.make_random_model(TEACHER_FAMILY))
    examples = make_examples(0.1)
    requests = [Request(prompt=example.prompt_ids, targets=example.token_ids, keep_hidden=True) for example in examples]
    outputs = Engine(teacher, tiny.ENGINE, 1024).run(requests)
    examples = [
        dataclasses.replace(example, teacher_hidden=np.stack(output.hidden))
        for example, output in zip(examples, outputs, strict=True)
    ]

    def bind_loss(loss):
        return LossAndGradient(base.model, LORA.scale, Grammar(range(tiny.TOKENIZER_SIZE)), loss=loss, teacher=teacher)

    return bind_loss, adapter, examples


def compute_distributions(models, family, example, adapter=None):
    directory = models.make_random_model(family)
    return oracle.compute_policy_distributions(directory, example.prompt_ids, example.token_ids, adapter)


def compute_student_logprobs(models, example, adapter):
    directory = models.make_random_model(STUDENT_FAMILY)
    return oracle.compute_policy_logprobs(directory, example.prompt_ids, example.token_ids, adapter)


@pytest.mark.parametrize(
    ("advantage", "ratio", "expected_loss", "expected_gradient"),
    [
        (2.0, 1.0, -2.0, -2.0),
        (2.0, 1.5, -2.4, 0.0),
        (2.0, 0.5, -1.0, -1.0),
        (-2.0, 1.0, 2.0, 2.0),
        (-2.0, 0.5, 1.6, 0.0),
        (-2.0, 2.0, 4.0, 4.0),
        (-2.0, 4.0, 6.0, 0.0),
        (-2.0, math.exp(80), 6.0, 0.0),
        (0.0, 1.0, 0.0, 0.0),
    ],
)
def test_clipped_loss_matches_hand_calculation(advantage, ratio, expected_loss, expected_gradient):
    logprobs = jnp.float32([-90 + math.log(ratio), -90, -90 + advantage])
    loss, (gradient, old_gradient) = jax.value_and_grad(compute_clipped_losses, (0, 1))(*logprobs)
    assert (loss, gradient, old_gradient) == pytest.approx((expected_loss, expected_gradient, 0), abs=1e-4)


def test_exact_kl_matches_numpy_and_top_k_over_the_whole_vocabulary(models, setup):
    bind_loss, adapter, examples = setup
    teacher_distributions = [compute_distributions(models, TEACHER_FAMILY, example) for example in examples]

    def compute_loss(adapter):
        total = 0.0
        for example, teacher in zip(examples, teacher_distributions, strict=True):
            student = compute_distributions(models, STUDENT_FAMILY, example, adapter)
            total += 0.1 * (np.exp(student) * (student - teacher)).sum()
        return total

    result = bind_loss(ExactKLLoss())(adapter, examples)
    assert_loss_and_gradient_match(result, adapter, compute_loss)
    assert_trees_close(bind_loss(TopKLoss(10**6))(adapter, examples).gradient, result.gradient, 2e-5)


def test_forward_kl_matches_numpy(models, setup):
    bind_loss, adapter, examples = setup
    teacher_distributions = [compute_distributions(models, TEACHER_FAMILY, example) for example in examples]

    def compute_loss(adapter):
        return 0.1 * sum(
            (np.exp(teacher) * (teacher - compute_distributions(models, STUDENT_FAMILY, example, adapter))).sum()
            for example, teacher in zip(examples, teacher_distributions, strict=True)
        )

    assert_loss_and_gradient_match(bind_loss(ForwardKLLoss())(adapter, examples), adapter, compute_loss)


@pytest.mark.parametrize("is_clipped", [False, True])
def test_top_k_matches_numpy(models, setup, is_clipped):
    bind_loss, old_adapter, examples = setup
    loss_and_gradient = bind_loss(TopKLoss(16))
    adapter = old_adapter
    if is_clipped:
        old_scores = loss_and_gradient(old_adapter, examples, backward=False).scores
        examples = [
            dataclasses.replace(example, old_scores=scores)
            for example, scores in zip(examples, old_scores, strict=True)
        ]
        adapter = jax.tree.map(lambda array: 1.3 * array, old_adapter)
    old_distributions = [compute_distributions(models, STUDENT_FAMILY, example, old_adapter) for example in examples]
    teacher_distributions = [compute_distributions(models, TEACHER_FAMILY, example) for example in examples]
    ratios = []

    def compute_loss(adapter):
        total = 0.0
        for example, old, teacher in zip(examples, old_distributions, teacher_distributions, strict=True):
            student = compute_distributions(models, STUDENT_FAMILY, example, adapter)
            top_ids = np.argsort(-old)[:, :16]
            student, old, teacher = (np.take_along_axis(logprobs, top_ids, 1) for logprobs in (student, old, teacher))
            advantage = softmax(old, axis=1) * (teacher - old)
            ratio = np.exp(student - old)
            losses = np.maximum(-advantage * ratio, -advantage * ratio.clip(0.8, 1.2))
            total += 0.1 * np.where(advantage < 0, np.minimum(losses, -3 * advantage), losses).sum()
            ratios.extend(ratio.ravel())
        return total

    assert_loss_and_gradient_match(loss_and_gradient(adapter, examples), adapter, compute_loss)
    assert (min(ratios) < 0.8) == is_clipped


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (ExactKLLoss(), 0.25 * math.log(0.5) + 0.75 * math.log(1.5)),
        (TopKLoss(3), 0.25 * math.log(0.5) + 0.75 * math.log(1.5)),
        (ForwardKLLoss(), 0.5 * math.log(2) + 0.5 * math.log(2 / 3)),
    ],
)
def test_forbidden_tokens_do_not_contribute(loss, expected):
    student = np.array([[math.log(0.25), math.log(0.75), -np.inf, -np.inf]])
    teacher = np.array([[math.log(0.5), math.log(0.5), -np.inf, -np.inf]])

    def compute_loss(distribution):
        predictions = Predictions(
            logprobs=distribution[:, 0],
            old_logprobs=distribution[:, 0],
            teacher_logprobs=teacher[:, 0],
            distribution=distribution,
            teacher_distribution=teacher,
            old_distribution=distribution,
        )
        return loss.compute_token_losses(predictions).sum()

    value, gradient = jax.value_and_grad(compute_loss)(student)
    assert value == pytest.approx(expected, rel=1e-5)
    assert np.isfinite(gradient).all()


def test_anchor_replaces_the_loss_of_its_tokens(models, setup):
    bind_loss, adapter, _ = setup
    examples = make_examples(0.1)
    examples[1] = dataclasses.replace(examples[1], anchor_logprobs={1: math.log(0.9)})

    def compute_loss(adapter):
        losses = [-compute_student_logprobs(models, example, adapter) for example in examples]
        losses[1][1] = 2 * math.log((1.01 - math.exp(-losses[1][1])) / 0.11) ** 2
        return 0.1 * np.concatenate(losses).sum()

    assert_loss_and_gradient_match(bind_loss(CrossEntropyLoss())(adapter, examples), adapter, compute_loss)


def test_anchor_gradient_is_finite_and_points_to_the_anchor():
    logprobs = jnp.log(jnp.array([1.0, 0.99, 0.9, 0.5]))
    gradient = jax.grad(lambda values: compute_anchor_losses(values, logprobs[2]).sum())(logprobs)
    assert np.isfinite(gradient).all()
    assert np.sign(gradient).tolist() == [1, 1, 0, -1]


def test_cross_entropy_matches_numpy(models, setup):
    bind_loss, adapter, _ = setup
    examples = make_examples(0.1)

    def compute_loss(adapter):
        return -sum(0.1 * compute_student_logprobs(models, example, adapter).sum() for example in examples)

    assert_loss_and_gradient_match(bind_loss(CrossEntropyLoss())(adapter, examples), adapter, compute_loss)


def test_actions_per_step_sets_the_step_count_and_scale_zero_keeps_the_adapter(setup):
    bind_loss, adapter, _ = setup
    loss_and_gradient = bind_loss(CrossEntropyLoss())
    config = UpdateConfig(actions_per_step=2)
    state = TrainState.from_adapter(config, loss_and_gradient.model.mesh, adapter)
    state, _ = update_adapter(config, loss_and_gradient, state, make_examples(), learning_rate_scale=0.0)
    assert state.opt_state[1][0].count == 3
    assert_trees_close(state.adapter, adapter, 0)


def test_preference_loss_matches_numpy(models, setup):
    bind_loss, adapter, _ = setup
    examples = [
        dataclasses.replace(
            example, is_rejected=is_rejected, teacher_logprobs=compute_student_logprobs(models, example, None).tolist()
        )
        for example, is_rejected in zip(make_examples(), (False, False, True, False, True), strict=True)
    ]

    def compute_loss(adapter):
        log_ratios = [
            (compute_student_logprobs(models, example, adapter) - example.teacher_logprobs).sum()
            for example in examples
        ]
        margins = np.array([log_ratios[0] + log_ratios[1] - log_ratios[2], log_ratios[3] - log_ratios[4]])
        return -log_expit(0.1 * margins).mean()

    loss = PreferenceLoss(beta=0.1)
    assert_loss_and_gradient_match(loss.compute_gradient(bind_loss(loss), adapter, examples), adapter, compute_loss)


@dataclasses.dataclass(frozen=True)
class NegatedAdvantageLoss(Loss):
    def compute_token_losses(self, predictions):
        old_logprobs = jax.lax.stop_gradient(predictions.old_logprobs)
        return compute_clipped_losses(
            predictions.logprobs, old_logprobs, 2 * old_logprobs - predictions.teacher_logprobs
        )


@pytest.mark.parametrize(
    ("loss", "min_ratio", "max_ratio"),
    [(SampledLoss(), 0, 0.9), pytest.param(NegatedAdvantageLoss(), 1.05, math.inf, marks=pytest.mark.slow)],
)
def test_training_lowers_heldout_kl_unless_the_advantage_is_negated(models, loss, min_ratio, max_ratio):
    config = models.make_train_config(method=Method(specialists=(), loss=loss), update=UpdateConfig(learning_rate=2e-3))
    inputs = Inputs.from_config(config)
    trainer = Trainer.from_inputs(inputs)
    state = trainer.make_initial_state()
    _, records = trainer.run_batch(state, 0, list(enumerate(load_scenarios("builtin_heldout")[:8:2])))
    calls = [call for call in records.calls if call["purpose"] == "student"][::2]

    def compute_action_distributions(seed, adapter=None):
        distributions = []
        for call in calls:
            tokens = call["prompt_ids"] + call["token_ids"][:-1]
            logprobs = oracle.compute_log_distributions(models.make_action_model(seed), tokens, adapter)
            distributions.append(logprobs[-len(call["token_ids"]) :])
        return np.concatenate(distributions)

    teacher = compute_action_distributions(seed=1)

    def compute_kl(adapter):
        student = compute_action_distributions(seed=0, adapter=adapter)
        return (np.exp(student) * (student - teacher)).sum()

    items = list(enumerate(inputs.items))
    for batch_index in range(6):
        state, _ = trainer.run_batch(state, batch_index, items[6 * batch_index : 6 * batch_index + 6])
    assert min_ratio < compute_kl(state.adapter) / compute_kl(None) < max_ratio
