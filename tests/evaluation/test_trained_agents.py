"""What `evaluate` and `judge` check when the agent is a run or an export."""

import shutil

import pytest

from tact_jax.cli.main import main
from tact_jax.evaluation.config import JudgeConfig
from tact_jax.evaluation.judge import judge
from tact_jax.evaluation.store import Evaluation
from tact_jax.report.report import report
from tests.fixtures import extract_format_version_1
from tests.support import tiny


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return extract_format_version_1(tmp_path)


def test_replaced_teacher_neither_scores_nor_judges(root, capsys):
    command = ["evaluate", "run", "--gin_file=run.gin", "--max_cases=1", "--gin_bindings=MAX_TURNS=1"]
    assert main([*command, "--out=played"]) == 0
    shutil.copytree(root / "student", root / "teacher", dirs_exist_ok=True)
    assert main([*command, "--teacher", "--out=scored"]) == 2
    assert "teacher" in capsys.readouterr().err
    assert not (root / "scored").exists()
    assert main(["judge", "played", "--gin_file=run.gin"]) == 2
    assert "has changed since training" in capsys.readouterr().err
    assert not Evaluation("played").read_judges()


def test_default_judge_is_the_teacher(root):
    evaluation = Evaluation(next((root / "run/evaluations").glob("init*")))
    evaluation.log.path.write_bytes(evaluation.log.path.read_bytes().splitlines(keepends=True)[0])
    (key,) = judge([evaluation], hardware=tiny.HARDWARE)
    assert evaluation.read_judges()[key]["name"] == "teacher"
    assert len(evaluation.read_scores(key)) == 1
    assert judge([evaluation], [JudgeConfig(model=str(root / "teacher"))]) == [key]


def test_export_on_its_training_scenarios_is_flagged_like_the_run(capsys):
    assert main(["export", "run", "new_export"]) == 0
    for agent in ("run", "new_export"):
        options = ["--panel=scenarios.csv", "--max_cases=2", "--gin_bindings=MAX_TURNS=1", f"--out={agent}_played"]
        assert main(["evaluate", agent, "--gin_file=run.gin", *options]) == 0
        assert "was trained on 2 of this panel's cases" in capsys.readouterr().out
        assert "was trained on 2 of this panel's cases" in str(report([f"{agent}_played"]).tables[0].notes)


def test_report_finds_results_in_any_directory_but_skips_a_runs_development_panel(root):
    (root / "runs/development").mkdir(parents=True)
    (root / "run").rename(root / "runs/development/00001")
    shutil.copytree(next((root / "runs/development/00001/evaluations").glob("init*")), root / "elsewhere")
    (root / "runs/diagnosis").symlink_to(root / "elsewhere")
    (root / "runs/parent").symlink_to(root)
    result = report(["runs"])
    expected_names = ["initial (elsewhere)", "initial (initial-panel-vs-initial)", "run@2"]
    assert sorted(row.name for row in result.comparisons[0].rows) == expected_names
    assert {len(comparison.rows) for comparison in result.comparisons} == {3}
    assert "Cost by stage of 00001" in [table.title for table in result.tables]
