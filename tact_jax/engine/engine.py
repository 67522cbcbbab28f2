"""Continuous batching for one model. A step is launched on the device, and its results are collected later."""

import collections
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Array

from tact_jax.engine.cache_arrays import CacheSize
from tact_jax.engine.grammar import Grammar
from tact_jax.engine.model_runner import HeadOutput, ModelRunner
from tact_jax.engine.request import Request, RequestOutput, RequestState, TokenOutput
from tact_jax.engine.scheduler import ScheduledSpan, Scheduler
from tact_jax.engine.settings import Buckets, EngineConfig
from tact_jax.language_model import ContextLengthError
from tact_jax.model.kernels.check import select_kernels
from tact_jax.model.sharding import DATA
from tact_jax.model.weights import Model
from tact_jax.utils import event_loop

_MAX_PENDING_STEPS = 2
_FULL_ROW_FRACTION = 0.75


@dataclasses.dataclass
class Usage:
    """The cost of the requests with one purpose. A step's time is divided between purposes by token count."""

    seconds: float = 0.0
    tokens_computed: int = 0
    tokens_reused: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            seconds=self.seconds + other.seconds,
            tokens_computed=self.tokens_computed + other.tokens_computed,
            tokens_reused=self.tokens_reused + other.tokens_reused,
        )


@dataclasses.dataclass
class _PendingStep:
    spans: list[ScheduledSpan]
    outputs: list[HeadOutput]
    hidden: Array | None  # The final hidden states of a prefill step; None for a decode step.
    launch_seconds: float = 0.0

    @property
    def is_decode(self) -> bool:
        return self.hidden is None


class Engine:
    """Samples and scores batches of requests, with one scheduler and one prefix cache for each data replica.

    It is a `PipelinedBackend` of the event loop, and is not thread-safe. The same calls in the same order
    produce the same steps.
    """

    def __init__(
        self,
        model: Model,
        config: EngineConfig = EngineConfig(),
        max_context: int = 8192,
        grammar: Grammar | None = None,
        reserved_context: int | None = None,
    ) -> None:
        """Allocates the cache. Without a `grammar`, every token is allowed and no output format is available.

        The cache exceeds its budget if necessary to hold one request of `reserved_context` tokens, by default
        `max_context`. A longer request makes it grow.
        """
        model = dataclasses.replace(model, profile=select_kernels(model.config, model.profile, model.dtype))
        self.max_context = min(max_context, model.config.max_position_embeddings)
        self.grammar = grammar or Grammar(range(model.config.vocab_size))
        self.buckets = Buckets(model.config, model.profile, config.max_rows)
        self._max_rows = self.buckets.row_counts[-1]
        self._budget_bytes = config.get_cache_bytes(model.mesh)
        self._reserved_context = min(reserved_context or self.max_context, self.max_context)
        self.cache_size = CacheSize.from_memory_budget(
            model, self._budget_bytes, self._reserved_context, self._max_rows
        )
        self._required_cache_size = self.cache_size
        self.runner = ModelRunner(model, self.cache_size, self.buckets, self.grammar)
        self.schedulers: list[Scheduler] = []
        self._pending_steps: collections.deque[_PendingStep] = collections.deque()
        self.reset()

    @property
    def model(self) -> Model:
        return self.runner.model

    @property
    def has_unfinished_requests(self) -> bool:
        return any(scheduler.has_unfinished_requests for scheduler in self.schedulers)

    @property
    def pending_count(self) -> int:
        return len(self._pending_steps)

    def reset(self, model: Model | None = None) -> None:
        """Clears the prefix cache and `usage`. If `model` is given, switches to its weights, of the same shapes."""
        if self.has_unfinished_requests:
            raise RuntimeError("Cannot reset the engine while it has unfinished requests.")
        if model is not None:
            self.runner.model = dataclasses.replace(self.model, weights=model.weights)
        self.schedulers = [
            Scheduler(self.cache_size, self._max_rows, self.model.profile.supports_state_chaining)
            for _ in range(self.model.mesh.shape[DATA])
        ]
        self.usage: dict[str, Usage] = collections.defaultdict(Usage)

    def reserve_context(self, length: int) -> None:
        """Makes the cache hold a request of `length` tokens: at once, or when the running requests have finished."""
        if length > self._reserved_context:
            # Each cache size compiles its own programs, so the context at least doubles.
            self._reserved_context = min(max(length, 2 * self._reserved_context), self.max_context)
            self._required_cache_size = CacheSize.from_memory_budget(
                self.model, self._budget_bytes, self._reserved_context, self._max_rows
            )
            self._try_resize_cache()

    def _try_resize_cache(self) -> bool:
        """Returns whether the cache has its required size. Resizing clears it, so no request may be running."""
        if self.cache_size != self._required_cache_size:
            if self._pending_steps or any(scheduler.running for scheduler in self.schedulers):
                return False
            self.cache_size = self._required_cache_size
            self.runner.reallocate_caches(self.cache_size)
            for scheduler in self.schedulers:
                scheduler.replace_cache(self.cache_size)
        return True

    def get_max_concurrency(self, prompt_count: int, prompt_length: int) -> int:
        """Returns how many dialogues can each have a row, and keep `prompt_count` prompts of this length cached."""
        cache_limit = self.cache_size.get_max_concurrency(prompt_count, prompt_length)
        return min(self._max_rows, cache_limit) * len(self.schedulers)

    def add_request(self, request: Request) -> event_loop.Future[RequestOutput]:
        """Queues `request`. Raises ContextLengthError if it is too long, and ValueError if it is invalid."""
        state = self.create_request_state(request)
        self.reserve_context(request.length)
        self.schedulers[request.origin.dialogue % len(self.schedulers)].add_request(state)
        return state.future

    def create_request_state(self, request: Request) -> RequestState:
        """Validates `request` as `add_request` does, and returns its state, to be added to a scheduler."""
        if request.length > self.max_context:
            raise ContextLengthError(
                f"{request.length} tokens are needed ({len(request.prompt)} for the prompt), "
                f"but the context holds {self.max_context}."
            )
        if not len(request.prompt) or request.length == len(request.prompt):
            raise ValueError("A request needs at least one prompt token and one token to sample or score.")
        return RequestState(request, self.grammar)

    def run(self, requests: list[Request]) -> list[RequestOutput]:
        """Runs `requests` to completion, and returns their outputs in order."""
        return event_loop.run(event_loop.gather([self.add_request(request) for request in requests]), [self])

    def launch_step(self, only_full: bool = False, prefer_decode: bool = False) -> bool:
        """Queues a step on the device. Returns False if all remaining work depends on the pending steps.

        With `only_full`, it also returns False if more requests would make the step more efficient.
        Prefill has priority over decoding, unless `prefer_decode` is set.
        """
        if len(self._pending_steps) == _MAX_PENDING_STEPS or any(step.is_decode for step in self._pending_steps):
            return False
        start_time = time.perf_counter()
        if self._try_resize_cache():
            for scheduler in self.schedulers:
                scheduler.admit_waiting_requests()
        max_tokens = self.buckets.token_counts[-1]
        row_count = max(len(scheduler.running) for scheduler in self.schedulers)
        prefill_lengths = max((scheduler.list_prefill_lengths(max_tokens) for scheduler in self.schedulers), key=sum)
        is_full = sum(prefill_lengths) >= max_tokens or row_count >= _FULL_ROW_FRACTION * self._max_rows
        if not row_count or (only_full and not is_full):
            return False
        if prefer_decode and any(state.can_decode for scheduler in self.schedulers for state in scheduler.running):
            prefill_lengths = []
        if prefill_lengths:
            step = self._launch_prefill(prefill_lengths)
        elif self._pending_steps:  # Decoding needs the tokens that they sample.
            return False
        else:
            step = self._launch_decode()
        step.launch_seconds = time.perf_counter() - start_time
        self._pending_steps.append(step)
        return True

    def collect_step(self) -> None:
        """Waits for the oldest pending step, and resolves the futures of the requests that it finishes."""
        start_time = time.perf_counter()
        step = self._pending_steps.popleft()
        token_counts = self._collect_decode(step) if step.is_decode else self._collect_prefill(step)
        for span in step.spans:
            span.request_state.append_forced_tokens()
        seconds = step.launch_seconds + time.perf_counter() - start_time
        for purpose, token_count in token_counts.items():
            self.usage[purpose] += Usage(seconds * token_count / token_counts.total(), token_count)
        for scheduler in self.schedulers:
            for state in scheduler.pop_finished_requests():
                self.usage[state.request.origin.purpose].tokens_reused += state.output.num_cached_tokens
                state.future.set_result(state.output)

    def _launch_prefill(self, prefill_lengths: list[int]) -> _PendingStep:
        token_count = self.buckets.get_token_bucket(prefill_lengths)
        shape = self.buckets.make_prefill_shape(token_count)
        replica_spans = [scheduler.schedule_prefill(shape) for scheduler in self.schedulers]
        all_spans = [span for spans in replica_spans for span in spans]
        shape = self.buckets.make_prefill_shape(token_count, max(span.end for span in all_spans))
        return _PendingStep(all_spans, *self.runner.run_prefill(replica_spans, shape))

    def _launch_decode(self) -> _PendingStep:
        replica_spans = [scheduler.schedule_decode() for scheduler in self.schedulers]
        all_spans = [span for spans in replica_spans for span in spans]
        remaining_steps = max(span.node.end - span.start if span.request_state.is_sampling else 1 for span in all_spans)
        step_count = min(self.model.profile.decode_steps, remaining_steps)
        position_count = max(min(span.start + step_count, span.node.end) for span in all_spans)
        row_count = self.buckets.get_row_bucket(max(map(len, replica_spans)))
        shape = self.buckets.make_decode_shape(row_count, position_count)
        return _PendingStep(all_spans, self.runner.run_decode(replica_spans, shape, step_count), None)

    def _collect_prefill(self, step: _PendingStep) -> collections.Counter[str]:
        """Applies the step's outputs, and returns the number of computed tokens for each purpose."""
        token_counts = collections.Counter[str]()
        for span in step.spans:
            state = span.request_state
            token_counts[state.request.origin.purpose] += span.end - span.start
            state.output.num_cached_tokens -= max(min(span.end, len(state.request.prompt)) - span.start, 0)
        for state, token_output in self._iter_token_outputs(step.outputs):
            state.append_output(token_output)
        self.runner.wait_until_ready(step.hidden)
        return token_counts

    def _collect_decode(self, step: _PendingStep) -> collections.Counter[str]:
        """As `_collect_prefill`. Tokens sampled after a request's last token, or beyond its tail, are discarded."""
        token_counts = collections.Counter[str]()
        for state, token_output in self._iter_token_outputs(step.outputs):
            if not state.is_finished and not state.is_tail_full:
                state.allocation.tail.num_computed_tokens += 1
                token_counts[state.request.origin.purpose] += 1
                state.append_output(token_output)
        return token_counts

    def _iter_token_outputs(self, outputs: list[HeadOutput]) -> Iterator[tuple[RequestState, TokenOutput]]:
        """Waits for `outputs`, and yields their rows without the padding. A request's rows are in token order."""
        replica_count = len(self.schedulers)
        for output, (sampler_output, hidden) in zip(outputs, self.runner.fetch_outputs(outputs), strict=True):
            tokens, logprobs, policy_logprobs = (
                np.reshape(array, (replica_count, -1)).tolist()
                for array in (sampler_output.tokens, sampler_output.logprobs, sampler_output.policy_logprobs)
            )
            if hidden is None:
                hidden = np.zeros(0)
            hidden = hidden.reshape(replica_count, self._max_rows, hidden.shape[-1])
            for replica, predictions in enumerate(output.predictions):
                columns: tuple[Any, ...] = (
                    tokens[replica],
                    logprobs[replica],
                    policy_logprobs[replica],
                    hidden[replica],
                )
                for prediction, *row in zip(predictions, *columns, strict=False):
                    yield prediction.request_state, TokenOutput(*row)
