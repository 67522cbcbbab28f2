"""The engine's log-probabilities, against the NumPy reference decoder and transformers."""

import functools
import gc

import numpy as np
import pytest

from tact_jax.engine.engine import Engine
from tact_jax.engine.request import Request
from tact_jax.engine.settings import EngineConfig
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.language_model import Prompt, Sampling
from tact_jax.model.checkpoint import Checkpoint
from tests.support import oracle, tiny


def load_transformers_scorer(directory):
    import torch
    import transformers

    model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        directory, dtype="float32", output_loading_info=True
    )
    assert not loading_info["missing_keys"]

    def compute_logprobs(prompt, targets):
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt, *targets[:-1]]])).logits[0, len(prompt) - 1 :]
        return logits.log_softmax(-1)[range(len(targets)), targets].numpy()

    return compute_logprobs


def assert_engine_matches(directory, compute_expected, tolerance):
    """Checks an uncached prompt, a cache hit, a fork and decoding."""
    engine = Engine(tiny.load_model(directory), EngineConfig(cache_gib=0.05, max_rows=16), max_context=512)
    history = tiny.make_token_ids(70, 0)
    targets = tiny.make_token_ids(9, 1)
    prompt = history + tiny.make_token_ids(5, 2)
    forked_prompt = history + tiny.make_token_ids(8, 3)
    for tokens, min_cached_tokens in ((prompt, 0), (prompt, 70), (forked_prompt, 70)):
        (output,) = engine.run([Request(prompt=tokens, targets=targets, cacheable_prefix_length=70)])
        assert output.num_cached_tokens >= min_cached_tokens
        np.testing.assert_allclose(output.logprobs, compute_expected(tokens, targets), atol=tolerance)
    (decoded,) = engine.run([Request(prompt=history, sampling=Sampling(max_tokens=12))])
    np.testing.assert_allclose(decoded.logprobs, compute_expected(history, decoded.tokens), atol=tolerance)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_engine_matches_numpy_decoder(models, family):
    directory = models.make_random_model(family)
    assert_engine_matches(directory, functools.partial(oracle.compute_logprobs, directory), 1e-4)


@pytest.mark.reference
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_engine_and_numpy_decoder_match_transformers(models, family):
    directory = models.make_random_model(family)
    compute_expected = load_transformers_scorer(directory)
    assert_engine_matches(directory, compute_expected, 1e-4)
    prompt = tiny.make_token_ids(80, 0)
    targets = tiny.make_token_ids(20, 1)
    actual = oracle.compute_logprobs(directory, prompt, targets)
    np.testing.assert_allclose(actual, compute_expected(prompt, targets), atol=1e-4)


@pytest.mark.reference
def test_multimodal_checkpoint_saved_by_transformers_loads(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**tiny.FAMILIES["qwen3_5"])
    transformers.Qwen3_5ForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(tmp_path)
    assert_engine_matches(tmp_path, load_transformers_scorer(tmp_path), 1e-4)


@pytest.mark.slow
@pytest.mark.reference
@pytest.mark.real_data
def test_real_smollm3_matches_transformers():
    """Each implementation needs 12 GB in float32, so transformers is loaded after the engine is freed."""
    checkpoint = Checkpoint.from_name("HuggingFaceTB/SmolLM3-3B")
    checkpoint.get_weight_files()
    tokenizer = ChatTokenizer(checkpoint.directory)
    prompt, _ = tokenizer.encode_prompt(Prompt([{"role": "user", "content": "Why is the sky blue?"}]))
    engine = Engine(tiny.load_model(checkpoint.directory), EngineConfig(cache_gib=0.1, max_rows=1), max_context=512)
    (decoded,) = engine.run([Request(prompt=prompt, sampling=Sampling(max_tokens=8))])
    (scored,) = engine.run([Request(prompt=prompt[:40], targets=prompt[40:])])
    del engine
    gc.collect()
    expected = load_transformers_scorer(checkpoint.directory)(prompt[:40], prompt[40:] + decoded.tokens)
    print(f"Largest difference: {np.abs(scored.logprobs + decoded.logprobs - expected).max():.1e}")
    np.testing.assert_allclose(scored.logprobs + decoded.logprobs, expected, atol=1e-3)


@pytest.mark.reference
@pytest.mark.real_data
def test_real_smollm2_matches_transformers():
    checkpoint = Checkpoint.from_name("HuggingFaceTB/SmolLM2-135M-Instruct")
    checkpoint.get_weight_files()
    assert_engine_matches(checkpoint.directory, load_transformers_scorer(checkpoint.directory), 1e-3)
