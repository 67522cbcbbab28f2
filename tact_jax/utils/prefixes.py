"""Prefix comparison, for the engine's prefix cache and the update's prefix tree."""

import numpy as np
from jaxtyping import Int


def get_common_prefix_length(first: Int[np.ndarray, " m"], second: Int[np.ndarray, " n"]) -> int:
    """Returns the number of leading elements that are equal in the two arrays."""
    length = min(len(first), len(second))
    if not length:
        return 0
    is_different = first[:length] != second[:length]
    index = int(is_different.argmax())
    return index if is_different[index] else length
