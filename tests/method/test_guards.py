"""The repeat rule, filters, each seat's action types, and the tokens of the action type."""

import json
import random

import pytest

from tact_jax.dialogue.actions import find_action_type_tokens
from tact_jax.dialogue.environment import ChatRules, Rules
from tact_jax.errors import UserError
from tact_jax.method.settings import Method


@pytest.mark.parametrize("seed", range(20))
def test_anchored_tokens_are_exactly_those_that_overlap_the_type(seed):
    rng = random.Random(seed)
    fields = [("action_type", "SPEAK"), ("argument", 'he wrote "action_type": "leave" here')]
    text = json.dumps(dict(rng.sample(fields, 2)), indent=rng.choice([None, 1]))
    cuts = sorted(rng.sample(range(1, len(text)), 30))
    tokens = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert find_action_type_tokens(tokens) == [index for index, token in enumerate(tokens) if token != token.lower()]


@pytest.mark.parametrize(
    ("make_config", "message"),
    [
        (lambda: Method(filters=len), "must list functions"),
        (lambda: Rules(partner_action_types=("shout",)), "Rules.partner_action_types must list"),
        (lambda: ChatRules(partner_action_types=("speak",)), "plain messages"),
    ],
)
def test_invalid_setting_is_refused(make_config, message):
    with pytest.raises(UserError, match=message):
        make_config()
