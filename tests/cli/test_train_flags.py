"""`tact train` with flags instead of gin, and a resume from `--run_dir` alone."""

import random
import shutil

import pytest

from tact_jax.cli.gin_config import read_eval_config, read_train_config
from tact_jax.cli.main import main
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.errors import UserError
from tact_jax.runs.directory import RunDirectory
from tact_jax.training.loop import train
from tact_jax.training.schedule import Stopping
from tests.support.training import snapshot_run

DIRECTORY_NAME = 'Ann\'s "100%" @data #1'
ROWS = [
    {"Situation": f"Order {index} is late.", "goal_a": "Help.", "goal_b": "Get a refund.", "opening_message": "Hello?"}
    for index in range(7)
]


def write_table(path, rows):
    path.write_text("\n".join(",".join(cells) for cells in [rows[0], *(row.values() for row in rows)]))


@pytest.fixture(scope="module")
def project(models, tmp_path_factory):
    """A directory with the user's files, and runs of one and of two updates that name them by relative paths."""
    root = tmp_path_factory.mktemp("project")
    data = root / DIRECTORY_NAME
    data.mkdir()
    write_table(data / "cases.csv", ROWS[:6])
    write_table(data / "heldout.csv", ROWS[6:])
    (data / "agent.txt").write_text("AGENT_POLICY: give 10% off, {{ never }} more.")
    (data / "customer.txt").write_text("CUSTOMER_PERSONA")
    (data / "rubric.yaml").write_text("criteria:\n  - {name: resolved, question: 'Resolved?', type: boolean}")
    files = {
        "scenarios": "cases.csv",
        "system_prompt": "agent.txt",
        "partner_system_prompt": "customer.txt",
        "development_panel": "heldout.csv",
        "rubric": "rubric.yaml",
    }
    command = ["train", f"--gin_file={models.write_gin_file()}", "--gin_file=chat.gin", "--column=scenario=Situation"]
    command += [f"--{flag}={DIRECTORY_NAME}/{name}" for flag, name in files.items()]
    command += ["--partner=initial", "--seed=7", "--learning_rate=2e-3", "--gin_bindings=Method.specialists=()"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for update_count in (1, 2):
            assert main([*command, f"--max_updates={update_count}", f"--run_dir=run {update_count}%"]) == 0
    return root


def test_flags_reach_the_settings_and_prompts(models, project):
    run = RunDirectory(project / "run 1%")
    settings = run.read_manifest()["settings"]
    assert (settings["seed"], settings["update"]["learning_rate"]) == (7, 2e-3)
    assert run.read_choice()["steps"][0]["criterion"] == "resolved"
    tokenizer = ChatTokenizer(models.make_action_model(0))
    calls = run.read_calls(0)
    assert {call["model"] for call in calls} == {"student", "teacher", "partner"}
    for call in calls:
        prompt = tokenizer.decode(call["prompt_ids"])
        assert ("AGENT_POLICY: give 10% off, {{ never }} more." in prompt) == (call["model"] != "partner")
        assert ("CUSTOMER_PERSONA" in prompt) == (call["model"] == "partner")


def test_run_dir_alone_resumes_from_another_directory_after_the_prompt_file_changed(project, tmp_path, monkeypatch):
    run_path = shutil.copytree(project / "run 1%", tmp_path / "run")
    (project / DIRECTORY_NAME / "agent.txt").write_text("Edited.")
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--run_dir=run"]) == 0
    assert len(RunDirectory(run_path).metrics()) == 1  # The stored --max_updates still applies.
    assert main(["train", "--run_dir=run", "--max_updates=2"]) == 0
    assert snapshot_run(run_path) == snapshot_run(project / "run 2%")


def test_changed_flag_is_refused_on_resume(project, tmp_path, capsys):
    run_path = shutil.copytree(project / "run 1%", tmp_path / "run")
    (tmp_path / "other.txt").write_text("Another policy.")
    assert main(["train", f"--run_dir={run_path}", "--seed=8", f"--system_prompt={tmp_path / 'other.txt'}"]) == 2
    message = capsys.readouterr().err
    assert "seed: was 7, is now 8" in message
    assert "templates.system_prompt" in message


def test_evaluation_inherits_partner_and_columns(models, project):
    run_path = str(project / "run 1%")
    config = read_eval_config([], [], run_path)
    assert (config.partner, config.columns) == (str(models.make_action_model(0)), {"scenario": "Situation"})
    assert read_eval_config([], ["EvalConfig.partner = 'self'"], run_path).partner == "self"


@pytest.mark.parametrize("statement", ["import stored_code", "Development.rubric = 'stored_code.py:rate'"])
def test_run_dir_alone_runs_no_code_that_the_run_names(project, tmp_path, monkeypatch, capsys, statement):
    run_path = shutil.copytree(project / "run 1%", tmp_path / "run")
    shutil.rmtree(run_path / "development")
    (tmp_path / "stored_code.py").write_text("open('executed', 'w').close()")
    with (run_path / "config.gin").open("a") as file:
        file.write(f"\n{statement}\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["train", "--run_dir=run"]) == 2
    assert "names Python code" in capsys.readouterr().err
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "holds no run to resume"), (["--student=s", "--teacher=t", "--rubric=r.yaml"], "Add --development_panel")],
)
def test_incomplete_command_is_refused(tmp_path, capsys, arguments, message):
    assert main(["train", f"--run_dir={tmp_path / 'run'}", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("seed", range(10))
def test_flag_values_survive_config_gin(seed):
    generator = random.Random(seed)
    pieces = [" ", "'", '"', "%", "%SEED", "@", "#", "\\", "=", "é", "import x", "a" * 30]
    values = ["".join(generator.choices(pieces, k=generator.randint(1, 20))) for _ in range(3)]
    flags = {
        "TrainConfig.scenarios": values[0],
        "Templates.system_prompt": values[1],
        "TrainConfig.columns": {"scenario": values[2]},
    }
    config, text = read_train_config(["quickstart.gin"], [], flags)
    assert [config.scenarios, config.templates.system_prompt, config.columns["scenario"]] == values
    assert read_train_config([], [text], {})[0] == config


def test_credential_in_a_url_is_not_stored():
    url = "http://127.0.0.1:1/0123456789abcdefSECRET/v1"
    config, text = read_train_config(["models/smollm2.gin"], [], {"TrainConfig.teacher": f"large@{url}"})
    assert config.teacher.base_url == url
    assert "SECRET" not in text
    with pytest.raises(UserError, match="in full"):
        read_train_config([], [text], {})
    assert read_train_config([], [text], {"TrainConfig.teacher": f"large@{url}"})[0] == config


def test_preset_is_stored_with_its_settings():
    config, text = read_train_config(["quickstart.gin"], [], {"TrainConfig.partner": "deepseek"})
    assert config.partner.api_key_env == "DEEPSEEK_API_KEY"
    assert read_train_config([], [text], {})[0] == config


def test_python_api_takes_a_list_of_rows(models, tmp_path, capsys):
    config = models.make_train_config(
        scenarios=ROWS, columns={"scenario": "Situation"}, stopping=Stopping(max_batches=1)
    )
    run = train(config, tmp_path).folder
    assert run.read_manifest()["names"]["scenarios"] == "<7 rows>"
    assert run.read_dialogues(0)[0]["turns"][0]["action"]["argument"] == "Hello?"
    assert main(["train", f"--run_dir={tmp_path}"]) == 2
    assert "config.gin is missing" in capsys.readouterr().err
