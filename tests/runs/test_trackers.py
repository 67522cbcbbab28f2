"""What each tracker stores. Trackio and Weights & Biases run offline."""

import json
import shutil
import sqlite3
import sys

import pytest

from tact_jax.cli.main import main
from tact_jax.runs.directory import RunDirectory
from tact_jax.runs.trackers import TensorBoardTracker
from tests.support.runs import get_trained_run


@pytest.fixture
def run(models, tmp_path):
    return RunDirectory(shutil.copytree(get_trained_run(models, 1).path, tmp_path / "run"))


def resume_with_tracker(run, tracker):
    """The first command logs the stored batch. The second one logs a new batch, and a validation of steps 0 and 2."""
    rubric = run.path.parent / "rubric.py"
    rubric.write_text("def rate(dialogue):\n    return {'length': 0.25 * dialogue.turn}\n")
    command = ["train", f"--run_dir={run.path}", f"--tracker={tracker}"]
    assert main(command) == 0
    validation = ["--development_panel=builtin_heldout", f"--rubric={rubric}:rate"]
    assert main([*command, "--max_updates=2", *validation, "--gin_bindings=Development.max_cases = 1"]) == 0


def test_tensorboard_shows_an_action_as_literal_text(run, tmp_path):
    node = next(node for node in run.read_nodes(0) if node["admitted"])
    node["branches"]["original"]["action"]["argument"] = "Hi\n\n![image](http://127.0.0.1/leak)"
    tracker = TensorBoardTracker(tmp_path / "events")
    tracker.log_batch(run.metrics()[0], [node])
    tracker.close()
    events = next((tmp_path / "events").iterdir()).read_bytes()
    assert b"    dialogue" in events
    assert rb"[speak] Hi\n\n![image]" in events


def test_trackio_continues_one_run(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "trackio"))  # Read on import.
    for name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL"):
        monkeypatch.delenv(name, raising=False)
    pytest.importorskip("trackio")
    resume_with_tracker(run, "trackio")
    rows = sqlite3.connect(tmp_path / "trackio/tact.db").execute("SELECT run_id, step, metrics FROM metrics").fetchall()
    values = [(step, json.loads(metrics)) for _, step, metrics in rows]
    assert len({run_id for run_id, *_ in rows}) == 1
    entropies = [(step, logged["entropy"]) for step, logged in values if "entropy" in logged]
    assert entropies == [(metrics["batch"], metrics["entropy"]) for metrics in run.metrics()]
    scores = [(step, logged["validation/score"]) for step, logged in values if "validation/score" in logged]
    assert scores == [(0, 1.0), (2, 1.0)]
    assert "original (" in values[0][1]["samples"]["_value"]
    assert b"validation/score" in next((run.path / "tensorboard").iterdir()).read_bytes()


def test_wandb_stores_curves_and_samples_but_no_command_line(run, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["tact", "--teacher=model@http://127.0.0.1/credential-in-path"])
    wandb = pytest.importorskip("wandb")
    try:
        resume_with_tracker(run, "wandb")
    finally:
        wandb.teardown()
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    content = b"".join(path.read_bytes() for path in logs)
    assert {path.stem for path in logs} == {f"run-{(run.path / 'wandb_id.txt').read_text()}"}
    for metrics in run.metrics():
        assert repr(metrics["entropy"]).encode() in content
    assert b"validation/score" in content
    assert any("original (" in path.read_text() for path in tmp_path.glob("wandb/offline-run-*/files/**/*.html"))
    assert not any(b"credential-in-path" in path.read_bytes() for path in tmp_path.glob("wandb/**/*") if path.is_file())


def test_missing_extra_is_named(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert main(["train", f"--run_dir={run.path}", "--tracker=wandb"]) == 2
    assert 'pip install -e ".[wandb]"' in capsys.readouterr().err
