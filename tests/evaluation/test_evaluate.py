import dataclasses
import json
import statistics

import pytest

from tact_jax.cli.main import main
from tact_jax.dialogue.environment import Rules
from tact_jax.errors import UserError
from tact_jax.evaluation.config import JudgeConfig
from tact_jax.evaluation.evaluate import evaluate
from tact_jax.evaluation.judge import judge
from tact_jax.evaluation.store import Evaluation
from tact_jax.inference.local_model import LocalModel
from tact_jax.language_model import ContextLengthError
from tact_jax.report.report import report
from tests.support import samples, servers, tiny
from tests.support.servers import make_remote_config


def test_malformed_actions_are_recovered_and_their_tokens_counted(api, tmp_path):
    answers = [
        f"```{servers.make_speech('One')}```",
        servers.make_speech("Two"),
        "I refuse.",
        servers.make_speech("Four"),
    ]
    answers += [(servers.make_speech("Cut"), "length"), servers.make_speech("Six")]
    api.answer = lambda request: answers[len(api.requests) - 1]
    (dialogue,) = evaluate(make_remote_config(api, rules=Rules(max_turns=6)), tmp_path).read_dialogues().values()
    recoveries = [(turn["action"]["action_type"], turn["recovery"]) for turn in dialogue["turns"][::2]]
    assert recoveries == [("speak", "repaired"), ("none", "replaced"), ("none", "replaced")]
    assert 'said: "One"' in api.requests[1]["messages"][-1]["content"]
    result = report([tmp_path])
    assert result.comparisons[0].rows[0].means["tokens"].value == len(answers[0] + answers[2] + answers[4][0])
    assert result.tables[-1].rows[0][3:5] == ["1/0", "2/0"]


def test_outage_stores_no_action_and_its_case_is_retried(api, tmp_path):
    api.answer = lambda request: (
        (503, {"message": "Down."}) if request["model"] == "partner" else servers.make_speech("Hi.")
    )
    evaluation = evaluate(make_remote_config(api), tmp_path)
    assert not evaluation.read_dialogues()
    assert len(api.requests) == 1 + 5
    api.answer = lambda request: servers.make_speech("Hi.")
    with evaluation.log.path.open("ab") as file:
        file.write(b'{"case": "cut by a ki')
    for _ in range(2):
        assert len(evaluate(make_remote_config(api), tmp_path).read_dialogues()) == 1
        assert len(api.requests) == 6 + 4
    with pytest.raises(UserError, match="seed: was 0, is now 1"):
        evaluate(make_remote_config(api, seed=1), tmp_path)


@pytest.mark.parametrize(("partner", "expected"), [("self", [True] * 4), (None, [True, False] * 2)])
def test_concise_instruction_reaches_partner_only_in_self_play(api, tmp_path, partner, expected):
    evaluate(make_remote_config(api, concise=True, partner=partner or api.make_endpoint()), tmp_path)
    assert ["\n\nReach the same goal" in request["messages"][0]["content"] for request in api.requests] == expected
    assert {request["temperature"] for request in api.requests} == {0.7}


def test_agentsense_uses_plain_messages_and_its_rubric(api, tmp_path):
    (tmp_path / "cases.jsonl").write_bytes(samples.make_agentsense_file(1, 1))
    lines = [("One.\nHidden.", "length"), "Two.", "Three. [LEAVE]"]
    api.answer = lambda request: lines[sum(": " in message["content"] for message in request["messages"][1:])]
    evaluation = evaluate(
        make_remote_config(api, panel=str(tmp_path / "cases.jsonl"), max_cases=None, constrain_json=True),
        tmp_path / "out",
    )
    seats = {"".join(turn["seat"] for turn in line["turns"]) for line in evaluation.read_dialogues().values()}
    assert seats == {"ABA", "BAB"}
    assert len(api.requests) == 15
    system, _, *history = api.requests[-1]["messages"]
    speaker, listener = ("First", "Second") if "You play First" in system["content"] else ("Second", "First")
    assert history == [
        {"role": "assistant", "content": f"{speaker}: One."},
        {"role": "user", "content": f"{listener}: Two."},
    ]
    assert f"Secret of {speaker}" in system["content"]
    assert f"of {listener}" not in system["content"]
    assert (api.requests[-1]["temperature"], api.requests[-1]["max_tokens"]) == (1, 128)
    assert "response_format" not in api.requests[-1]

    api.answer = lambda request: json.dumps(
        {"goal_achievement_score": 1} if "one verdict" in str(request) else {"relation_delta": -0.25}
    )
    (key,) = judge([evaluation], [JudgeConfig(model=api.make_endpoint())])
    assert list(evaluation.read_scores(key).values()) == [{"goal": 1, "relationship": -0.25}] * 5
    judge_request = api.requests[-1]
    assert "Hidden." in str(judge_request)
    assert "[LEAVE]" not in str(judge_request)
    assert (judge_request["temperature"], judge_request["max_tokens"]) == (0.1, 2048)
    assert report([tmp_path / "out"]).tables[0].rows[0][1:3] == ["100.00", "-0.25"]


def test_resumed_evaluation_is_identical_and_local_model_judges_it(models, tmp_path):
    config = models.make_eval_config(partner=str(models.make_action_model(1)), max_cases=4, rules=Rules(max_turns=4))
    evaluation = evaluate(config, tmp_path)
    expected = evaluation.read_dialogues()
    evaluation.log.path.write_bytes(evaluation.log.path.read_bytes().splitlines(keepends=True)[-1])
    assert evaluate(config, tmp_path).read_dialogues() == expected
    assert len(expected) == 4
    assert not any("failure" in turn for line in expected.values() for turn in line["turns"])
    (key,) = judge([evaluation], [JudgeConfig(model=str(models.make_random_model("qwen3_5")))], hardware=tiny.HARDWARE)
    assert len(evaluation.read_scores(key)) == 4
    assert len(evaluation.get_rating_log(key).read_records()) == 4 * 14
    assert "has not been measured as a judge" in report([tmp_path]).tables[0].notes[1]


def test_too_long_case_is_named_and_replayed_with_a_larger_context(models, tmp_path, capsys):
    rows = ["id,scenario,goal_a,goal_b", "short,Rent.,Lower it.,Keep it.", f"lengthy,{'Rent is due. ' * 250},A.,B."]
    (tmp_path / "panel.csv").write_text("\n".join(rows))
    command = [
        "evaluate",
        f"--gin_file={models.write_gin_file()}",
        f"--panel={tmp_path}/panel.csv",
        f"--out={tmp_path}/out",
    ]
    command.append("--gin_bindings=MAX_TURNS=1")
    for _ in range(2):
        assert main([*command, "--gin_bindings=Hardware.max_context=1024"]) == 1
        assert "1 did not fit the context: lengthy." in capsys.readouterr().out
    evaluation = Evaluation(tmp_path / "out")
    assert list(evaluation.read_dialogues()) == ["short"]
    assert len(evaluation.log.read_records()) == 2
    assert main(command) == 0
    assert "Played 2 of 2 cases (1 new, 1 reused)" in capsys.readouterr().out


def test_dialogue_too_long_for_the_teacher_is_missing(models, tmp_path, monkeypatch):
    async def raise_context_error(*arguments):
        raise ContextLengthError

    monkeypatch.setattr(LocalModel, "score", raise_context_error)
    config = models.make_eval_config(teacher=str(models.make_action_model(1)), max_cases=1, rules=Rules(max_turns=1))
    (line,) = evaluate(config, tmp_path).log.read_records()
    assert (line["complete"], line["end_reasons"]) == (False, ["too_long"])


@pytest.mark.slow
@pytest.mark.real_data
def test_all_450_real_cases_complete(models, data, tmp_path):
    hardware = dataclasses.replace(tiny.HARDWARE, engine=dataclasses.replace(tiny.ENGINE, cache_gib=0.06))
    evaluation = evaluate(models.make_eval_config(panel=str(data / "sotopia"), hardware=hardware), tmp_path)
    dialogues = evaluation.read_dialogues().values()
    assert len(dialogues) == 450
    assert statistics.fmean(len(line["turns"]) for line in dialogues) > 10
    assert [comparison.cases for comparison in report([tmp_path]).comparisons] == [450, 70]
