"""Output formats as one table of token transitions, which the sampler and the loss both read on the device."""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from tact_jax.engine.automaton import FORBIDDEN, FREE_TEXT, Automaton, TokenVocabulary, compile_pattern
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.language_model import OutputFormat
from tact_jax.model.sharding import TENSOR, make_sharding, put_on_devices

WIDTH_MULTIPLE = 128
_STATE_COUNT_MULTIPLE = 64
_LARGE_VOCABULARY_SIZE = 65_536
_MAX_TENSOR_SHARDS = 8


class Grammar:
    """A finite automaton over tokens: `table[state, token]` is the next state, or FORBIDDEN.

    An output format's states are appended when it is first used.
    """

    def __init__(self, token_ids: Iterable[int], tokenizer: ChatTokenizer | None = None) -> None:
        """`token_ids` are allowed in FREE_TEXT. Output formats need the `tokenizer`."""
        ids = np.fromiter(token_ids, np.int64)
        self._tokenizer = tokenizer
        self.padding_token_id = int(ids.min())  # Its log-probability in FREE_TEXT is finite.
        width_multiple = WIDTH_MULTIPLE
        if ids.max() >= _LARGE_VOCABULARY_SIZE:
            # Each tensor shard must get whole sampler blocks, or the sampler would all-gather the logits.
            width_multiple *= _MAX_TENSOR_SHARDS
        width = math.ceil((ids.max() + 1) / width_multiple) * width_multiple
        self._table = np.full((1, width), FORBIDDEN, np.int16)
        self._table[FREE_TEXT, ids] = FREE_TEXT
        self._initial_states: dict[OutputFormat, int] = {}
        self._forced_tokens: dict[int, int] = {}
        self._device_tables: dict[Mesh, Array] = {}
        self._state_count_multiple = _STATE_COUNT_MULTIPLE

    @property
    def state_count(self) -> int:
        return len(self._table)

    @functools.cached_property
    def vocabulary(self) -> TokenVocabulary:
        """The argument of `compile_pattern` for an automaton that this grammar can add."""
        tokenizer = self._tokenizer
        assert tokenizer is not None, "An output format needs a tokenizer."
        return TokenVocabulary(tokenizer.get_token_ids_by_bytes(), tokenizer.eos_token_ids, self._table.shape[1])

    def get_initial_state(self, output_format: OutputFormat | None) -> int:
        """Returns the state before a completion's first token. A new format is compiled and added."""
        if output_format is None:
            return FREE_TEXT
        if output_format not in self._initial_states:
            assert self._tokenizer is not None, "An output format needs a tokenizer."
            openings = [tuple(self._tokenizer.encode(opening)) for opening in output_format.openings]
            automaton = compile_pattern(openings, output_format.pattern, self.vocabulary)
            self._initial_states[output_format] = self.add_automaton(automaton)
        return self._initial_states[output_format]

    def add_automaton(self, automaton: Automaton) -> int:
        """Appends the states of `automaton`, and returns the number of its initial state."""
        initial_state = self.state_count
        for state, next_states in enumerate(automaton, initial_state):
            allowed_tokens = np.flatnonzero(next_states != FORBIDDEN)
            if len(allowed_tokens) == 1:
                self._forced_tokens[state] = int(allowed_tokens[0])
        renumbered = np.where(automaton > FREE_TEXT, automaton + (initial_state - 1), automaton)
        self._table = np.concatenate([self._table, renumbered])
        self._device_tables.clear()
        return initial_state

    def clear_formats(self, state_capacity: int) -> None:
        """Removes every state but FREE_TEXT. The device table then has one shape up to `state_capacity` states."""
        self._table = self._table[:1].copy()
        self._initial_states.clear()
        self._forced_tokens.clear()
        self._device_tables.clear()
        self._state_count_multiple = state_capacity

    def get_next_state(self, state: int, token: int) -> int:
        """Returns the state after `token`, or FORBIDDEN."""
        return int(self._table[state, token])

    def list_states(self, initial_state: int, tokens: Sequence[int]) -> list[int]:
        """Returns the state before each of `tokens`. Raises ValueError if a token is forbidden."""
        states = []
        state = initial_state
        for index, token in enumerate(tokens):
            states.append(state)
            state = self.get_next_state(state, token) if 0 <= token < self._table.shape[1] else FORBIDDEN
            if state == FORBIDDEN:
                raise ValueError(
                    f"Token {token}, at index {index}, is not in the vocabulary or breaks the output format."
                )
        return states

    def get_forced_token(self, state: int) -> int | None:
        """Returns the token that `state` allows, if it allows exactly one."""
        return self._forced_tokens.get(state)

    def get_device_table(self, mesh: Mesh) -> Int[Array, "states width"]:
        """Returns the table on `mesh`. Its rows are padded, so that a new format rarely changes its shape."""
        if mesh not in self._device_tables:
            padded = np.pad(self._table, ((0, -self.state_count % self._state_count_multiple), (0, 0)))
            self._device_tables[mesh] = put_on_devices(padded, make_sharding(mesh, padded.shape, (None, TENSOR)))
        return self._device_tables[mesh]
