import functools
import json
import re

import pytest

from tact_jax.data.records import read_records
from tact_jax.data.sources import load_scenarios
from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.environment import Dialogue, Rules
from tact_jax.dialogue.prompts import Prompts


@pytest.mark.parametrize(
    ("types", "reasons"),
    [
        (["none"], []),
        (["speak", "speak", "none"], []),
        (["speak", "none"], ["stale"]),
        (["speak", "leave"], ["leave"]),
        (["speak", "speak", "speak", "leave"], ["max_turns", "leave"]),
    ],
)
def test_end_reasons(types, reasons):
    assert Dialogue(load_scenarios("builtin")[0], Rules(max_turns=4), tuple(map(Action, types))).end_reasons == reasons


@functools.cache
def load_source(directory):
    profiles = [record.fields for file in directory.glob("*.json*") for record in read_records(file)]
    by_id = {
        fields.get("agent_id") or fields.get("pk") or fields.get("env_id"): fields
        for fields in profiles
        if "agent_ids" not in fields
    }
    return {scenario.id: scenario for scenario in load_scenarios(str(directory))}, by_id


@pytest.fixture(params=range(12))
def trace(request, data):
    trace = json.loads((data / "sotopia_traces.jsonl").read_text().splitlines()[request.param])
    scenarios, profiles = load_source(data / trace["source"])
    rules = Rules(max_turns=trace["max_turn_number"], max_stale_turns=trace["max_stale_turn"])
    return trace, Dialogue(scenarios[trace["combo_id"]], rules), profiles


@pytest.mark.real_data
def test_turn_order_lines_and_endings_agree_with_sotopia(trace):
    trace, dialogue, _ = trace
    assert [role.name for role in dialogue.scenario.roles] == trace["names"]
    for turn in trace["turns"]:
        assert dialogue.turn == turn["turn"]
        assert dialogue.active_seat == turn["active"]
        assert list(dialogue.rules.action_types) == turn["available_actions"][turn["active"]]
        dialogue = dialogue.with_action(Action(**turn["action"]))
        # SOTOPIA damages `<` and `&` for the agents and hides "did nothing" from the judge: use the longer line.
        expected = max(turn["observation"], turn["judge_line"], key=len)
        assert dialogue.raw_lines[-1] == expected
        assert dialogue.lines[-1] == expected or "\n" in expected
        assert bool(dialogue.end_reasons) == turn["terminated"]
    assert dialogue.turn == trace["end_turn"]
    assert dialogue.end_reasons == trace["end_reasons"]


@pytest.mark.real_data
@pytest.mark.parametrize("seat", [0, 1])
def test_visibility_matches_sotopia(trace, seat):
    trace, dialogue, profiles = trace
    dialogue = dialogue.with_action(Action("speak", "Hi")) if seat else dialogue
    prompt_text = " ".join(Prompts().build_action_prompt(dialogue).messages[-1]["content"].lower().split())
    visible = trace["visible"][f"agent_{seat}"]
    environment = profiles[trace["env_id"]]

    def is_visible(text):
        return " ".join(text.lower().split()) in prompt_text

    for described_seat, fields in enumerate(visible["profile_fields"]):
        profile = profiles[trace["agent_ids"][described_seat]]
        for field in ("public_info", "personality_and_values", "secret"):
            assert is_visible(profile[field]) == (field in fields), field
        assert all(is_visible(str(profile[field])) for field in {"age", "occupation", "gender_pronoun"} & set(fields))
        goal = re.sub("<[^>]*>", "", environment["agent_goals"][described_seat])
        assert is_visible(goal) == bool(visible["goal_parts"][described_seat])
        assert " ".join(goal.split()) == " ".join(dialogue.scenario.judge_goals[described_seat].split())
    assert bool(re.search(r"</?\w+", prompt_text)) == visible["markup_tags_shown"]
    hidden = re.search(r'<p viewer="environment">(.*?)</p>', environment["scenario"], re.DOTALL)
    assert (hidden and is_visible(hidden[1])) == visible["scenario_judge_only_part"]
    assert not hidden or hidden[1].strip() in dialogue.scenario.judge_situation
