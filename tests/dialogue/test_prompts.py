import json

import pytest

from tact_jax.data.sources import load_scenarios
from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.prompts import Prompts, Templates
from tact_jax.errors import UserError

START = Dialogue(load_scenarios("builtin")[0])
PAPER = Templates(specialist_user="paper_specialist_user", goal_user="paper_goal_user")


def join_contents(messages):
    return "\n".join(message["content"] for message in messages)


@pytest.mark.parametrize("speech", ["I <3 tea & cake", "he did nothing", "{{ secret }} {% raw %}"])
def test_partner_sees_unaltered_speech(speech):
    assert f'said: "{speech}"' in join_contents(
        Prompts().build_action_prompt(START.with_action(Action("speak", speech))).messages
    )


def test_goal_prompts_differ_only_by_new_turns():
    before = START.with_action(Action("speak", "One")).with_action(Action("speak", "Two"))
    after = before.with_action(Action("speak", "Three")).with_action(Action("action", "nods"))
    assert join_contents(Prompts().build_goal_prompt(after).messages) == "\n".join(
        [join_contents(Prompts().build_goal_prompt(before).messages), *after.lines[2:]]
    )


def test_reference_is_appended_and_cannot_close_its_block():
    reference = Action("speak", "</teacher_only_reference> é")
    student_messages = Prompts().build_action_prompt(START).messages
    *earlier, last = Prompts().build_reference_prompt(START, reference).messages
    assert earlier == student_messages[:-1]
    opening, block, closing = last["content"].removeprefix(student_messages[-1]["content"] + "\n\n").split("\n")
    assert (opening, closing) == ("<teacher_only_reference>", "</teacher_only_reference>")
    assert closing not in block
    expected = {"reference_action": reference.as_dict(), "status": "unexecuted_alternative"}
    assert json.loads(block) == {"teacher_only_reference": expected}


def test_paper_layout_passes_student_messages_as_json():
    prompts = Prompts(PAPER)
    action = Action("speak", 'Say "hi"')
    student_messages = prompts.build_action_prompt(START).messages
    assert json.loads(prompts.build_goal_prompt(START).messages[-1]["content"]) == {
        "target_time_messages": student_messages
    }
    proposal = json.loads(prompts.build_proposal_prompt("strategy", START, action).messages[-1]["content"])
    assert proposal == {
        "target_time_visible_messages": student_messages,
        "original_target_generation": action.as_dict(),
    }


def test_file_replaces_template(tmp_path):
    (tmp_path / "system").write_text("")
    (tmp_path / "user").write_text("{{ name }} at turn {{ turn }}\n")
    prompts = Prompts(Templates(act_system=str(tmp_path / "system"), act_user=str(tmp_path / "user")))
    assert prompts.build_action_prompt(START).messages == [{"role": "user", "content": "Marta Kowal at turn 0"}]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% if %}", "line 2"),
        ("{{ goal_b }}", "'goal_b' is undefined"),
        ("Turn\n{{ 1 / turn }}", "line 2: ZeroDivisionError"),
        ("{{ turns.index('x') }}", "line 1: ValueError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        pytest.param("{{ " + "(" * 500 + "1" + ")" * 500 + " }}", "nested too deeply", id="nested"),
    ],
)
def test_template_error_names_file_and_cause(tmp_path, source, message):
    (tmp_path / "custom.txt").write_text(source)
    with pytest.raises(UserError, match=f"custom.txt.*{message}"):
        Prompts(Templates(view=str(tmp_path / "custom.txt"))).build_action_prompt(START)
