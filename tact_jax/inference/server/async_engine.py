"""Runs the engine on its own thread, and passes requests and tokens between it and the asyncio event loop."""

import asyncio
import contextlib
import dataclasses
import functools
import math
import queue
import threading
from collections.abc import Callable, Generator

import numpy as np

from tact_jax.engine.automaton import FREE_TEXT, Automaton
from tact_jax.engine.engine import Engine
from tact_jax.engine.online import OnlineEngine
from tact_jax.engine.request import Request, RequestState
from tact_jax.engine.top_logprobs import TopLogprobs, compute_top_logprobs
from tact_jax.inference.server.constraints import STATE_CAPACITY, Constraint
from tact_jax.inference.server.errors import ApiError


@dataclasses.dataclass(frozen=True)
class TokenScore:
    """An output token. `top` is set if the request has `keep_hidden`."""

    token: int
    logprob: float
    policy_logprob: float
    top: TopLogprobs | None


@dataclasses.dataclass(frozen=True)
class StepOutput:
    """The tokens that one step added to a request."""

    tokens: list[TokenScore]
    is_finished: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Submission:
    """A request to the engine. The event loop calls `on_output` after each step that extends or fails it."""

    request: Request
    on_output: Callable[[StepOutput | ApiError], None]
    constraint: Constraint | None = None
    automaton: Automaton | None = None  # Compiled from `constraint`.


@dataclasses.dataclass
class _Progress:
    state: RequestState
    sent_count: int = 0


class AsyncEngine:
    """The only user of `engine`. Its public methods are for the event loop's thread."""

    def __init__(self, engine: Engine) -> None:
        """Compiles every device program, so that no request waits for a compilation."""
        self.failure: Exception | None = None  # Set if a step raised. The cache is then invalid.
        self._engine = engine
        self._online_engine = OnlineEngine(engine)
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # Only the engine's thread uses these.
        self._deferred: list[Submission] = []  # They wait for space in the grammar's table.
        self._active: dict[Submission, _Progress] = {}
        self._initial_states: dict[Constraint, int] = {}
        self._outbox: list[tuple[Submission, StepOutput | ApiError]] = []
        engine.grammar.clear_formats(STATE_CAPACITY)
        self._online_engine.warm_up()
        next(compute_top_logprobs(engine.model, [np.zeros(engine.model.config.hidden_size)], [0]))

    @contextlib.contextmanager
    def run_thread(self, on_failure: Callable[[], None]) -> Generator[None]:
        """Serves submissions until the block exits. The thread calls `on_failure` if a step raises."""
        thread = threading.Thread(target=self._run_loop, args=(asyncio.get_running_loop(), on_failure), name="engine")
        thread.start()
        try:
            yield
        finally:
            self._commands.put(None)
            thread.join()

    @contextlib.contextmanager
    def submit_request(self, submission: Submission) -> Generator[None]:
        """Queues `submission`, and aborts it on exit if it is unfinished."""
        self._commands.put(functools.partial(self._deferred.append, submission))
        try:
            yield
        finally:
            self.abort_request(submission)

    def abort_request(self, submission: Submission) -> None:
        """Frees the submission's row and cache slots before the next step."""
        self._commands.put(functools.partial(self._remove_submission, submission))

    def _run_loop(self, loop: asyncio.AbstractEventLoop, on_failure: Callable[[], None]) -> None:
        while self._run_commands():
            if self.failure is None:
                try:
                    self._run_step()
                except Exception as error:
                    self.failure = error
                    on_failure()
            if self.failure is not None:
                failure = ApiError("The engine failed, and the server is shutting down.", status=500)
                self._outbox += [(submission, failure) for submission in (*self._active, *self._deferred)]
                self._active.clear()
                self._deferred.clear()
            if self._outbox:
                loop.call_soon_threadsafe(_dispatch_outputs, self._outbox)
                self._outbox = []

    def _run_commands(self) -> bool:
        """Runs the queued commands, and waits for one while there is no request. Returns False to stop the thread."""
        while not self._commands.empty() or not (self._active or self._deferred):
            command = self._commands.get()
            if command is None:
                return False
            command()
        return True

    def _remove_submission(self, submission: Submission) -> None:
        if submission in self._active:
            self._online_engine.abort_request(self._active.pop(submission).state)
        elif submission in self._deferred:
            self._deferred.remove(submission)

    def _run_step(self) -> None:
        self._add_deferred_submissions()
        self._online_engine.step()
        for submission, progress in list(self._active.items()):
            if len(progress.state.output.logprobs) > progress.sent_count:
                output = self._take_output(progress)
                self._outbox.append((submission, output))
                if isinstance(output, ApiError) or output.is_finished:
                    self._remove_submission(submission)

    def _add_deferred_submissions(self) -> None:
        is_table_full = False  # Later constraints then wait too, so that the table's users drain.
        for submission in list(self._deferred):
            grammar_state: int | None = FREE_TEXT
            if submission.constraint is not None:
                grammar_state = None if is_table_full else self._load_constraint(submission)
            if grammar_state is None:
                is_table_full = True
                continue
            request = dataclasses.replace(submission.request, grammar_state=grammar_state)
            try:
                self._active[submission] = _Progress(self._online_engine.add_request(request))
            except ValueError as error:
                self._outbox.append((submission, ApiError(str(error), param="prompt")))
            self._deferred.remove(submission)

    def _load_constraint(self, submission: Submission) -> int | None:
        """Returns the constraint's initial state, or None if running requests leave no space for it."""
        assert submission.constraint is not None
        assert submission.automaton is not None
        grammar = self._engine.grammar
        if submission.constraint not in self._initial_states:
            if grammar.state_count + len(submission.automaton) > STATE_CAPACITY:
                if any(active.constraint is not None for active in self._active):
                    return None
                grammar.clear_formats(STATE_CAPACITY)
                self._initial_states.clear()
            self._initial_states[submission.constraint] = grammar.add_automaton(submission.automaton)
        return self._initial_states[submission.constraint]

    def _take_output(self, progress: _Progress) -> StepOutput | ApiError:
        output = progress.state.output
        new = slice(progress.sent_count, len(output.logprobs))
        progress.sent_count = new.stop
        if not all(map(math.isfinite, output.logprobs[new] + output.policy_logprobs[new])):
            return ApiError("The model produced a non-finite log-probability for this request.", status=500)
        tokens = output.tokens[new]
        tops: list[TopLogprobs | None] = [None] * len(tokens)
        if output.hidden:
            tops = [*compute_top_logprobs(self._engine.model, output.hidden, tokens)]
            output.hidden.clear()  # Each row keeps its whole step's array alive.
        rows = zip(tokens, output.logprobs[new], output.policy_logprobs[new], tops, strict=True)
        return StepOutput([TokenScore(*row) for row in rows], progress.state.is_finished)


def _dispatch_outputs(outputs: list[tuple[Submission, StepOutput | ApiError]]) -> None:
    for submission, output in outputs:
        submission.on_output(output)
