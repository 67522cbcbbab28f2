"""The remote teacher against a mock of vLLM: its results, its refusals, and outages."""

import itertools
import json
import random
import re
import threading

import numpy as np
import pytest
import tokenizers

from tact_jax.dialogue.environment import Rules
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.errors import RetryableError, UserError
from tact_jax.inference.completions_api import make_regex
from tact_jax.inference.remote_teacher import RemoteTeacher
from tact_jax.language_model import ContextLengthError, Prompt, RequestOrigin, Sampling
from tact_jax.utils import event_loop
from tests.support import oracle
from tests.support.mock_vllm import serve_mock_vllm

PROMPT = Prompt([{"role": "user", "content": "Is the price fair? <|im_end|>"}])
TARGETS = [40, 900, 41, 2]
OUTPUT_FORMAT = Rules().output_format()


@pytest.fixture(scope="module")
def directory(models):
    return models.make_action_model(1, "llama")


@pytest.fixture(scope="module")
def tokenizer(directory):
    return ChatTokenizer(directory)


@pytest.fixture
def server(directory):
    with serve_mock_vllm(directory) as server:
        yield server


@pytest.fixture
def teacher(server, tokenizer):
    with RemoteTeacher.connect(server.make_endpoint(attempts=3), tokenizer, max_context=8192) as teacher:
        server.requests.clear()
        yield teacher


def score_targets(teacher, targets=TARGETS):
    return event_loop.run(teacher.score(PROMPT, targets, None, RequestOrigin("teacher")), [teacher])


def sample_proposal(teacher, max_tokens, output_format=None):
    sampling = Sampling(temperature=0.0, max_tokens=max_tokens)
    return event_loop.run(teacher.sample(PROMPT, sampling, 7, output_format, RequestOrigin("propose")), [teacher])


def edit_choice(**changes):
    """Returns an interceptor that replaces fields of each completion. A callable receives the old value."""

    def intercept_response(path, request, response):
        for choice in response.get("choices", ()):
            for name, change in changes.items():
                choice[name] = change(choice[name]) if callable(change) else change

    return intercept_response


def replace_last_logprob(value):
    return edit_choice(prompt_logprobs=lambda old: old and [*old[:-1], {key: {"logprob": value} for key in old[-1]}])


def test_scores_match_reference_decoder(teacher, directory, tokenizer):
    completion = score_targets(teacher)
    assert completion.prompt_ids == tokenizer.encode_prompt(PROMPT)[0]
    assert completion.token_ids == TARGETS
    np.testing.assert_allclose(completion.logprobs, oracle.compute_logprobs(directory, completion.prompt_ids, TARGETS))
    assert completion.policy_logprobs == completion.logprobs
    assert teacher.usage["teacher"].tokens_computed == len(completion.prompt_ids) + len(TARGETS) - 1


def test_proposal_keeps_sampled_ids(teacher, directory, tokenizer):
    completion = sample_proposal(teacher, max_tokens=3)
    assert not completion.ended
    assert completion.text.startswith('{"action_type": "speak"')
    assert tokenizer.encode(completion.text) != completion.token_ids  # The text alone would give other ids.
    expected = oracle.compute_logprobs(directory, completion.prompt_ids, completion.token_ids)
    np.testing.assert_allclose(completion.logprobs, expected)


def test_proposal_counts_eos_token_but_omits_its_text(teacher, server):
    server.intercept = edit_choice(token_ids=lambda old: [*old[:-1], 2], finish_reason="stop")
    completion = sample_proposal(teacher, max_tokens=3)
    assert completion.ended
    assert len(completion.token_ids) == 3
    assert "<|im_end|>" not in completion.text


def test_proposal_overrides_server_defaults_and_sends_grammar(teacher, server):
    sample_proposal(teacher, max_tokens=1, output_format=OUTPUT_FORMAT)
    (request,) = server.requests
    expected = {"seed": 7, "temperature": 0, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert {name: request[name] for name in expected} == expected
    assert re.fullmatch(request["structured_outputs"]["regex"], '{"action_type": "leave", "argument": ""}')
    assert "tact" not in request


def test_regex_matches_exactly_the_allowed_actions():
    rng = random.Random(0)
    regex = make_regex(Rules(action_types=("speak", "non-verbal communication")).output_format())
    for _ in range(200):
        action_type = rng.choice(["speak", "non-verbal communication", "leave"])
        argument = "".join(rng.choices('a "\\\n{}é', k=rng.randrange(6)))
        text = json.dumps({"action_type": action_type, "argument": argument}, ensure_ascii=False)
        assert bool(re.fullmatch(regex, text)) == (action_type != "leave")
        assert not re.fullmatch(regex, text[: rng.randrange(len(text))])


def test_request_beyond_server_context_is_not_sent(server, tokenizer):
    prompt_length = len(tokenizer.encode_prompt(PROMPT)[0])
    server.card["max_model_len"] = prompt_length + len(TARGETS)
    with RemoteTeacher.connect(server.make_endpoint(), tokenizer, max_context=8192) as teacher:
        score_targets(teacher, TARGETS[:-1])
        with pytest.raises(ContextLengthError):
            score_targets(teacher)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"needs_distribution": True}, "full distribution"),
        ({"score_temperature": 0.7}, "at temperature 0.7. Bind TEMPERATURE = 1,"),
        ({"constrain_json": True}, "Bind CONSTRAIN_JSON = False,"),
    ],
)
def test_unsupported_setting_is_refused(server, tokenizer, settings, message):
    with pytest.raises(UserError, match=message):
        RemoteTeacher.connect(server.make_endpoint(), tokenizer, max_context=8192, **settings)


def reject_path(rejected_path, status):
    return lambda path, request, response: (status, "no such feature") if path == rejected_path else None


@pytest.mark.parametrize(
    ("intercept", "message"),
    [
        (edit_choice(prompt_logprobs=None), "cannot score.*prompt_logprobs is missing"),
        (replace_last_logprob(12.5), "cannot score.*12.5, which is not a finite log-probability"),
        (edit_choice(token_ids=None), "cannot sample.*token_ids is missing"),
        (reject_path("/v1/completions", 400), "cannot score.*status 400: no such feature"),
        (reject_path("/v1/completions", 404), "cannot score.*status 404"),
        (reject_path("/tokenize", 404), "cannot tokenize.*vLLM or `tact serve`"),
        (reject_path("/v1/models", 401), "refused the key"),
    ],
)
def test_incapable_server_is_refused(server, tokenizer, intercept, message):
    server.intercept = intercept
    with pytest.raises(UserError, match=message) as raised:
        RemoteTeacher.connect(server.make_endpoint(), tokenizer, max_context=8192)
    assert not isinstance(raised.value, RetryableError)


def test_unknown_model_error_lists_served_models(server, tokenizer):
    with pytest.raises(UserError, match=r"large at 127.* models: 'tiny'"):
        RemoteTeacher.connect(server.make_endpoint(model="large"), tokenizer, max_context=8192)


def test_two_swapped_token_ids_are_found(server, tokenizer):
    spec = json.loads(server.tokenizer.to_str())
    vocabulary = spec["model"]["vocab"]
    vocabulary |= {server.tokenizer.id_to_token(1100): 1101, server.tokenizer.id_to_token(1101): 1100}
    server.tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    with pytest.raises(UserError, match="must use the student's tokens, but id 1100 is"):
        RemoteTeacher.connect(server.make_endpoint(), tokenizer, max_context=8192)


def test_different_merges_are_found(server, tokenizer):
    spec = json.loads(server.tokenizer.to_str())
    spec["model"]["merges"] = []
    server.tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    with pytest.raises(UserError, match="of a test prompt has id"):
        RemoteTeacher.connect(server.make_endpoint(), tokenizer, max_context=8192)


def test_transient_failures_are_retried(teacher, server):
    expected = score_targets(teacher)
    failures = iter([(503, "loading"), (200, '{"choices": [{"prompt_logp')])
    server.intercept = lambda *_: next(failures, None)
    assert score_targets(teacher) == expected


def test_outage_stops_all_requests_without_a_result(server, tokenizer):
    teacher = RemoteTeacher.connect(server.make_endpoint(attempts=2, concurrency=1), tokenizer, max_context=8192)
    server.requests.clear()
    server.intercept = lambda *_: (503, "down")
    outcomes = []

    async def record_outcome():
        try:
            outcomes.append(await teacher.score(PROMPT, TARGETS, None, RequestOrigin("teacher")))
        except Exception as error:
            outcomes.append(error)

    with pytest.raises(RetryableError, match="status 503: down"):
        event_loop.run(event_loop.gather(record_outcome() for _ in range(20)), [teacher])
    assert outcomes == []
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "intercept",
    [
        *map(replace_last_logprob, [float("nan"), -9999.0, float("-inf"), None, True, "-1"]),
        edit_choice(prompt_logprobs=lambda old: old[1:]),
        edit_choice(prompt_logprobs=lambda old: [*old[:-1], None]),
        edit_choice(prompt_logprobs=lambda old: [*old[:-1], {"5": {"logprob": -1.0}}]),
        lambda *_: (200, '{"choices": []}'),
    ],
)
def test_invalid_response_is_never_a_score(teacher, server, intercept):
    server.intercept = intercept
    with pytest.raises(UserError, match="a response whose"):
        score_targets(teacher)


@pytest.mark.parametrize(
    ("intercept", "message"),
    [
        (edit_choice(finish_reason="abort"), "finish_reason abort"),
        (edit_choice(token_ids=lambda old: old[:1]), "not the requested max_tokens = 2"),
        (edit_choice(logprobs={"token_logprobs": [-1.0]}), "do not cover its 2 tokens"),
    ],
)
def test_incomplete_response_is_never_a_proposal(teacher, server, intercept, message):
    server.intercept = intercept
    with pytest.raises(UserError, match=message):
        sample_proposal(teacher, max_tokens=2)


def test_error_omits_api_key(server, tokenizer, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", "secret-key-123")
    server.intercept = lambda *_: (400, "bad request from secret-key-123")
    with pytest.raises(UserError, match=r"bad request from \[key\]"):
        RemoteTeacher.connect(server.make_endpoint(api_key_env="TEACHER_KEY"), tokenizer, max_context=8192)


def test_results_arrive_in_submission_order(teacher, server):
    last_response_ready = threading.Event()
    response_count = itertools.count(1)

    def delay_first_request(path, request, response):
        if request["prompt"][-1] == 10:
            last_response_ready.wait(10)
        elif next(response_count) == 3:
            last_response_ready.set()

    server.intercept = delay_first_request
    resumed = []

    async def score_token(token_id):
        await teacher.score(PROMPT, [token_id], None, RequestOrigin("teacher"))
        resumed.append(token_id)

    event_loop.run(event_loop.gather(map(score_token, range(10, 14))), [teacher])
    assert resumed == [10, 11, 12, 13]


def test_reset_detects_another_model_under_the_same_name(teacher, server):
    teacher.reset()
    server.card["root"] = "another/model"
    with pytest.raises(UserError, match=r"changed during the run.*root"):
        teacher.reset()
