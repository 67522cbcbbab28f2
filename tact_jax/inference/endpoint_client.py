"""HTTP requests to an Endpoint, with timeouts, retries, a size limit and redaction of the API key."""

import asyncio
import dataclasses
import json
import os
import random
from collections.abc import Awaitable, Callable
from typing import Any

import httpx2
import tenacity

from tact_jax.errors import RetryableError, UserError
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.request_executor import RequestExecutor, require_api_key
from tact_jax.language_model import EndpointUnavailableError
from tact_jax.utils.escaping import escape_control_characters

MAX_RESPONSE_BYTES = 8 * 2**20
_MAX_BACKOFF_SECONDS = 60.0
_MAX_CONSECUTIVE_FAILURES = 10
_MAX_MESSAGE_LENGTH = 400
_MIN_KEY_LENGTH = 8  # Local servers accept shorter dummy keys, such as "none", which are also ordinary words.
# OpenAI, Kimi and GLM return status 429 both for a rate limit and for an empty balance.
_NO_BALANCE_CODES = {"insufficient_quota", "credit_balance_exhausted", "exceeded_current_quota_error", "1113"}
_FATAL_STATUSES = {
    401: "refused the key",
    402: "has no balance left",
    403: "denied access",
    404: "has no such model or path",
}
_OPENAI_ACCOUNT_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}


class RequestError(EndpointUnavailableError):
    """A failed request. A transient one is retried, after at least `retry_after` seconds."""

    def __init__(
        self, message: str, is_transient: bool = True, retry_after: float = 0.0, status_code: int | None = None
    ) -> None:
        super().__init__(message)
        self.is_transient = is_transient
        self.retry_after = retry_after
        self.status_code = status_code


def is_permanent_failure(error: EndpointUnavailableError) -> bool:
    """Returns whether the same request would fail again, as after status 400."""
    return isinstance(error, RequestError) and not error.is_transient


@dataclasses.dataclass(frozen=True)
class HttpResponse:
    """A complete response. `retry_after` is its Retry-After header in seconds, or 0."""

    status_code: int
    text: str
    retry_after: float = 0.0


class EndpointClient:
    """Sends JSON requests to one endpoint.

    Await `post` and `request` from the deterministic event loop. The other methods are for the `attempt` of `request`,
    which runs on the executor's asyncio loop and only on the leader.

    With `fail_fast`, the first request that exhausts its attempts stops the executor.
    """

    def __init__(self, endpoint: Endpoint, executor: RequestExecutor, fail_fast: bool = False) -> None:
        require_api_key(endpoint)
        self.endpoint = endpoint
        self._executor = executor
        self._fail_fast = fail_fast
        self._consecutive_failures = 0

    async def post_json[T](self, path: str, body: dict[str, Any] | None, parse: Callable[[str], T]) -> T:
        """Returns `parse` of a successful response to `send_json`. `parse` may raise RequestError."""

        async def send_and_parse() -> T:
            response = await self.send_json(path, body)
            self.raise_for_status(response)
            return parse(response.text)

        return await self.request_with_retries(send_and_parse)

    async def request_with_retries[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Returns the result of `attempt`, retried up to `Endpoint.attempts` times, or raises its last RequestError.

        The error's message is safe to store and print. Ten failed requests in a row stop the executor.
        """
        result = await self._executor.submit_request(self.endpoint, lambda: self._run_with_retries(attempt))
        if not isinstance(result, RequestError):
            self._consecutive_failures = 0
            return result
        self._consecutive_failures += 1
        if self._consecutive_failures == _MAX_CONSECUTIVE_FAILURES:
            problem = f"failed {_MAX_CONSECUTIVE_FAILURES} requests in a row, the last with {result}"
            self._stop_executor(problem, RetryableError if result.is_transient else UserError)
        raise result

    async def _run_with_retries[T](self, attempt: Callable[[], Awaitable[T]]) -> T | RequestError:
        async def call_attempt() -> T:  # tenacity awaits only the result of an `async def` function.
            return await attempt()

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, RequestError) and error.is_transient),
            stop=tenacity.stop_after_attempt(self.endpoint.attempts),
            wait=self._get_retry_delay,
            sleep=self._executor.wait_for_stop,
            reraise=True,
        )
        try:
            result: T = await retrying(call_attempt)
        except RequestError as error:
            message = self._sanitize_message(str(error))
            if self._fail_fast:
                self._stop_executor(f"failed with {message}", RetryableError if error.is_transient else UserError)
            return RequestError(message, is_transient=error.is_transient, status_code=error.status_code)
        return result

    def _get_retry_delay(self, state: tenacity.RetryCallState) -> float:
        backoff = tenacity.wait_exponential(self.endpoint.first_wait)(state) * random.uniform(1, 1.5)
        error = state.outcome and state.outcome.exception()
        retry_after = error.retry_after if isinstance(error, RequestError) else 0.0
        return min(max(backoff, retry_after), _MAX_BACKOFF_SECONDS)

    async def send_json(self, path: str, body: dict[str, Any] | None) -> HttpResponse:
        """Sends one POST to `path` under the base URL, or a GET if `body` is None. Raises RequestError.

        A path beside the base URL starts with "/../".
        """
        if self._executor.is_stop_requested:
            raise RequestError("the command stopped before the request was sent")
        try:
            async with asyncio.timeout(self.endpoint.timeout):
                return await self._read_response(self.endpoint.base_url.rstrip("/") + path, body)
        except TimeoutError:
            raise RequestError(f"no complete response within Endpoint.timeout = {self.endpoint.timeout:g} s") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            raise RequestError(f"{type(error).__name__}: {error}") from None

    async def _read_response(self, url: str, body: dict[str, Any] | None) -> HttpResponse:
        method = "GET" if body is None else "POST"
        payload = None if body is None else json.dumps(body)
        content = bytearray()
        async with self._executor.client.stream(method, url, content=payload, headers=self._get_headers()) as response:
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > MAX_RESPONSE_BYTES:
                    raise RequestError(f"a response of more than {MAX_RESPONSE_BYTES:,} bytes")
        retry_after = response.headers.get("retry-after", "")
        return HttpResponse(
            status_code=response.status_code,
            text=content.decode("utf-8-sig", errors="replace"),
            retry_after=float(retry_after) if retry_after.isdecimal() else 0.0,
        )

    def _get_headers(self) -> dict[str, str]:
        api_key = self.endpoint.read_api_key() or "none"
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key}"}
        if self.endpoint.host == "api.openai.com":
            headers |= {header: os.environ[name] for header, name in _OPENAI_ACCOUNT_HEADERS.items() if os.getenv(name)}
        return headers

    def raise_for_status(self, response: HttpResponse) -> None:
        """Raises RequestError unless the status is 2xx. A status that every request would get stops the executor."""
        status_code = response.status_code
        if httpx2.codes.is_success(status_code):
            return
        message = f"status {status_code}: {response.text}"
        if status_code == 429 and _parse_error_codes(response.text) & _NO_BALANCE_CODES:
            status_code = 402
        if status_code in _FATAL_STATUSES:
            self._stop_executor(f"{_FATAL_STATUSES[status_code]} ({self._sanitize_message(message)})", UserError)
        is_transient = status_code >= 500 or status_code in (408, 409, 429)
        raise RequestError(message, is_transient, response.retry_after, status_code)

    def redact_api_key(self, text: str) -> str:
        key = self.endpoint.read_api_key()
        if not key or len(key) < _MIN_KEY_LENGTH:
            return text
        json_escaped_key = json.dumps(key)[1:-1].replace("/", "\\/")  # JSON encoders may write "/" as "\/".
        return text.replace(key, "[key]").replace(json_escaped_key, "[key]")

    def _sanitize_message(self, message: str) -> str:
        line = " ".join(self.redact_api_key(message).split())
        # An error page may repeat the URL, whose path may contain a credential.
        line = self.endpoint.redact_path(line)
        return escape_control_characters(line[:_MAX_MESSAGE_LENGTH])

    def _stop_executor(self, problem: str, error_type: type[UserError]) -> None:
        endpoint = self.endpoint
        message = f"{endpoint.model} at {endpoint.host} {problem}."
        if endpoint.api_key_env and error_type is UserError:
            message += f" Check {endpoint.api_key_env}."
        self._executor.stop(error_type(f"{message} Finished work is saved; rerun the command to continue."))


def _parse_error_codes(text: str) -> set[str]:
    """Returns the `type` and `code` of an error response."""
    try:
        body = json.loads(text)
    except ValueError, RecursionError:
        return set()
    error = (body.get("error") or body) if isinstance(body, dict) else None
    if not isinstance(error, dict):
        return set()
    return {str(error[key]) for key in ("type", "code") if isinstance(error.get(key), str | int)}
