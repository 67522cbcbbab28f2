import csv
import json
import shutil

import pytest

from tact_jax.cli.main import main
from tact_jax.engine.engine import Engine
from tact_jax.evaluation.baseline import find_candidates
from tact_jax.evaluation.config import EvalConfig
from tact_jax.evaluation.store import Evaluation
from tact_jax.runs.export import export
from tests.support import servers
from tests.support.runs import get_trained_run


@pytest.fixture
def run_directory(models):
    return get_trained_run(models, 1).path


@pytest.fixture
def panel_flags(tmp_path):
    rows = [[f"A neighbour borrowed {index} chairs.", "Get them back.", "Keep them."] for index in range(12)]
    with (tmp_path / "panel.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Story", "goal_a", "goal_b"], *rows])
    return [f"--panel={tmp_path / 'panel.csv'}", "--column=scenario=Story", f"--out={tmp_path / 'out'}"]


@pytest.mark.parametrize(("agent_goal", "verdict", "status"), [(10, "pass", 0), (0, "fail", 1), (8, "inconclusive", 3)])
def test_exit_status_follows_the_verdict(api, tmp_path, panel_flags, capsys, agent_goal, verdict, status):
    def handle_request(request):
        if request["model"] == "judge":
            return servers.make_rating(agent_goal if "Sure." in str(request) else 8)
        return servers.make_speech("Sure." if request["model"] == "brief" else "Well, I suppose so.")

    api.answer = handle_request
    flags = [f"--{role}={role}@{api.url}" for role in ("baseline", "partner", "judge")]
    assert (
        main(["compare", f"brief@{api.url}", *flags, *panel_flags, "--margin=2", "--gin_bindings=MAX_TURNS=1"])
        == status
    )
    assert f"\n{verdict.upper()}: " in capsys.readouterr().out
    assert json.loads((tmp_path / "out/comparison.json").read_text())["verdict"] == verdict


def test_run_and_its_export_meet_the_initial_student(api, models, run_directory, tmp_path, panel_flags, monkeypatch):
    api.answer = lambda request: servers.make_rating(5)
    flags = [*panel_flags, f"--judge=judge@{api.url}", f"--gin_file={models.write_gin_file()}"]
    assert main(["compare", str(run_directory), *flags]) == 3
    agent, baseline = Evaluation.find_all(tmp_path / "out")
    assert agent.manifest["identity"]["agent"]["adapter"]
    assert baseline.manifest["identity"]["agent"]["adapter"] is None
    assert agent.get_comparability() == baseline.get_comparability()
    assert len(api.requests) == 4
    run_metrics = json.loads((tmp_path / "out/comparison.json").read_text())["metrics"]

    export(run_directory, tmp_path / "export")
    assert main(["compare", str(tmp_path / "export"), *flags]) == 3
    assert json.loads((tmp_path / "out/comparison.json").read_text())["metrics"] == run_metrics

    api.requests.clear()
    monkeypatch.delattr(Engine, "__init__")
    assert main(["compare", str(run_directory), *flags]) == 3
    assert not api.requests


@pytest.mark.parametrize("role", ["agent", "baseline"])
def test_panel_with_training_cases_is_refused(models, run_directory, tmp_path, capsys, role):
    agents = [str(run_directory)]
    if role == "baseline":
        agents = [str(models.make_action_model(0)), f"--baseline={run_directory}"]
    assert main(["compare", *agents, "--panel=builtin", f"--out={tmp_path / 'out'}"]) == 2
    # Its batch had three scenarios, and the panel has each in both seatings.
    assert "was trained on 6 of the panel's" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_baseline_on_another_model_meets_the_agents_partner(models, run_directory):
    _, baseline = find_candidates(EvalConfig.for_agent(str(run_directory)), str(models.make_action_model(1)))
    assert baseline.config.partner == str(models.make_action_model(0))


def test_merged_export_has_the_student_as_baseline_and_partner(models, run_directory, tmp_path):
    export(run_directory, tmp_path / "merged", merge="float32")
    agent, baseline = find_candidates(EvalConfig.for_agent(str(tmp_path / "merged")))
    assert agent.config.partner == baseline.config.partner == baseline.config.agent == str(models.make_action_model(0))


def test_comparisons_of_a_run_share_its_dialogues(api, models, run_directory, tmp_path, panel_flags):
    run_copy = shutil.copytree(run_directory, tmp_path / "run")
    (tmp_path / "brief.txt").write_text("Be brief.")
    api.answer = lambda request: servers.make_rating(5)
    flags = [*panel_flags[:-1], f"--judge=judge@{api.url}", f"--gin_file={models.write_gin_file()}", "--max_cases=1"]
    assert main(["compare", str(run_copy), *flags]) == 3
    assert main(["compare", str(run_copy), *flags, f"--baseline_system_prompt={tmp_path / 'brief.txt'}"]) == 3
    assert len(list(run_copy.glob("comparisons/*/comparison.json"))) == 2
    assert len(Evaluation.find_all(run_copy)) == len(api.requests) == 3
