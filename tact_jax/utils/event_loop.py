"""A deterministic event loop: it runs coroutines until all are blocked, then steps the backends that they wait for.

Unlike in asyncio, neither time nor thread scheduling affects the order: the same input always produces the same
calls in the same order, on every host.
"""

import collections
import concurrent.futures
import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

from tact_jax.utils import hosts

_STEPS_PER_TERMINATION_CHECK = 16
_TASKS_PER_LAUNCH = 16
_executor = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="event_loop")


class Backend(Protocol):
    """Processes requests and resolves their futures."""

    @property
    def has_unfinished_requests(self) -> bool: ...

    def step(self) -> None:
        """Makes progress, and resolves the futures of the requests that finish."""


@runtime_checkable
class PipelinedBackend(Protocol):
    """A backend whose steps run asynchronously on a device."""

    @property
    def has_unfinished_requests(self) -> bool: ...

    @property
    def pending_count(self) -> int:
        """The number of steps that were launched and not yet collected."""

    def launch_step(self, only_full: bool = False) -> bool:
        """Returns whether a step was launched. With `only_full`, an underfilled batch is not launched."""

    def collect_step(self) -> None:
        """Waits for the oldest pending step, and resolves the futures of the requests that finish."""


class Future[T]:
    """A result that a backend sets and coroutines await."""

    def __init__(self) -> None:
        self._result: list[T] = []  # Empty until it is set, since None is a valid result.
        self._waiters: list[tuple[collections.deque[_Task], _Task]] = []

    @property
    def is_done(self) -> bool:
        return bool(self._result)

    def set_result(self, result: T) -> None:
        """Stores the result, and puts each waiting task on its loop's ready queue."""
        self._result.append(result)
        for ready_tasks, task in self._waiters:
            ready_tasks.append(task)
        self._waiters.clear()

    def __await__(self) -> Generator[Any, None, T]:
        if not self.is_done:
            yield self
        return self._result[0]


@dataclasses.dataclass(frozen=True)
class _Task:
    coroutine: Coroutine[Any, Any, Any]
    future: Future[Any] = dataclasses.field(default_factory=Future)


@dataclasses.dataclass(frozen=True)
class _Spawn:
    """When awaited, appends `tasks` and then the awaiting task to the ready queue."""

    tasks: list[_Task]

    def __await__(self) -> Generator[Any]:
        yield self


async def _as_coroutine[T](awaitable: Awaitable[T]) -> T:
    return await awaitable


async def start_task[T](awaitable: Awaitable[T]) -> Future[T]:
    """Runs `awaitable` concurrently with the caller, and returns a future of its result."""
    task = _Task(_as_coroutine(awaitable))
    await _Spawn([task])
    return task.future


async def run_in_thread[T](function: Callable[..., T], *arguments: Any) -> T:
    """Calls a pure function on another thread while each ready task advances once. Its duration affects no order."""
    future = _executor.submit(function, *arguments)
    await _Spawn([])
    return future.result()


async def gather[T](awaitables: Iterable[Awaitable[T]], limit: int | None = None) -> list[T]:
    """Runs the awaitables concurrently, at most `limit` at a time, and returns their results in order.

    With a `limit`, `awaitables` is consumed lazily.
    """
    if limit is None:
        awaitables = list(awaitables)
        limit = len(awaitables)
    queue = enumerate(awaitables)
    results: dict[int, T] = {}

    async def run_worker() -> None:
        for index, awaitable in queue:
            results[index] = await awaitable

    workers = [_Task(run_worker()) for _ in range(limit)]
    await _Spawn(workers)
    for worker in workers:
        await worker.future
    return [results[index] for index in range(len(results))]


def run[T](main: Awaitable[T], backends: Sequence[Backend | PipelinedBackend]) -> T:
    """Runs `main` to completion and returns its result. An exception in any task closes the others and propagates.

    One backend is stepped until it is idle, so that the other backends' requests accumulate into full batches.
    """
    main_task = _Task(_as_coroutine(main))
    unfinished_tasks = {main_task: None}  # An ordered set.
    try:
        _run_until_done(main_task, unfinished_tasks, backends)
    finally:
        # Otherwise the garbage collector closes them, in an order that can raise ValueError.
        for task in unfinished_tasks:
            task.coroutine.close()
    result: T = main_task.future._result[0]
    return result


def _run_until_done(
    main_task: _Task, unfinished_tasks: dict[_Task, None], backends: Sequence[Backend | PipelinedBackend]
) -> None:
    ready_tasks = collections.deque([main_task])
    pipelined_backends = [backend for backend in backends if isinstance(backend, PipelinedBackend)]
    backend_index = 0
    step_count = 0
    while True:
        _run_ready_tasks(ready_tasks, unfinished_tasks, pipelined_backends)
        if main_task.future.is_done:
            return
        if not any(backend.has_unfinished_requests for backend in backends):
            raise RuntimeError("Deadlock: every task is blocked, but no backend in `backends` has a request.")
        while not backends[backend_index].has_unfinished_requests:
            backend_index = (backend_index + 1) % len(backends)
        _step_backend(backends[backend_index], pipelined_backends)
        step_count += 1
        if step_count % _STEPS_PER_TERMINATION_CHECK == 0:
            hosts.raise_if_terminated()


def _run_ready_tasks(
    ready_tasks: collections.deque[_Task],
    unfinished_tasks: dict[_Task, None],
    pipelined_backends: list[PipelinedBackend],
) -> None:
    task_count = 0
    while ready_tasks:
        if task_count % _TASKS_PER_LAUNCH == 0:  # Overlaps device work with the tasks' host work.
            for backend in pipelined_backends:
                if backend.launch_step(only_full=True):
                    break
        _advance_task(ready_tasks.popleft(), ready_tasks, unfinished_tasks)
        task_count += 1


def _advance_task(task: _Task, ready_tasks: collections.deque[_Task], unfinished_tasks: dict[_Task, None]) -> None:
    try:
        awaited = task.coroutine.send(None)
    except StopIteration as stop:
        del unfinished_tasks[task]
        task.future.set_result(stop.value)
        return
    if isinstance(awaited, _Spawn):
        unfinished_tasks.update(dict.fromkeys(awaited.tasks))
        ready_tasks.extend([*awaited.tasks, task])
    else:
        awaited._waiters.append((ready_tasks, task))


def _step_backend(backend: Backend | PipelinedBackend, pipelined_backends: list[PipelinedBackend]) -> None:
    if not isinstance(backend, PipelinedBackend):
        backend.step()
        return
    if backend.launch_step():
        return
    if backend.pending_count == 1:
        # The device would be idle after this step, so another backend's full step is queued behind it.
        for other_backend in pipelined_backends:
            if other_backend is not backend:
                while other_backend.pending_count:
                    other_backend.collect_step()
                other_backend.launch_step(only_full=True)
    backend.collect_step()
