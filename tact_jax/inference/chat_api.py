"""The request and response bodies of the Chat Completions API."""

import dataclasses
import json
from typing import Annotated, Any

import pydantic

from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.endpoint_client import RequestError
from tact_jax.language_model import OutputFormat, Prompt, Sampling

# top_k = -1 disables the filter in vLLM, SGLang and llama.cpp.
NEUTRAL_SAMPLING = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_NORMAL_FINISH_REASONS = (None, "stop", "length", "eos")


def build_request(
    endpoint: Endpoint, prompt: Prompt, sampling: Sampling, output_format: OutputFormat | None
) -> dict[str, Any]:
    """Returns the JSON body for /chat/completions. `Endpoint.extra_body` overrides every other field."""
    request: dict[str, Any] = {
        "model": endpoint.model,
        "messages": prompt.messages,
        "temperature": sampling.temperature if endpoint.temperature is None else endpoint.temperature,
        endpoint.max_tokens_parameter: sampling.max_tokens,
    }
    if endpoint.override_server_sampling:
        request |= NEUTRAL_SAMPLING
    if sampling.top_p < 1:
        request["top_p"] = sampling.top_p
    if sampling.top_k is not None:
        request["top_k"] = sampling.top_k
    if output_format and output_format.schema and endpoint.response_format == "json_schema":
        json_schema = {"name": "answer", "schema": output_format.schema}
        request["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    elif output_format and endpoint.response_format:
        request["response_format"] = {"type": "json_object"}
    return request | endpoint.extra_body


@dataclasses.dataclass(frozen=True)
class ChatResponse:
    """The first choice of a response. A token count is None if the server sent no valid one."""

    text: str
    is_truncated: bool
    completion_tokens: int | None  # Includes reasoning_tokens.
    reasoning_tokens: int | None


class _Message(pydantic.BaseModel):
    content: str | None = None


class _Choice(pydantic.BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Body(pydantic.BaseModel):
    choices: Annotated[list[_Choice], pydantic.Field(min_length=1)]
    usage: Any = None  # An invalid count does not invalidate the text.


def parse_response(body: str) -> ChatResponse:
    """Raises RequestError unless `body` has a choice that ended normally."""
    try:
        parsed = _Body.model_validate(json.loads(body))
    except ValueError, RecursionError:
        raise RequestError(f"a response that is not a chat completion: {body}") from None
    choice = parsed.choices[0]
    if choice.finish_reason not in _NORMAL_FINISH_REASONS:
        raise RequestError(f"an answer with finish_reason {choice.finish_reason}")
    return ChatResponse(
        text=(choice.message.content or "").encode(errors="replace").decode(),
        is_truncated=choice.finish_reason == "length",
        completion_tokens=_get_token_count(parsed.usage, "completion_tokens") or None,
        reasoning_tokens=_get_token_count(parsed.usage, "completion_tokens_details", "reasoning_tokens"),
    )


def _get_token_count(usage: Any, *keys: str) -> int | None:
    """Returns the value at the path `keys` of `usage`, if it is a plausible count."""
    count = usage
    for key in keys:
        count = count.get(key) if isinstance(count, dict) else None
    return count if type(count) is int and 0 <= count < 2**31 else None
