"""A LanguageModel that samples through an endpoint's Chat Completions API."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from tact_jax.inference import chat_api
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.endpoint_client import EndpointClient, RequestError
from tact_jax.inference.request_executor import RequestExecutor
from tact_jax.language_model import Completion, OutputFormat, Prompt, RequestOrigin, Sampling


@dataclasses.dataclass(frozen=True, kw_only=True)
class RemoteCompletion(Completion):
    """A completion with text and a token count, but no token ids."""

    default_temperature: bool  # The model rejected `temperature`, and sampled at its default.


def has_default_temperature(completion: Completion) -> bool:
    """Returns whether an endpoint sampled `completion` at its default temperature instead of the requested one."""
    return isinstance(completion, RemoteCompletion) and completion.default_temperature


class RemoteModel:
    """Samples text only: `encode` and `score` are not supported. A failed request raises EndpointUnavailableError."""

    def __init__(self, endpoint: Endpoint, executor: RequestExecutor, fail_fast: bool = False) -> None:
        self.endpoint = endpoint
        self._client = EndpointClient(endpoint, executor, fail_fast)
        # Inferred from responses, so that only the first requests are sent twice.
        self._rejected_parameters: set[str] = set()
        self._is_reasoning_model = False

    def encode(self, text: str) -> list[int]:
        raise NotImplementedError("The Chat Completions API returns no token ids.")

    async def score(
        self, prompt: Prompt, token_ids: Sequence[int], output_format: OutputFormat | None, origin: RequestOrigin
    ) -> Completion:
        raise NotImplementedError("The Chat Completions API cannot score token ids.")

    async def sample(
        self, prompt: Prompt, sampling: Sampling, seed: int, output_format: OutputFormat | None, origin: RequestOrigin
    ) -> Completion:
        request = chat_api.build_request(self.endpoint, prompt, sampling, output_format)
        return await self._client.request_with_retries(lambda: self._request_completion(request))

    async def _request_completion(self, request: dict[str, Any]) -> Completion:
        """One attempt. It is resent without a parameter that the server rejects, or with a budget for reasoning."""
        limit_name = self.endpoint.max_tokens_parameter
        optional_parameters = self._get_optional_parameters(request)
        omitted = self._rejected_parameters & optional_parameters
        is_reasoning_model = self._is_reasoning_model
        while True:
            body = {name: value for name, value in request.items() if name not in omitted}
            if is_reasoning_model:
                body[limit_name] += self.endpoint.max_reasoning_tokens
            response = await self._client.send_json("/chat/completions", body)
            if response.status_code in (400, 422):
                rejected = {name for name in optional_parameters - omitted if re.search(rf"\b{name}\b", response.text)}
                if rejected:
                    omitted |= rejected
                    # OpenAI rejects `temperature` exactly when the model reasons.
                    is_reasoning_model |= "temperature" in rejected and limit_name == "max_completion_tokens"
                    continue
            self._client.raise_for_status(response)
            answer = chat_api.parse_response(response.text)
            if answer.is_truncated and answer.reasoning_tokens and not is_reasoning_model:
                is_reasoning_model = True
                continue
            self._rejected_parameters |= omitted
            self._is_reasoning_model |= is_reasoning_model
            return self._make_completion(answer, request[limit_name], "temperature" in omitted)

    def _get_optional_parameters(self, request: dict[str, Any]) -> set[str]:
        """Returns the parameters that may be omitted. Those that the user set explicitly are never among them."""
        names = {name for name, value in chat_api.NEUTRAL_SAMPLING.items() if request.get(name) == value}
        if self.endpoint.temperature is None:
            names.add("temperature")
        return names - self.endpoint.extra_body.keys()

    def _make_completion(self, answer: chat_api.ChatResponse, max_tokens: int, default_temperature: bool) -> Completion:
        if not answer.text.strip():
            if not answer.is_truncated:
                raise RequestError("an empty answer")
            advice = "Turn reasoning off with Endpoint.extra_body, or raise max_tokens."
            raise RequestError(f"the token limit was reached before any text. {advice}", is_transient=False)
        # The budget for reasoning must not let the visible text exceed max_tokens.
        exceeds_limit = False
        if self._is_reasoning_model and answer.completion_tokens and answer.reasoning_tokens is not None:
            exceeds_limit = answer.completion_tokens - answer.reasoning_tokens > max_tokens
        return RemoteCompletion(
            prompt_ids=[],
            token_ids=[],
            logprobs=[],
            policy_logprobs=[],
            text=self._client.redact_api_key(answer.text),
            ended=not (answer.is_truncated or exceeds_limit),
            token_count=answer.completion_tokens,
            default_temperature=default_temperature,
        )
