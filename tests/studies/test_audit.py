import gzip
import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tact_jax.cli.main import main
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.evaluation.store import Evaluation
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.directory import RunDirectory
from tact_jax.studies import rescoring
from tact_jax.studies.audit import audit_run
from tact_jax.utils.storage import encode_json_lines
from tests.support import tiny
from tests.support.runs import get_trained_run


@pytest.fixture
def run(models, tmp_path):
    return RunDirectory(shutil.copytree(get_trained_run(models, 2).path, tmp_path / "run"), verify=False)


def test_unmodified_run_passes(run):
    result = audit_run(run.path, sample=100, hardware=tiny.HARDWARE)
    assert not result.findings
    assert not result.unchecked
    assert result.counts["rescored"] > 50


def corrupt_record(run, kind, purpose, change):
    """Changes a record of the last admitted node, and returns that node's location as the audit prints it."""
    node = [node for node in run.read_nodes(1) if node["admitted"]][-1]
    records = run.read_records(1, kind)
    target = next(
        record
        for record in records
        if record["dialogue"] == node["dialogue"]
        and record.get("turn", node["turn"]) == node["turn"]
        and record.get("purpose") == purpose
    )
    change(target["turns"][node["turn"]] if kind == "dialogues" else target)
    (run.get_batch_path(1) / f"{kind}.jsonl.gz").write_bytes(gzip.compress(encode_json_lines(filter(None, records))))
    return f"batch 1, dialogue {node['dialogue']}, turn {node['turn']}: "


@pytest.mark.parametrize(
    ("kind", "purpose", "change", "message"),
    [
        ("nodes", None, lambda node: node.update(selected=None), "selected does not follow"),
        ("nodes", None, lambda node: node["branches"]["original"].update(gain=9.0), "original.gain does not follow"),
        ("nodes", None, dict.clear, "the node is missing"),
        ("calls", "goal", lambda call: call["logprobs"].__setitem__(0, -99.0), "support"),
        ("calls", "student", lambda call: call["token_ids"].reverse(), "supervised token_ids"),
        ("calls", "teacher", lambda call: call["token_ids"].reverse(), "token_ids of the call"),
        ("calls", "propose", lambda call: call["prompt_ids"].pop(5), "prompt_ids of the call"),
        ("calls", "reply", lambda call: call.update(seed=1), "seed of the call"),
        ("calls", "reply", lambda call: call.update(snapshot=0), "from snapshot 0, not 1"),
        ("calls", "teacher", dict.clear, "teacher is missing"),
        ("dialogues", None, lambda turn: turn["action"].update(argument="Other."), "action.argument does not follow"),
    ],
)
def test_changed_record_is_located_without_its_digest(run, kind, purpose, change, message):
    location = corrupt_record(run, kind, purpose, change)
    (run.get_batch_path(1) / "digests.json").unlink()
    findings = audit_run(run.path, sample=0).findings
    assert any(message in finding for finding in findings if finding.startswith(location))


def test_changed_student_score_fails_digest_and_rescoring(models, run, capsys):
    location = corrupt_record(run, "calls", "student", lambda call: call["logprobs"].__setitem__(1, -99.0))
    assert main(["audit", str(run.path), "--sample=100", f"--gin_file={models.write_gin_file()}"]) == 1
    stdout = capsys.readouterr().out
    assert f"{location}its record in calls has been changed" in stdout
    assert f"{location}the saved student gives" in stdout


def test_swapped_adapter_and_changed_template_are_findings(run):
    shutil.rmtree(run.checkpoints_path / "00001")
    shutil.copytree(run.checkpoints_path / "00002", run.checkpoints_path / "00001")
    manifest = run.read_manifest()
    manifest["templates"]["view"] += " "
    run.manifest_path.write_text(json.dumps(manifest))
    findings = "\n".join(audit_run(run.path, sample=0).findings)
    assert "manifest.json is damaged or was edited" in findings
    assert "template view" in findings
    assert "00001/adapter is missing or damaged" in findings


def test_wrong_snapshot_is_found_within_accelerator_tolerance(run, monkeypatch):
    """The sampler ran one update behind, or without its adapter, and the scores moved by less than 0.5."""
    read_snapshot = AgentCheckpoint.read_snapshot
    monkeypatch.setattr(rescoring, "_CPU_FLOAT32_TOLERANCE", math.inf)
    monkeypatch.setattr(
        AgentCheckpoint,
        "read_snapshot",
        lambda run, step, student: read_snapshot(run, {1: 2, 2: 1}.get(step, 0), student),
    )
    (finding,) = audit_run(run.path, sample=100, hardware=tiny.HARDWARE).findings
    assert "step 2 fits the calls of snapshot 1 better" in finding


def test_snapshots_that_rounding_hides_are_reported_as_unchecked(run, monkeypatch):
    compute_errors = rescoring.Rescorer.compute_errors
    random = np.random.default_rng(0)
    monkeypatch.setattr(rescoring, "_CPU_FLOAT32_TOLERANCE", math.inf)
    monkeypatch.setattr(
        rescoring.Rescorer,
        "compute_errors",
        lambda *arguments: [error + random.normal(0, 1, error.shape) for error in compute_errors(*arguments)],
    )
    result = audit_run(run.path, sample=2, hardware=tiny.HARDWARE)
    assert not result.findings
    assert "no more than rounding" in result.unchecked[0]


def test_goal_of_b_in_a_prompt_of_a_is_reported_as_a_leak(models, run):
    tokenizer = ChatTokenizer(models.make_action_model(0))
    goals = {line["dialogue"]: line["scenario"]["roles"][1]["goal"] for line in run.read_dialogues(1)}

    def append_goal(call):
        call["prompt_ids"] += tokenizer.encode(goals[call["dialogue"]])

    location = corrupt_record(run, "calls", "goal", append_goal)
    (leak,) = (finding for finding in audit_run(run.path, sample=0).findings if "'s goal is in the prompt" in finding)
    assert leak.startswith(location)


def test_documented_extensions_train_audit_and_evaluate(models, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    code, config = re.findall(r"```(?:python|gin)\n(.*?)```", page, re.DOTALL)[:2]
    (tmp_path / "my_package.py").write_text(code)
    (tmp_path / "mine.gin").write_text(config)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    gin_option = f"--gin_file={models.write_gin_file()}"
    bindings = ["--gin_bindings=MAX_TURNS=20", "--gin_bindings=WordBudget.words=25"]
    assert main(["train", gin_option, "--gin_file=mine.gin", *bindings, "--run_dir=run"]) == 0
    run = RunDirectory("run")
    assert run.metrics()[0]["endings"] == {"budget": 3}
    assert run.metrics()[0]["funnel"]["polite"]["proposed"]
    for node in (node for node in run.read_records(0, "nodes") if node["selected"]):
        costs = [branch["cost"] for branch in node["branches"].values() if branch["status"] in ("eligible", "selected")]
        assert node["branches"][node["selected"]]["cost"] == min(costs)
    assert not audit_run("run", sample=0).findings
    assert main(["evaluate", "run", gin_option, "--gin_bindings=MAX_TURNS=20", "--out=played"]) == 0
    assert all(line["end_reasons"] == ["budget"] for line in Evaluation("played").read_dialogues().values())
