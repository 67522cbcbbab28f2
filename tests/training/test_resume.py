"""A run of version 0.2.0 resumes with the loss, schedule, goal text, groups and prompts that it started with."""

import json

import pytest

from tact_jax.cli.gin_config import BUILTIN_GIN_DIRECTORY, read_train_config
from tact_jax.cli.main import main
from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.environment import Dialogue
from tact_jax.errors import UserError
from tact_jax.runs.directory import RunDirectory
from tact_jax.training.config import TrainConfig
from tact_jax.training.loop import train
from tact_jax.training.resume import restore_run_settings
from tests.fixtures import extract_format_version_1


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return extract_format_version_1(tmp_path)


def read_config(bindings):
    return read_train_config(["run.gin"], ["Development.panel = None", *bindings], {"Stopping.max_updates": 3})[0]


def test_resumed_batch_equals_that_of_version_0_2_under_the_new_bindings_of_the_gin_files(root):
    names_by_file = {
        "paper.gin": ("cycle_scenarios", "max_context", "group_tokens", "score_raw_goal", "action_types"),
        "quickstart.gin": ("Method.loss", "UpdateConfig.epochs"),
    }
    bindings = [
        line
        for file, names in names_by_file.items()
        for line in (BUILTIN_GIN_DIRECTORY / file).read_text().splitlines()
        if any(name in line for name in names)
    ]
    assert len(bindings) == 7
    actual = train(read_config(bindings), "run").folder.metrics()[-1]
    expected = json.loads((root / "resumed_metrics.jsonl").read_text().splitlines()[-1])
    assert expected["admitted"]
    assert actual["funnel"] == expected["funnel"]
    for name in ("loss", "grad_norm"):
        assert actual[name] == pytest.approx(expected[name], rel=1e-3)
    assert train(read_config(bindings), "run").totals.updates == 3  # The rewritten manifest resumes too.


@pytest.mark.parametrize(
    "binding",
    [
        "Templates.goal_system = 'act_system'",
        "TrainConfig.cycle_scenarios = True",
        "TrainConfig.loss_temperature = 0.7",
        "UpdateConfig.epochs = 2",
        "UpdateConfig.group_tokens = 40960",
    ],
)
def test_changed_setting_is_refused(binding):
    with pytest.raises(UserError, match=binding.split()[0].partition(".")[2] + ": was"):
        train(read_config([binding]), "run")


def test_run_dir_alone_restores_the_settings(capsys):
    assert main(["train", "--run_dir=run"]) == 0
    assert "Finished: 2 updates" in capsys.readouterr().out


def test_stored_run_renders_an_unescaped_history():
    manifest = RunDirectory("run").read_manifest()
    for config in (TrainConfig.from_manifest(manifest), restore_run_settings(read_config([]), manifest)):
        dialogue = Dialogue(config.data_source.load_items(config)[0]).with_action(Action("speak", 'One"\nTwo'))
        assert 'said: "One"\nTwo"' in config.build_prompts().build_action_prompt(dialogue).messages[-1]["content"]
