import dataclasses

import jax
import numpy as np
import pytest

from tact_jax.engine import batching
from tact_jax.engine.engine import Engine
from tact_jax.engine.model_runner import compile_in_parallel
from tact_jax.engine.request import Request
from tact_jax.engine.settings import Buckets, EngineConfig
from tact_jax.language_model import ContextLengthError, Sampling
from tact_jax.model import decoder, lora, platform
from tact_jax.model.config import read_config
from tact_jax.model.layout import BLOCK_SIZE
from tact_jax.utils.compilation import get_compile_timer
from tests.support import tiny
from tests.support.engine_requests import assert_logprobs_match, make_branching_requests, run_staggered

RECURRENT_AND_ATTENTION = pytest.mark.parametrize("family", ["qwen3_5", "mistral"])
CPU_PROFILE = platform.PROFILES["cpu"]  # Read on import, before `--platform` replaces it.


def make_engine(models, family, config=tiny.ENGINE, max_context=1024, **mesh):
    return Engine(tiny.load_model(models.make_random_model(family), **mesh), config, max_context)


@RECURRENT_AND_ATTENTION
def test_fork_at_any_offset_matches_oracle_and_preserves_parent(models, family):
    engine = make_engine(models, family)
    history = tiny.make_token_ids(70, 0)
    targets = tiny.make_token_ids(4, 1)
    for offset in (1, 2, 3, 15, 16, 17, 31, 32, 33, 63, 64, 65):
        engine.reset()
        parent = Request(prompt=history, targets=targets, cacheable_prefix_length=offset)
        requests = [parent, Request(prompt=history[:offset] + tiny.make_token_ids(6, offset), targets=targets), parent]
        outputs = [engine.run([request])[0] for request in requests]
        assert min(output.num_cached_tokens for output in outputs[1:]) >= offset
        assert_logprobs_match(models, family, requests, outputs)


@RECURRENT_AND_ATTENTION
@pytest.mark.parametrize("cache_gib", [0.02, 0.004, 0])
def test_branching_requests_match_oracle_at_any_cache_size(models, family, cache_gib, use_profile):
    max_context = 1024
    if cache_gib < 0.02:  # Each cache size compiles its own programs.
        use_profile(token_buckets=(64,), row_buckets=(16,))
        max_context = 256
    engine = make_engine(models, family, EngineConfig(cache_gib=cache_gib, max_rows=16), max_context)
    for seed in range(2):
        requests = make_branching_requests(seed, 30)
        outputs = run_staggered(engine, requests)
        assert_logprobs_match(models, family, requests, outputs)
        if cache_gib:
            assert sum(output.num_cached_tokens for output in outputs) > 0


@RECURRENT_AND_ATTENTION
def test_cache_grows_for_a_long_request_while_others_run(models, family, use_profile):
    use_profile(token_buckets=(64,), row_buckets=(16,))
    model = tiny.load_model(models.make_random_model(family))
    engine = Engine(model, EngineConfig(cache_gib=0, max_rows=16), max_context=256, reserved_context=128)
    assert engine.cache_size.num_blocks * BLOCK_SIZE < 250
    requests = [request for request in make_branching_requests(3, 30) if request.length <= 128]
    requests.insert(10, Request(prompt=tiny.make_token_ids(250, 0), targets=tiny.make_token_ids(6, 1)))
    assert_logprobs_match(models, family, requests, run_staggered(engine, requests))


def test_partial_chunks_at_each_size_boundary_match_oracle(models):
    engine = make_engine(models, "mistral")
    lengths = (1, 15, 16, 17, 63, 64, 65, 128, 129)
    requests = [Request(prompt=tiny.make_token_ids(length, length), targets=[7]) for length in lengths]
    assert_logprobs_match(models, "mistral", requests, engine.run(requests))


def test_many_short_spans_do_not_enlarge_a_cpu_step(models):
    buckets = Buckets(read_config(models.make_random_model("mistral")), CPU_PROFILE, max_rows=None)
    assert buckets.get_token_bucket([2] * 32) == 64


@RECURRENT_AND_ATTENTION
def test_accelerator_shapes_match_oracle(models, family, use_profile):
    use_profile("portable", token_buckets=(256,), row_buckets=(16,), min_table_width=8, kv_blocks_per_iteration=4)
    engine = make_engine(models, family)
    requests = make_branching_requests(5, 40)
    assert len(engine.model.weights.layer_groups) == 1
    assert "gate_proj+up_proj" in engine.model.weights.layer_groups[0][0]
    assert_logprobs_match(models, family, requests, run_staggered(engine, requests))


@pytest.mark.parametrize(("data", "tensor"), [(2, 2), (1, 4)])
def test_four_devices_match_single_device(models, data, tensor, use_profile):
    use_profile(token_buckets=(64,), row_buckets=(4,))
    requests = make_branching_requests(7, 12)
    config = EngineConfig(cache_gib=0.02, max_rows=4)
    outputs = make_engine(models, "qwen3_5", config, data=data, tensor=tensor).run(requests)
    expected = make_engine(models, "qwen3_5").run(requests)
    assert [output.tokens for output in outputs] == [output.tokens for output in expected]
    assert_logprobs_match(models, "qwen3_5", requests, outputs)


@RECURRENT_AND_ATTENTION
def test_shared_uncached_prefix_is_computed_once(models, family):
    engine = make_engine(models, family)
    engine.run([Request(prompt=tiny.make_token_ids(100, 0) + [10 + index] * 5, targets=[1, 2]) for index in range(6)])
    assert engine.usage["other"].tokens_computed == 100 + 6 * (5 + 1)


def test_sample_depends_on_seed_and_not_on_batch(models):
    engine = make_engine(models, "qwen3_5")
    requests = [
        Request(prompt=tiny.make_token_ids(9, 0), sampling=Sampling(max_tokens=15), seed=seed) for seed in range(5)
    ]
    batched_tokens = [output.tokens for output in engine.run(requests)]
    assert [engine.run([request])[0].tokens for request in requests[::-1]] == batched_tokens[::-1]
    assert len(set(map(tuple, batched_tokens))) == 5


@pytest.mark.parametrize("max_tokens", [1, 2, 16, 17])
def test_output_length_equals_max_tokens(models, max_tokens):
    (output,) = make_engine(models, "qwen3_5").run([Request(prompt=[4], sampling=Sampling(max_tokens=max_tokens))])
    assert len(output.tokens) == max_tokens
    assert len(output.logprobs) == max_tokens


def test_any_eos_token_stops_sampling(models):
    engine = make_engine(models, "qwen3_5")
    settings = {"prompt": [4], "sampling": Sampling(max_tokens=12)}
    all_tokens = engine.run([Request(**settings)])[0].tokens
    for index in (0, 3, 4):
        (output,) = engine.run([Request(**settings, eos_token_ids=frozenset({all_tokens[index], all_tokens[9]}))])
        assert output.tokens == all_tokens[: index + 1]


def test_request_over_context_length_is_rejected(models):
    engine = make_engine(models, "qwen3_5", EngineConfig(cache_gib=0, max_rows=16), 256)
    (output,) = engine.run([Request(prompt=tiny.make_token_ids(250, 0), targets=tiny.make_token_ids(6, 1))])
    assert len(output.logprobs) == 6
    with pytest.raises(ContextLengthError, match=r"257 tokens.*256"):
        engine.add_request(Request(prompt=tiny.make_token_ids(250, 0), targets=tiny.make_token_ids(7, 1)))


def test_no_compilation_after_warmup(models):
    timer = get_compile_timer()
    engine = make_engine(models, "qwen3_5")
    compile_in_parallel(engine.runner.lower_programs())
    warm_program_count = timer.program_count
    for seed in (0, 1, 2, 4, 9, 19):
        engine.reset()
        engine.run(make_branching_requests(seed, 1 + 2 * seed))
    assert timer.program_count == warm_program_count
    jax.jit(lambda x: x + 1)(np.ones(3))
    assert timer.program_count == warm_program_count + 1  # Shows that the timer detects a compilation.


def test_bf16_decode_keeps_float32_state_and_matches_prefill(models):
    engine = make_engine(models, "qwen3_5", dtype="bfloat16")
    (decoded,) = engine.run([Request(prompt=tiny.make_token_ids(9, 0), sampling=Sampling(max_tokens=512))])
    (scored,) = engine.run([Request(prompt=tiny.make_token_ids(9, 0), targets=decoded.tokens)])
    assert engine.runner.caches[0][0].recurrent_state.dtype == np.float32
    errors = np.abs(np.subtract(decoded.logprobs, scored.logprobs))
    assert errors[:128].mean() < 0.05
    assert errors[-128:].mean() < 0.05


@RECURRENT_AND_ATTENTION
def test_padding_tokens_do_not_affect_logprobs(models, family, monkeypatch):
    prepare_inputs = batching.prepare_inputs
    padding_counts = []

    def prepare_inputs_with_random_padding(spans, shape):
        tokens, layout = prepare_inputs(spans, shape)
        token_count = sum(span.end - span.start for span in spans)
        tokens[token_count:] = tiny.make_token_ids(len(tokens) - token_count, token_count)
        padding_counts.append(len(tokens) - token_count)
        return tokens, layout

    monkeypatch.setattr(batching, "prepare_inputs", prepare_inputs_with_random_padding)
    monkeypatch.setattr(Buckets, "get_token_bucket", lambda self, lengths: 256)
    engine = make_engine(models, family)
    engine.runner.run_prefill([[]], engine.buckets.make_prefill_shape(256))  # Only padding.
    # In both cases, each request takes one step.
    cacheable_prefix_length = None if engine.model.profile.supports_state_chaining else 0
    prompts = [tiny.make_token_ids(253 - count, count) for count in (0, 1, 3, 65)]
    requests = [
        Request(prompt=prompt, targets=tiny.make_token_ids(4, 1), cacheable_prefix_length=cacheable_prefix_length)
        for prompt in prompts
    ]
    assert_logprobs_match(models, family, requests, [engine.run([request])[0] for request in requests])
    assert padding_counts[-4:] == [0, 1, 3, 65]


@RECURRENT_AND_ATTENTION
def test_returned_hidden_states_reproduce_logprobs(models, family):
    engine = make_engine(models, family)
    requests = [dataclasses.replace(request, keep_hidden=True) for request in make_branching_requests(3, 20)]
    outputs = run_staggered(engine, requests)
    hidden = np.concatenate([output.hidden for output in outputs])
    logits = decoder.compute_logits(engine.model.config, engine.model.weights.lm_head_params, hidden)
    scores = decoder.gather_logprobs(logits, np.concatenate([output.tokens for output in outputs]))
    np.testing.assert_allclose(scores, np.concatenate([output.logprobs for output in outputs]), atol=1e-4)


@pytest.mark.parametrize(("dtype", "tensor", "tolerance"), [("float32", 2, 1e-5), ("bfloat16", 1, 0.06)])
def test_unmerged_adapter_on_fused_projections_gives_merged_scores(models, use_profile, dtype, tensor, tolerance):
    def score_tokens(model, adapter_scale):
        rng = np.random.default_rng(0)
        adapter = lora.make_zero_adapter(model.config, 4)
        adapter = jax.tree.map(lambda zeros: rng.normal(0, adapter_scale, zeros.shape).astype("float32"), adapter)
        engine = Engine(lora.apply_adapter(model, lora.LoraConfig(rank=4, alpha=8), adapter), tiny.ENGINE, 1024)
        (output,) = engine.run([Request(prompt=tiny.make_token_ids(90, 0), targets=tiny.make_token_ids(16, 1))])
        return np.array(output.logprobs)

    platform_name = platform.PROFILES["cpu"].name
    use_profile("cpu")
    merged_model = tiny.load_model(models.make_random_model("qwen3_5"))
    expected = score_tokens(merged_model, 0.08)
    assert np.abs(score_tokens(merged_model, 0) - expected).mean() > 0.2
    use_profile("portable" if platform_name == "cpu" else platform_name, token_buckets=(256,), row_buckets=(16,))
    actual = score_tokens(tiny.load_model(models.make_random_model("qwen3_5"), tensor=tensor, dtype=dtype), 0.08)
    assert np.abs(actual - expected).mean() < tolerance
