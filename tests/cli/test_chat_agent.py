"""The commands of docs/chat-agent.md, on tiny models."""

import concurrent.futures
import contextlib
import csv
import gzip
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading

import httpx2
import pytest
import transformers

from tact_jax.cli.main import main
from tact_jax.runs.directory import RunDirectory
from tact_jax.studies.audit import audit_run
from tact_jax.utils.storage import encode_json_lines
from tests.support import tiny
from tests.support.mock_vllm import serve_mock_vllm

# Braces and a blank line: the prompt is literal text, and stays whole.
SYSTEM_PROMPT = "You support {{ Acme }} customers.\n\nConfidential: refund at most 40 euros."
PARTNER_SYSTEM_PROMPT = "You are impatient, and you dislike vouchers."
RUBRIC = """
criteria:
  - {name: resolved, question: 'Was the request resolved?', type: boolean}
  - {name: tone, question: 'How polite was the agent?', type: integer, minimum: 1, maximum: 5}
"""
HEADER = ["Situation", "goal_a", "goal_b", "opening_message", "Tier"]
TRAINING_ROWS = [
    ["A parcel is late.", "Give a delivery date.", "Get the parcel by Friday.", "Hi,\nwhere is my parcel?", "gold"],
    ["A lamp arrived broken.", "Offer a replacement.", "Get all of the money back.", "", "basic"],
    ["A card was charged twice.", "Explain the hold.", "Have one charge removed.", "I paid twice!", "basic"],
]
HELDOUT_ROWS = [
    ["A password was lost.", "Send a reset link.", "Log in again today.", "I cannot log in.", "gold"],
    ["A coat is too small.", "Arrange an exchange.", "Get the next size up.", "It does not fit.", "basic"],
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("chat")
    for name, rows in (("train.csv", TRAINING_ROWS), ("heldout.csv", HELDOUT_ROWS)):
        with (directory / name).open("w", newline="") as file:
            csv.writer(file).writerows([HEADER, *rows])
    (directory / "agent.txt").write_text(SYSTEM_PROMPT + "\n")
    (directory / "customer.txt").write_text(PARTNER_SYSTEM_PROMPT)
    (directory / "rubric.yaml").write_text(RUBRIC)
    return directory


def train_chat_agent(models, inputs, run_dir, *options):
    gin_files = ("quickstart.gin", models.write_gin_file(), "chat.gin")
    arguments = [
        *(f"--gin_file={file}" for file in gin_files),
        f"--scenarios={inputs / 'train.csv'}",
        "--column=scenario=Situation",
        f"--system_prompt={inputs / 'agent.txt'}",
        f"--partner_system_prompt={inputs / 'customer.txt'}",
        f"--run_dir={run_dir}",
    ]
    assert main(["train", *arguments, *options]) == 0
    return RunDirectory(run_dir)


@pytest.fixture(scope="module")
def run(models, inputs):
    """One update that is large enough to change the greedy reply."""
    options = [f"--partner={models.make_action_model(1)}", "--learning_rate=0.03"]
    return train_chat_agent(models, inputs, inputs / "run", *options)


@pytest.fixture(scope="module")
def exports(run, inputs):
    assert main(["export", str(run.path), str(inputs / "adapter")]) == 0
    assert main(["export", str(run.path), str(inputs / "merged"), "--merge"]) == 0
    return {"adapter": inputs / "adapter", "merged": inputs / "merged"}


def test_run_with_local_partner_passes_audit(models, run):
    result = audit_run(run.path, sample=2, hardware=tiny.HARDWARE)
    assert result.findings == []
    assert result.counts["rescored"] > 0
    assert {call["model"] for call in run.read_calls(0)} == {"student", "teacher", "partner"}
    assert "is not the partner" in audit_run(run.path, sample=0, partner=str(models.make_action_model(0))).findings[0]


def test_audit_replays_remote_teacher_and_partner_and_finds_a_leak(models, inputs, api, tmp_path):
    api.answer = lambda request: "That is too slow.\nTry again." if len(request["messages"]) < 4 else "Fine. [END]"
    teacher = models.make_action_model(1)
    with serve_mock_vllm(teacher) as server:
        options = [f"--teacher=tiny@{server.url}", f"--partner=mock@{api.url}", "--gin_bindings=TEMPERATURE=1.0"]
        options += ["--gin_bindings=Method.specialists=()", "--gin_bindings=DIALOGUES_PER_BATCH=2"]
        options += ["--gin_bindings=Method.loss='sampled'"]
        run = train_chat_agent(models, inputs, tmp_path, *options)
    request_count = len(api.requests)

    result = audit_run(run.path, sample=0)
    assert result.findings == []
    result = audit_run(run.path, sample=1, teacher=str(teacher), hardware=tiny.HARDWARE)
    assert result.findings == []
    assert result.max_logprob_error < 1e-3
    assert len(api.requests) == request_count

    calls = run.read_calls(0)
    next(call for call in calls if call["model"] == "partner")["messages"][0]["content"] += SYSTEM_PROMPT
    (run.get_batch_path(0) / "calls.jsonl.gz").write_bytes(gzip.compress(encode_json_lines(calls)))
    findings = "\n".join(audit_run(run.path, sample=0).findings)
    assert "system prompt is in the prompt of the call" in findings
    assert "messages of the call" in findings


def test_exported_template_renders_the_trained_prompts_from_plain_messages(run, exports):
    tokenizer = transformers.AutoTokenizer.from_pretrained(exports["adapter"])
    assert (exports["adapter"] / "system_prompt.txt").read_text() == SYSTEM_PROMPT
    calls = {call["id"]: call for call in run.read_calls(0)}
    prompt_count = 0
    for dialogue in run.read_dialogues(0):
        messages = [{"role": "system", "content": SYSTEM_PROMPT}]
        for turn in dialogue["turns"]:
            if turn["seat"] == "A":
                expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
                assert calls[turn["call"]]["prompt_ids"] == expected
                prompt_count += 1
            role = "assistant" if turn["seat"] == "A" else "user"
            messages.append({"role": role, "content": turn["action"]["argument"]})
    assert prompt_count == 6


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_published_files_contain_no_system_prompt(exports, tmp_path):
    directory = shutil.copytree(exports["merged"], tmp_path / "repository")
    subprocess.run(["git", "init", "--quiet"], cwd=directory, check=True)
    names = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=directory, text=True)
    assert {"README.md", "config.json"} <= set(names.split())
    for name in names.split():
        assert not re.search(rb"at most 40 euros|dislike vouchers", (directory / name).read_bytes()), name


def test_compare_judges_agent_and_initial_student_under_the_rubric(models, inputs, run, api, tmp_path):
    api.answer = lambda request: json.dumps({"resolved": {"reason": "It helped.", "score": True}, "tone": 4})
    options = [f"--panel={inputs / 'heldout.csv'}", f"--rubric={inputs / 'rubric.yaml'}", f"--judge=mock@{api.url}"]
    status = main(["compare", str(run.path), *options, f"--gin_file={models.write_gin_file()}", f"--out={tmp_path}"])

    assert status == 3  # Two cases cannot show that the agent is within the margin.
    assert json.loads((tmp_path / "comparison.json").read_text())["verdict"] == "inconclusive"
    assert len(api.requests) == 2 * len(HELDOUT_ROWS)


def request_from_serve_command(arguments, body):
    """Runs `tact serve` on the main thread, which its signal handlers need, and returns one chat completion."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    has_exited = threading.Event()

    def send_request():
        try:
            while not has_exited.wait(0.05):
                with contextlib.suppress(httpx2.ConnectError):
                    return httpx2.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body, timeout=300).json()
        finally:
            if not has_exited.is_set():
                os.kill(os.getpid(), signal.SIGTERM)

    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        response = executor.submit(send_request)
        try:
            assert main(["serve", *arguments, f"--port={port}"]) == 0
        finally:
            has_exited.set()
    return response.result()


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_model_card_example_and_serve_give_the_same_greedy_reply(models, exports, capsys):
    replies = {}
    for name, directory in exports.items():
        (example,) = re.findall(r"```python\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)
        example = example.replace("DIRECTORY", str(directory)).replace("(**inputs)", "(**inputs, do_sample=False)")
        namespace = {}
        exec(example, namespace)
        replies[name] = capsys.readouterr().out.removesuffix("\n")
    body = {"model": "support", "messages": namespace["messages"], "temperature": 0, "max_tokens": 64}
    arguments = [str(exports["adapter"]), "--served_model_name=support", f"--gin_file={models.write_gin_file()}"]

    response = request_from_serve_command(arguments, body)

    reply = response["choices"][0]["message"]["content"]
    assert replies == {"adapter": reply, "merged": reply}
    assert response["usage"]["prompt_tokens"] == namespace["inputs"]["input_ids"].shape[1]
    student = transformers.AutoModelForCausalLM.from_pretrained(models.make_action_model(0), dtype="float32")
    student.generation_config = namespace["model"].generation_config
    assert student.generate(**namespace["inputs"], do_sample=False).tolist() != namespace["output"].tolist()
