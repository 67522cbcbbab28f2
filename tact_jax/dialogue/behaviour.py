"""Classifies actions with no judge: speech, leaving, malformed output and repeats."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence

from tact_jax.dialogue.records import Recovery, TurnRecord

_WORD_CHARACTER = re.compile(r"\w")
_PUNCTUATION = re.compile(r"[^\w ]")
_REPEAT_THRESHOLD = 0.8  # The fraction of an action's bigrams that one earlier action, of either seat, must contain.

type _Bigrams = set[tuple[str, str]]


def classify_action(turn: TurnRecord) -> str:
    """Returns "speak", "empty", "gesture", "none", "leave" or "malformed"."""
    action = turn["action"]
    if action is None or turn.get("recovery") == Recovery.REPLACED:
        return "malformed"
    action_type = action["action_type"]
    if action_type == "speak" and not _WORD_CHARACTER.search(action["argument"]):
        return "empty"
    return action_type if action_type in ("speak", "none", "leave") else "gesture"


def count_agent_tokens(turns: Sequence[TurnRecord]) -> int | None:
    """Returns the number of tokens that seat A generated, or None if a turn of A has no count."""
    costs = [turn["cost"] for turn in turns if turn["seat"] == "A"]
    return None if None in costs else sum(filter(None, costs))


def has_left(turns: Sequence[TurnRecord], seat: int) -> bool:
    """Returns whether `seat` took the action `leave`."""
    return any(turn["seat"] == "AB"[seat] and classify_action(turn) == "leave" for turn in turns)


def is_repeat(text: str, earlier_texts: Iterable[str]) -> bool:
    """Returns whether `text` contains a word, and repeats one of `earlier_texts`."""
    bigrams = _extract_bigrams(text)
    return bool(bigrams) and _is_covered(bigrams, map(_extract_cached_bigrams, earlier_texts))


def find_repeats(turns: Sequence[TurnRecord]) -> dict[int, bool]:
    """Maps the index of each turn of A that contains a word to whether it repeats an earlier turn."""
    if turns and turns[-1]["seat"] != "A":  # No turn can repeat the last one.
        turns = turns[:-1]
    bigram_sets = [_extract_bigrams(turn["action"]["argument"] if turn["action"] else "") for turn in turns]
    return {
        index: _is_covered(bigrams, bigram_sets[:index])
        for index, bigrams in enumerate(bigram_sets)
        if turns[index]["seat"] == "A" and bigrams
    }


def _is_covered(bigrams: _Bigrams, earlier_sets: Iterable[_Bigrams]) -> bool:
    return max(map(len, map(bigrams.intersection, earlier_sets)), default=0) >= _REPEAT_THRESHOLD * len(bigrams)


def _extract_bigrams(text: str) -> _Bigrams:
    words = _PUNCTUATION.sub(" ", text.casefold()).split()  # Faster than finding each word.
    if len(words) == 1:
        return {(words[0], "")}
    return set(itertools.pairwise(words))


# Each later node of a dialogue tests its original action and its proposals against the same earlier turns.
_extract_cached_bigrams = functools.lru_cache(maxsize=1024)(_extract_bigrams)
