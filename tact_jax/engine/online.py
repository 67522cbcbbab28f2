"""Runs an engine on an unbounded stream of requests: in order of arrival, with preemption and cancellation."""

from tact_jax.engine.engine import Engine
from tact_jax.engine.model_runner import compile_in_parallel
from tact_jax.engine.request import Request, RequestState
from tact_jax.engine.scheduler import Scheduler

MAX_RESERVED_TOKENS = 256
_STEPS_PER_DECODE = 4
_COST_PER_QUEUED_REQUEST = 64  # In prompt tokens. It weighs a replica's load against its cached prefix.


class OnlineScheduler(Scheduler):
    """First come, first served. A finished request's output stays cached, for the next turn of its chat.

    A request reserves at most MAX_RESERVED_TOKENS output positions, since most end long before `max_tokens`.
    When it has used them, it is preempted to the front of the queue, and resumes from the prefix cache.
    Call the methods only while no step is pending.
    """

    def admit_waiting_requests(self) -> None:
        """Preempts the requests whose tails are full, then admits requests while there are rows and cache space."""
        preempted = [state for state in self.running if state.is_tail_full]
        for state in preempted:
            self._remove_running(state)
        self._waiting[:0] = preempted
        while self._should_retry_admission and self._waiting and len(self.running) < self._max_rows:
            self._should_retry_admission = self._try_admit_next()

    def abort_request(self, state: RequestState) -> None:
        """Removes the request and frees its slots. Does nothing if this scheduler does not have it."""
        if state in self.running:
            self._remove_running(state)
        elif state in self._waiting:
            self._waiting.remove(state)
            self._should_retry_admission = True

    def estimate_cost(self, state: RequestState) -> int:
        """Returns the cost of running the request on this replica, in prompt tokens."""
        prompt = state.all_token_ids[: len(state.request.prompt)]
        request_count = len(self.running) + len(self._waiting)
        return len(prompt) - self._cache.count_cached_tokens(prompt) + _COST_PER_QUEUED_REQUEST * request_count

    def _plan_allocation(self, state: RequestState) -> tuple[int, int]:
        prefix_length, _ = super()._plan_allocation(state)
        if state.output.logprobs:  # The request was preempted.
            prefix_length = state.next_prediction_position
        end = min(state.request.length - 1, state.num_input_tokens + MAX_RESERVED_TOKENS)
        return prefix_length, end - prefix_length

    def _free_allocation(self, state: RequestState) -> None:
        self._cache.cache_tail(state.allocation, state.all_token_ids)


class OnlineEngine:
    """Takes over an idle engine. `step` is synchronous, so requests can be added and aborted between any two steps."""

    def __init__(self, engine: Engine) -> None:
        engine.reset()
        engine.reserve_context(engine.max_context)  # Growing later would compile programs during a request.
        self._engine = engine
        self._schedulers = [
            OnlineScheduler(
                engine.cache_size, engine.buckets.row_counts[-1], engine.model.profile.supports_state_chaining
            )
            for _ in engine.schedulers
        ]
        engine.schedulers = [*self._schedulers]
        self._step_count = 0

    def warm_up(self) -> None:
        """Compiles every program that a step can need, for the current shape of the grammar's table."""
        compile_in_parallel(self._engine.runner.lower_programs(self._engine.max_context, with_truncation=True))

    def add_request(self, request: Request) -> RequestState:
        """Queues `request`, and returns the state whose `output` the steps extend. Raises as `Engine.add_request`."""
        state = self._engine.create_request_state(request)
        min(self._schedulers, key=lambda scheduler: scheduler.estimate_cost(state)).add_request(state)
        return state

    def abort_request(self, state: RequestState) -> None:
        """Frees the request's row and slots. Does nothing if it has finished."""
        for scheduler in self._schedulers:
            scheduler.abort_request(state)

    def step(self) -> None:
        """Runs one step, if there is a request. Decoding regularly has priority, so new prompts cannot starve it."""
        self._step_count += 1
        if self._engine.launch_step(prefer_decode=self._step_count % _STEPS_PER_DECODE == 0):
            self._engine.collect_step()
