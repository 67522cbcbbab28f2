import pytest

from tact_jax.dialogue.actions import Action, InvalidAction, parse_action


def test_spacing_and_key_order_are_ignored():
    assert parse_action(' { "argument" : "caf\\u00e9",\n"action_type":"speak"}\n') == Action("speak", "café")


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"action_type": "speak"}',
        '{"action_type": "speak", "argument": "a", "argument": "b"}',
        '{"action_type": "speak", "argument": "a", "mood": "b"}',
        '{"action_type": "speak", "argument": null}',
        '{"action_type": "Speak", "argument": "a"}',
        '{"action_type": "leave", "argument": ""}',
        '{"action_type": "speak", "argument": "\\ud800"}',
        '{"action_type": "speak", "argument": "a"} Done.',
        '```json\n{"action_type": "speak", "argument": "a"}\n```',
        '[["action_type", "speak"], ["argument", "a"]]',
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_malformed_action_is_invalid(text):
    with pytest.raises(InvalidAction):
        parse_action(text, ["speak"])
