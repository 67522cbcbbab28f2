"""A request, its output, and its state in the engine. Sampling and scoring differ only in which tokens are known."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from tact_jax.engine.automaton import FREE_TEXT
from tact_jax.engine.grammar import Grammar
from tact_jax.engine.prefix_cache import BlockAllocation
from tact_jax.engine.sampler import SAMPLE_SENTINEL, SamplingRow
from tact_jax.language_model import RequestOrigin, Sampling
from tact_jax.utils.event_loop import Future

_MAX_TOP_K = 2**24  # The sampler counts tokens in float32, which is exact up to this value.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """Scores `targets` after `prompt` if they are given, and samples a completion otherwise."""

    prompt: Sequence[int]
    targets: Sequence[int] | None = None
    sampling: Sampling = Sampling()
    seed: int = 0
    eos_token_ids: frozenset[int] = frozenset()
    grammar_state: int = FREE_TEXT
    cacheable_prefix_length: int | None = None  # The position at which a recurrent model caches its state.
    origin: RequestOrigin = RequestOrigin("other")
    keep_hidden: bool = False

    @property
    def is_scoring(self) -> bool:
        return self.targets is not None

    @property
    def length(self) -> int:
        """The maximum number of tokens, including the prompt."""
        return len(self.prompt) + (self.sampling.max_tokens if self.targets is None else len(self.targets))


@dataclasses.dataclass
class RequestOutput:
    """The sampled tokens or the targets. Each other list has one entry for each token; see `Completion`."""

    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    policy_logprobs: list[float] = dataclasses.field(default_factory=list)
    num_cached_tokens: int = 0  # Prompt tokens that were cached, or computed for another request.
    hidden: list[Float[np.ndarray, " hidden"]] = dataclasses.field(default_factory=list)  # Only with `keep_hidden`.


class TokenOutput(NamedTuple):
    """The sampler's result for one position, on the host."""

    token: int
    logprob: float
    policy_logprob: float
    hidden: Float[np.ndarray, " hidden"]


class RequestState:
    """The mutable state of an unfinished request. The scheduler sets `allocation` when it admits the request."""

    allocation: BlockAllocation

    def __init__(self, request: Request, grammar: Grammar) -> None:
        """Raises ValueError if the grammar rejects `request.targets`."""
        self.request = request
        self.future: Future[RequestOutput] = Future()
        self.output = RequestOutput(tokens=list(request.targets or ()), num_cached_tokens=len(request.prompt))
        known_token_ids = [*request.prompt, *self.output.tokens]
        self.all_token_ids = np.zeros(request.length, np.int32)
        self.all_token_ids[: len(known_token_ids)] = known_token_ids
        self.is_sampling = not request.is_scoring  # False once the last output token is known.
        self._grammar = grammar
        # The grammar's state before each output token.
        self._grammar_states = grammar.list_states(request.grammar_state, self.output.tokens) or [request.grammar_state]
        self.append_forced_tokens()

    @property
    def is_finished(self) -> bool:
        return not self.is_sampling and len(self.output.logprobs) == len(self.output.tokens)

    @property
    def num_input_tokens(self) -> int:
        """The number of known tokens that the model must read. The last output token is never an input."""
        num_known_tokens = len(self.request.prompt) + len(self.output.tokens)
        return num_known_tokens if self.is_sampling else num_known_tokens - 1

    @property
    def num_computed_tokens(self) -> int:
        """The position of the tail's next input. The prefix before the tail may still be uncomputed."""
        tail = self.allocation.tail
        return tail.start + tail.num_computed_tokens

    @property
    def next_prediction_position(self) -> int:
        """The position of the input that precedes the first output token without a score."""
        return len(self.request.prompt) + len(self.output.logprobs) - 1

    @property
    def can_decode(self) -> bool:
        """Whether exactly one input is uncomputed, and the tail's blocks hold all the tokens before it."""
        return self.num_input_tokens - self.num_computed_tokens == 1 and self.allocation.tail.num_computed_tokens > 0

    @property
    def is_tail_full(self) -> bool:
        """Whether every position of the allocation is computed."""
        return self.num_computed_tokens == self.allocation.tail.end

    def make_sampling_row(self, position: int) -> SamplingRow:
        """Returns the sampler's inputs for the token that follows `position`."""
        output_index = position + 1 - len(self.request.prompt)
        sampling = self.request.sampling
        return SamplingRow(
            target=self.output.tokens[output_index] if output_index < len(self.output.tokens) else SAMPLE_SENTINEL,
            grammar_state=self._grammar_states[output_index],
            seed=self.request.seed,
            output_index=output_index,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=min(sampling.top_k or _MAX_TOP_K, _MAX_TOP_K),
        )

    def append_output(self, token_output: TokenOutput) -> None:
        """Records the scores of the next output token, and the token itself unless it was known."""
        if self.request.keep_hidden:
            self.output.hidden.append(token_output.hidden)
        if len(self.output.logprobs) == len(self.output.tokens):
            self._append_token(token_output.token)
        self.output.logprobs.append(token_output.logprob)
        self.output.policy_logprobs.append(token_output.policy_logprob)

    def append_forced_tokens(self) -> None:
        """Appends tokens while the grammar allows only one. They need no sampling, so one prefill step reads all."""
        while self.is_sampling and (token := self._grammar.get_forced_token(self._grammar_states[-1])) is not None:
            self._append_token(token)

    def _append_token(self, token: int) -> None:
        tokens = self.output.tokens
        self.all_token_ids[len(self.request.prompt) + len(tokens)] = token
        tokens.append(token)
        self._grammar_states.append(self._grammar.get_next_state(self._grammar_states[-1], token))
        self.is_sampling = token not in self.request.eos_token_ids and len(tokens) < self.request.sampling.max_tokens
