"""Seeds and shuffles that depend only on their arguments, not on the order of calls or the Python version."""

import hashlib
import random
from collections.abc import Iterable


def derive_seed(*parts: int | str) -> int:
    """Returns a 31-bit hash of `parts`. A StrEnum member counts as its value."""
    values = tuple(str(part) if isinstance(part, str) else part for part in parts)
    return int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:4]) >> 1


def shuffle_deterministically[T](items: Iterable[T], *seed_parts: int | str) -> list[T]:
    """Returns `items` in the random order that `seed_parts` determine."""
    generator = random.Random(derive_seed(*seed_parts))
    # Python guarantees the sequence of `random()` across versions, but not that of `shuffle()`.
    return sorted(items, key=lambda _: generator.random())
