"""The choice of checkpoint under a rubric, and during an outage."""

import dataclasses
import json
import shutil

import pytest

from tact_jax.cli.main import main
from tact_jax.errors import RetryableError, UserError
from tact_jax.model.checkpoint import Checkpoint
from tact_jax.runs.step_choice import select_best_step, select_default_step
from tact_jax.training.loop import train
from tact_jax.training.schedule import Stopping
from tact_jax.training.validation import Development
from tests.support import servers
from tests.support.runs import get_trained_run

RUBRIC = """
criteria:
  - {name: resolved, question: "Was the problem resolved?", type: boolean}
  - {name: goal, question: "How polite was the agent?", type: integer, minimum: 0, maximum: 10}
"""


def make_config(models, **settings):
    development = Development(panel="builtin_heldout", every=1, max_cases=2, **settings)
    return models.make_train_config(stopping=Stopping(max_batches=2), development=development)


@pytest.fixture
def run_path(models, tmp_path):
    return shutil.copytree(get_trained_run(models, 2).path, tmp_path / "run")


def test_primary_criterion_chooses_the_step(models, run_path, tmp_path, api):
    (tmp_path / "rubric.yaml").write_text(RUBRIC)
    answers = iter([(False, 5), (False, 5), (True, 1), (False, 1), (False, 9), (False, 9)])
    api.answer = lambda request: json.dumps(dict(zip(("resolved", "goal"), next(answers), strict=True)))
    run = train(make_config(models, judge=api.make_endpoint(), rubric=tmp_path / "rubric.yaml"), run_path).folder
    scores = [(score["step"], score["criterion"], score["goal"]) for score in run.read_choice()["steps"]]
    assert scores == [(0, "resolved", 0), (1, "resolved", 0.5), (2, "resolved", 0)]
    assert run.resolve_step(None) == 1


def test_function_rubric_needs_no_judge(models, run_path):
    def count_turns(dialogue):
        return {"negative_length": -dialogue.turn}

    run = train(make_config(models, rubric=count_turns), run_path).folder
    assert [score["goal"] for score in run.read_choice()["steps"]] == [-4, -4, -4]


def test_judge_outage_records_no_score_and_a_rerun_completes_it(models, run_path, api):
    config = make_config(models, judge=api.make_endpoint())
    api.answer = lambda request: servers.make_rating(9) if len(api.requests) == 1 else (503, "down")
    with pytest.raises(RetryableError, match="validation of step 0"):
        train(config, run_path)
    assert not (run_path / "development/choice.json").exists()

    api.answer = lambda request: servers.make_rating(3)
    scores = train(config, run_path).folder.read_choice()["steps"]
    assert [(score["goal"], score["rated"]) for score in scores] == [(6, 2), (3, 2), (3, 2)]


def test_rejected_rating_request_does_not_stop_the_run(models, run_path, api):
    api.answer = lambda request: (400, "rejected") if len(api.requests) == 1 else servers.make_rating(3)
    scores = train(make_config(models, judge=api.make_endpoint(concurrency=1)), run_path).folder.read_choice()["steps"]
    assert [score["rated"] for score in scores] == [1, 2, 2]


def test_run_stops_after_two_validations_clearly_below_step_0(models, run_path, api, capsys):
    goals = iter([9, 9, 2, 2, 3, 3])
    api.answer = lambda request: servers.make_rating(next(goals))
    config = dataclasses.replace(make_config(models, judge=api.make_endpoint()), stopping=Stopping(max_batches=9))
    result = train(config, run_path)
    assert (result.stopped_by, result.totals.updates) == ("max_bad_validations", 2)
    assert not result.succeeded
    assert result.folder.resolve_step(None) == 0
    assert main(["export", str(run_path), str(run_path.parent / "agent")]) == 2
    assert "No trained step passed validation" in capsys.readouterr().err


def test_step_within_noise_of_step_0_is_chosen(models, run_path, api):
    goals = iter([9, 5, 2, 6, 1, 1])
    api.answer = lambda request: servers.make_rating(next(goals))
    run = train(make_config(models, judge=api.make_endpoint(concurrency=1)), run_path).folder
    assert [score["goal"] for score in run.read_choice()["steps"]] == [7, 4, 1]
    assert run.resolve_step(None) == 1


def test_invalid_rubric_is_refused_before_weights_load(models, tmp_path, monkeypatch):
    monkeypatch.delattr(Checkpoint, "load_model")
    with pytest.raises(UserError, match=r"missing\.yaml"):
        train(make_config(models, rubric="missing.yaml"), tmp_path / "run")


@pytest.mark.parametrize(
    ("means_and_rated_counts", "expected_step"),
    [([(9, 2), (3, 3)], 1), ([(5, 4), (5, 4)], 1), ([(-2, 4), (-3, 4)], 0), ([(-2, 1), (None, 0)], 0)],
)
def test_best_step_prefers_coverage_then_mean_then_recency(means_and_rated_counts, expected_step):
    scores = [
        {"step": step + 1, "goal": mean, "rated": rated_count, "cases": 4}
        for step, (mean, rated_count) in enumerate(means_and_rated_counts)
    ]
    assert select_best_step(scores)["step"] == expected_step + 1


@pytest.mark.parametrize(
    ("goals", "collapse_step", "expected_step"),
    [
        ({0: 8, 5: 7.9, 10: 7.8}, None, 5),
        ({0: 8, 5: -1, 10: -1}, None, 0),
        ({0: 8, 5: 9}, None, 10),  # The run was interrupted before its last validation.
        ({0: 8, 3: 7.9, 6: -1}, None, 3),
        ({0: 8, 3: 8.5, 5: 8, 10: 9}, 5, 3),
        ({0: 8, 5: -1, 10: 9}, 5, 0),
        ({}, 4, 4),
    ],
)
def test_default_step_is_never_clearly_below_step_0_or_after_a_collapse(goals, collapse_step, expected_step):
    scores = [
        {"step": step, "goal": goal, "rated": 4, "cases": 4, "comparable": "", "below_initial": goal < 0}
        for step, goal in goals.items()
    ]
    choice = {"step": select_best_step(scores)["step"], "steps": scores} if scores else None
    metrics = {"updates": 10} | ({"collapse": {"last_good_step": collapse_step}} if collapse_step else {})
    assert select_default_step([metrics], choice) == expected_step
