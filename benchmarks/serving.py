"""Measures chat servers on SmolLM2-135M in float32. It starts each server on a loopback port.

`throughput` runs concurrent multi-turn chats, streamed and greedy, and counts completion tokens per second.
`memory` sends many short requests to `tact serve`, and compares the last replies with those of transformers.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import os
import random
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import httpx2
import openai
import psutil

from benchmarks import llama_cpp_baseline
from tact_jax.model.checkpoint import Checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVERS = ("tact", "transformers", "llama_cpp")
_SYSTEM_PROMPT = (
    "You are the support agent of an online shop for outdoor equipment. Orders ship within two business days, and "
    "arrive within a week. Customers can return unused items for 30 days, and refunds go to the original payment "
    "method. A damaged item is replaced free of charge. Never promise a delivery date, and never discuss another "
    "customer's order. Address the customer's question first, then offer one next step."
)
_ITEMS = ("tent", "backpack", "rain jacket", "sleeping bag", "camping stove", "headlamp", "kayak paddle", "hammock")
_FIRST_QUESTION = (
    "My order number is {code}. I bought a {item} ten days ago. Write to me about the status of order {code}."
)
_LATER_QUESTIONS = (
    "Please repeat my order number, and explain step by step how I can return the {item} if it arrives too late.",
    "What happens if the {item} is damaged when I open the box? Describe everything that I would have to do.",
    "How do I take care of a {item}, so that it lasts for many years? Please give me several tips.",
)
_CONTEXT_LENGTH = 1024  # Of each llama.cpp slot.
_MEMORY_TURN_COUNT = 5
_MEMORY_MAX_TOKENS = 2


@dataclasses.dataclass(frozen=True)
class RunningServer:
    """`process_id` is None for llama.cpp, whose memory is not measured."""

    base_url: str
    model_name: str
    process_id: int | None


@dataclasses.dataclass(frozen=True)
class Reply:
    """One turn of a chat."""

    messages: list[Any]
    text: str
    token_count: int
    first_token_seconds: float


@contextlib.contextmanager
def start_server(
    name: str, options: argparse.Namespace, tact_arguments: Sequence[str] = ()
) -> Generator[RunningServer]:
    """Yields the server once it responds, and terminates it on exit."""
    checkpoint = Checkpoint.from_name(MODEL)
    checkpoint.get_weight_files()
    model_directory = str(checkpoint.directory)
    if name == "llama_cpp":
        with tempfile.TemporaryDirectory() as temporary_directory:
            path = Path(temporary_directory, "model.gguf")
            llama_cpp_baseline.write_gguf(checkpoint.directory, path)
            with llama_cpp_baseline.run_server(options.llama_server, path, options.clients, _CONTEXT_LENGTH) as url:
                yield RunningServer(f"{url}/v1", "model", None)
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = tact_arguments if name == "tact" else shlex.split(options.transformers_arguments)
    program = str(Path(sys.executable).with_name(name))
    command = [program, "serve", model_directory, "--host=127.0.0.1", f"--port={port}", *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    raise RuntimeError(f"This command failed: {shlex.join(command)}")
                time.sleep(0.2)
            yield RunningServer(f"http://127.0.0.1:{port}/v1", model_directory, process.pid)
        finally:
            process.terminate()


def _is_healthy(port: int) -> bool:
    try:
        return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False


async def run_chats(
    server: RunningServer, system_prompt: str, chats: Sequence[Sequence[str]], max_tokens: int, client_count: int
) -> list[list[Reply]]:
    """Each chat is a list of user messages. A client sends its next message as soon as it has a reply."""
    semaphore = asyncio.Semaphore(client_count)

    async def run_chat(client: openai.AsyncOpenAI, questions: Sequence[str]) -> list[Reply]:
        messages = [{"role": "system", "content": system_prompt}]
        replies = []
        async with semaphore:
            for question in questions:
                messages = [*messages, {"role": "user", "content": question}]
                replies.append(await _stream_reply(client, server.model_name, messages, max_tokens))
                messages = [*messages, {"role": "assistant", "content": replies[-1].text}]
        return replies

    # llama-server closes a connection after a stream, which fails the next request that reuses it.
    http_client = openai.DefaultAsyncHttpxClient(trust_env=False, limits=httpx2.Limits(max_keepalive_connections=0))
    async with openai.AsyncOpenAI(
        base_url=server.base_url, api_key="unused", max_retries=0, http_client=http_client
    ) as client:
        return await asyncio.gather(*(run_chat(client, questions) for questions in chats))


async def _stream_reply(client: openai.AsyncOpenAI, model_name: str, messages: list[Any], max_tokens: int) -> Reply:
    start_time = time.perf_counter()
    first_token_time = None
    text = ""
    token_count = 0
    async for chunk in await client.chat.completions.create(
        model=model_name,
        messages=messages,
        temperature=0,
        max_tokens=max_tokens,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.choices and (content := chunk.choices[0].delta.content):
            first_token_time = first_token_time or time.perf_counter()
            text += content
        if chunk.usage:
            token_count = chunk.usage.completion_tokens
    assert token_count, "The server reported no usage."
    return Reply(messages, text, token_count, (first_token_time or time.perf_counter()) - start_time)


def measure_throughput(options: argparse.Namespace) -> int:
    """Prints one line for each server. Returns 1 if a reply contains another client's order number."""
    codes = [str(code) for code in random.Random(0).sample(range(10_000, 100_000), options.clients)]
    templates = [_FIRST_QUESTION, *(_LATER_QUESTIONS * options.turns)][: options.turns]
    chats = [
        [template.format(code=code, item=_ITEMS[index % len(_ITEMS)]) for template in templates]
        for index, code in enumerate(codes)
    ]
    first_texts: list[str] = []
    status = 0
    for name in options.servers:
        with start_server(name, options) as server:
            asyncio.run(run_chats(server, "Be brief.", [["Hello."]] * 2, 4, options.clients))  # Warm-up.
            start_time = time.perf_counter()
            chat_replies = asyncio.run(run_chats(server, _SYSTEM_PROMPT, chats, options.max_tokens, options.clients))
            seconds = time.perf_counter() - start_time
        replies = [reply for chat in chat_replies for reply in chat]
        token_count = sum(reply.token_count for reply in replies)
        texts = [reply.text for reply in replies]
        first_texts = first_texts or texts
        equal_count = sum(text == first_text for text, first_text in zip(texts, first_texts, strict=True))
        mentions = [
            code == client_code
            for client_code, chat in zip(codes, chat_replies, strict=True)
            for reply in chat
            for code in codes
            if code in reply.text
        ]
        print(
            f"{name}: {token_count / seconds:.1f} tokens/s ({token_count} tokens in {seconds:.1f} s); "
            f"median time to first token {statistics.median(reply.first_token_seconds for reply in replies):.2f} s; "
            f"{equal_count} of {len(replies)} replies equal those of {options.servers[0]}; "
            f"{mentions.count(True)} contain their client's order number, and {mentions.count(False)} another's",
            flush=True,
        )
        if not all(mentions):
            status = 1
    return status


def measure_memory(options: argparse.Namespace) -> int:
    """Prints the resident memory after each tenth of the requests. Returns 1 if a last reply is not transformers'."""
    rng = random.Random(0)
    chat_count = max(options.requests // 10 // _MEMORY_TURN_COUNT, 1)
    # A cache of one context length, so that the requests evict it several times over.
    with start_server("tact", options, ["--gin_bindings=EngineConfig.cache_gib=0"]) as server:
        process = psutil.Process(server.process_id)
        print(f"0 requests: {process.memory_info().rss / 2**20:.0f} MiB", flush=True)
        for round_number in range(1, 11):
            chats = [[f"Say {rng.randrange(1000)}" for _ in range(_MEMORY_TURN_COUNT)] for _ in range(chat_count)]
            chat_replies = asyncio.run(run_chats(server, "Repeat.", chats, _MEMORY_MAX_TOKENS, options.clients))
            request_count = round_number * chat_count * _MEMORY_TURN_COUNT
            print(f"{request_count} requests: {process.memory_info().rss / 2**20:.0f} MiB", flush=True)
    replies = [chat[-1] for chat in chat_replies[-options.clients :]]
    expected_texts = _generate_with_transformers(replies)
    equal_count = sum(reply.text == expected for reply, expected in zip(replies, expected_texts, strict=True))
    print(f"{equal_count} of the last {len(replies)} replies equal those that transformers gives for each chat alone")
    return int(equal_count < len(replies))


def _generate_with_transformers(replies: Sequence[Reply]) -> list[str]:
    import transformers

    directory = Checkpoint.from_name(MODEL).directory
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype="float32")
    texts = []
    for reply in replies:
        inputs = tokenizer.apply_chat_template(reply.messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, do_sample=False, max_new_tokens=_MEMORY_MAX_TOKENS)
        texts.append(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return texts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=("throughput", "memory"))
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--max_tokens", type=int, default=48)
    parser.add_argument("--requests", type=int, default=2000, help="for `memory`")
    parser.add_argument("--llama_server", default="llama-server", metavar="PROGRAM")
    # By default it takes most of the memory for its cache, in pages too large to share these prefixes.
    transformers_arguments = (
        "--continuous-batching --device=cpu --dtype=float32 --log-level=error "
        "--cb-block-size=32 --cb-num-blocks=768 --cb-max-batch-tokens=512"
    )
    parser.add_argument("--transformers_arguments", default=transformers_arguments, help="default: %(default)s")
    options = parser.parse_args()
    return measure_throughput(options) if options.measurement == "throughput" else measure_memory(options)


if __name__ == "__main__":
    sys.exit(main())
