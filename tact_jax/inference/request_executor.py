"""Runs the HTTP requests of the deterministic event loop on an asyncio loop in a background thread."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import math
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, Self

import httpx2

from tact_jax.errors import Terminated
from tact_jax.inference.endpoint import Endpoint
from tact_jax.utils import hosts
from tact_jax.utils.event_loop import Future
from tact_jax.utils.leader import run_on_leader_and_broadcast

SIGTERM_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.2  # `step` returns at least this often, so that the event loop can check every host for SIGTERM.


@run_on_leader_and_broadcast
def require_api_key(endpoint: Endpoint) -> None:
    """Raises UserError on every host if the leader, which sends the requests, lacks the endpoint's API key."""
    endpoint.read_api_key()


class RequestExecutor:
    """The event loop's backend for all endpoints. As a context manager, it raises the cause of `stop` on exit.

    After `stop` it sends no new request, but delivers the responses in flight. SIGTERM cancels those after
    SIGTERM_GRACE_SECONDS, and a second Ctrl-C at once. With several hosts the leader sends the requests, and all
    hosts receive each response, and a stop, at the same step.

    With `ordered`, results are delivered in submission order once all have arrived, so that network timing cannot
    change the batches of a local model.
    """

    def __init__(self, ordered: bool = False) -> None:
        self.is_stopped = False  # For dialogue coroutines: equal on every host.
        self._ordered = ordered
        self._stop_event = asyncio.Event()  # For requests on the asyncio loop.
        self._close_event = asyncio.Event()
        self._stop_cause: BaseException | None = None
        self._deadline = math.inf
        self._request_ids = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._in_flight: dict[concurrent.futures.Future[Any], int] = {}
        self._results: dict[int, Any] = {}  # Received, but not yet delivered.
        self._semaphores: dict[Endpoint, asyncio.Semaphore] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        for request in self._in_flight:
            request.cancel()
        if self._loop:
            self._loop.call_soon_threadsafe(self._close_event.set)
        if self._stop_cause and not exception_type:
            raise self._stop_cause

    @functools.cached_property
    def client(self) -> httpx2.AsyncClient:
        """Has no timeout or connection limit: callers set a deadline, and `submit` bounds the concurrency."""
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
        return httpx2.AsyncClient(timeout=None, limits=limits, follow_redirects=True)

    def stop(self, cause: BaseException) -> None:
        self._stop_cause = self._stop_cause or cause
        if self._loop:
            self._loop.call_soon_threadsafe(self._stop_event.set)

    @property
    def is_stop_requested(self) -> bool:
        """For requests on the asyncio loop. It can differ between hosts, unlike `is_stopped`."""
        return self._stop_cause is not None

    async def wait_for_stop(self, timeout: float) -> None:
        """Sleeps on the asyncio loop for `timeout` seconds, or until `stop`."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stop_event.wait(), timeout)

    def submit_request[T](self, endpoint: Endpoint, send: Callable[[], Awaitable[T]]) -> Future[T]:
        """Runs `send` on the leader's asyncio loop, at most `endpoint.concurrency` at once. Its result must pickle."""
        request_id = next(self._request_ids)
        if hosts.is_leader():
            semaphore = self._semaphores.setdefault(endpoint, asyncio.Semaphore(endpoint.concurrency))

            async def send_with_semaphore() -> T:
                async with semaphore:
                    return await send()

            self._loop = self._loop or self._start_loop()
            self._in_flight[asyncio.run_coroutine_threadsafe(send_with_semaphore(), self._loop)] = request_id
        return self._pending.setdefault(request_id, Future())

    def _start_loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()

        async def wait_for_close(client: httpx2.AsyncClient) -> None:
            async with contextlib.aclosing(client):
                await self._close_event.wait()

        run_loop = functools.partial(asyncio.run, wait_for_close(self.client), loop_factory=lambda: loop)
        threading.Thread(target=run_loop, daemon=True).start()
        return loop

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._pending)

    def step(self) -> None:
        """Waits briefly for responses, and resolves their futures."""
        results, stop_cause = self._collect_results()
        if stop_cause:
            self.stop(stop_cause)
            self.is_stopped = True
        self._results |= results
        if self._ordered and len(self._results) < len(self._pending):
            return
        for request_id in sorted(self._results):
            self._pending.pop(request_id).set_result(self._results.pop(request_id))

    @run_on_leader_and_broadcast
    def _collect_results(self) -> tuple[dict[int, Any], BaseException | None]:
        if time.monotonic() > self._deadline:
            raise Terminated
        try:
            finished, _ = concurrent.futures.wait(self._in_flight, _POLL_SECONDS, concurrent.futures.FIRST_COMPLETED)
        except KeyboardInterrupt as interrupt:
            if self.is_stopped:
                raise
            if isinstance(interrupt, Terminated):
                self._deadline = time.monotonic() + SIGTERM_GRACE_SECONDS
            return {}, interrupt
        return {self._in_flight.pop(request): request.result() for request in finished}, self._stop_cause
