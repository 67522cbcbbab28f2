import itertools
import json
import os
import re
import signal
import time

import pytest

from tact_jax.cli.main import main
from tact_jax.errors import UserError
from tact_jax.evaluation.config import JudgeConfig
from tact_jax.evaluation.evaluate import evaluate
from tact_jax.evaluation.judge import judge
from tact_jax.inference import request_executor
from tact_jax.inference.agent import Agent
from tact_jax.inference.endpoint import Endpoint
from tact_jax.language_model import Sampling
from tact_jax.report.report import report
from tests.support import servers
from tests.support.servers import RawResponse, make_completion, make_rating, make_remote_config

# The values of Qwen2.5-7B-Instruct, and a min_p.
GENERATION_CONFIG = {"temperature": 0.6, "top_p": 0.8, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.05}
UNSUPPORTED_TEMPERATURE = {
    "message": "Unsupported value: 'temperature' does not support 0 with this model.",
    "param": "temperature",
    "code": "unsupported_value",
}


def get_vllm_sampling(request):
    """vLLM takes each parameter that the request omits from the model's generation_config.json."""
    return {name: request.get(name, default) for name, default in GENERATION_CONFIG.items()}


@pytest.mark.parametrize("address", ["vllm", "URL"])
def test_generation_config_does_not_change_the_sampling(api, tmp_path, address):
    command = ["evaluate", f"qwen@{address.replace('URL', api.url)}", "--partner=self", "--max_cases=1"]
    command += [f"--gin_bindings=vllm/Endpoint.base_url={api.url!r}", "--gin_bindings=MAX_TURNS=1"]
    assert main([*command, f"--out={tmp_path}/default"]) == 0
    expected = {"temperature": 0.7, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert get_vllm_sampling(api.requests[-1]) == expected
    assert main([*command, f"--out={tmp_path}/top_k", "--gin_bindings=evaluation/Sampling.top_k=5"]) == 0
    assert get_vllm_sampling(api.requests[-1]) == expected | {"top_k": 5}


def test_rejected_neutral_parameter_is_omitted_but_an_explicit_one_is_not(api, tmp_path):
    def make_answer(request):
        for name in ("top_k", "min_p", "repetition_penalty"):
            if name in request:
                return 400, {"message": f"Unrecognized request argument supplied: {name}"}
        return servers.make_speech("Hi.")

    api.answer = make_answer
    assert len(evaluate(make_remote_config(api), tmp_path / "neutral").read_dialogues()) == 1
    assert len(api.requests) == 4 + 2 * 3  # Four turns, and each seat's three rejections.
    (line,) = evaluate(make_remote_config(api, sampling=Sampling(top_k=5)), tmp_path / "explicit").log.read_records()
    assert "top_k" in line["outage"]


def make_reasoning_model(text, accepts_temperature=False):
    """Reasons for 5,000 tokens, which count against max_completion_tokens, and then writes 50."""

    def make_answer(request):
        if request.get("temperature", 1) != 1 and not accepts_temperature:
            return 400, UNSUPPORTED_TEMPERATURE
        token_count = min(request["max_completion_tokens"], 5050)
        usage = {
            "completion_tokens": token_count,
            "completion_tokens_details": {"reasoning_tokens": min(token_count, 5000)},
        }
        return make_completion(text, "stop", usage) if token_count == 5050 else make_completion("", "length", usage)

    return make_answer


@pytest.mark.parametrize("accepts_temperature", [False, True])
def test_openai_reasoning_model_rates(api, played, monkeypatch, capsys, accepts_temperature):
    monkeypatch.setenv("OPENAI_API_KEY", "mock")
    api.answer = make_reasoning_model(make_rating(6), accepts_temperature)
    bindings = [f"--gin_bindings=openai/Endpoint.{item}" for item in (f"base_url={api.url!r}", "concurrency=1")]
    assert main(["judge", str(played.path), "--judge=gpt-5@openai", *bindings]) == 0
    assert len(api.requests) == 3 + 1
    assert "top_k" not in api.requests[0]
    table = report([played.path]).tables[0]
    assert table.rows[0][1] == "6.00"
    for output in (capsys.readouterr().out, str(table.notes)):
        assert ("gpt-5 accepts no temperature" in output) != accepts_temperature


@pytest.mark.parametrize(("max_tokens", "action_type"), [(50, "speak"), (49, "none")])
def test_reasoning_budget_does_not_extend_the_visible_token_limit(api, tmp_path, max_tokens, action_type):
    api.answer = make_reasoning_model(servers.make_speech("Hi."))
    agent = api.make_endpoint(max_tokens_parameter="max_completion_tokens")
    config = make_remote_config(
        api, agent=agent, partner="self", sampling=Sampling(temperature=0.7, max_tokens=max_tokens)
    )
    (dialogue,) = evaluate(config, tmp_path).read_dialogues().values()
    assert dialogue["turns"][0]["action"]["action_type"] == action_type
    assert dialogue["turns"][0]["default_temperature"]


def test_explicit_temperature_is_never_omitted(api, played):
    api.answer = make_reasoning_model(make_rating(6))
    (key,) = judge([played], [JudgeConfig(model=api.make_endpoint(temperature=0.2))])
    assert not played.read_scores(key)
    assert all(request["temperature"] == 0.2 for request in api.requests)


MALFORMED_BODIES = [
    *(b"", b"<html>Gateway</html>", b"null", b"5", b"[]", b"{}", b"\xff\xfe", b'{"choices": [', b"[" * 200_000),
    *(json.dumps({"choices": choices}).encode() for choices in (5, "text", {}, [], [None], [5], [{"message": "Hi"}])),
    *(make_completion(content).body for content in (5, True, ["Hi"], {"text": "Hi"}, None, "")),
    *(make_completion("Hi", finish_reason).body for finish_reason in (5, [], "content_filter")),
]


def test_malformed_response_is_an_outage(api, tmp_path):
    responses = [RawResponse(body) for body in MALFORMED_BODIES]
    responses += [RawResponse(body, 429) for body in (b"[]", b'{"error": [1]}', b'{"error": {"code": []}}')]
    responses += [
        RawResponse(b"not gzip", headers={"Content-Encoding": "gzip"}),
        RawResponse(b"{", headers={"Content-Length": 100}),
        RawResponse(b"", 503, {"Retry-After": "soon"}),
        RawResponse(itertools.repeat(b" " * 2**20)),
    ]
    api.answer = lambda request: responses[len(api.requests) - 1]
    (line,) = evaluate(
        make_remote_config(api, agent=api.make_endpoint(attempts=len(responses))), tmp_path
    ).log.read_records()
    assert len(api.requests) == len(responses)
    assert line["outage"] == "a response of more than 8,388,608 bytes"


def test_invalid_token_count_is_missing_and_never_a_number(api, tmp_path):
    usages = [{"completion_tokens": count} for count in ("n/a", "7", -1, 0, 1.5, True, [], 10**400)] + [None, "n/a"]

    dialogue_counter = itertools.count()

    def make_answer(request):  # Dialogues run concurrently, so each carries its index in its history.
        match = re.search(r"Dialogue (\d+)\.", str(request))
        index = int(match[1]) if match else next(dialogue_counter)
        return make_completion(
            servers.make_speech(f"Dialogue {index}."), usage=[*usages, {"completion_tokens": 9}][index]
        )

    api.answer = make_answer
    config = make_remote_config(api, partner="self", max_cases=len(usages) + 1)
    assert len(evaluate(config, tmp_path).read_dialogues()) == 11
    result = report([tmp_path])
    tokens = result.comparisons[0].rows[0].means["tokens"]
    assert (tokens.value, tokens.cases) == (18, 1)
    assert "Only 1 of the 11 dialogues" in str(result.tables[0].notes)


def test_error_text_has_no_escape_codes(api, played, capsys):
    api.answer = lambda request: RawResponse("\x1b[2J\x9b31mdenied\x07".encode(), 403)
    with pytest.raises(UserError, match=r"\\x1b\[2J\\x9b31mdenied\\x07"):
        judge([played], [JudgeConfig(model=api.make_endpoint())])


def test_agent_reports_a_malformed_response_as_a_user_error(api):
    api.answer = lambda request: RawResponse(b'{"choices": 5}')
    agent = Agent(make_remote_config(api))
    with pytest.raises(UserError, match="not a chat completion"):
        agent.act(agent.start({"scenario": "Rent.", "goal_a": "Lower it.", "goal_b": "Keep it."}))


@pytest.mark.parametrize(
    "base_url", ["http://", "http://[::1", "http://host:port/v1", "http://host:99999", "http://a..b"]
)
def test_malformed_base_url_is_refused(base_url):
    with pytest.raises(UserError, match="base_url"):
        Endpoint(base_url=base_url, model="mock")


def generate_slow_body():
    for _ in range(1000):
        yield b" "
        time.sleep(0.02)


def test_timeout_limits_the_whole_response(api, tmp_path):
    api.answer = lambda request: RawResponse(generate_slow_body())
    (line,) = evaluate(
        make_remote_config(api, agent=api.make_endpoint(timeout=0.3, attempts=1)), tmp_path
    ).log.read_records()
    assert line["outage"] == "no complete response within Endpoint.timeout = 0.3 s"


def test_sigterm_cancels_a_slow_response_and_keeps_finished_ratings(api, played, monkeypatch):
    def generate_body():
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGTERM)
        yield from generate_slow_body()

    monkeypatch.setattr(request_executor, "SIGTERM_GRACE_SECONDS", 0.1)
    api.answer = lambda request: make_rating(5) if len(api.requests) == 1 else RawResponse(generate_body())
    started = time.monotonic()
    assert main(["judge", str(played.path), f"--judge=mock@{api.url}", "--gin_bindings=Endpoint.concurrency=1"]) == 75
    assert time.monotonic() - started < 10  # The body takes 20 s.
    assert len(played.read_scores(*played.read_judges())) == 1
