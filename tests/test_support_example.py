"""The inputs in examples/support."""

import runpy
from pathlib import Path

from tact_jax.cli.gin_config import read_train_config
from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.environment import Dialogue
from tact_jax.evaluation.rubric_file import load_rubric

DIRECTORY = Path(__file__).parent.parent / "examples/support"


def test_specialists_see_the_correct_answer_but_the_agent_and_the_scorer_do_not(monkeypatch):
    monkeypatch.chdir(DIRECTORY)
    config = read_train_config(["support.gin"], [], {"TrainConfig.scenarios": "cases.csv"})[0]
    scenarios = config.data_source.load_items(config)
    assert len({scenario.opening_message for scenario in scenarios}) == 180

    prompts = config.build_prompts()
    dialogue = Dialogue.start(scenarios[0], config.rules)
    goal = scenarios[0].roles[0].goal
    assert goal not in str(prompts.build_action_prompt(dialogue).messages)
    assert goal not in str(prompts.build_goal_prompt(dialogue).messages)
    assert goal in str(prompts.build_proposal_prompt("strategy", dialogue, dialogue.actions[0]).messages)

    # The opening message repeats a turn, and the goal does not.
    for text, is_repeat in ((scenarios[0].opening_message, True), (goal, False)):
        messages = prompts.build_proposal_prompt("expression", dialogue, Action("speak", text)).messages
        assert ("anything else?" in str(messages)) == is_repeat


def test_key_fact_matches_each_cases_own_answer_and_only_in_the_agents_message(monkeypatch):
    monkeypatch.chdir(DIRECTORY)
    config = read_train_config(["support.gin"], [], {"TrainConfig.scenarios": "cases.csv"})[0]
    scenarios = config.data_source.load_items(config)
    answers = {scenario.metadata["topic"]: Action("speak", scenario.roles[0].goal) for scenario in scenarios}
    rate_dialogue = runpy.run_path("key_facts.py")["rate_dialogue"]
    for scenario in scenarios:
        dialogue = Dialogue.start(scenario, config.rules)
        expected_topic = scenario.metadata["topic"]
        for topic, answer in answers.items():
            chat = dialogue.with_action(answer).with_action(answers[expected_topic])
            assert rate_dialogue(chat) == {"stated_key_fact": topic == expected_topic}


def test_concise_baseline_has_the_same_policies_and_the_rubric_loads():
    assert (DIRECTORY / "concise_agent.txt").read_text().startswith((DIRECTORY / "agent.txt").read_text())
    assert load_rubric(str(DIRECTORY / "rubric.yaml")).primary.name == "resolved"
