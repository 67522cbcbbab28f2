import pytest

from tact_jax.cli.main import main
from tact_jax.data.sources import load_scenarios
from tact_jax.dialogue.actions import Action
from tact_jax.errors import UserError
from tact_jax.evaluation.agent import Agent


def test_program_plays_seat_b(models):
    agent = Agent(models.make_eval_config())
    dialogue = agent.act(agent.start({"scenario": "Rent.", "goal_a": "Lower it.", "goal_b": "Keep it."}))
    with pytest.raises(UserError, match="turn of Person B"):
        agent.act(dialogue)
    dialogue = agent.hear(agent.act(agent.hear(dialogue, "No.")), Action("leave"))
    assert [action.action_type for action in dialogue.actions] == ["speak"] * 3 + ["leave"]


def test_chat_command_plays_seat_b_and_hides_the_agent_goal(models, monkeypatch, capsys):
    inputs = iter(["/shout", "", "Hello \x1b[2J", "/leave"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(inputs))
    assert main(["chat", str(models.make_action_model(0)), f"--gin_file={models.write_gin_file()}"]) == 0
    output = capsys.readouterr().out
    roles = load_scenarios("builtin_heldout")[0].roles
    assert output.count(f"{roles[0].name} said") == 2
    assert "has ended: leave" in output
    assert roles[1].goal in output
    assert roles[0].goal not in output
