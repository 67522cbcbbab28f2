"""Compiles a regular expression to an automaton over tokens. It imports no JAX, so a subprocess starts quickly."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import outlines_core
from jaxtyping import Int

FREE_TEXT = 0  # The state that allows every token of the tokenizer.
FORBIDDEN = -1

# Row i has the next state for each token in state i + 1. State 1 is the initial one, and EOS leads to FREE_TEXT.
type Automaton = Int[np.ndarray, "states width"]


@dataclasses.dataclass(frozen=True)
class TokenVocabulary:
    """The tokens that an automaton can contain. `width` is greater than every token id."""

    token_ids_by_bytes: dict[bytes, list[int]]
    eos_token_ids: frozenset[int]
    width: int


def compile_pattern(
    openings: Sequence[tuple[int, ...]], pattern: str, vocabulary: TokenVocabulary, max_states: int | None = None
) -> Automaton:
    """Returns the automaton for one of `openings`, if any, then a match of `pattern`, then an EOS token.

    Raises ValueError if `pattern` is invalid, or if the automaton has more than `max_states` states.
    """
    # One state for each proper prefix of an opening, then the pattern's states.
    prefixes = sorted({opening[:length] for opening in openings for length in range(len(opening))})
    if max_states is not None and (state_count := len(prefixes) + _count_states(pattern)) > max_states:
        raise ValueError(f"its automaton has {state_count} states, and the limit is {max_states}")
    placeholder_eos = vocabulary.width  # outlines_core takes one EOS id, and a model may have several.
    index = outlines_core.Index(pattern, outlines_core.Vocabulary(placeholder_eos, vocabulary.token_ids_by_bytes))
    transitions = index.get_transitions()
    pattern_states = _list_reachable_states(transitions, index.get_initial_state())
    states: dict[object, int] = {key: state for state, key in enumerate([*prefixes, *pattern_states], 1)}

    table = np.full((len(states) + 1, vocabulary.width), FORBIDDEN, np.int16)
    for opening in openings:
        for length, token in enumerate(opening):
            table[states[opening[:length]], token] = states.get(opening[: length + 1], states[pattern_states[0]])
    for pattern_state in pattern_states:
        edges = transitions.get(pattern_state, {})
        next_states = {token: states[target] for token, target in edges.items() if token != placeholder_eos}
        if index.is_final_state(pattern_state):
            next_states |= dict.fromkeys(vocabulary.eos_token_ids, FREE_TEXT)
        table[states[pattern_state], list(next_states)] = list(next_states.values())
    return table[1:]


def _count_states(pattern: str) -> int:
    """Returns an upper bound for any vocabulary. Single bytes reach every state, at a small fraction of the cost."""
    index = outlines_core.Index(pattern, outlines_core.Vocabulary(256, {bytes([byte]): [byte] for byte in range(256)}))
    return len(_list_reachable_states(index.get_transitions(), index.get_initial_state()))


def _list_reachable_states(transitions: dict[int, dict[int, int]], initial_state: int) -> list[int]:
    """Returns `initial_state`, then the other states, sorted so that the order does not depend on a hash seed."""
    next_states = {next_state for edges in transitions.values() for next_state in edges.values()}
    return [initial_state, *sorted(next_states - {initial_state})]
