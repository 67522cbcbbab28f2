"""The engine requests of one HTTP request, from their submission until the response ends or the client disconnects."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Sequence

from tact_jax.engine.automaton import Automaton
from tact_jax.engine.request import Request
from tact_jax.inference.server.async_engine import AsyncEngine, StepOutput, Submission, TokenScore
from tact_jax.inference.server.constraints import Constraint
from tact_jax.inference.server.detokenizer import IncrementalDetokenizer
from tact_jax.inference.server.errors import ApiError

type CompiledConstraint = tuple[Constraint, Automaton]


@dataclasses.dataclass(kw_only=True)
class Delta:
    """New output of one choice. A choice's last delta has a `finish_reason`."""

    index: int
    text: str = ""
    tokens: list[TokenScore] = dataclasses.field(default_factory=list)
    text_offsets: list[int] = dataclasses.field(default_factory=list)  # Of each token in the choice's text.
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # The stop string or the stop token, unless that is an EOS token.

    def append_delta(self, delta: Delta) -> None:
        """Appends the choice's next delta."""
        self.text += delta.text
        self.tokens += delta.tokens
        self.text_offsets += delta.text_offsets
        self.finish_reason = delta.finish_reason
        self.stop_reason = delta.stop_reason


class RequestLimiter:
    """Limits the number of choices that are being prepared, queued, generated or sent."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used_count = 0

    def acquire_slots(self, count: int) -> None:
        """Raises ApiError with status 429 if fewer than `count` slots are free."""
        if self.used_count + count > self.capacity:
            message = f"The server is at its limit of {self.capacity} concurrent requests. Retry later."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self.used_count += count

    def release_slots(self, count: int) -> None:
        """Frees slots that `acquire_slots` took."""
        self.used_count -= count


class Session(contextlib.ExitStack):
    """On exit, aborts its unfinished engine requests and releases its slots in the limiter."""

    def __init__(self, engine: AsyncEngine, limiter: RequestLimiter, eos_token_ids: frozenset[int]) -> None:
        super().__init__()
        self._engine = engine
        self._limiter = limiter
        self._eos_token_ids = eos_token_ids
        self._slot_count = 0
        self._outputs: asyncio.Queue[tuple[int, StepOutput | ApiError]] = asyncio.Queue()

    def acquire_slots(self, choice_count: int) -> None:
        """Raises the session's slots to `choice_count`. Raises ApiError if they are not available."""
        if choice_count > self._limiter.capacity:
            message = f"The request has {choice_count} choices, and the server's limit is {self._limiter.capacity}."
            raise ApiError(message, param="n")
        self._limiter.acquire_slots(choice_count - self._slot_count)
        self.callback(self._limiter.release_slots, choice_count - self._slot_count)
        self._slot_count = choice_count

    def handle_disconnect(self) -> None:
        """Makes the current or next wait for the engine raise ApiError."""
        self._outputs.put_nowait((0, ApiError("The client disconnected.", status=499)))

    async def score_targets(
        self, requests: Sequence[Request], constraint: CompiledConstraint | None
    ) -> list[list[TokenScore]]:
        """Returns the scores of each request's targets. A request with no targets has none."""
        scores: list[list[TokenScore]] = [[] for _ in requests]
        unfinished = {index for index, request in enumerate(requests) if request.targets}
        for index in sorted(unfinished):
            self._submit_request(index, requests[index], constraint)
        while unfinished:
            index, output = await self._receive_output()
            scores[index] += output.tokens
            if output.is_finished:
                unfinished.remove(index)
        return scores

    async def generate_deltas(
        self,
        requests: Sequence[Request],
        detokenizers: Sequence[IncrementalDetokenizer],
        constraint: CompiledConstraint | None,
    ) -> AsyncIterator[Delta]:
        """Samples one choice for each request, and yields their deltas as the engine produces them."""
        unfinished = {index: self._submit_request(index, request, constraint) for index, request in enumerate(requests)}
        while unfinished:
            index, output = await self._receive_output()
            if index not in unfinished:  # The engine ran a step before the abort reached it.
                continue
            delta = self._make_delta(index, output, requests[index], detokenizers[index])
            if delta.finish_reason:
                self._engine.abort_request(unfinished.pop(index))  # It is still running if a stop string matched.
            yield delta

    def _submit_request(self, index: int, request: Request, constraint: CompiledConstraint | None) -> Submission:
        submission = Submission(request, lambda output: self._outputs.put_nowait((index, output)), *(constraint or ()))
        self.enter_context(self._engine.submit_request(submission))
        return submission

    async def _receive_output(self) -> tuple[int, StepOutput]:
        index, output = await self._outputs.get()
        if isinstance(output, ApiError):
            raise output
        return index, output

    def _make_delta(
        self, index: int, output: StepOutput, request: Request, detokenizer: IncrementalDetokenizer
    ) -> Delta:
        delta = Delta(index=index)
        for score in output.tokens:
            delta.tokens.append(score)
            delta.text_offsets.append(detokenizer.decoded_length)
            if score.token in request.eos_token_ids:
                delta.finish_reason = "stop"
                delta.stop_reason = None if score.token in self._eos_token_ids else score.token
            else:
                delta.text += detokenizer.add_token(score.token)
            if detokenizer.matched_stop_string:
                break
        if output.is_finished and not detokenizer.matched_stop_string:
            delta.text += detokenizer.flush_text()
            delta.finish_reason = delta.finish_reason or "length"
        if detokenizer.matched_stop_string:
            delta.finish_reason = "stop"
            delta.stop_reason = detokenizer.matched_stop_string
        return delta
