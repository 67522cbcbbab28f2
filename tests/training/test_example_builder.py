"""The anchor on the action's type."""

import dataclasses

import pytest

from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.context import ActionSample
from tact_jax.dialogue.environment import Rules
from tact_jax.dialogue.records import ORIGINAL, BranchStatus, NodeStatus
from tact_jax.engine.grammar import Grammar
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.language_model import Completion
from tact_jax.method.collect import Node
from tact_jax.method.selection import Branch, Selection
from tact_jax.method.settings import Method
from tact_jax.training.example_builder import ExampleBuilder
from tests.support import oracle, tiny
from tests.support.training import make_loss_and_gradient


def make_node(tokenizer, prompt_seed, reference_type):
    branches = {
        name: Branch(ActionSample(Action(action_type, "Hi")), BranchStatus.SCORED)
        for name, action_type in ((ORIGINAL, "speak"), ("strategy", reference_type))
    }
    token_ids = tokenizer.encode('{"action_type": "speak", "argument": "Hi"}')
    prompt_ids = tiny.make_token_ids(20, prompt_seed)
    completion = Completion(
        prompt_ids=prompt_ids, token_ids=token_ids, logprobs=[], policy_logprobs=[], text="", ended=False
    )
    return Node(prompt_seed, 0, completion, NodeStatus.ADMITTED, Selection(branches, selected="strategy"))


def test_type_is_anchored_to_the_initial_student_unless_the_reference_changes_it(models):
    directory = models.make_random_model("mistral")
    tokenizer = ChatTokenizer(directory)
    loss_and_gradient, adapter = make_loss_and_gradient(directory)
    builder = ExampleBuilder(
        models.make_train_config(),
        Grammar(range(tiny.TOKENIZER_SIZE)),
        tokenizer,
        lambda examples: loss_and_gradient(adapter, examples, backward=False).scores,
    )
    nodes = [make_node(tokenizer, seed, name) for seed, name in enumerate(("speak", "action", "speak"))]
    first, changed, last = builder.build_examples(nodes)

    assert not changed.anchor_logprobs
    for example in (first, last):
        indices = list(example.anchor_logprobs)
        assert tokenizer.decode([example.token_ids[index] for index in indices]).strip('" ,') == "speak"
        logprobs = oracle.compute_policy_logprobs(directory, example.prompt_ids, example.token_ids, adapter)
        expected = {index: logprobs[index] for index in indices}
        assert example.anchor_logprobs == pytest.approx(expected, abs=2e-4)

    for changes in ({"method": Method(train_action_type=True)}, {"rules": Rules(action_types=("speak",))}):
        unanchored = dataclasses.replace(builder, config=models.make_train_config(**changes)).build_examples(nodes)
        assert not any(example.anchor_logprobs for example in unanchored)
