import collections
import shutil

from tact_jax.cli.main import main
from tact_jax.dialogue.environment import ChatRules
from tact_jax.dialogue.prompts import Templates
from tact_jax.evaluation.store import Evaluation
from tact_jax.runs.directory import RunDirectory
from tact_jax.studies.continuations import Study, play_continuations, sample_nodes
from tact_jax.studies.diagnosis import build_diagnosis_tables
from tact_jax.training.loop import train
from tact_jax.training.schedule import Stopping
from tests.support import servers, tiny
from tests.support.runs import get_trained_run


def make_node(index, gains, costs=(20, 10, 40), statuses=("scored", "selected", "eligible")):
    branches = {
        name: {
            "action": {"action_type": "speak", "argument": name},
            "gain": gain,
            "gain_over_original": gain - gains[0],
            "cost": cost,
            "status": status,
        }
        for name, gain, cost, status in zip(("original", "expression", "strategy"), gains, costs, statuses, strict=True)
    }
    return {"dialogue": index, "turn": 0, "third": 0, "cluster": "cluster", "branches": branches}


def test_nodes_are_sampled_evenly_from_thirds_and_largest_gaps():
    nodes = [make_node(index, gains=(0, 0, index % 100)) for index in range(300)]
    uniform_nodes = sample_nodes(nodes, Study(nodes=30, gap_nodes=0))
    gap_nodes = [node for node in sample_nodes(nodes, Study(nodes=30, gap_nodes=9)) if node not in uniform_nodes]
    assert collections.Counter(node["dialogue"] // 100 for node in uniform_nodes) == {0: 10, 1: 10, 2: 10}
    assert collections.Counter(node["dialogue"] // 100 for node in gap_nodes) == {0: 3, 1: 3, 2: 3}
    assert all(node["dialogue"] % 100 >= 75 for node in gap_nodes)
    assert all(node["third"] == node["dialogue"] // 100 for node in gap_nodes)


def test_tables_match_hand_calculation():
    nodes = [
        make_node(0, gains=(0.2, 0.1, 0.3)),
        make_node(1, gains=(0.0, 0.3, 0.4), costs=(5, 4, 2), statuses=("scored", "selected", "not_better")),
    ]
    goals = {(0, "original"): (4, 6), (0, "expression"): (3, 5), (0, "strategy"): (7, 7)}
    goals |= {(1, "original"): (1, 1), (1, "expression"): (6, 6), (1, "strategy"): (9,)}  # The last lacks a rating.
    scores = {
        f"{index}/0/{name}/{repeat_index}": {"goal": goal}
        for (index, name), branch_goals in goals.items()
        for repeat_index, goal in enumerate(branch_goals)
    }
    dialogues = {
        case: {"turns": [{"seat": seat, "cost": 7} for seat in ("AB" if "strategy" in case else "ABAB")]}
        for case in scores
    }
    gain_table, selector_table, correlation_table = build_diagnosis_tables(nodes, 2, dialogues, scores)
    # The pairs' (G, Goal) are (-0.1, -1), (0.1, +2) and (0.3, +5).
    assert [row[1:] for row in gain_table.rows] == [["3", "+2.00"], ["2", "+3.50"], ["1", "+5.00"]]
    assert selector_table.rows == [
        ["Shortest legal action", "1", "-1.00", "-10.00", "+0.00"],
        ["IG-only", "1", "+2.00", "+13.00", "-2.00"],
        ["Random among the eligible", "1", "+0.50", "+1.50", "-1.00"],
        ["TACT", "1", "-1.00", "-10.00", "+0.00"],
    ]
    assert [row[1:] for row in correlation_table.rows] == [["3", "+1.00"], ["3", "+1.00"], ["1", "-"]]


def test_command_continues_each_action_twice_and_resumes(models, tmp_path, api, capsys):
    gin_flag = f"--gin_file={models.write_gin_file()}"
    api.answer = lambda request: servers.make_rating(len(str(request)) % 11)
    shutil.copytree(get_trained_run(models, 2).path, tmp_path, dirs_exist_ok=True)
    for _ in range(2):
        assert main(["diagnose", str(tmp_path), gin_flag, "--nodes=3", "--gap_nodes=0", f"--judge=mock@{api.url}"]) == 0

    dialogues = Evaluation(tmp_path / "diagnosis").read_dialogues()
    assert len(dialogues) == len(api.requests) == 3 * 3 * 2
    assert "Table 22" in capsys.readouterr().out
    run = RunDirectory(tmp_path)
    nodes = {(node["dialogue"], node["turn"]): node for batch_index in (0, 1) for node in run.read_nodes(batch_index)}
    for case, dialogue in dialogues.items():
        index, turn, branch, _ = case.split("/")
        assert dialogue["turns"][int(turn)]["action"] == nodes[int(index), int(turn)]["branches"][branch]["action"]
        assert len(dialogue["turns"]) == 4


def test_chat_run_is_continued_against_its_frozen_partner(models, tmp_path, api):
    api.answer = lambda request: "It still does not work."
    config = models.make_train_config(
        rules=ChatRules(max_turns=5),
        templates=Templates.for_chat(system_prompt="Never offer a discount.\n"),
        partner=api.make_endpoint(),
        stopping=Stopping(max_updates=1),
    )
    run = train(config, tmp_path).folder
    api.answer = lambda request: "Thanks. [END]"
    evaluation, _ = play_continuations(run, Study(nodes=1, gap_nodes=0, continuations=1), hardware=tiny.HARDWARE)

    last_actions = [dialogue["turns"][-1]["action"] for dialogue in evaluation.read_dialogues().values()]
    assert last_actions == [{"action_type": "leave", "argument": "Thanks."}] * len(evaluation.cases)
    assert "discount" not in str(api.requests)
