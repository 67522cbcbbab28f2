"""The request and response bodies of vLLM's completions API, with token ids in and out.

`tact serve` speaks the same API, and adds the `tact` field: see docs/remote-teacher.md.
"""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Annotated, Any

import pydantic

from tact_jax.inference.endpoint_client import RequestError
from tact_jax.language_model import OutputFormat, Sampling

# vLLM reports a probability of 0 as -9999, and returns logits with --logprobs-mode=raw_logits.
Logprob = Annotated[float, pydantic.Field(gt=-9999, le=1e-3, allow_inf_nan=False, strict=True)]
# vLLM fills omitted parameters from the model's generation_config.json.
_NEUTRAL_PARAMETERS = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_REGEX_METACHARACTER = re.compile(r"[\\^$.|?*+()\[\]{}]")  # Unlike re.escape, leaves spaces and hyphens as they are.


class TactExtension(pydantic.BaseModel):
    """Present in the model card of `tact serve`. `revision` identifies the served weights."""

    revision: str


class ModelCard(pydantic.BaseModel):
    """An entry of GET /v1/models."""

    id: str
    root: str | None = None
    max_model_len: pydantic.PositiveInt | None = None
    tact: TactExtension | None = None


class ModelList(pydantic.BaseModel):
    """The response of GET /v1/models."""

    data: list[ModelCard]


class TokenizeResponse(pydantic.BaseModel):
    """The response of POST /tokenize."""

    tokens: list[int]


class DetokenizeResponse(pydantic.BaseModel):
    """The response of POST /detokenize."""

    prompt: str


class _SampledLogprobs(pydantic.BaseModel):
    token_logprobs: list[Logprob]


class _SampleChoice(pydantic.BaseModel):
    token_ids: Annotated[list[pydantic.NonNegativeInt], pydantic.Field(min_length=1)]
    logprobs: _SampledLogprobs
    finish_reason: str
    policy_logprobs: list[Logprob] | None = None


class _PromptLogprob(pydantic.BaseModel):
    logprob: pydantic.StrictFloat


class _ScoreChoice(pydantic.BaseModel):
    prompt_logprobs: list[dict[int, _PromptLogprob] | None]
    policy_logprobs: list[Logprob] | None = None


class _Response[Choice](pydantic.BaseModel):
    choices: Annotated[list[Choice], pydantic.Field(min_length=1, max_length=1)]


_LOGPROB_LIST = pydantic.TypeAdapter(list[Logprob])


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoredTokens:
    """Sampled or scored tokens. `is_stopped` is whether sampling ended at a stop token."""

    token_ids: list[int]
    logprobs: list[float]
    policy_logprobs: list[float]
    is_stopped: bool = False


def make_regex(output_format: OutputFormat) -> str:
    """Returns a regular expression for the texts that `output_format` allows."""
    openings = (_REGEX_METACHARACTER.sub(r"\\\g<0>", opening) for opening in output_format.openings)
    return f"({'|'.join(openings)})({output_format.pattern})"


def build_sample_request(
    card: ModelCard,
    prompt_ids: list[int],
    *,
    sampling: Sampling,
    seed: int,
    stop_token_ids: Sequence[int],
    output_format: OutputFormat | None,
    cacheable_prefix_length: int | None,
) -> dict[str, Any]:
    """Returns the body that samples a completion of `prompt_ids`."""
    request = _build_request(card, prompt_ids, sampling, output_format, cacheable_prefix_length, score_start=None)
    request |= {"seed": seed, "logprobs": 0, "stop_token_ids": list(stop_token_ids), "return_token_ids": True}
    if output_format and not card.tact:
        request["structured_outputs"] = {"regex": make_regex(output_format)}
    return request


def build_score_request(
    card: ModelCard,
    prompt_ids: list[int],
    token_ids: Sequence[int],
    *,
    temperature: float,
    output_format: OutputFormat | None,
    cacheable_prefix_length: int | None,
) -> dict[str, Any]:
    """Returns the body that scores `token_ids`. Only `tact serve` applies `temperature` and `output_format`."""
    sampling = Sampling(temperature=temperature, max_tokens=1)  # vLLM rejects max_tokens = 0.
    all_ids = [*prompt_ids, *token_ids]
    request = _build_request(card, all_ids, sampling, output_format, cacheable_prefix_length, len(prompt_ids))
    return request | {"prompt_logprobs": 0}


def _build_request(
    card: ModelCard,
    token_ids: list[int],
    sampling: Sampling,
    output_format: OutputFormat | None,
    cacheable_prefix_length: int | None,
    score_start: int | None,
) -> dict[str, Any]:
    request: dict[str, Any] = {
        "model": card.id,
        "prompt": token_ids,
        "add_special_tokens": False,
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        **_NEUTRAL_PARAMETERS,
    }
    if card.tact:
        request["tact"] = {
            "revision": card.tact.revision,
            "output_format": output_format and {"openings": output_format.openings, "pattern": output_format.pattern},
            "score_start": score_start,
            "history_end": cacheable_prefix_length,
        }
    return request


def parse_body[Body: pydantic.BaseModel](body_type: type[Body], text: str) -> Body:
    """Raises RequestError: a transient one if `text` is not JSON, such as a truncated body or a proxy's error page."""
    try:
        content = json.loads(text)
    except ValueError, RecursionError:
        raise RequestError(f"a response that is not JSON: {text}") from None
    try:
        return body_type.model_validate(content)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"])) or "body"
        raise _make_protocol_error(f"{field} is missing or invalid ({first_error['msg']})") from None


def parse_sample_response(request: dict[str, Any], text: str) -> ScoredTokens:
    """Parses the response to a `build_sample_request` body. Raises RequestError unless it is complete."""
    (choice,) = parse_body(_Response[_SampleChoice], text).choices
    if choice.finish_reason not in ("stop", "length"):
        raise RequestError(f"a completion with finish_reason {choice.finish_reason}")
    token_count = len(choice.token_ids)
    max_tokens = request["max_tokens"]
    if token_count > max_tokens or (choice.finish_reason == "length" and token_count < max_tokens):
        raise _make_protocol_error(f"token limit was {token_count}, not the requested max_tokens = {max_tokens}")
    logprobs = choice.logprobs.token_logprobs
    return _make_scored_tokens(
        request, choice.token_ids, logprobs, choice.policy_logprobs, choice.finish_reason == "stop"
    )


def parse_score_response(request: dict[str, Any], token_count: int, text: str) -> ScoredTokens:
    """Parses the scores of the last `token_count` ids of a `build_score_request` body. Raises RequestError."""
    (choice,) = parse_body(_Response[_ScoreChoice], text).choices
    all_ids = request["prompt"]
    if len(choice.prompt_logprobs) != len(all_ids):
        raise _make_protocol_error(
            f"prompt_logprobs has {len(choice.prompt_logprobs)} entries for {len(all_ids)} tokens"
        )
    token_ids = all_ids[-token_count:]
    logprobs = []
    for token_id, entry in zip(token_ids, choice.prompt_logprobs[-token_count:], strict=True):
        if not entry or token_id not in entry:
            raise _make_protocol_error(f"prompt_logprobs has no score for token {token_id}")
        logprobs.append(entry[token_id].logprob)
    try:
        _LOGPROB_LIST.validate_python(logprobs)
    except pydantic.ValidationError as error:
        value = error.errors()[0]["input"]
        raise _make_protocol_error(f"prompt_logprobs has {value}, which is not a finite log-probability") from None
    return _make_scored_tokens(request, token_ids, logprobs, choice.policy_logprobs, is_stopped=False)


def _make_scored_tokens(
    request: dict[str, Any],
    token_ids: list[int],
    logprobs: list[float],
    policy_logprobs: list[float] | None,
    is_stopped: bool,
) -> ScoredTokens:
    if "tact" not in request:
        policy_logprobs = logprobs
    if policy_logprobs is None or not len(token_ids) == len(logprobs) == len(policy_logprobs):
        raise _make_protocol_error(f"log-probabilities do not cover its {len(token_ids)} tokens")
    return ScoredTokens(token_ids=token_ids, logprobs=logprobs, policy_logprobs=policy_logprobs, is_stopped=is_stopped)


def _make_protocol_error(problem: str) -> RequestError:
    return RequestError(f"a response whose {problem}", is_transient=False)
