"""The cross-entropy on the references, `Method.imitation_weight`."""

import dataclasses

import jax
import numpy as np
import pytest

from tact_jax.errors import UserError
from tact_jax.method.settings import Method
from tact_jax.training.config import TrainConfig
from tact_jax.training.update import TrainState, UpdateConfig, update_adapter
from tests.support import tiny
from tests.support.oracle import compute_policy_logprobs
from tests.support.training import assert_gradient_matches, make_examples, make_loss_and_gradient, run_first_batch


def test_batch_adds_the_cross_entropy_of_the_selected_proposals_under_the_students_prompt(models):
    records = run_first_batch(models.make_train_config(method=Method(imitation_weight=2)), 4)[-1]
    calls = {call["id"]: call for call in records.calls}
    logprobs = []
    for node in (node for node in records.nodes if node["admitted"]):
        original, reference = (calls[node["branches"][name]["call"]] for name in ("original", node["selected"]))
        logprobs += list(
            compute_policy_logprobs(models.make_action_model(0), original["prompt_ids"], reference["token_ids"])
        )
    assert records.metrics["admitted"] >= 2
    # At the first step, the paper's loss is the sampled KL to the teacher.
    assert records.metrics["loss"] == pytest.approx(records.metrics["teacher_kl"] - 2 * np.mean(logprobs), abs=1e-3)


def test_gradient_matches_finite_differences(models):
    directory = models.make_random_model("mistral")
    loss_and_gradient, adapter = make_loss_and_gradient(directory)
    examples = [
        dataclasses.replace(
            example,
            reference_ids=tiny.make_token_ids(2 * index, 40 + index),
            # A zero advantage, so that only the references give a gradient.
            teacher_logprobs=compute_policy_logprobs(
                directory, example.prompt_ids, example.token_ids, adapter
            ).tolist(),
        )
        for index, example in enumerate(make_examples())
    ]

    def compute_loss(adapter):
        logprobs = [
            compute_policy_logprobs(directory, item.prompt_ids, item.reference_ids, adapter) for item in examples[1:]
        ]
        return -0.5 * np.concatenate(logprobs).mean()

    config = UpdateConfig(beta1=0.0, max_grad_norm=1e9)  # Adam's first moment is then the gradient.
    state = TrainState.from_adapter(config, loss_and_gradient.model.mesh, adapter)
    state, report = update_adapter(config, loss_and_gradient, state, examples, imitation_weight=0.5)
    assert report.loss == pytest.approx(compute_loss(adapter), rel=1e-3)
    assert [len(scores.logprobs) for scores in report.old_scores] == [len(item.token_ids) for item in examples]
    assert_gradient_matches(jax.device_get(state.opt_state[1][0].mu), adapter, compute_loss)


@pytest.mark.parametrize(
    ("method_settings", "settings", "message"),
    [
        ({"specialists": ()}, {}, "calls no specialist"),
        ({"source": "teacher"}, {}, "calls no specialist"),
        ({}, {"teacher": "model@http://127.0.0.1:1/v1", "constrain_json": True}, "the student's grammar"),
    ],
)
def test_method_without_usable_references_is_refused(method_settings, settings, message):
    with pytest.raises(UserError, match=message):
        TrainConfig(**{"student": "s", "teacher": "t"} | settings, method=Method(imitation_weight=1, **method_settings))
