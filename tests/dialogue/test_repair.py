import json
import random

import pytest

from tact_jax.dialogue.actions import ACTION_TYPES, Action
from tact_jax.dialogue.repair import repair_action

VALID = '{"action_type": "speak", "argument": "Hi."}'


@pytest.mark.parametrize(
    ("text", "argument"),
    [
        (f"```json\n{VALID}\n```", "Hi."),
        (VALID[:-1], "Hi."),
        (VALID[:-1] + ",}", "Hi."),
        (f'{{"properties": {VALID}}}', "Hi."),
        ('{"argument": "Hi.", "action_type": "Speak"}', "Hi."),
        ('{"action_type": "speak", "argument": "Say "yes", or\n("no")"}', 'Say "yes", or\n("no")'),
        (r'{"action_type": "speak", "argument": "In C:\dir"}', r"In C:\dir"),
        (r"""{"action_type": "speak", "argument": "It\'s \u00e9 \\"}""", "It's é \\"),
    ],
)
def test_malformed_envelope_is_repaired(text, argument):
    assert repair_action(text, ACTION_TYPES) == Action("speak", argument)


@pytest.mark.parametrize(
    "text",
    [
        "Hi.",
        f"{VALID} And one more thing.",
        VALID + VALID,
        VALID[:-2],
        VALID[:-1] + ', "argument": "Bye."}',
        VALID[:-1] + ', "thought": "Trick her."}',
        VALID.replace("speak", "dance"),
        '{"action_type": "speak"}',
        '{"properties": {"action_type": {"type": "string"}, "argument": {"type": "string"}}}',
    ],
)
def test_content_is_never_dropped_or_guessed(text):
    assert repair_action(text, ACTION_TYPES) is None


def test_fenced_action_is_preserved_exactly():
    generator = random.Random(0)
    for _ in range(300):
        action = Action("speak", "".join(generator.choices("ab \"\\\n{}:,é`'", k=generator.randint(0, 12))))
        assert repair_action(f"```{json.dumps(action.as_dict())}```", ACTION_TYPES) == action


@pytest.mark.parametrize(
    "argument",
    [
        r'"He said \"no\"',
        '"He said "no"',
        '"Hi", to: "Bob"',
        '"Hi" to "Bob"',
        '"Hi " + "Bob"',
        """"Hi", 'to': "Bob\"""",
        '"Hi ","to":"Bob"',
        '"Hi", "Bob"',
        r'"Open C:\dir\new"',
    ],
)
@pytest.mark.parametrize("ending", ["}", ""])
def test_ambiguous_argument_is_not_repaired(argument, ending):
    assert repair_action(f'{{"action_type": "speak", "argument": {argument}{ending}', ACTION_TYPES) is None


def test_truncated_action_is_repaired_only_if_its_argument_is_complete():
    generator = random.Random(0)
    for _ in range(200):
        action = Action("speak", "".join(generator.choices('ab "\\\n}:,', k=generator.randint(0, 10))))
        text = action.as_json()
        repairs = [repair_action(text[:length], ACTION_TYPES) for length in range(len(text))]
        assert repairs == [None] * (len(text) - 1) + [action]
