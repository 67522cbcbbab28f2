"""Decides, for one data replica, which requests run and which of their tokens the next step computes."""

import dataclasses
import math
from collections.abc import Iterator

from tact_jax.engine.cache_arrays import CacheSize
from tact_jax.engine.prefix_cache import PrefixCache, RadixNode
from tact_jax.engine.request import RequestState
from tact_jax.engine.settings import StepShape
from tact_jax.model.layout import PAD_SLOT_ID, ZERO_STATE_SLOT


@dataclasses.dataclass(kw_only=True)
class ScheduledSpan:
    """Positions `start` to `end` of one node, with the slots from and to which its recurrent state goes."""

    request_state: RequestState
    node: RadixNode
    start: int
    end: int
    state_in: int = ZERO_STATE_SLOT
    state_out: int = PAD_SLOT_ID
    slot_copies: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # See `RadixNode.list_slot_copies`.


class Scheduler:
    """Schedules a finite batch of requests for throughput. Its decisions depend only on the order of the calls."""

    def __init__(self, cache_size: CacheSize, max_rows: int, supports_state_chaining: bool = True) -> None:
        """Without `supports_state_chaining`, a node with recurrent state runs in a later step than its parent."""
        self.running: list[RequestState] = []
        self._waiting: list[RequestState] = []
        self._max_rows = max_rows
        self._can_chain_nodes = supports_state_chaining or not cache_size.num_state_slots
        self._should_retry_admission = False
        self.replace_cache(cache_size)

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._waiting or self.running)

    def replace_cache(self, cache_size: CacheSize) -> None:
        """Starts an empty prefix cache. No request may be running."""
        self._cache_size = cache_size
        self._cache = PrefixCache(cache_size.num_blocks, cache_size.num_state_slots)

    def add_request(self, state: RequestState) -> None:
        """Appends a request to the waiting queue."""
        self._waiting.append(state)
        self._should_retry_admission = True

    def admit_waiting_requests(self) -> None:
        """Moves requests to `running` while there are rows and cache space for them.

        Sampling has priority: scoring unblocks fewer tasks, and shares more prefixes when it is batched.
        """
        if not self._should_retry_admission:
            return
        self._should_retry_admission = False
        self._waiting.sort(key=lambda state: (state.request.is_scoring, state.request.origin.dialogue))
        while self._waiting and len(self.running) < self._max_rows:
            if self._waiting[0].request.is_scoring and not all(state.request.is_scoring for state in self.running):
                return
            if not self._try_admit_next():
                return

    def pop_finished_requests(self) -> list[RequestState]:
        """Removes the finished requests from `running`, frees their slots and returns them."""
        finished = [state for state in self.running if state.is_finished]
        for state in finished:
            self._remove_running(state)
        return finished

    def list_prefill_lengths(self, token_limit: int) -> list[int]:
        """Returns the number of uncomputed inputs in each distinct node, until their sum reaches `token_limit`."""
        lengths: dict[RadixNode, int] = {}
        for state in self._iter_prefill_requests():
            lengths |= {node: _count_uncomputed_inputs(state, node) for node in self._list_ready_nodes(state)}
            if sum(lengths.values()) >= token_limit:
                break
        return list(lengths.values())

    def schedule_prefill(self, shape: StepShape) -> list[ScheduledSpan]:
        """Returns as many tokens as fit in `shape`, and marks them as computed. A node comes after its parent."""
        spans: list[ScheduledSpan] = []
        token_budget = shape.token_count
        chunk_budget = shape.chunk_count
        copy_budget = shape.copy_count
        for state in self._iter_prefill_requests():
            for node in self._list_ready_nodes(state):
                if not self._can_chain_nodes and any(span.node is node.parent for span in spans):
                    break
                length = min(_count_uncomputed_inputs(state, node), token_budget, chunk_budget * shape.chunk_size)
                span = _make_span(state, node, length)
                if not length or len(span.slot_copies) > copy_budget:
                    return spans
                spans.append(span)
                node.num_computed_tokens += length
                token_budget -= length
                chunk_budget -= math.ceil(length / shape.chunk_size)
                copy_budget -= len(span.slot_copies)
        return spans

    def schedule_decode(self) -> list[ScheduledSpan]:
        """Returns one token of each request that can decode. It is marked as computed when the step is collected."""
        return [_make_span(state, state.allocation.tail, 1) for state in self.running if state.can_decode]

    def _try_admit_next(self) -> bool:
        state = self._waiting[0]
        prefix_length, tail_length = self._plan_allocation(state)
        prefix = state.all_token_ids[:prefix_length]
        allocation = self._cache.allocate_slots(prefix, tail_length)
        if allocation is None and not self.running:
            # The cached path is too fragmented to fit. Every request fits in an empty cache.
            self.replace_cache(self._cache_size)
            allocation = self._cache.allocate_slots(prefix, tail_length)
            assert allocation is not None
        if allocation is None:
            return False
        state.allocation = allocation
        self.running.append(self._waiting.pop(0))
        return True

    def _plan_allocation(self, state: RequestState) -> tuple[int, int]:
        """Returns the lengths of the shared prefix and of the private tail."""
        request = state.request
        prefix_length = len(request.prompt) - 1  # The last prompt token's output is needed, so it is never cached.
        if self._cache_size.num_state_slots and request.cacheable_prefix_length is not None:
            prefix_length = min(prefix_length, request.cacheable_prefix_length)
        return prefix_length, request.length - 1 - prefix_length

    def _remove_running(self, state: RequestState) -> None:
        self._free_allocation(state)
        self.running.remove(state)
        self._should_retry_admission = True

    def _free_allocation(self, state: RequestState) -> None:
        self._cache.free_slots(state.allocation)

    def _list_ready_nodes(self, state: RequestState) -> list[RadixNode]:
        nodes = state.allocation.tail.list_uncomputed_nodes()
        return nodes if self._can_chain_nodes else nodes[:1]

    def _iter_prefill_requests(self) -> Iterator[RequestState]:
        for state in self.running:
            if not state.can_decode and state.num_computed_tokens < state.num_input_tokens:
                yield state


def _count_uncomputed_inputs(state: RequestState, node: RadixNode) -> int:
    return min(node.end, state.num_input_tokens) - node.start - node.num_computed_tokens


def _make_span(state: RequestState, node: RadixNode, length: int) -> ScheduledSpan:
    start = node.start + node.num_computed_tokens
    is_first_span = node.num_computed_tokens == 0
    span = ScheduledSpan(request_state=state, node=node, start=start, end=start + length)
    if is_first_span:
        span.slot_copies = node.list_slot_copies()
    if node.state_slot is not None:
        source_slot = node.parent.state_slot if node.parent and is_first_span else node.state_slot
        assert source_slot is not None
        span.state_in = source_slot
        span.state_out = node.state_slot
    return span
