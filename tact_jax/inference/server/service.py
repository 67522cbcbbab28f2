"""Turns validated request bodies into engine requests, and their outputs into responses."""

import asyncio
import dataclasses
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from tact_jax.engine.request import Request
from tact_jax.errors import UserError
from tact_jax.inference.local_model import LocalModel
from tact_jax.inference.server import protocol
from tact_jax.inference.server.async_engine import AsyncEngine
from tact_jax.inference.server.constraints import Constraint, ConstraintCompiler
from tact_jax.inference.server.detokenizer import IncrementalDetokenizer
from tact_jax.inference.server.errors import ApiError
from tact_jax.inference.server.responses import (
    ChatFormatter,
    CompletionFormatter,
    EncodedPrompt,
    JsonObject,
    ResponseFormatter,
)
from tact_jax.inference.server.session import CompiledConstraint, Delta, RequestLimiter, Session
from tact_jax.language_model import Message, Prompt, Sampling

_SEED_RANGE = 2**31
_NEXT_EXCHANGE: list[Message] = [{"role": "assistant", "content": "."}, {"role": "user", "content": "."}]

type Generation = tuple[ResponseFormatter[Any], AsyncIterator[Delta]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """What the server serves, and to whom."""

    served_model_name: str
    revision: str  # Identifies the weights, so that a training run can detect that its teacher changed.
    api_key: str | None = dataclasses.field(default=None, repr=False)
    sampling: Sampling = Sampling()  # The default temperature, top-p and top-k.
    max_requests: int = 256  # Running and queued. Each of a request's choices counts.
    shutdown_timeout: int = 30  # In seconds.


class CompletionService:
    """Implements the endpoints for one model. Each method raises ApiError for a request that it rejects."""

    def __init__(self, model: LocalModel, config: ServerConfig) -> None:
        """Takes over the model's engine, and compiles its programs."""
        self.config = config
        self.engine = AsyncEngine(model.engine)
        self.limiter = RequestLimiter(config.max_requests)
        self._tokenizer = model.tokenizer
        self._token_ids = frozenset(model.tokenizer.vocabulary.values())
        self._max_context = model.engine.max_context
        self._is_recurrent = model.engine.model.config.recurrent
        self._compiler = ConstraintCompiler(model.engine.grammar.vocabulary)
        self._start_time = int(time.time())

    def create_session(self) -> Session:
        """Returns the context manager for one HTTP request."""
        return Session(self.engine, self.limiter, self._tokenizer.eos_token_ids)

    def require_model(self, name: str | None) -> None:
        """Raises ApiError unless `name` is None or the served model's."""
        if name not in (None, self.config.served_model_name):
            message = f"The model {name!r:.200} does not exist. This server has {self.config.served_model_name!r}."
            raise ApiError(message, status=404, param="model", code="model_not_found")

    def describe_model(self) -> JsonObject:
        """Returns the model's entry in /v1/models."""
        return {
            "id": self.config.served_model_name,
            "object": "model",
            "created": self._start_time,
            "owned_by": "tact",
            "max_model_len": self._max_context,
            "tact": {"revision": self.config.revision},
        }

    def tokenize_prompt(self, body: protocol.TokenizeRequest) -> JsonObject:
        """Returns the response of /tokenize."""
        if body.messages is not None and body.prompt is None:
            token_ids = self._encode_messages(body.messages).token_ids
        elif body.prompt is not None and body.messages is None:
            token_ids = self._tokenizer.encode_raw(body.prompt, body.add_special_tokens)
        else:
            raise ApiError("Set exactly one of prompt and messages.", param="prompt")
        return {"count": len(token_ids), "max_model_len": self._max_context, "tokens": token_ids}

    def decode_tokens(self, body: protocol.DetokenizeRequest) -> JsonObject:
        """Returns the response of /detokenize."""
        self._validate_token_ids(body.tokens, "tokens")
        return {"prompt": self._tokenizer.decode(body.tokens)}

    async def start_chat_completion(self, body: protocol.ChatCompletionRequest, session: Session) -> Generation:
        """Validates the request. Generation starts when the returned deltas are iterated."""
        session.acquire_slots(body.n)
        prompt = await asyncio.to_thread(self._encode_messages, body.messages)
        remaining_tokens = max(self._max_context - len(prompt.token_ids), 1)
        max_tokens = body.max_completion_tokens or body.max_tokens or remaining_tokens
        self._validate_length(prompt, max_tokens, "messages")
        constraint = await self._compile_constraint(body)
        requests = self._make_sampling_requests(body, prompt, max_tokens)
        detokenizers = [self._make_detokenizer(body, ()) for _ in requests]
        formatter = ChatFormatter(body, [prompt], self._tokenizer, self.config.served_model_name)
        return formatter, session.generate_deltas(requests, detokenizers, constraint)

    async def start_completion(self, body: protocol.CompletionRequest, session: Session) -> Generation:
        """As `start_chat_completion`. The prompts are scored first, if the request asks for that."""
        if body.tact and body.tact.revision != self.config.revision:
            message = f"This server's weights have revision {self.config.revision}, not {body.tact.revision:.100}."
            raise ApiError(message, status=404, param="tact.revision", code="model_not_found")
        raw_prompts = _list_prompts(body)
        session.acquire_slots(len(raw_prompts) * body.n)
        prompts = await asyncio.to_thread(lambda: [self._encode_prompt(body, prompt) for prompt in raw_prompts])
        score_start = body.tact.score_start if body.tact else None
        max_tokens = body.max_tokens if score_start is None else 0
        for prompt in prompts:
            self._validate_length(prompt, max_tokens, "prompt")
        constraint = await self._compile_constraint(body)

        if score_start is not None or body.prompt_logprobs is not None or (body.echo and body.logprobs is not None):
            requests = [self._make_scoring_request(body, prompt, score_start) for prompt in prompts]
            all_scores = await session.score_targets(requests, None if score_start is None else constraint)
            for prompt, scores in zip(prompts, all_scores, strict=True):
                prompt.scores = scores
        formatter = CompletionFormatter(body, prompts, self._tokenizer, self.config.served_model_name)
        if not max_tokens:
            return formatter, _iter_empty_deltas(len(prompts) * body.n)
        requests = [request for prompt in prompts for request in self._make_sampling_requests(body, prompt, max_tokens)]
        detokenizers = [self._make_detokenizer(body, request.prompt) for request in requests]
        return formatter, session.generate_deltas(requests, detokenizers, constraint)

    def _encode_messages(self, chat_messages: Sequence[protocol.ChatMessage]) -> EncodedPrompt:
        messages = [_convert_message(message) for message in chat_messages]
        # Only recurrent state needs to know which prefix the chat's next request will share.
        prompt = Prompt(messages, (lambda: messages + _NEXT_EXCHANGE) if self._is_recurrent else None)
        try:
            token_ids, cacheable_prefix_length = self._tokenizer.encode_prompt(prompt)
        except UserError as error:  # Its own message contains a path on the server.
            raise ApiError(f"The chat template rejects the messages: {error.__cause__}", param="messages") from None
        return EncodedPrompt(token_ids=token_ids, cacheable_prefix_length=cacheable_prefix_length)

    def _encode_prompt(self, body: protocol.CompletionRequest, prompt: str | list[int]) -> EncodedPrompt:
        cacheable_prefix_length = body.tact.history_end if body.tact else None
        if isinstance(prompt, str):
            token_ids = self._tokenizer.encode_raw(prompt, body.add_special_tokens)
            return EncodedPrompt(token_ids=token_ids, cacheable_prefix_length=cacheable_prefix_length, text=prompt)
        self._validate_token_ids(prompt, "prompt")
        return EncodedPrompt(token_ids=prompt, cacheable_prefix_length=cacheable_prefix_length)

    def _validate_token_ids(self, token_ids: Sequence[int], param: str) -> None:
        for index, token in enumerate(token_ids):
            if token not in self._token_ids:
                raise ApiError(f"The token id at index {index} of {param} is not in the vocabulary.", param=param)

    def _validate_length(self, prompt: EncodedPrompt, max_tokens: int, param: str) -> None:
        prompt_length = len(prompt.token_ids)
        if not prompt_length:
            raise ApiError("The prompt is empty.", param=param)
        if prompt_length + max_tokens > self._max_context:
            message = (
                f"This model's maximum context length is {self._max_context} tokens, but the request needs "
                f"{prompt_length + max_tokens}: {prompt_length} in the prompt and {max_tokens} for the completion."
            )
            raise ApiError(message, param=param, code="context_length_exceeded")

    async def _compile_constraint(self, body: protocol.GenerationRequest) -> CompiledConstraint | None:
        constraints = _list_standard_constraints(body)
        if isinstance(body, protocol.CompletionRequest) and body.tact and (output_format := body.tact.output_format):
            openings = tuple(tuple(self._tokenizer.encode(opening)) for opening in output_format.openings)
            constraints.append(Constraint(pattern=output_format.pattern, openings=openings))
        if len(constraints) > 1:
            raise ApiError("A request can have only one output format.", param="structured_outputs")
        if not constraints:
            return None
        return constraints[0], await self._compiler.compile_constraint(constraints[0])

    def _get_sampling(self, body: protocol.GenerationRequest) -> Sampling:
        sampling = dataclasses.replace(
            self.config.sampling, **body.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        )
        if body.top_k is None:
            return sampling
        return dataclasses.replace(sampling, top_k=body.top_k if body.top_k > 0 else None)

    def _make_sampling_requests(
        self, body: protocol.GenerationRequest, prompt: EncodedPrompt, max_tokens: int
    ) -> list[Request]:
        """Returns one request for each choice. As in vLLM, choice `i` has the seed `seed + i`."""
        self._validate_token_ids(body.stop_token_ids, "stop_token_ids")
        seed = secrets.randbelow(_SEED_RANGE) if body.seed is None else body.seed
        request = Request(
            prompt=prompt.token_ids,
            sampling=dataclasses.replace(self._get_sampling(body), max_tokens=max_tokens),
            eos_token_ids=frozenset(body.stop_token_ids).union(
                () if body.ignore_eos else self._tokenizer.eos_token_ids
            ),
            cacheable_prefix_length=prompt.cacheable_prefix_length,
            keep_hidden=bool(body.top_logprob_count),
        )
        return [dataclasses.replace(request, seed=(seed + index) % _SEED_RANGE) for index in range(body.n)]

    def _make_scoring_request(
        self, body: protocol.CompletionRequest, prompt: EncodedPrompt, score_start: int | None
    ) -> Request:
        """Without `score_start`, it scores the whole prompt and ranks its tokens, as vLLM does."""
        token_ids = prompt.token_ids
        if score_start is None:
            return Request(prompt=token_ids[:1], targets=token_ids[1:], keep_hidden=True)
        if score_start >= len(token_ids):
            message = f"tact.score_start is {score_start}, but the prompt has {len(token_ids)} tokens."
            raise ApiError(message, param="tact.score_start")
        return Request(
            prompt=token_ids[:score_start],
            targets=token_ids[score_start:],
            sampling=Sampling(temperature=self._get_sampling(body).temperature),
            cacheable_prefix_length=prompt.cacheable_prefix_length,
            keep_hidden=bool(body.prompt_logprobs),
        )

    def _make_detokenizer(self, body: protocol.GenerationRequest, prompt_ids: Sequence[int]) -> IncrementalDetokenizer:
        stop_strings = [body.stop] if isinstance(body.stop, str) else body.stop
        return IncrementalDetokenizer(self._tokenizer, stop_strings, body.skip_special_tokens, prompt_ids)


def _convert_message(message: protocol.ChatMessage) -> Message:
    content = message.content
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
    }


def _list_prompts(body: protocol.CompletionRequest) -> list[str | list[int]]:
    prompt: Any = body.prompt
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return list(prompt) if is_batch else [prompt]


def _list_standard_constraints(body: protocol.GenerationRequest) -> list[Constraint]:
    constraints = []
    if body.response_format.type == "json_object":
        constraints.append(Constraint.create_json_object())
    elif body.response_format.type == "json_schema":
        if body.response_format.json_schema is None:
            raise ApiError("response_format.json_schema is required.", param="response_format.json_schema")
        constraints.append(Constraint(json_schema=json.dumps(body.response_format.json_schema.json_schema)))
    if outputs := body.structured_outputs:
        if outputs.regex is not None:
            constraints.append(Constraint.from_regex(outputs.regex))
        if outputs.json_schema is not None:
            constraints.append(Constraint(json_schema=json.dumps(outputs.json_schema)))
        if outputs.choice is not None:
            constraints.append(Constraint.from_choices(outputs.choice))
    return constraints


async def _iter_empty_deltas(choice_count: int) -> AsyncIterator[Delta]:
    for index in range(choice_count):
        yield Delta(index=index, finish_reason="length")
