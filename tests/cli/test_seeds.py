"""Several seeds of one method, from training to the pooled report."""

import pandas as pd
import pytest

from tact_jax.cli.main import main
from tact_jax.evaluation.store import Evaluation
from tests.support.runs import get_trained_run
from tests.support.training import snapshot_run


@pytest.fixture(scope="module")
def parent(models, tmp_path_factory):
    path = tmp_path_factory.mktemp("seeds") / "brief"
    assert main(["train", f"--gin_file={models.write_gin_file()}", f"--run_dir={path}", "--seeds=1"]) == 0
    assert main(["train", f"--run_dir={path}", "--seeds=1,0"]) == 0  # Seed 0 takes the stored settings of seed 1.
    return path


def test_each_seed_equals_a_single_run(models, parent):
    assert snapshot_run(parent / "seed_0") == snapshot_run(get_trained_run(models, 1).path)
    assert snapshot_run(parent / "seed_1")[1] != snapshot_run(parent / "seed_0")[1]


def test_report_pools_the_seeds_as_one_method(models, parent, capsys):
    for options in ([], ["--step=0"]):
        assert main(["evaluate", str(parent), f"--gin_file={models.write_gin_file()}", *options]) == 0
    assert main(["report", str(parent)]) == 0
    assert "brief is the mean of seeds 0, 1" in " ".join(capsys.readouterr().out.split())
    turns = pd.DataFrame(
        turn | {"agent": evaluation.manifest["name"], "case": case}
        for evaluation in Evaluation.find_all(parent)
        for case, line in evaluation.read_dialogues().items()
        for turn in line["turns"]
    )
    tokens = turns[turns.seat == "A"].groupby(["agent", "case"]).cost.sum().groupby("agent").mean()
    figures = pd.read_csv(parent / "report/results.csv").query("metric == 'tokens'").set_index("agent")
    assert list(figures.index) == ["initial", "brief"]
    assert figures.value["brief"] == pytest.approx(tokens[["brief/seed_0@1", "brief/seed_1@1"]].mean())


@pytest.mark.parametrize("command", ["export {} agent", "audit {}", "compare {} --panel=builtin_test", "chat {}"])
def test_command_for_one_run_names_a_seed(parent, command, capsys):
    assert main(command.format(parent).split()) == 2
    assert f"such as {parent / 'seed_0'}" in capsys.readouterr().err


@pytest.mark.parametrize("seeds", ["1,1", "-1", "a", ""])
def test_invalid_seeds_are_refused(seeds, capsys):
    with pytest.raises(SystemExit):
        main(["train", f"--seeds={seeds}"])
    assert "distinct non-negative integers" in capsys.readouterr().err
