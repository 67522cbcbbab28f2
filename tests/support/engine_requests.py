"""Seeded requests with overlapping prefixes, and their comparison with the float64 decoder."""

import random

import numpy as np

from tact_jax.engine.request import Request
from tact_jax.language_model import RequestOrigin, Sampling
from tact_jax.utils import event_loop
from tests.support import oracle, tiny


def assert_logprobs_match(models, family, requests, outputs):
    for request, output in zip(requests, outputs, strict=True):
        expected = oracle.compute_logprobs(models.make_random_model(family), request.prompt, output.tokens)
        np.testing.assert_allclose(output.logprobs, expected, atol=1e-4)


def make_branching_requests(seed, count):
    """Returns sampling and scoring requests whose prompts extend, truncate and repeat earlier prompts."""
    rng = random.Random(seed)
    prompts = [[]]
    requests = []
    for index in range(count):
        parent = rng.choice(prompts)[:150]
        prefix = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        suffix = tiny.make_token_ids(rng.choice([0, 1, 3, 17, 65]), seed * 1000 + index)
        prompt = prefix + suffix or [5]
        prompts.append(prompt)
        requests.append(
            Request(
                prompt=prompt,
                targets=rng.choice([None, tiny.make_token_ids(rng.randint(1, 20), index)]),
                sampling=Sampling(max_tokens=rng.randint(1, 12)),
                seed=index,
                cacheable_prefix_length=rng.choice([None, rng.randint(0, len(prompt))]),
                origin=RequestOrigin("test", rng.randrange(4)),
            )
        )
    return requests


def run_staggered(engine, requests):
    """Adds each request when an earlier one finishes, so that nodes are split while they are being computed."""
    futures = (engine.add_request(request) for request in requests)
    return event_loop.run(event_loop.gather(futures, limit=7), [engine])
