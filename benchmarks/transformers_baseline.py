"""Replays a batch's calls with transformers and PEFT, in batches sorted by length."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from benchmarks.calls import Call, select_calls


def load_model(directory: Path, dtype: str = "float32", device: str = "cpu") -> Any:
    """Loads a checkpoint in evaluation mode."""
    return transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=dtype).to(device).eval()


def add_lora(model: Any) -> Any:
    """Attaches an adapter that matches tact_jax's default LoraConfig."""
    return peft.get_peft_model(model, peft.LoraConfig(r=32, lora_alpha=64, target_modules="all-linear")).eval()


def measure_seconds(function: Callable[[], object]) -> float:
    """Returns the wall time of `function`, including the CUDA work that it queues."""
    start_time = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def _iter_batches(calls: Sequence[Call], size: int) -> Iterator[list[Call]]:
    ordered = sorted(calls, key=lambda call: len(call["prompt_ids"]))
    return (ordered[start : start + size] for start in range(0, len(ordered), size))


def _pad_left(model: Any, rows: list[list[int]]) -> dict[str, Any]:
    width = max(map(len, rows))
    ids = [[0] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return {
        "input_ids": torch.tensor(ids, device=model.device),
        "attention_mask": torch.tensor(mask, device=model.device),
    }


@torch.inference_mode()
def generate_completions(model: Any, calls: Sequence[Call], batch_size: int) -> None:
    """Each batch runs until its longest completion ends, as `generate` does."""
    for batch in _iter_batches(calls, batch_size):
        length = max(len(call["token_ids"]) for call in batch)
        inputs = _pad_left(model, [call["prompt_ids"] for call in batch])
        model.generate(
            **inputs, max_new_tokens=length, do_sample=True, top_k=0, top_p=1.0, eos_token_id=None, pad_token_id=0
        )


def compute_logprobs(model: Any, batch: Sequence[Call]) -> list[Any]:
    """Returns the differentiable log-probabilities of each call's `token_ids`."""
    inputs = _pad_left(model, [call["prompt_ids"] + call["token_ids"][:-1] for call in batch])
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    logit_count = max(len(call["token_ids"]) for call in batch)
    logits = model(**inputs, position_ids=positions, logits_to_keep=logit_count, use_cache=False).logits
    targets = [torch.tensor(call["token_ids"], device=model.device) for call in batch]
    return [
        -torch.nn.functional.cross_entropy(row[-len(target_ids) :].float(), target_ids, reduction="none")
        for row, target_ids in zip(logits, targets, strict=True)
    ]


@torch.inference_mode()
def score_calls(model: Any, calls: Sequence[Call], batch_size: int) -> float:
    """Returns the largest difference from the recorded log-probabilities."""
    errors = [
        (logprobs.cpu() - torch.tensor(call["logprobs"])).abs().max().item()
        for batch in _iter_batches(calls, batch_size)
        for call, logprobs in zip(batch, compute_logprobs(model, batch), strict=True)
    ]
    return float(max(errors, default=0.0))


def update_adapter(model: Any, calls: Sequence[Call], batch_size: int) -> None:
    """One step of Eq. 6 to 10, with a single forward pass. Each call has the teacher's scores under `teacher`."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-5)
    token_count = sum(len(call["token_ids"]) for call in calls)
    for batch in _iter_batches(calls, batch_size):
        student = torch.cat(compute_logprobs(model, batch))
        teacher = torch.tensor([value for call in batch for value in call["teacher"]], device=model.device)
        ((student.detach() - teacher) * (student - student.detach()).exp()).sum().div(token_count).backward()
    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    optimizer.step()
    optimizer.zero_grad()


def make_stages(student: Any, teacher: Any, calls: Sequence[Call]) -> dict[str, Callable[[int], Any]]:
    """Returns, for each stage of a batch, a function that runs its calls at a batch size."""

    def play_dialogues(batch_size: int) -> None:  # Each turn depends on the previous one.
        actions = sorted(select_calls(calls, "act"), key=lambda call: call["turn"])
        for _, turn in itertools.groupby(actions, lambda call: call["turn"]):
            generate_completions(student, list(turn), batch_size)

    teacher_logprobs = {(call["dialogue"], call["turn"]): call["logprobs"] for call in select_calls(calls, "teacher")}
    admitted = [
        {**call, "teacher": teacher_logprobs[call["dialogue"], call["turn"]]} for call in select_calls(calls, "student")
    ]
    return {
        "act": play_dialogues,
        "propose": functools.partial(generate_completions, teacher, select_calls(calls, "propose")),
        "reply": functools.partial(generate_completions, student, select_calls(calls, "reply")),
        "goal": functools.partial(score_calls, student, select_calls(calls, "goal")),
        "teacher": functools.partial(score_calls, teacher, select_calls(calls, "teacher")),
        "update": functools.partial(update_adapter, student, admitted),
    }


def replay_batch(student: Any, teacher: Any, calls: Sequence[Call], batch_size: int) -> tuple[dict[str, float], float]:
    """Returns the seconds of each stage in float32, and the teacher's maximum error against the recorded scores."""
    for model in (student, teacher):
        generate_completions(model, [{"prompt_ids": calls[0]["prompt_ids"][:64], "token_ids": [1, 2]}], 1)
    stages = make_stages(student, teacher, calls)
    errors = []
    student.merge_adapter()
    seconds = {
        name: measure_seconds(functools.partial(stages[name], batch_size)) for name in ("act", "propose", "reply")
    }
    seconds["goal"] = measure_seconds(lambda: stages["goal"](max(batch_size // 2, 1)))
    seconds["teacher"] = measure_seconds(lambda: errors.append(stages["teacher"](max(batch_size // 2, 1))))
    student.unmerge_adapter()
    seconds["update"] = measure_seconds(lambda: stages["update"](max(batch_size // 4, 1)))
    return seconds, errors[0]
