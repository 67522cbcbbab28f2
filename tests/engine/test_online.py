import dataclasses
import random

import numpy as np
import pytest

from tact_jax.engine import online
from tact_jax.engine.engine import Engine
from tact_jax.engine.online import OnlineEngine
from tact_jax.engine.prefix_cache import PrefixCache
from tact_jax.engine.request import Request
from tact_jax.engine.settings import EngineConfig
from tact_jax.language_model import Sampling
from tests.support import tiny
from tests.support.engine_requests import assert_logprobs_match, make_branching_requests


@pytest.fixture
def make_engine(models, use_profile):
    """The shapes are those of test_engine's small caches."""
    use_profile(token_buckets=(64,), row_buckets=(16,))

    def create_engine(family, cache_gib=0.004):
        model = tiny.load_model(models.make_random_model(family))
        return Engine(model, EngineConfig(cache_gib=cache_gib, max_rows=16), 256)

    return create_engine


def run_until_idle(engine, online_engine):
    while engine.has_unfinished_requests:
        online_engine.step()


@pytest.mark.parametrize(("family", "cache_gib"), [("qwen3_5", 0.004), ("mistral", 0)])
def test_aborts_preemption_and_eviction_change_no_other_request(models, make_engine, monkeypatch, family, cache_gib):
    monkeypatch.setattr(online, "MAX_RESERVED_TOKENS", 3)
    engine = make_engine(family, cache_gib)
    requests = make_branching_requests(11, 70)
    expected_tokens = [output.tokens for output in engine.run(requests)]
    online_engine = OnlineEngine(engine)
    rng = random.Random(0)
    states = {}
    for index, request in enumerate(requests):
        states[index] = online_engine.add_request(request)
        for _ in range(rng.randrange(4)):
            online_engine.step()
        unfinished = [index for index, state in states.items() if not state.is_finished]
        if unfinished and rng.random() < 0.4:
            online_engine.abort_request(states.pop(rng.choice(unfinished)))
    run_until_idle(engine, online_engine)

    assert 30 < len(states) < 60
    assert [state.output.tokens for state in states.values()] == [expected_tokens[index] for index in states]
    outputs = [state.output for state in states.values()]
    assert_logprobs_match(models, family, [requests[index] for index in states], outputs)
    cache = engine.schedulers[0]._cache
    blocks = cache._free_blocks + [block for node in cache._nodes for block in node.owned_blocks]
    assert sorted(blocks) == list(range(1, engine.cache_size.num_blocks))


def test_node_of_aborted_request_gets_its_evicted_parent_state_back():
    cache = PrefixCache(num_blocks=32, num_state_slots=6)  # Four usable slots.
    prefix = np.arange(10, 30)
    parent_allocation = cache.allocate_slots(prefix[:10], 1)
    parent = parent_allocation.tail.parent
    parent.num_computed_tokens = 10
    cache.free_slots(parent_allocation)
    cache.free_slots(cache.allocate_slots(prefix, 1))  # Aborted before it computed anything.
    cache._free_state_slot(parent)

    nodes = cache.allocate_slots(prefix, 1).tail.list_uncomputed_nodes()
    assert nodes[0] is parent
    assert None not in [node.state_slot for node in nodes]


def test_next_turn_reuses_sampled_tokens(models, make_engine):
    engine = make_engine("mistral")
    online_engine = OnlineEngine(engine)
    first_request = Request(prompt=tiny.make_token_ids(21, 0), sampling=Sampling(max_tokens=30))
    first_state = online_engine.add_request(first_request)
    run_until_idle(engine, online_engine)
    request = dataclasses.replace(first_request, prompt=[*first_request.prompt, *first_state.output.tokens, 7, 8])
    state = online_engine.add_request(request)
    run_until_idle(engine, online_engine)

    assert state.output.num_cached_tokens == 21 + 29  # The last sampled token was never an input.
    assert_logprobs_match(models, "mistral", [request], [state.output])


def test_requests_with_large_max_tokens_run_concurrently(make_engine, monkeypatch):
    monkeypatch.setattr(online, "MAX_RESERVED_TOKENS", 16)
    online_engine = OnlineEngine(make_engine("mistral", cache_gib=0))  # The cache holds one full context.
    states = [online_engine.add_request(Request(prompt=[5], sampling=Sampling(max_tokens=255))) for _ in range(6)]
    online_engine.step()
    assert [len(state.output.tokens) for state in states] == [1] * 6


def test_scoring_and_sampling_do_not_starve_each_other(make_engine):
    online_engine = OnlineEngine(make_engine("mistral"))
    sampling_state = online_engine.add_request(Request(prompt=[5], sampling=Sampling(max_tokens=200)))
    scoring_states = []
    for index in range(16):
        scoring_states.append(online_engine.add_request(Request(prompt=tiny.make_token_ids(100, index), targets=[9])))
        online_engine.step()
    assert len(sampling_state.output.tokens) >= 4
    assert scoring_states[0].is_finished
    assert not scoring_states[-1].is_finished  # There was a prompt to prefill in every step.
