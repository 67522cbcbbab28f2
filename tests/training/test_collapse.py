"""The early stop on leaving, repeating or invalid actions."""

import json

import numpy as np
import pytest

from tact_jax.cli.main import main
from tact_jax.runs.directory import RunDirectory
from tact_jax.training.collapse import find_collapse


def simulate_history(rng, rates, dialogue_count=8, action_count=3):
    """Each dialogue draws its own repeat probability around the batch's rate, so its actions are correlated."""
    history = []
    for batch_index, rate in enumerate(rates):
        repeat_counts = rng.binomial(action_count, rng.beta(2 * rate, 2 * (1 - rate), dialogue_count)).tolist()
        zeros = [0] * dialogue_count
        counts = {"total": [action_count] * dialogue_count, "leave": zeros, "repeat": repeat_counts, "invalid": zeros}
        history.append({"batch": batch_index, "updates": batch_index + 1, "action_counts": counts})
    return history


def find_first_collapse(history):
    return next(filter(None, (find_collapse(history[:end], 0.15) for end in range(len(history) + 1))), None)


@pytest.mark.parametrize("rate", [0.03, 0.25, 0.6])
def test_constant_rate_seldom_stops_a_run(rate):
    rng = np.random.default_rng(0)
    stop_count = sum(bool(find_first_collapse(simulate_history(rng, [rate] * 50))) for _ in range(100))
    assert stop_count <= 3


def test_doubled_rate_stops_a_run_near_its_start():
    rng = np.random.default_rng(0)
    collapses = [find_first_collapse(simulate_history(rng, [0.25] * 20 + [0.5] * 20)) for _ in range(50)]
    steps = [collapse["last_good_step"] for collapse in collapses if collapse]
    assert len(steps) >= 45
    assert 18 <= np.median(steps) <= 20


def test_falling_rate_and_batches_without_counts_do_not_stop_a_run():
    history = simulate_history(np.random.default_rng(0), [0.9] * 10 + [0.1] * 10)
    del history[0]["action_counts"]
    assert find_first_collapse(history) is None


def test_teacher_that_rewards_repetition_stops_the_run_before_the_default_export(models, tmp_path, capsys):
    run = RunDirectory(tmp_path / "run")
    student, teacher = (models.make_action_model(0, repetition=value) for value in (0, 1))
    bindings = [
        "Method.specialists = ()",
        "Stopping.passes = None",
        "MAX_TURNS = 6",
        "DIALOGUES_PER_BATCH = 8",
        "LEARNING_RATE = 2e-3",
    ]
    bindings += ["Templates.act_system = 'Talk.\\n'", "Templates.act_user = '{{ history }}\\n'"]
    command = ["train", f"--gin_file={models.write_gin_file()}", f"--run_dir={run.path}", "--max_updates=16"]
    command += [f"--student={student}", f"--teacher={teacher}", *(f"--gin_bindings={line}" for line in bindings)]
    assert main(command) == 0
    assert "Stopped early: the repeat rate rose" in capsys.readouterr().out

    history = run.metrics()
    rates = [metrics["repeat_rate"] for metrics in history]
    assert len(history) < 16
    assert main(["export", str(run.path), str(tmp_path / "agent")]) == 0
    step = json.loads((tmp_path / "agent/tact_agent.json").read_text())["step"]
    assert 0 < step < len(history) - 1
    assert rates[step] < rates[-1] - 0.15  # Batch N is played by step N.

    assert main(command) == 0
    assert len(run.metrics()) == len(history)
    assert (
        main([*command, "--gin_bindings=Stopping.max_rate_increase = None", f"--max_updates={len(history) + 1}"]) == 0
    )
    assert run.resolve_step(None) == len(history) + 1
