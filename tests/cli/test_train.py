import os
import signal
import subprocess
import sys
import time

import pytest

from tact_jax.cli.gin_config import BUILTIN_GIN_DIRECTORY, read_train_config
from tact_jax.cli.main import main
from tact_jax.training.config import TrainConfig
from tests.support.training import snapshot_run

MODEL_FLAGS = {"TrainConfig.student": "s", "TrainConfig.teacher": "t"}


def make_arguments(models, run_dir, *extra_arguments):
    return [f"--gin_file={models.write_gin_file()}", f"--run_dir={run_dir}", *extra_arguments]


def test_gin_defaults_equal_dataclass_defaults():
    assert read_train_config([], [], MODEL_FLAGS)[0] == TrainConfig(student="s", teacher="t")


@pytest.mark.parametrize(
    "file", sorted(str(path.relative_to(BUILTIN_GIN_DIRECTORY)) for path in BUILTIN_GIN_DIRECTORY.rglob("*.gin"))
)
def test_macros_override_every_builtin_file_and_round_trip(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    macros = "SEED=1 DIALOGUES_PER_BATCH=2 MAX_TURNS=3 MAX_BATCHES=4 TEMPERATURE=5 LEARNING_RATE=6 CONSTRAIN_JSON=True"
    config, text = read_train_config([file, f"gin/{file}"], macros.split(), MODEL_FLAGS)
    assert (config.seed, config.dialogues_per_batch) == (1, 2)
    assert (config.rules.max_turns, config.stopping.max_batches) == (3, 4)
    assert (config.sampling.temperature, config.update.learning_rate, config.constrain_json) == (5, 6, True)
    (tmp_path / "saved.gin").write_text(text)
    assert read_train_config(["saved.gin"], [], {})[0] == config


def test_module_entry_point_runs_the_train_command():
    output = subprocess.check_output([sys.executable, "-m", "tact_jax.train", "--help"], text=True)
    assert "tact train" in output


def test_flags_override_bindings():
    assert read_train_config(["paper.gin"], ["TrainConfig.student='other'"], MODEL_FLAGS)[0].student == "s"


def test_run_without_admitted_nodes_fails_with_advice(models, tmp_path, capsys):
    untrained = [f"--{role}={models.make_random_model('qwen3_5')}" for role in ("student", "teacher")]
    assert main(["train", *make_arguments(models, tmp_path / "run", *untrained)]) == 1
    output = capsys.readouterr().out
    assert "Failed: no node was admitted" in output
    assert "CONSTRAIN_JSON=True" in output
    assert "Finished" not in output


@pytest.mark.real_data
@pytest.mark.slow
def test_command_trains_on_the_sotopia_pool(models, data, tmp_path, capsys):
    pool = f"--scenarios={data / 'sotopia_generated/redis_json_data.json'}"
    assert main(["train", *make_arguments(models, tmp_path / "run", pool, "--max_updates=1")]) == 0
    assert "Finished: 1 update" in capsys.readouterr().out


@pytest.mark.slow
def test_killed_run_resumes_to_the_same_weights_and_records(models, tmp_path, capsys):
    def start_process(name, hash_seed):
        command = [sys.executable, "-m", "tact_jax.train", *make_arguments(models, tmp_path / name, "--max_updates=3")]
        environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    assert main(["train", *make_arguments(models, tmp_path / "uninterrupted", "--max_updates=3")]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("Finished: 3 updates", "scorable", "original (", "Example"))
    for trigger_pattern, signal_number, expected_status in (
        ("checkpoints/00001/*", signal.SIGKILL, -9),
        ("batches/00001/*", signal.SIGTERM, 75),
    ):
        with start_process("killed", signal_number.value) as process:
            while not any((tmp_path / "killed").glob(trigger_pattern)):
                assert process.poll() is None
                time.sleep(0.001)
            process.send_signal(signal_number)
        assert process.returncode == expected_status
    assert (tmp_path / "killed/batches/00001/metrics.json").exists()  # SIGTERM let the commit finish.
    assert main(["train", *make_arguments(models, tmp_path / "killed", "--max_updates=3")]) == 0
    assert snapshot_run(tmp_path / "killed") == snapshot_run(tmp_path / "uninterrupted")
