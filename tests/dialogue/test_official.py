import json
from pathlib import Path

import pytest

from benchmarks import compute_bound
from tact_jax.cli.gin_config import read_train_config
from tact_jax.data.sources import load_scenarios
from tact_jax.dialogue import official
from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.environment import Dialogue, Rules
from tact_jax.dialogue.prompts import AGENT_TEMPLATES, Prompts, Templates
from tact_jax.engine.settings import EngineConfig
from tact_jax.evaluation.config import EvalConfig, JudgeConfig
from tact_jax.evaluation.evaluate import evaluate
from tact_jax.evaluation.judge import judge
from tests.support import servers
from tests.support.training import run_first_batch

pytestmark = pytest.mark.sotopia
SCRIPT = [
    Action("speak", 'Hello, "friend". She said: "a {{ b }} \\ é."'),
    Action("non-verbal communication", "nods"),
    Action("none"),
    Action("action", "sits"),
    Action("leave", "Bye."),
]


@pytest.mark.real_data
@pytest.mark.slow
def test_prompts_equal_those_of_sotopia_on_all_450_cases(data, tmp_path, api):
    script = Path(__file__).with_name("sotopia_prompts.py")
    output = official.run_with_package(script, str(data / "sotopia"), json.dumps([turn.as_dict() for turn in SCRIPT]))
    expected_by_case = json.loads(output)

    def get_scripted_action(request):
        prompt = request["messages"][-1]["content"]
        return next(action.as_json() for turn, action in enumerate(SCRIPT) if f"at Turn #{turn}." in prompt)

    api.answer = get_scripted_action
    templates = Templates(act_system="paper_act_system", act_user="sotopia_act")
    endpoint = api.make_endpoint(concurrency=4)
    config = EvalConfig(agent=endpoint, partner="self", panel=str(data / "sotopia"), templates=templates)
    evaluation = evaluate(config, tmp_path / "out")
    api.answer = lambda request: servers.make_rating(5)
    (key,) = judge([evaluation], [JudgeConfig(model=endpoint)])

    assert len(expected_by_case) == 450
    assert len(api.requests) == 450 * 6
    actual_prompts = sorted(request["messages"][-1]["content"] for request in api.requests)
    expected_prompts = sorted(message["content"] for requests in expected_by_case.values() for (message,) in requests)
    for actual, expected in zip(actual_prompts, expected_prompts, strict=True):
        assert actual == expected
    assert evaluation.manifest["identity"]["prompts"]["name"] == "sotopia-0.1.5"
    assert evaluation.read_judges()[key]["identity"]["prompts"]["name"] == "sotopia-0.1.5"


def test_partner_sees_unaltered_speech_and_no_private_goal():
    prompts = Prompts(Templates(act_user="sotopia_act"))
    dialogue = Dialogue(load_scenarios("builtin")[0]).with_action(Action("speak", "I <3 tea & cake {action_list}"))
    text = prompts.build_action_prompt(dialogue).messages[-1]["content"]
    assert "I <3 tea & cake {action_list}" in text
    assert dialogue.scenario.roles[0].goal not in text


def test_edited_template_is_not_official():
    edited = Prompts(Templates(act_user=official.get_template("sotopia_act") + "Be rude."))
    assert edited.templates.get_identity(*AGENT_TEMPLATES)["name"].startswith("custom-")


@pytest.mark.slow
def test_paper_prompts_reuse_prefixes(models):
    templates = read_train_config(["paper.gin"], [], {})[0].templates
    engine = {"engine": EngineConfig(cache_gib=0.06, max_rows=16)}
    records = run_first_batch(models.make_train_config(rules=Rules(max_turns=8), templates=templates, **engine), 2)[-1]
    distinct_count = sum(
        len(compute_bound.build_prefix_tree(calls).tokens)
        for calls in compute_bound.split_calls_by_pass(records.calls)[:2]
    )
    computed_count = sum(
        stage["tokens_computed"] for name, stage in records.metrics["stages"].items() if name != "update"
    )
    assert records.metrics["turns"] == 16
    assert distinct_count <= computed_count <= 1.3 * distinct_count
