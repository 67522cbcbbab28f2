"""A teacher on a vLLM or `tact serve` server, which samples and scores the student's token ids."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from tact_jax.engine.engine import Usage
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.errors import UserError
from tact_jax.inference import completions_api
from tact_jax.inference.completions_api import ModelCard, ScoredTokens
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.endpoint_client import EndpointClient
from tact_jax.inference.request_executor import RequestExecutor
from tact_jax.inference.teacher_checks import TeacherChecker
from tact_jax.language_model import Completion, ContextLengthError, OutputFormat, Prompt, RequestOrigin, Sampling
from tact_jax.utils import event_loop


class RemoteTeacher:
    """A `LanguageModel`, and its own backend for `event_loop.run`. Create it with `connect`, and close it after use.

    Responses are delivered in submission order, so network timing cannot change a local model's batches.
    A request that still fails after its retries raises out of `event_loop.run`, as RetryableError for an outage and
    as UserError otherwise. No coroutine receives a result for it, and the teacher is then closed.
    """

    _card: ModelCard

    def __init__(
        self, endpoint: Endpoint, tokenizer: ChatTokenizer, max_context: int, score_temperature: float
    ) -> None:
        self.endpoint = endpoint
        self.tokenizer = tokenizer
        self.usage: dict[str, Usage] = collections.defaultdict(Usage)
        self._max_context = max_context
        self._score_temperature = score_temperature
        self._exit_stack = contextlib.ExitStack()
        self._executor = self._exit_stack.enter_context(RequestExecutor(ordered=True))
        self._client = EndpointClient(endpoint, self._executor, fail_fast=True)
        self._checker = TeacherChecker(EndpointClient(endpoint, self._executor), tokenizer)
        self._pending_token_counts = collections.Counter[str]()

    @classmethod
    def connect(
        cls,
        endpoint: Endpoint,
        tokenizer: ChatTokenizer,
        *,
        max_context: int,
        score_temperature: float = 1.0,
        constrain_json: bool = False,
        needs_distribution: bool = False,
    ) -> Self:
        """Checks the server against the student's `tokenizer`, and against the scores that the loss needs.

        The loss scores at `score_temperature`, under the action grammar if `constrain_json`, and over the full
        vocabulary if `needs_distribution`. Raises UserError with the reason if the server cannot provide that, and
        RetryableError if it is unavailable. Every host must call it.
        """
        if needs_distribution:
            raise UserError(
                "Method.loss needs the teacher's full distribution, but a server returns only the scores of the "
                'student\'s tokens. Use Method.loss = "sampled", or a local teacher.'
            )
        if endpoint.temperature is not None:
            raise UserError("Endpoint.temperature does not apply to a teacher. Set Method.proposal_temperature.")
        teacher = cls(endpoint, tokenizer, max_context, score_temperature)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(teacher.close)
            event_loop.run(teacher._check_server(constrain_json), [teacher])
            cleanup.pop_all()
        return teacher

    async def _check_server(self, constrain_json: bool) -> None:
        self._card = await self._checker.fetch_model_card()
        await self._checker.check_tokens()
        await self._checker.check_completions(self._card)
        self._require_supported_scoring(self._score_temperature, constrain_json)

    def _require_supported_scoring(self, temperature: float, is_constrained: bool) -> None:
        """Both settings renormalize the distribution, which cannot be done from one token's log-probability."""
        if self._card.tact:
            return
        changes = {}
        if temperature != 1:
            changes[f"at temperature {temperature:g}"] = "TEMPERATURE = 1"
        if is_constrained:
            changes["under the JSON grammar"] = "CONSTRAIN_JSON = False"
        if changes:
            raise UserError(
                f"{self._checker.subject} returns only unconstrained scores at temperature 1, but the loss scores "
                f"{' and '.join(changes)}. Bind {' and '.join(changes.values())}, or use `tact serve` as the server."
            )

    @property
    def revision(self) -> str:
        """Identifies the teacher independently of its URL. Only `tact serve` reports a digest of its weights."""
        name = f"endpoint:{self._card.id}"
        return f"{name}@{self._card.tact.revision}" if self._card.tact else name

    def reset(self) -> None:
        """Clears `usage`. Raises UserError if the server's model has changed since `connect`."""
        card = event_loop.run(self._checker.fetch_model_card(), [self])
        changed_fields = [name for name, value in card if value != getattr(self._card, name)]
        if changed_fields:
            raise UserError(
                f"{self._checker.subject} changed during the run: its model card differs in "
                f"{' and '.join(changed_fields)}. Restart the server as before, then rerun the command to continue."
            )
        self.usage.clear()

    def close(self) -> None:
        """Cancels the requests in flight, and raises the error that stopped the teacher, if it is not yet raised."""
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._exit_stack.__exit__(*exception_info)

    @property
    def has_unfinished_requests(self) -> bool:
        return self._executor.has_unfinished_requests

    def step(self) -> None:
        """Waits briefly for responses. The wait is divided between the purposes in `usage` by token count."""
        start_time = time.perf_counter()
        self._executor.step()
        if self._executor.is_stopped:
            self.close()
        seconds = time.perf_counter() - start_time
        for purpose, token_count in self._pending_token_counts.items():
            self.usage[purpose].seconds += seconds * token_count / self._pending_token_counts.total()
        if not self.has_unfinished_requests:
            self._pending_token_counts.clear()

    def encode(self, text: str) -> list[int]:
        """See `LanguageModel.encode`."""
        return self.tokenizer.encode(text)

    async def sample(
        self, prompt: Prompt, sampling: Sampling, seed: int, output_format: OutputFormat | None, origin: RequestOrigin
    ) -> Completion:
        """See `LanguageModel.sample`. From vLLM, `policy_logprobs` equal `logprobs`."""
        prompt_ids, cacheable_prefix_length = await self._encode_prompt(prompt, sampling.max_tokens)
        request = completions_api.build_sample_request(
            self._card,
            prompt_ids,
            sampling=sampling,
            seed=seed,
            stop_token_ids=sorted(self.tokenizer.eos_token_ids),
            output_format=output_format,
            cacheable_prefix_length=cacheable_prefix_length,
        )
        parse = functools.partial(completions_api.parse_sample_response, request)
        return await self._request_completion(request, parse, prompt_ids, origin)

    async def score(
        self, prompt: Prompt, token_ids: Sequence[int], output_format: OutputFormat | None, origin: RequestOrigin
    ) -> Completion:
        """See `LanguageModel.score`. Calls with the purpose "teacher" use `score_temperature`, and others 1."""
        temperature = self._score_temperature if origin.purpose == "teacher" else 1.0
        self._require_supported_scoring(temperature, is_constrained=output_format is not None)
        generated_count = 0 if self._card.tact else 1  # vLLM always generates a token, which needs a position.
        prompt_ids, cacheable_prefix_length = await self._encode_prompt(prompt, len(token_ids) + generated_count)
        request = completions_api.build_score_request(
            self._card,
            prompt_ids,
            token_ids,
            temperature=temperature,
            output_format=output_format,
            cacheable_prefix_length=cacheable_prefix_length,
        )
        parse = functools.partial(completions_api.parse_score_response, request, len(token_ids))
        return await self._request_completion(request, parse, prompt_ids, origin)

    async def _encode_prompt(self, prompt: Prompt, completion_length: int) -> tuple[list[int], int | None]:
        rendered = self.tokenizer.render_prompt(prompt if self._card.tact else Prompt(prompt.messages))
        prompt_ids, cacheable_prefix_length = await event_loop.run_in_thread(self.tokenizer.encode_rendered, *rendered)
        max_length = min(self._max_context, self._card.max_model_len or self._max_context)
        if len(prompt_ids) + completion_length > max_length:
            raise ContextLengthError(
                f"{len(prompt_ids) + completion_length} tokens are needed ({len(prompt_ids)} for the prompt), "
                f"but the teacher's context holds {max_length}."
            )
        return prompt_ids, cacheable_prefix_length

    async def _request_completion(
        self,
        request: dict[str, Any],
        parse: Callable[[str], ScoredTokens],
        prompt_ids: list[int],
        origin: RequestOrigin,
    ) -> Completion:
        self._pending_token_counts[origin.purpose] += len(request["prompt"])
        scored = await self._client.post_json("/completions", self.endpoint.extra_body | request, parse)
        # The server's prefix reuse is unknown, so every token counts as computed.
        self.usage[origin.purpose].tokens_computed += len(prompt_ids) + len(scored.token_ids) - 1
        ended = scored.is_stopped or scored.token_ids[-1] in self.tokenizer.eos_token_ids
        return Completion(
            prompt_ids=prompt_ids,
            token_ids=scored.token_ids,
            logprobs=scored.logprobs,
            policy_logprobs=scored.policy_logprobs,
            text=self.tokenizer.decode(scored.token_ids[:-1] if ended else scored.token_ids),
            ended=ended,
        )
