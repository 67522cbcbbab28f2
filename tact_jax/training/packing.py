"""Packs sequences into prefix trees, so that the update computes a dialogue's shared history once."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from tact_jax.model.layout import PAD_SLOT_ID, ZERO_STATE_SLOT, ChunkMetadata, TreeAttentionMetadata
from tact_jax.utils.prefixes import get_common_prefix_length

Ids = Int[np.ndarray, " tokens"]
_TOKENS_PER_EXTRA_CHUNK = 128  # Every branch ends in a partly filled chunk.
_MIN_STATE_SLOTS = 8


class Chunk(NamedTuple):
    """A range of a tree's tokens, and the slots that hold the recurrent state before and after it."""

    start: int
    end: int
    source_slot: int
    target_slot: int


@dataclasses.dataclass(frozen=True)
class PrefixTree:
    """The distinct prefixes of some sequences, one token each, in depth-first order."""

    tokens: Ids
    positions: Ids
    parents: Ids  # -1 at a root.
    subtree_ends: Ids  # The index after a token's last descendant.
    paths: dict[int, Ids]  # Each sequence's tokens, as indices into the tree.

    @classmethod
    def from_sequences(cls, sequences: dict[int, Ids]) -> Self:
        """The keys of `sequences` become the keys of `paths`."""
        tokens, positions, parents, subtree_ends = np.zeros((4, sum(map(len, sequences.values()))), np.int32)
        previous_sequence = path = np.zeros(0, np.int32)
        paths = {}
        size = 0
        # Lexicographic order visits the tree depth first.
        for key, sequence in sorted(sequences.items(), key=lambda item: item[1].tolist()):
            prefix_length = get_common_prefix_length(previous_sequence, sequence)
            new_indices = np.arange(size, size + len(sequence) - prefix_length, dtype=np.int32)
            size += len(new_indices)
            path = np.concatenate([path[:prefix_length], new_indices])
            tokens[new_indices] = sequence[prefix_length:]
            positions[new_indices] = np.arange(prefix_length, len(sequence))
            parents[new_indices] = np.concatenate([[-1], path[:-1]])[prefix_length:]
            subtree_ends[path] = size
            paths[key] = path
            previous_sequence = sequence
        return cls(tokens[:size], positions[:size], parents[:size], subtree_ends[:size], paths)

    def split_into_chunks(self, chunk_size: int) -> list[Chunk]:
        """Returns the recurrent layers' chunks, in the order to compute them.

        A segment's largest child goes last and reuses its parent's slot, so few slots are live at a time.
        """
        size = len(self.tokens)
        branch_starts = np.flatnonzero((self.parents != np.arange(size) - 1) | (self.parents < 0))
        boundaries = sorted({size, *branch_starts.tolist(), *(self.parents[branch_starts] + 1).tolist()})
        children = collections.defaultdict(list)  # Unbranched segments, by the index of their parent token.
        for start, end in itertools.pairwise(boundaries):
            children[int(self.parents[start])].append((start, end))

        chunks = []
        stack = [(segment, ZERO_STATE_SLOT, PAD_SLOT_ID + 1) for segment in children[-1]]
        while stack:
            (start, end), source_slot, target_slot = stack.pop()
            for chunk_start in range(start, end, chunk_size):
                chunks.append(Chunk(chunk_start, min(chunk_start + chunk_size, end), source_slot, target_slot))
                source_slot = target_slot
            largest_first = sorted(children[end - 1], key=lambda segment: segment[0] - self.subtree_ends[segment[0]])
            for rank, segment in enumerate(largest_first):
                stack.append((segment, target_slot, target_slot if rank == 0 else target_slot + 1))
        return chunks


def pack_sequences(
    sequences: Sequence[Ids], dialogues: Sequence[int], pack_tokens: int, max_pack_tokens: int = 8192
) -> list[PrefixTree]:
    """Returns trees of at most `pack_tokens` tokens, largest first, whose `paths` are keyed by sequence index.

    `dialogues[i]` is the dialogue of `sequences[i]`. One dialogue may take twice its longest sequence, up to
    `max_pack_tokens`, because splitting it would save little memory.
    """
    groups = _group_by_dialogue(sequences, dialogues, pack_tokens, max_pack_tokens)
    trees: list[PrefixTree] = []
    members: list[dict[int, Ids]] = []
    candidates = [(group, PrefixTree.from_sequences(group)) for group in groups]
    for group, tree in sorted(candidates, key=lambda candidate: -len(candidate[1].tokens)):
        if trees:
            smallest = min(range(len(trees)), key=lambda index: len(trees[index].tokens))
            merged_tree = PrefixTree.from_sequences(members[smallest] | group)
            if len(merged_tree.tokens) <= pack_tokens:
                trees[smallest] = merged_tree
                members[smallest] |= group
                continue
        trees.append(tree)
        members.append(group)
    return sorted(trees, key=lambda tree: -len(tree.tokens))


def _group_by_dialogue(
    sequences: Sequence[Ids], dialogues: Sequence[int], pack_tokens: int, max_pack_tokens: int
) -> Iterator[dict[int, Ids]]:
    """Yields each dialogue's sequences by index, in several groups if their tree would be too large."""
    sorted_indices = sorted(range(len(sequences)), key=dialogues.__getitem__)
    for _, indices in itertools.groupby(sorted_indices, key=dialogues.__getitem__):
        group: dict[int, Ids] = {}
        for index in indices:
            extended = group | {index: sequences[index]}
            limit = max(pack_tokens, min(2 * max(map(len, extended.values())), max_pack_tokens))
            if group and len(PrefixTree.from_sequences(extended).tokens) > limit:
                yield group
                group = {}
            group[index] = sequences[index]
        yield group


def round_up_to_bucket(token_count: int, min_step: int) -> int:
    """Rounds up by at most a quarter, or by `min_step`."""
    step = max(min_step, 2 ** (token_count.bit_length() - 3))
    return math.ceil(max(token_count, 1) / step) * step


def pad_trees(
    trees: list[PrefixTree], min_step: int, chunk_size: int | None, min_size: int = 1
) -> list[tuple[Ids, TreeAttentionMetadata]]:
    """Pads the trees to one compiled shape. `chunk_size` is None for a model with no recurrent layer."""
    chunk_lists = [tree.split_into_chunks(chunk_size) if chunk_size else [] for tree in trees]
    size = round_up_to_bucket(max(min_size, *(len(tree.tokens) for tree in trees)), min_step)
    while _get_chunk_capacity(size, chunk_size) < max(map(len, chunk_lists)):
        size = round_up_to_bucket(size + 1, min_step)
    slot_count = max([_MIN_STATE_SLOTS, *(chunk.target_slot + 1 for chunks in chunk_lists for chunk in chunks)])
    return [
        _pad_tree(tree, chunks, size, chunk_size, slot_count) for tree, chunks in zip(trees, chunk_lists, strict=True)
    ]


def _get_chunk_capacity(size: int, chunk_size: int | None) -> int:
    return size // chunk_size + size // _TOKENS_PER_EXTRA_CHUNK + 1 if chunk_size else 1


def _pad_tree(
    tree: PrefixTree, chunks: list[Chunk], size: int, chunk_size: int | None, slot_count: int
) -> tuple[Ids, TreeAttentionMetadata]:
    def pad_array(values: Ids, fill_value: int = 0) -> Ids:
        return np.pad(values, (0, size - len(values)), constant_values=fill_value)

    capacity = _get_chunk_capacity(size, chunk_size)
    layout = TreeAttentionMetadata(
        pad_array(tree.positions),
        pad_array(tree.subtree_ends),
        pad_array(np.where(tree.parents < 0, size, tree.parents), fill_value=size),
        ChunkMetadata.from_ranges(chunks, capacity=capacity, size=chunk_size or 1, token_count=size),
        state_slots=slot_count,
    )
    return pad_array(tree.tokens), layout
