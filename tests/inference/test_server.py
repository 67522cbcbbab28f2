import concurrent.futures
import dataclasses
import gc
import json
import random
import sys

import httpx2
import numpy as np
import openai
import pytest
import transformers

from tact_jax.dialogue.actions import ACTION_TYPES, make_action_format
from tact_jax.engine.engine import Engine
from tact_jax.engine.grammar import Grammar
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.inference.local_model import LocalModel
from tact_jax.inference.server import constraints
from tact_jax.inference.server.detokenizer import IncrementalDetokenizer
from tact_jax.language_model import Prompt, RequestOrigin, Sampling
from tact_jax.utils import event_loop
from tact_jax.utils.compilation import get_compile_timer
from tests.support import oracle, tiny
from tests.support.runs import wait_until
from tests.support.serving import run_server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client, about /v1/completions.

API_KEY = "test-key"
MAX_REQUESTS = 16
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where is my order?"}]
CHAT = {"model": "tiny", "messages": MESSAGES, "max_tokens": 12}
ENDLESS_CHAT = CHAT | {"max_tokens": 8000, "extra_body": {"ignore_eos": True}}


def make_local_model(directory, **options):
    model = tiny.load_model(directory)
    profile = dataclasses.replace(model.profile, token_buckets=(64,), row_buckets=(16,))
    tokenizer = ChatTokenizer(directory)
    grammar = Grammar(tokenizer.vocabulary.values(), tokenizer)
    engine = Engine(dataclasses.replace(model, profile=profile), tiny.ENGINE, grammar=grammar)
    return LocalModel(engine, tokenizer, **options)


def make_client(base_url, api_key=API_KEY):
    return openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)


@pytest.fixture(scope="module")
def directory(models):
    return models.make_random_model("llama")


@pytest.fixture(scope="module")
def hf_tokenizer(directory):
    return transformers.AutoTokenizer.from_pretrained(directory)


@pytest.fixture(scope="module")
def served_model(directory):
    return make_local_model(directory)


@pytest.fixture(scope="module")
def base_url(served_model):
    with run_server(served_model, api_key=API_KEY, max_requests=MAX_REQUESTS) as url:
        yield url


@pytest.fixture(scope="module")
def client(base_url):
    with make_client(base_url) as openai_client:
        yield openai_client


@pytest.fixture(scope="module")
def http(base_url):
    headers = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
    with httpx2.Client(base_url=base_url.removesuffix("/v1"), headers=headers) as http_client:
        yield http_client


def encode_messages(hf_tokenizer, messages):
    return hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)["input_ids"]


def create_chat(client, **changes):
    return client.chat.completions.create(**CHAT | changes)


def wait_until_idle(http, served_model):
    wait_until(lambda: http.get("/health").json()["requests"] == 0)
    wait_until(lambda: not served_model.engine.has_unfinished_requests)


def test_models_lists_served_model(client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len, model.tact) == ("tiny", 8192, {"revision": "tiny-revision"})
    assert client.models.retrieve("tiny").id == "tiny"


def test_greedy_chat_matches_oracle(client, directory, hf_tokenizer):
    response = create_chat(client, temperature=0, logprobs=True, top_logprobs=3, extra_body={"return_token_ids": True})
    (choice,) = response.choices
    prompt_ids = encode_messages(hf_tokenizer, MESSAGES)
    rows = oracle.compute_log_distributions(directory, prompt_ids + choice.token_ids[:-1])[len(prompt_ids) - 1 :]

    openai.types.chat.ChatCompletion.model_validate(response.model_dump())
    assert response.prompt_token_ids == prompt_ids
    assert choice.token_ids == rows[:, : len(hf_tokenizer)].argmax(axis=1).tolist()
    assert choice.message.content == hf_tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert choice.finish_reason == "length"
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(prompt_ids), 12)
    top_logprobs = [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content]
    np.testing.assert_allclose(top_logprobs, -np.sort(-rows)[:, :3], atol=1e-4)
    token_bytes = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert token_bytes.decode(errors="replace") == hf_tokenizer.decode(choice.token_ids)


def test_stream_equals_whole_response(client):
    settings = {"n": 3, "seed": 7, "temperature": 1, "top_p": 0.9}
    expected = create_chat(client, **settings)
    with client.chat.completions.stream(**CHAT | settings, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        actual = stream.current_completion_snapshot

    texts = [choice.message.content for choice in expected.choices]
    assert len(set(texts)) == 3
    assert [choice.message.content for choice in actual.choices] == texts
    assert [choice.message.role for choice in actual.choices] == ["assistant"] * 3
    assert [choice.finish_reason for choice in actual.choices] == [choice.finish_reason for choice in expected.choices]
    assert actual.usage == expected.usage


def test_requests_without_seed_differ(client):
    assert create_chat(client).choices[0].message.content != create_chat(client).choices[0].message.content


def test_content_parts_and_neutral_parameters_change_nothing(client):
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    neutral = {"presence_penalty": 0.0, "tools": [], "user": "ann", "stop": None, "extra_body": {"top_k": -1}}
    actual = create_chat(client, messages=messages, seed=1, **neutral)
    expected = create_chat(client, messages=[MESSAGES[0], {"role": "user", "content": "One.\nTwo."}], seed=1)
    assert actual.choices == expected.choices


@pytest.mark.parametrize("stream", [False, True])
def test_stop_string_ends_text_before_its_match(client, http, served_model, stream):
    text = create_chat(client, seed=3, max_tokens=30).choices[0].message.content
    stop = text[30:42]
    response = create_chat(client, **ENDLESS_CHAT, seed=3, stop=["never matches", stop], stream=stream)
    choices = [chunk.choices[0] for chunk in response] if stream else response.choices
    assert "".join((choice.delta if stream else choice.message).content for choice in choices) == text[:30]
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", stop)
    wait_until_idle(http, served_model)


def test_stop_token_is_counted_and_not_decoded(client, hf_tokenizer):
    request = {"model": "tiny", "prompt": [5, 6], "seed": 0, "max_tokens": 8}
    token_ids = client.completions.create(**request, extra_body={"return_token_ids": True}).choices[0].token_ids
    response = client.completions.create(**request, extra_body={"stop_token_ids": [token_ids[4]]})
    (choice,) = response.choices
    assert choice.text == hf_tokenizer.decode(token_ids[:4])
    assert (choice.finish_reason, choice.stop_reason, response.usage.completion_tokens) == ("stop", token_ids[4], 5)


def test_prompt_logprobs_match_oracle(client, directory):
    prompts = [tiny.make_token_ids(70, 0), [5]]
    response = client.completions.create(model="tiny", prompt=prompts, max_tokens=1, extra_body={"prompt_logprobs": 2})
    first_entry, *entries = response.choices[0].prompt_logprobs
    rows = oracle.compute_log_distributions(directory, prompts[0][:-1])

    assert first_entry is None
    assert response.choices[1].prompt_logprobs == [None]
    for token, entry, row in zip(prompts[0][1:], entries, rows, strict=True):
        assert set(map(int, entry)) == {token, *np.argsort(-row)[:2]}
        assert entry[str(token)]["logprob"] == pytest.approx(row[token], abs=1e-4)
        assert abs(entry[str(token)]["rank"] - (1 + (row > row[token]).sum())) <= 1  # Near ties may swap.


def test_echo_scores_text_prompt(client, directory, hf_tokenizer):
    text = "<|im_start|>user\nWhere is my order?"
    token_ids = hf_tokenizer.encode(text)
    (choice,) = client.completions.create(model="tiny", prompt=text, max_tokens=0, echo=True, logprobs=1).choices
    logprobs = choice.logprobs

    assert choice.text == text
    assert "".join(logprobs.tokens) == text
    assert logprobs.text_offset == [len("".join(logprobs.tokens[:index])) for index in range(len(token_ids))]
    assert logprobs.token_logprobs[0] is None
    expected = oracle.compute_logprobs(directory, token_ids[:1], token_ids[1:])
    np.testing.assert_allclose(logprobs.token_logprobs[1:], expected, atol=1e-4)


def test_tokenize_and_detokenize_match_transformers(http, hf_tokenizer):
    text = "<|im_start|>café 你好"
    token_ids = http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert token_ids == hf_tokenizer.encode(text)
    assert http.post("/detokenize", json={"tokens": token_ids}).json() == {"prompt": text}
    assert http.post("/tokenize", json={"messages": MESSAGES}).json()["tokens"] == encode_messages(
        hf_tokenizer, MESSAGES
    )


def test_tact_extension_matches_local_model(http, directory):
    model = make_local_model(directory, score_temperatures={"teacher": 0.7})
    output_format = make_action_format(ACTION_TYPES)
    origin = RequestOrigin("teacher")
    sampling = Sampling(temperature=0.7, max_tokens=30)
    expected = event_loop.run(model.sample(Prompt(MESSAGES), sampling, 5, output_format, origin), [model.engine])
    options = {"revision": "tiny-revision"}
    options["output_format"] = {"openings": output_format.openings, "pattern": output_format.pattern}
    request = {"temperature": 0.7, "seed": 5, "max_tokens": 30, "return_token_ids": True, "tact": options}

    (sampled,) = http.post("/v1/completions", json=request | {"prompt": expected.prompt_ids}).json()["choices"]
    options["score_start"] = len(expected.prompt_ids)
    request |= {"prompt": expected.prompt_ids + expected.token_ids, "prompt_logprobs": 0}
    (scored,) = http.post("/v1/completions", json=request).json()["choices"]
    request["prompt"] = [*expected.prompt_ids, 5]
    rejection = http.post("/v1/completions", json=request)

    assert sampled["token_ids"] == expected.token_ids
    np.testing.assert_allclose(sampled["policy_logprobs"], expected.policy_logprobs, atol=1e-4)
    np.testing.assert_allclose(scored["policy_logprobs"], expected.policy_logprobs, atol=1e-4)
    logprobs = [value["logprob"] for entry in scored["prompt_logprobs"] if entry for value in entry.values()]
    np.testing.assert_allclose(logprobs, expected.logprobs, atol=1e-4)
    assert rejection.status_code == 400
    assert "breaks the output format" in rejection.json()["error"]["message"]


def test_formats_that_overflow_grammar_table_take_turns(client):
    """Each pattern has about 600 states, and the table holds 1,024."""
    properties = {"score": {"type": "integer", "minimum": 8, "maximum": 11}, "pad": {"const": "x" * 600}}
    schema = {"type": "object", "properties": properties, "required": ["score", "pad"]}
    response_format = {"type": "json_schema", "json_schema": {"name": "rating", "schema": schema}}
    choices = ["a.", "a.[" + "é" * 300]
    requests = [{"response_format": response_format}, {"extra_body": {"structured_outputs": {"choice": choices}}}] * 2

    def generate_texts(request):
        return [
            choice.message.content for choice in create_chat(client, **request, max_tokens=700, n=4, seed=0).choices
        ]

    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        texts = list(executor.map(generate_texts, requests))
    assert {json.loads(text)["score"] for text in texts[0]} <= {8, 9, 10, 11}
    assert set(texts[1]) <= set(choices)
    assert texts[2:] == texts[:2]


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (constraints.Constraint.from_regex("^a{2000}$"), "limit is 1023"),
        (constraints.Constraint(pattern="("), "regex|DFA|NFA"),
        (
            constraints.Constraint(json_schema='{"items": {"type": "number", "maximum": 1}}'),
            "'maximum' is not supported",
        ),
        (constraints.Constraint(json_schema='{"$ref": "other.json"}'), "must start with"),
    ],
)
def test_unusable_constraint_is_rejected(served_model, constraint, message):
    with pytest.raises(ValueError, match=message):
        constraints._compile_automaton(constraint, served_model.engine.grammar.vocabulary)


def test_json_object_format_accepts_only_json_objects(served_model):
    tokenizer = served_model.tokenizer
    grammar = Grammar(tokenizer.vocabulary.values(), tokenizer)
    automaton = constraints._compile_automaton(constraints.Constraint.create_json_object(), grammar.vocabulary)
    initial_state = grammar.add_automaton(automaton)

    def is_accepted(text):
        try:
            return bool(grammar.list_states(initial_state, [*tokenizer.encode(text), tokenizer.end_of_turn_token_id]))
        except ValueError:
            return False

    text = json.dumps({"a": [{"b": -1.5e-9, "c": 'é\n"'}, None], "d": {}, "e": [[True, 0]]}, ensure_ascii=False)
    assert is_accepted(text)
    assert not is_accepted("[]")
    for index in range(len(text)):
        if is_accepted(mutation := text[:index] + text[index + 1 :]):
            assert isinstance(json.loads(mutation), dict)


def test_slow_constraint_times_out(client, monkeypatch):
    monkeypatch.setattr(constraints, "_COMPILE_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(openai.BadRequestError, match="did not compile"):
        create_chat(client, extra_body={"structured_outputs": {"regex": "[ab]*a[ab]{20}"}})


@pytest.mark.parametrize(
    ("changes", "status", "param"),
    [
        ({"model": "other"}, 404, "model"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "x", "name": "Ann"}]}, 400, "messages.0.name"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, None),
        ({"temperature": -1}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"top_p": 0}, 400, "top_p"),
        ({"max_tokens": "5"}, 400, "max_tokens"),
        ({"max_tokens": 8192}, 400, "messages"),
        ({"n": MAX_REQUESTS + 1}, 400, "n"),
        ({"stop": ""}, 400, "stop"),
        ({"stop_token_ids": [-1]}, 400, "stop_token_ids"),
        ({"presence_penalty": 0.5}, 400, "presence_penalty"),
        ({"tools": [{"type": "function"}]}, 400, "tools"),
        ({"response_format": {"type": "grammar"}}, 400, "response_format.type"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"tempreature": 1}, 400, "tempreature"),
        ({"prompt": []}, 400, "prompt"),
        ({"prompt": [5, 2**40]}, 400, "prompt"),
        ({"prompt": [5, "a"]}, 400, "prompt.1"),
        ({"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ({"prompt": "a", "stream": True, "prompt_logprobs": 0}, 400, "stream"),
        ({"prompt": "a", "tact": {"revision": "other"}}, 404, "tact.revision"),
    ],
)
def test_invalid_request_gets_openai_error(http, changes, status, param):
    path, body = ("/v1/completions", changes) if "prompt" in changes else ("/v1/chat/completions", CHAT | changes)
    response = http.post(path, content=json.dumps(body))
    error = response.json()["error"]
    assert response.status_code == status
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["param"] == param


@pytest.mark.parametrize(
    ("path", "request_options", "status"),
    [
        ("/v1/completions", {"content": b"{"}, 400),
        ("/v1/completions", {"content": b"[]"}, 400),
        ("/v1/completions", {"content": b"[" * 100_000}, 400),
        ("/v1/completions", {"content": b" " * (4 * 2**20 + 1)}, 413),
        ("/v1/completions", {"content": b"{}", "headers": {"Content-Type": "text/plain"}}, 415),
        ("/v1/completions", {"content": b"{}", "headers": {"Authorization": "Bearer wrong"}}, 401),
        ("/tokenize", {"content": b"{}", "headers": {"Authorization": ""}}, 401),
        ("/v1/embeddings", {}, 404),
        ("/v1/models", {}, 405),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_invalid_http_gets_openai_error(http, path, request_options, status):
    response = http.post(path, **request_options)
    assert response.status_code == status
    assert response.json()["error"]["message"]


def test_full_queue_gets_429_until_client_disconnects(client, http, served_model):
    with create_chat(client, **ENDLESS_CHAT, n=MAX_REQUESTS, stream=True) as stream:
        next(stream)
        with pytest.raises(openai.RateLimitError):
            create_chat(client)
    token_count = served_model.engine.usage["other"].tokens_computed
    wait_until_idle(http, served_model)
    assert served_model.engine.usage["other"].tokens_computed - token_count < MAX_REQUESTS * 4000
    assert create_chat(client).choices


def test_client_timeout_aborts_unstreamed_request(client, http, served_model):
    token_count = served_model.engine.usage["other"].tokens_computed
    with pytest.raises(openai.APITimeoutError):
        create_chat(client, **ENDLESS_CHAT, timeout=0.2)
    wait_until_idle(http, served_model)
    assert served_model.engine.usage["other"].tokens_computed - token_count < 4000


def test_concurrent_chats_match_oracle_without_compilation(client, directory, hf_tokenizer):
    """The oracle sees one chat at a time, so any influence of another client's tokens changes a log-probability."""

    def run_chat(index):
        messages = [MESSAGES[0]]
        responses = []
        for turn in range(3):
            messages.append({"role": "user", "content": f"My code is {index}{turn}." * (1 + index)})
            options = {"return_token_ids": True, "top_k": index % 2 * 20}
            response = create_chat(client, messages=messages, logprobs=True, top_logprobs=index % 3, extra_body=options)
            responses.append((list(messages), response.choices[0]))
            messages.append({"role": "assistant", "content": response.choices[0].message.content.replace("<", "")})
        return responses

    program_count = get_compile_timer().program_count
    with concurrent.futures.ThreadPoolExecutor(8) as executor:
        chats = list(executor.map(run_chat, range(8)))
    assert get_compile_timer().program_count == program_count
    for messages, choice in (response for chat in chats for response in chat):
        expected = oracle.compute_logprobs(directory, encode_messages(hf_tokenizer, messages), choice.token_ids)
        np.testing.assert_allclose([entry.logprob for entry in choice.logprobs.content], expected, atol=1e-4)


@pytest.mark.slow
def test_memory_is_flat_over_2000_requests(client, http, served_model):
    def send_request(index):
        messages = [{"role": "user", "content": f"Order {index}, " * 20}]
        response = create_chat(client, messages=messages, stream=index % 2 == 0, logprobs=True, top_logprobs=index % 3)
        if index % 2 == 0:
            with response:  # Disconnects after the first chunk.
                next(response)

    block_counts = []
    for start in range(0, 2000, 500):
        with concurrent.futures.ThreadPoolExecutor(4) as executor:
            list(executor.map(send_request, range(start, start + 500)))
        wait_until_idle(http, served_model)
        gc.collect()
        block_counts.append(sys.getallocatedblocks())
    assert block_counts[-1] - block_counts[0] < 1500  # Less than one Python object for each request.


def test_keyless_server_checks_host_header_and_exits_on_engine_failure(directory, monkeypatch):
    model = make_local_model(directory)

    def fail_step(*_):
        raise RuntimeError("device lost")

    with pytest.raises(RuntimeError, match="device lost"), run_server(model) as url, make_client(url) as client:
        with pytest.raises(openai.PermissionDeniedError):
            create_chat(client, extra_headers={"Host": "tact.test"})
        assert create_chat(client).choices
        monkeypatch.setattr(model.engine.runner, "run_prefill", fail_step)
        with pytest.raises(openai.InternalServerError):
            create_chat(client)


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_incremental_text_equals_text_cut_at_first_stop_string(models, directory, kind):
    tokenizer = ChatTokenizer(directory if kind == "byte_level" else models.make_sentencepiece_model(0))
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices(["the", " order", " ", "é", "你", "🙂", "\n"], k=12)).strip()
        token_ids = tokenizer.encode(text)
        text = tokenizer.decode(token_ids)  # SentencePiece merges spaces.
        start = rng.randrange(len(text))
        stop = rng.choice(["absent", text[start : start + rng.randint(1, 6)]])
        detokenizer = IncrementalDetokenizer(tokenizer, [stop])
        actual = ""
        for token in token_ids:
            actual += detokenizer.add_token(token)
            if detokenizer.matched_stop_string:
                break
        else:
            actual += detokenizer.flush_text()
        assert actual == text.partition(stop)[0]
