import jax
import numpy as np
import pytest
import scipy.stats
from scipy.special import log_softmax, softmax

from tact_jax.engine.grammar import FREE_TEXT, Grammar
from tact_jax.engine.sampler import SAMPLE_SENTINEL, SamplingMetadata, sample_tokens
from tact_jax.model.sharding import MeshConfig

SAMPLE_COUNT = 4000
TOKENIZER_SIZE = 290  # The model has 300 logits.


def compute_policy_by_sorting(logits, temperature, top_p, top_k):
    order = np.argsort(-logits[:TOKENIZER_SIZE])[:top_k]
    probabilities = softmax(logits[order] / temperature)
    order = order[np.cumsum(probabilities) - probabilities < top_p]
    policy = np.zeros(len(logits))
    policy[order] = softmax(logits[order] / temperature)
    return policy


def sample_repeatedly(logits, temperature, top_p, top_k):
    table = Grammar(range(TOKENIZER_SIZE)).get_device_table(MeshConfig(data=1, tensor=1).build_mesh())
    row_indices = np.arange(SAMPLE_COUNT, dtype=np.int32)
    metadata = SamplingMetadata(
        targets=np.full(SAMPLE_COUNT, SAMPLE_SENTINEL),
        grammar_states=np.full(SAMPLE_COUNT, FREE_TEXT),
        seeds=row_indices // 50,
        output_indices=row_indices % 50,
        temperatures=np.full(SAMPLE_COUNT, temperature),
        top_p=np.full(SAMPLE_COUNT, top_p),
        top_k=np.full(SAMPLE_COUNT, top_k),
    )
    truncate = top_p < 1 or top_k < 1000
    output, _ = jax.jit(sample_tokens, static_argnums=3)(np.tile(logits, (SAMPLE_COUNT, 1)), table, metadata, truncate)
    return output


@pytest.mark.parametrize(
    "settings", [(1.0, 1.0, 1000), (0.6, 1.0, 1000), (0.6, 0.8, 1000), (1.3, 1.0, 7), (1.0, 0.9, 20)]
)
def test_frequencies_and_logprobs_match_policy(settings):
    logits = np.random.default_rng(0).normal(0, 1.5, 300).astype(np.float32)
    logits[-1] = 6  # The most probable token is outside the tokenizer's vocabulary.
    policy = compute_policy_by_sorting(logits.astype(float), *settings)
    output = sample_repeatedly(logits, *settings)
    np.testing.assert_allclose(np.exp(output.policy_logprobs), policy[output.tokens], rtol=1e-4)
    np.testing.assert_allclose(output.logprobs, log_softmax(logits)[output.tokens], atol=1e-5)

    counts = np.bincount(output.tokens, minlength=300)
    is_frequent = policy * SAMPLE_COUNT > 5
    observed, expected = (
        [*values[is_frequent], values[~is_frequent].sum() + 1] for values in (counts, policy * SAMPLE_COUNT)
    )
    assert scipy.stats.chisquare(observed, expected).pvalue > 0.001


def test_temperature_zero_is_greedy():
    logits = np.random.default_rng(1).normal(0, 1, 300).astype(np.float32)
    output = sample_repeatedly(logits, 0.0, 1.0, 1000)
    assert set(output.tokens.tolist()) == {logits[:TOKENIZER_SIZE].argmax()}
    assert not output.policy_logprobs.any()
