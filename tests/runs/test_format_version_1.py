"""A run, its evaluations and its export, as version 0.2.0 wrote them, work with every command."""

import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from tact_jax.cli.main import main
from tact_jax.evaluation.store import Evaluation
from tact_jax.runs.directory import RunDirectory
from tact_jax.studies.audit import audit_run
from tests.fixtures import extract_format_version_1
from tests.support import tiny

EVALUATION = "run/evaluations/run_2-panel-vs-initial"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return extract_format_version_1(tmp_path)


def test_run_passes_audit():
    result = audit_run("run", sample=3, hardware=tiny.HARDWARE)
    assert result.findings == []
    assert result.counts["dialogues"] == 7
    assert result.counts["rescored"] > 10


def test_report_gives_stored_means():
    assert main(["report", "run"]) == 0
    keys = ["agent", "judge", "metric"]
    expected = pd.read_csv("results.csv").set_index(keys).sort_index()
    actual = pd.read_csv("run/report/results.csv").set_index(keys).loc[expected.index]
    pd.testing.assert_frame_equal(actual[["value", "difference_value"]], expected[["value", "difference_value"]])


def test_evaluate_and_judge_reuse_stored_results(root):
    def read_results():
        evaluation = Evaluation(EVALUATION)
        actions = {
            case: [turn["action"] for turn in line["turns"]] for case, line in evaluation.read_dialogues().items()
        }
        return actions, [evaluation.read_scores(judge) for judge in stored_judges]

    stored_judges = Evaluation(EVALUATION).read_judges()
    expected = read_results()
    assert main(["evaluate", "run", "--gin_file=run.gin"]) == 0
    assert main(["judge", EVALUATION, "--gin_file=run.gin"]) == 0
    assert read_results() == expected
    assert len(Evaluation(EVALUATION).read_judges()) == len(stored_judges) + 1  # The teacher's expected scores.
    assert len(list((root / "run/evaluations").iterdir())) == 2


def test_export_gives_stored_tensors():
    assert main(["export", "run", "new_export"]) == 0
    expected = safetensors.numpy.load_file("export/adapter_model.safetensors")
    actual = safetensors.numpy.load_file("new_export/adapter_model.safetensors")
    for key, array in expected.items():
        np.testing.assert_array_equal(actual[key], array)


def test_stored_export_evaluates():
    assert main(["evaluate", "export", "--gin_file=run.gin", "--max_cases=1", "--out=played"]) == 0
    assert len(Evaluation("played").read_dialogues()) == 1


def test_run_resumes_and_passes_audit(root):
    assert main(["train", "--gin_file=run.gin", "--run_dir=run", "--max_updates=3"]) == 0
    expected = [json.loads(line) for line in (root / "resumed_metrics.jsonl").read_text().splitlines()]
    actual = RunDirectory("run").metrics()
    assert actual[:3] == expected[:3]
    assert actual[-1]["updates"] == 3
    assert actual[3]["dialogues"] == expected[3]["dialogues"]  # The last, partial batch of the second pass.
    assert audit_run("run", sample=0).findings == []
    assert main(["export", "run", "new_export", "--step=1"]) == 0
