import numpy as np
import pytest
from scipy.special import logsumexp

from tact_jax.dialogue.actions import ACTION_TYPES, Action, make_action_format, parse_action
from tact_jax.engine.engine import Engine
from tact_jax.engine.grammar import FORBIDDEN, Grammar
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.inference.local_model import LocalModel
from tact_jax.language_model import Prompt, RequestOrigin, Sampling
from tact_jax.utils import event_loop
from tests.support import oracle, tiny

FORMAT = make_action_format(ACTION_TYPES)


@pytest.fixture(params=["byte_level", "sentencepiece"])
def tokenizer(request, models):
    return ChatTokenizer(
        models.make_random_model("llama") if request.param == "byte_level" else models.make_sentencepiece_model(0)
    )


def test_random_grammar_paths_are_valid_actions(tokenizer):
    grammar = Grammar(tokenizer.vocabulary.values(), tokenizer)
    rng = np.random.default_rng(0)
    action_types = set()
    initial_state = grammar.get_initial_state(FORMAT)
    quote_token_ids = [
        token
        for token_bytes, token_ids in tokenizer.get_token_ids_by_bytes().items()
        for token in token_ids
        if b'"' in token_bytes or b"\\" in token_bytes
    ]
    for _ in range(100):
        state = initial_state
        tokens = []
        while not tokens or tokens[-1] not in tokenizer.eos_token_ids:
            allowed = np.flatnonzero(grammar._table[state] != FORBIDDEN)
            weights = 1 + 30 * np.isin(allowed, quote_token_ids)
            tokens.append(int(rng.choice(allowed, p=weights / weights.sum())))
            state = grammar.get_next_state(state, tokens[-1])
        action = parse_action(tokenizer.decode(tokens[:-1]))
        assert "\ufffd" not in action.argument
        action_types.add(action.action_type)
    assert action_types == set(ACTION_TYPES)


def test_grammar_accepts_canonically_tokenized_action(tokenizer):
    grammar = Grammar(tokenizer.vocabulary.values(), tokenizer)
    tokens = [*tokenizer.encode(Action("speak", 'Say "café",\n你好 \\ <3').as_json()), min(tokenizer.eos_token_ids)]
    assert len(grammar.list_states(grammar.get_initial_state(FORMAT), tokens)) == len(tokens)
    with pytest.raises(ValueError, match="breaks the output format"):
        grammar.list_states(grammar.get_initial_state(make_action_format(["leave"])), tokens)


def test_sampling_and_scoring_renormalize_over_allowed_tokens(models):
    directory = models.make_sentencepiece_model(0)
    tokenizer = ChatTokenizer(directory)
    grammar = Grammar(tokenizer.vocabulary.values(), tokenizer)
    model = LocalModel(Engine(tiny.load_model(directory), tiny.ENGINE, grammar=grammar), tokenizer)
    prompt = Prompt([{"role": "user", "content": "Hello."}])
    origin = RequestOrigin("act")
    sampled = event_loop.run(model.sample(prompt, Sampling(), 0, FORMAT, origin), [model.engine])
    scored = event_loop.run(model.score(prompt, sampled.token_ids, FORMAT, origin), [model.engine])

    assert sampled.ended
    assert parse_action(sampled.text)
    distributions = oracle.compute_log_distributions(directory, sampled.prompt_ids + sampled.token_ids[:-1])
    rows = distributions[len(sampled.prompt_ids) - 1 :]
    raw = rows[np.arange(len(rows)), sampled.token_ids]
    allowed = grammar._table[grammar.list_states(grammar.get_initial_state(FORMAT), sampled.token_ids)] != FORBIDDEN
    for completion in (sampled, scored):
        np.testing.assert_allclose(completion.logprobs, raw, atol=1e-4)
        np.testing.assert_allclose(completion.policy_logprobs, raw - logsumexp(rows, b=allowed, axis=1), atol=1e-4)
