"""Formats deltas as the JSON objects of the OpenAI API, with vLLM's extensions."""

import abc
import dataclasses
import itertools
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

import pydantic_core

from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.inference.server.async_engine import TokenScore
from tact_jax.inference.server.errors import ApiError
from tact_jax.inference.server.protocol import ChatCompletionRequest, CompletionRequest, GenerationRequest
from tact_jax.inference.server.session import Delta

type JsonObject = dict[str, Any]


@dataclasses.dataclass(kw_only=True)
class EncodedPrompt:
    """A prompt's token ids. `scores` belong to the last of them, if the request asks for any."""

    token_ids: list[int]
    cacheable_prefix_length: int | None = None
    text: str | None = None  # Set if the client sent text.
    scores: list[TokenScore] = dataclasses.field(default_factory=list)


class ResponseFormatter[Body: GenerationRequest](abc.ABC):
    """Builds the response to `body`. Choice `i` continues `prompts[i // body.n]`."""

    id_prefix: str
    response_type: str
    chunk_type: str

    def __init__(self, body: Body, prompts: Sequence[EncodedPrompt], tokenizer: ChatTokenizer, model_name: str) -> None:
        self._body = body
        self._prompts = prompts
        self._tokenizer = tokenizer
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}

    async def build_response(self, deltas: AsyncIterator[Delta]) -> JsonObject:
        """Returns the whole response, once every choice has finished."""
        choices = [Delta(index=index) for index in range(len(self._prompts) * self._body.n)]
        async for delta in deltas:
            choices[delta.index].append_delta(delta)
        return self._header | {
            "object": self.response_type,
            "choices": [self._format_choice(choice, is_first=True) for choice in choices],
            "usage": self._format_usage(sum(len(choice.tokens) for choice in choices)),
            **self._format_response_fields(),
        }

    async def stream_events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
        """Yields server-sent events. An error becomes an event, since the status has been sent."""
        header = self._header | {"object": self.chunk_type}
        started_indices: set[int] = set()
        token_count = 0
        try:
            async for delta in deltas:
                choice = self._format_choice(delta, is_first=delta.index not in started_indices)
                response_fields = {} if started_indices else self._format_response_fields()
                started_indices.add(delta.index)
                token_count += len(delta.tokens)
                yield _format_event(header | {"choices": [choice], **response_fields})
            if self._body.stream_options.include_usage:
                yield _format_event(header | {"choices": [], "usage": self._format_usage(token_count)})
        except ApiError as error:
            yield _format_event(error.to_json())
        yield b"data: [DONE]\n\n"

    def _format_usage(self, completion_tokens: int) -> JsonObject:
        # The number of cached tokens is omitted: it would tell a client which prefixes other clients have sent.
        prompt_tokens = sum(len(prompt.token_ids) for prompt in self._prompts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }

    def _format_choice(self, delta: Delta, is_first: bool) -> JsonObject:
        choice = {"index": delta.index, "finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
        token_ids = [score.token for score in delta.tokens] if self._body.return_token_ids else None
        return choice | {"token_ids": token_ids} | self._format_content(delta, is_first)

    def _format_token(self, token: int) -> str:
        return f"token_id:{token}" if self._body.return_tokens_as_token_ids else self._decode_token(token)

    def _decode_token(self, token: int) -> str:
        return self._get_token_bytes(token).decode(errors="replace")

    def _get_token_bytes(self, token: int) -> bytes:
        return self._tokenizer.bytes_by_token_id.get(token, b"")  # A model may have more logits than tokens.

    def _format_response_fields(self) -> JsonObject:
        return {}

    @abc.abstractmethod
    def _format_content(self, delta: Delta, is_first: bool) -> JsonObject: ...


class ChatFormatter(ResponseFormatter[ChatCompletionRequest]):
    """Formats chat completions."""

    id_prefix = "chatcmpl"
    response_type = "chat.completion"
    chunk_type = "chat.completion.chunk"

    def _format_response_fields(self) -> JsonObject:
        return {"prompt_token_ids": self._prompts[0].token_ids} if self._body.return_token_ids else {}

    def _format_content(self, delta: Delta, is_first: bool) -> JsonObject:
        message = {"role": "assistant", "content": delta.text} if is_first else {"content": delta.text}
        logprobs = {"content": [self._format_score(score) for score in delta.tokens]} if self._body.logprobs else None
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _format_score(self, score: TokenScore) -> JsonObject:
        top_logprobs = [self._format_logprob(*item) for item in _list_top_logprobs(score, self._body.top_logprobs)]
        return self._format_logprob(score.token, score.logprob) | {"top_logprobs": top_logprobs}

    def _format_logprob(self, token: int, logprob: float) -> JsonObject:
        return {"token": self._format_token(token), "logprob": logprob, "bytes": list(self._get_token_bytes(token))}


class CompletionFormatter(ResponseFormatter[CompletionRequest]):
    """Formats text completions."""

    id_prefix = "cmpl"
    response_type = "text_completion"
    chunk_type = "text_completion"

    def _format_content(self, delta: Delta, is_first: bool) -> JsonObject:
        body = self._body
        prompt = self._prompts[delta.index // body.n]
        echoed_text = (prompt.text or self._tokenizer.decode(prompt.token_ids)) if body.echo else ""
        content: JsonObject = {
            "text": echoed_text + delta.text if is_first else delta.text,
            "logprobs": None,
            "prompt_token_ids": prompt.token_ids if body.return_token_ids and is_first else None,
            "prompt_logprobs": None,
        }
        if body.logprobs is not None:
            offsets = [len(echoed_text) + offset for offset in delta.text_offsets]
            content["logprobs"] = self._format_logprobs(
                delta.tokens, offsets, prompt if body.echo and is_first else None
            )
        if body.prompt_logprobs is not None:
            entries = [self._format_prompt_score(score, body.prompt_logprobs) for score in prompt.scores]
            content["prompt_logprobs"] = [None] * (len(prompt.token_ids) - len(entries)) + entries
        if body.tact:
            scores = delta.tokens if body.tact.score_start is None else prompt.scores
            content["policy_logprobs"] = [score.policy_logprob for score in scores]
        return content

    def _format_logprobs(
        self, scores: list[TokenScore], offsets: list[int], echoed_prompt: EncodedPrompt | None
    ) -> JsonObject:
        rows: list[tuple[int, TokenScore | None]] = [(score.token, score) for score in scores]
        if echoed_prompt:  # Its first token has no log-probability.
            rows[:0] = zip(echoed_prompt.token_ids, [None, *echoed_prompt.scores], strict=True)
            lengths = [len(text) for text in self._tokenizer.decode_incrementally(echoed_prompt.token_ids)]
            offsets = [*itertools.accumulate(lengths[:-1], initial=0), *offsets]
        return {
            "tokens": [self._format_token(token) for token, _ in rows],
            "token_logprobs": [score and score.logprob for _, score in rows],
            "top_logprobs": [score and self._format_top_logprobs(score) for _, score in rows],
            "text_offset": offsets,
        }

    def _format_top_logprobs(self, score: TokenScore) -> dict[str, float]:
        items = [*_list_top_logprobs(score, self._body.logprobs or 0), (score.token, score.logprob)]
        return {self._format_token(token): logprob for token, logprob in items}

    def _format_prompt_score(self, score: TokenScore, top_count: int) -> JsonObject:
        """The prompt's token comes first, as in vLLM."""
        entries = {score.token: (score.logprob, score.top.rank if score.top else None)}
        for rank, (token, logprob) in enumerate(_list_top_logprobs(score, top_count), 1):
            entries.setdefault(token, (logprob, rank))
        return {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": self._decode_token(token)}
            for token, (logprob, rank) in entries.items()
        }


def _list_top_logprobs(score: TokenScore, count: int) -> list[tuple[int, float]]:
    return list(zip(score.top.token_ids, score.top.logprobs, strict=True))[:count] if score.top else []


def _format_event(payload: JsonObject) -> bytes:
    # Some clients split events with `str.splitlines`, which also splits at U+0085 and U+2028.
    return b"data: " + pydantic_core.to_json(payload, ensure_ascii=True) + b"\n\n"
