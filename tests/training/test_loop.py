import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tact_jax.dialogue.prompts import Templates
from tact_jax.errors import UserError
from tact_jax.language_model import Sampling
from tact_jax.model.checkpoint import Checkpoint
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.checkpoints import CheckpointStore
from tact_jax.runs.writer import RunWriter
from tact_jax.training.loop import train
from tact_jax.training.schedule import Stopping
from tact_jax.training.validation import Development
from tact_jax.utils.compilation import get_compile_timer
from tests.support import servers
from tests.support.training import snapshot_run


def make_config(models, batch_count, **changes):
    return models.make_train_config(stopping=Stopping(max_batches=batch_count), **changes)


@pytest.fixture(scope="module")
def runs(models, tmp_path_factory):
    """Uninterrupted runs, by their number of batches."""
    root = tmp_path_factory.mktemp("runs")
    paths = {batch_count: root / str(batch_count) for batch_count in (2, 3)}
    for batch_count, path in paths.items():
        assert train(make_config(models, batch_count), path).totals.updates == batch_count
    return paths


@pytest.fixture
def partial_run(runs, tmp_path):
    return shutil.copytree(runs[2], tmp_path / "copy")


def test_resumed_run_equals_uninterrupted_run(models, runs, partial_run):
    program_count = get_compile_timer().program_count
    train(make_config(models, 3), partial_run)
    assert snapshot_run(partial_run) == snapshot_run(runs[3])
    assert get_compile_timer().program_count == program_count  # Restored arrays have the same types and shardings.


def test_validation_chooses_a_step_and_does_not_change_training(models, runs, partial_run, api):
    goals = iter([5, 5, 9, 9, 6, 6])
    api.answer = lambda request: servers.make_rating(next(goals))
    development = Development(panel="builtin_heldout", every=2, max_cases=2, judge=api.make_endpoint())
    for _ in range(2):  # The second call finds no pending step.
        run = train(make_config(models, 3, development=development), partial_run).folder
    choice = json.loads(run.choice_path.read_text())
    assert [(score["step"], score["goal"]) for score in choice["steps"]] == [(0, 5), (2, 9), (3, 6)]
    assert len(api.requests) == 6
    assert (run.resolve_step(None), run.resolve_step("last")) == (2, 3)
    for step in (2, 3):  # The first adapter was read from its checkpoint, and the second passed in memory.
        manifest = json.loads((partial_run / f"development/{step:05d}/evaluation.json").read_text())
        assert (
            manifest["identity"]["agent"]["adapter"] == AgentCheckpoint.from_name(str(partial_run), step).adapter_digest
        )
    assert snapshot_run(partial_run) == snapshot_run(runs[3])


def test_every_adapter_and_the_last_optimizer_state_are_kept(runs):
    names = ("00000/adapter", "00001/adapter", "00002/adapter", "00002/optimizer")
    assert sorted(snapshot_run(runs[2])[2]) == [f"checkpoints/{name}" for name in names]


def test_pandas_reads_the_records_and_tensorboard_has_the_metrics(runs):
    calls = pd.read_json(runs[2] / "batches/00001/calls.jsonl.gz", lines=True)
    nodes = pd.read_json(runs[2] / "batches/00001/nodes.jsonl.gz", lines=True)
    metrics = pd.read_json(runs[2] / "metrics.jsonl", lines=True)
    assert calls.id.is_unique
    assert set(calls.purpose) == {"act", "propose", "reply", "goal", "teacher", "student"}
    assert nodes.admitted.sum() == nodes.loss_group.count() == metrics.admitted[1]
    assert b"grad_norm" in next((runs[2] / "tensorboard").iterdir()).read_bytes()


@pytest.mark.parametrize(
    ("owner", "function_name", "failing_call"),
    [
        (CheckpointStore, "save_tree", 2),
        (os, "fsync", 4),
        (Path, "replace", None),
        (CheckpointStore, "prune_checkpoints", 2),
    ],
)
def test_failure_during_commit_loses_at_most_that_batch(
    models, runs, partial_run, monkeypatch, owner, function_name, failing_call
):
    original = getattr(owner, function_name)
    calls = []

    def fail_once(*arguments):
        calls.append(arguments)
        if len(calls) == failing_call or str(arguments[0]).endswith("00002/metrics.json.partial"):
            raise OSError("No space left on device")
        return original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(owner, function_name, fail_once)
        train(make_config(models, 3), partial_run)
    train(make_config(models, 3), partial_run)
    assert snapshot_run(partial_run) == snapshot_run(runs[3])


def test_target_nodes_is_met_exactly(models, runs, partial_run):
    target = sum(metrics["admitted"] for metrics in snapshot_run(runs[2])[0]) + 1
    result = train(models.make_train_config(stopping=Stopping(target_nodes=target)), partial_run)
    assert (result.totals.admitted, result.stopped_by) == (target, "target_nodes")
    statuses = [node["status"] for node in result.folder.read_nodes(2) if node["selected"]]
    assert statuses[0] == "admitted"
    assert set(statuses[1:]) == {"over_target"}


def test_resume_with_changed_invariant_is_refused_and_changes_no_file(models, runs, partial_run):
    changes = {
        "sampling.temperature: was 1.0, is now 0.5": {"sampling": Sampling(temperature=0.5, max_tokens=64)},
        "hashes.scenarios": {"scenarios": "builtin_heldout", "allow_evaluation_scenarios": True},
        "templates.goal_user": {"templates": Templates(goal_user="paper_goal_user")},
        "revisions.teacher": {"teacher": str(models.make_action_model(2))},
    }
    for message, change in changes.items():
        with pytest.raises(UserError, match=message):
            train(make_config(models, 3, **change), partial_run)
    assert snapshot_run(partial_run) == snapshot_run(runs[2])


def test_memory_settings_and_paths_may_change_on_resume(models, partial_run, tmp_path):
    moved_student = str(shutil.copytree(models.make_action_model(0), tmp_path / "moved"))
    config = make_config(models, 3, student=moved_student, dialogues_in_flight=1)
    assert train(config, partial_run).totals.batches == 3


def test_locked_or_unrelated_directory_is_refused(models, partial_run, tmp_path):
    with RunWriter(partial_run), pytest.raises(UserError, match="Another live process"):
        train(make_config(models, 3), partial_run)
    with pytest.raises(UserError, match="other files"):
        train(make_config(models, 3), tmp_path)


def test_unrelated_manifest_is_not_overwritten(models, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    with pytest.raises(UserError, match="training run"):
        train(make_config(models, 1), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]


@pytest.mark.parametrize("removed", ["batches", "batches/00000", "batches/00001"])
def test_missing_records_do_not_delete_checkpoints(models, runs, partial_run, removed):
    shutil.rmtree(partial_run / removed)
    with pytest.raises(UserError, match="is missing"):
        train(make_config(models, 3), partial_run)
    assert snapshot_run(partial_run)[2] == snapshot_run(runs[2])[2]


def test_damaged_checkpoint_is_named(models, partial_run):
    for file in (partial_run / "checkpoints/00002/adapter").rglob("d/*"):
        file.write_bytes(b"")
    with pytest.raises(UserError, match="00002/adapter is missing or damaged"):
        train(make_config(models, 3), partial_run)


def test_different_tokenizers_are_refused_before_weights_load(models, tmp_path, monkeypatch):
    monkeypatch.delattr(Checkpoint, "get_weight_files")
    with pytest.raises(UserError, match="must read the same tokens"):
        train(models.make_train_config(teacher=str(models.make_random_model("qwen3"))), tmp_path / "run")
