"""Eq. 10, expressed as one weight for each token."""

import collections
import heapq
import math
from collections.abc import Sequence


def assign_loss_groups(sequence_lengths: Sequence[int], group_tokens: int) -> list[int]:
    """Returns each sequence's group, out of ceil(total length / group_tokens) groups of balanced length.

    The groups depend on the data alone, so the gradient is independent of packing and device count.
    """
    group_count = min(math.ceil(sum(sequence_lengths) / group_tokens), len(sequence_lengths))
    heap = [(0, group) for group in range(group_count)]
    groups = [0] * len(sequence_lengths)
    for index in sorted(range(len(sequence_lengths)), key=lambda index: -sequence_lengths[index]):
        token_count, group = heap[0]
        groups[index] = group
        heapq.heapreplace(heap, (token_count + sequence_lengths[index], group))
    return groups


def compute_token_weights(groups: Sequence[int], action_lengths: Sequence[int]) -> list[float]:
    """Returns the weight of each action's tokens: a token mean in each group, weighted by its share of the actions."""
    lengths_by_group = collections.defaultdict(list)
    for group, length in zip(groups, action_lengths, strict=True):
        lengths_by_group[group].append(length)
    weights = {group: len(lengths) / len(groups) / sum(lengths) for group, lengths in lengths_by_group.items()}
    return [weights[group] for group in groups]
