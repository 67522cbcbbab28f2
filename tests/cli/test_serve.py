import concurrent.futures
import os
import signal
import socket

import httpx2
import openai
import pytest

from tact_jax.cli.main import main
from tests.support.runs import wait_until, write_run

MESSAGES = [
    {"role": "system", "content": "You are a support agent.\nBe brief."},
    {"role": "user", "content": "Where is my order?"},
    {"role": "assistant", "content": "Which one?"},
    {"role": "user", "content": "Number 42."},
]


def serve_until_sigterm(arguments, send_requests):
    """Runs `tact serve` on this thread. Returns its status, and the result of `send_requests` on another thread."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    statuses = []

    def is_ready():
        try:
            return statuses or httpx2.get(f"http://127.0.0.1:{port}/health").is_success
        except httpx2.ConnectError:
            return False

    def run_client():
        wait_until(is_ready, timeout_seconds=300)
        assert not statuses
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="test-key", max_retries=0) as client:
            try:
                stream = send_requests(client)
            finally:
                os.kill(os.getpid(), signal.SIGTERM)
            return [chunk.choices[0] for chunk in stream]

    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_client)
        try:
            statuses.append(main(["serve", *arguments, f"--port={port}"]))
        finally:
            statuses.append(None)
        return statuses[0], future.result()


@pytest.mark.reference
def test_served_export_matches_transformers_and_drains_on_sigterm(models, tmp_path, monkeypatch, use_profile):
    import transformers

    use_profile(token_buckets=(64,), row_buckets=(16,))
    monkeypatch.setenv("TEST_SERVE_KEY", "test-key")
    write_run(models, "llama", tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "export")]) == 0
    arguments = [str(tmp_path / "export"), "--served_model_name=support", "--api_key_env=TEST_SERVE_KEY"]
    request = {"model": "support", "messages": MESSAGES, "temperature": 0, "max_tokens": 300, "stream": True}
    status, choices = serve_until_sigterm(
        [*arguments, f"--gin_file={models.write_gin_file()}"], lambda client: client.chat.completions.create(**request)
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", dtype="float32")
    inputs = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    )
    unused_rows = list(range(len(tokenizer), model.config.vocab_size))  # A random model would choose them.
    output = model.generate(**inputs, do_sample=False, max_new_tokens=300, suppress_tokens=unused_rows)
    expected = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert status == 0
    assert choices[-1].finish_reason == "length"
    assert "".join(choice.delta.content for choice in choices) == expected


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--host=0.0.0.0", "needs an API key"),
        ("--api_key_env=TEST_UNSET_KEY", "must be the name of an environment variable"),
        ("--port=70000", "--port must be between"),
        ("--max_requests=0", "--max_requests must be at least 1"),
    ],
)
def test_invalid_option_is_rejected_before_loading(capsys, argument, message):
    assert main(["serve", "missing-model", argument]) == 2
    assert message in capsys.readouterr().err


def test_used_port_is_rejected_before_loading(capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert main(["serve", "missing-model", f"--port={listener.getsockname()[1]}"]) == 2
    assert "Cannot listen on 127.0.0.1" in capsys.readouterr().err
