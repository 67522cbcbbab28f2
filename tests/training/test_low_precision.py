"""One run in bfloat16 with an int8 teacher, which also judges its validation."""

import json
import statistics
import types
from unittest import mock

import jax
import numpy as np
import pytest

from tact_jax.dialogue.environment import Rules
from tact_jax.engine.engine import Engine
from tact_jax.evaluation.store import Evaluation
from tact_jax.method.settings import Method
from tact_jax.model.checkpoint import Checkpoint
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.checkpoints import CheckpointStore
from tact_jax.training.loop import train
from tact_jax.training.schedule import Stopping
from tact_jax.training.validation import Development
from tests.support import oracle


@pytest.fixture(scope="module")
def result(models, tmp_path_factory):
    directories = {"student": models.make_action_model(0, "llama"), "teacher": models.make_action_model(1, "llama")}
    config = models.make_train_config(
        **directories,
        dtype="bfloat16",
        teacher_int8=True,
        method=Method(specialists=()),
        rules=Rules(max_turns=2),
        stopping=Stopping(max_batches=1),
        development=Development(panel="builtin_heldout", max_cases=2),
    )
    with (
        mock.patch.object(Checkpoint, "load_model", autospec=True, side_effect=Checkpoint.load_model) as load_model,
        mock.patch.object(Engine, "__init__", autospec=True, side_effect=Engine.__init__) as create_engine,
        mock.patch.object(CheckpointStore, "restore_tree", side_effect=AssertionError("The adapter is in memory.")),
    ):
        run = train(config, tmp_path_factory.mktemp("low_precision")).folder
    engine_models = [call.args[1] for call in create_engine.call_args_list]
    return types.SimpleNamespace(
        run=run, directories=directories, load_count=load_model.call_count, engine_models=engine_models
    )


def compute_score_errors(result, purpose):
    errors = []
    for call in result.run.read_calls(0):
        if call["purpose"] == purpose:
            expected = oracle.compute_logprobs(result.directories[call["model"]], call["prompt_ids"], call["token_ids"])
            errors.extend(np.abs(call["logprobs"] - expected))
    return errors


@pytest.mark.parametrize("purpose", ["act", "student", "teacher"])
def test_scores_are_close_to_float64(result, purpose):
    errors = compute_score_errors(result, purpose)
    assert max(errors) > 1e-3  # float32 is within 2e-4.
    assert statistics.fmean(errors) < 0.05


def test_bfloat16_update_keeps_a_float32_adapter(result):
    assert result.run.read_manifest()["settings"]["dtype"] == "bfloat16"
    adapter = AgentCheckpoint.from_name(str(result.run.path), step=1).adapter
    assert {leaf.dtype for leaf in jax.tree.leaves(adapter)} == {np.dtype("float32")}
    # `b` starts at zero, and Adam's first step has the size of the learning rate.
    step_sizes = np.concatenate([np.abs(factors["b"]).ravel() for factors in adapter.values()])
    assert np.median(step_sizes) == pytest.approx(1e-3, rel=1e-3)


def test_validation_reuses_the_weights_and_engines_of_training(result):
    is_int8 = [any(array.dtype == np.int8 for array in model.weights.arrays) for model in result.engine_models]
    assert is_int8 == [True, False, False]  # The teacher, the student, and validation's partner.
    assert result.load_count == 2


def test_teacher_judges_validation_by_default(result):
    _, score = json.loads(result.run.choice_path.read_text())["steps"]
    _, evaluation = Evaluation.find_all(result.run.path / "development")
    teacher_revision = result.run.read_manifest()["revisions"]["teacher"]
    goals = [scores["goal"] for scores in evaluation.read_scores(score["judge"]).values()]
    assert teacher_revision in json.dumps(evaluation.read_judges()[score["judge"]])
    assert (score["step"], score["rated"], score["cases"]) == (1, 2, 2)
    assert score["goal"] == pytest.approx(statistics.fmean(goals))
