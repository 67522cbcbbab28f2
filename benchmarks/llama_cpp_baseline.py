"""Replays a batch's sampling calls on llama.cpp's server, on loopback, with its prompt cache. Llama models only."""

import concurrent.futures
import contextlib
import functools
import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  Lets NumPy read bf16.
import numpy as np
import safetensors.numpy

from benchmarks.calls import Call
from tact_jax.model.config import read_config

_NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def write_gguf(directory: Path, path: Path) -> None:
    """Converts a SmolLM2 checkpoint to a float32 GGUF file."""
    config = read_config(directory)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(len(config.layer_types))
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    bpe = json.loads((directory / "tokenizer.json").read_bytes())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]])
    # Only the chat API needs these.
    chat = json.loads((directory / "tokenizer_config.json").read_bytes())
    writer.add_chat_template(chat["chat_template"])
    writer.add_eos_token_id(bpe["vocab"][chat["eos_token"]])
    control_ids = {int(token) for token in chat["added_tokens_decoder"]}
    token_types = gguf.TokenType
    writer.add_token_types(
        [token_types.CONTROL if token in control_ids else token_types.NORMAL for token in range(len(bpe["vocab"]))]
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(config.layer_types))
    for name, array in safetensors.numpy.load_file(directory / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp pairs adjacent features in RoPE.
            array = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight",))), array.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def run_server(program: str, model: Path, slot_count: int, context_length: int) -> Generator[str]:
    """Starts llama-server with `slot_count` slots of `context_length` tokens each, and yields its base URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    thread_count = len(os.sched_getaffinity(0))
    options = {
        "--model": model,
        "--host": "127.0.0.1",
        "--port": port,
        "--parallel": slot_count,
        "--ctx-size": slot_count * context_length,
        "--threads": thread_count,
    }
    command = [program, "--offline", "--cache-ram", "0", *(str(part) for option in options.items() for part in option)]

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_ready(port):
                if server.poll() is not None:
                    raise RuntimeError(f"This command failed: {' '.join(command)}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def _request_completion(base_url: str, call: Call, slot: int) -> None:
    body: dict[str, Any] = {"prompt": call["prompt_ids"], "n_predict": len(call["token_ids"]), "id_slot": slot}
    # Keeps the default top-k: without one the server sorts the full vocabulary for every token.
    body |= {"cache_prompt": True, "ignore_eos": True, "temperature": 0.7, "seed": 0}
    with _NO_PROXY_OPENER.open(f"{base_url}/completion", json.dumps(body).encode()) as response:
        answer = json.load(response)
    assert answer["tokens_predicted"] == len(call["token_ids"])


def _is_ready(port: int) -> bool:
    try:
        return bool(_NO_PROXY_OPENER.open(f"http://127.0.0.1:{port}/health").status == 200)
    except OSError:
        return False


def replay_sampling(
    program: str, student: Path, teacher: Path, calls: Sequence[Call], output_directory: Path
) -> dict[str, float]:
    """Returns the seconds of each sampling stage. Each growing prompt is pinned to a slot that caches its history."""
    dialogues = sorted({call["dialogue"] for call in calls})
    context_length = max(len(call["prompt_ids"]) + len(call["token_ids"]) for call in calls) + 16

    def get_slot(call: Call) -> int:
        offset = {"act": call["turn"] % 2, "reply": 1, "propose": call["branch"] == "strategy"}[call["purpose"]]
        return int(2 * dialogues.index(call["dialogue"]) + offset)

    def run_queue(base_url: str, queue: list[Call]) -> None:
        for call in queue:
            _request_completion(base_url, call, get_slot(call))

    seconds = {}
    for model_directory, purposes in ((student, ("act", "reply")), (teacher, ("propose",))):
        write_gguf(model_directory, output_directory / "model.gguf")
        with run_server(program, output_directory / "model.gguf", 2 * len(dialogues), context_length) as base_url:
            for purpose in purposes:
                queues: dict[int, list[Call]] = {}
                # Replies run in reverse turn order, so that the cached history is never truncated too early.
                for call in sorted(calls, key=lambda call: call["turn"], reverse=purpose == "reply"):
                    if call["purpose"] == purpose:
                        queues.setdefault(call["dialogue"] if purpose == "act" else get_slot(call), []).append(call)
                start_time = time.perf_counter()
                with concurrent.futures.ThreadPoolExecutor(2 * len(dialogues)) as pool:
                    list(pool.map(functools.partial(run_queue, base_url), queues.values()))
                seconds[purpose] = time.perf_counter() - start_time
    return seconds
