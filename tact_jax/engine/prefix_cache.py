"""Tracks which prefixes one replica has cached, and in which blocks and state slots. `cache_arrays` has the arrays.

Prefixes form a radix tree. Keys and values are shared by block. A node that starts inside a block gets a copy of
that block's earlier tokens, because attention kernels derive a key's position from its index in the block table.
Recurrent state cannot be rewound, so it exists only at the end of a node, and is evicted separately from blocks.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from tact_jax.model.layout import BLOCK_SIZE, NULL_BLOCK, PAD_SLOT_ID, ZERO_STATE_SLOT
from tact_jax.utils.prefixes import get_common_prefix_length

TokenIds = Int[np.ndarray, " tokens"]
_EVICTION_MARGIN_DIVISOR = 16


@dataclasses.dataclass(eq=False)
class RadixNode:
    """The tokens at positions `start` to `end` of every sequence whose path includes this node."""

    parent: RadixNode | None
    start: int
    tokens: TokenIds
    block_table: Int[np.ndarray, " blocks"]  # Covers positions 0 to `end`.
    owned_blocks: list[int]  # After a split, the parent owns the block that both nodes use, since it is evicted later.
    state_slot: int | None  # Holds the recurrent state after `num_computed_tokens` tokens of this node.
    num_computed_tokens: int = 0
    last_access_time: int = 0
    last_state_access_time: int = 0
    children: dict[int, RadixNode] = dataclasses.field(default_factory=dict)  # By their first token.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def get_slot_mapping(self, positions: Int[np.ndarray, " tokens"]) -> Int[np.ndarray, " tokens"]:
        """Returns the KV cache slot of each position."""
        return self.block_table[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE

    def list_slot_copies(self) -> list[tuple[int, int]]:
        """Returns the source and target slot of each ancestor's token that belongs in this node's first block."""
        block_index, start_offset = divmod(self.start, BLOCK_SIZE)
        target_block = int(self.block_table[block_index])
        copies = []
        ancestor = self
        for offset in reversed(range(start_offset)):
            while ancestor.start > block_index * BLOCK_SIZE + offset:
                assert ancestor.parent is not None
                ancestor = ancestor.parent
            source_block = int(ancestor.block_table[block_index])
            if source_block != target_block:
                copies.append((source_block * BLOCK_SIZE + offset, target_block * BLOCK_SIZE + offset))
        return copies

    def iter_ancestors(self) -> Iterator[RadixNode]:
        """Yields this node, then each ancestor up to the root."""
        node: RadixNode | None = self
        while node is not None:
            yield node
            node = node.parent

    def list_uncomputed_nodes(self) -> list[RadixNode]:
        """Returns the nodes to compute, in order, to complete this one."""
        nodes = []
        for node in self.iter_ancestors():
            if node.num_computed_tokens < len(node.tokens):
                nodes.append(node)
            if node.num_computed_tokens:
                break
        return nodes[::-1]


@dataclasses.dataclass(eq=False)
class BlockAllocation:
    """A running request's part of the cache. The ancestors of `tail` are shared; `tail` is private."""

    tail: RadixNode


class PrefixCache:
    """Allocates blocks and state slots to requests, and evicts the least recently used prefixes."""

    def __init__(self, num_blocks: int, num_state_slots: int) -> None:
        """`num_state_slots` is 0 for a model without recurrent layers, which can resume at any position."""
        self._is_recurrent = num_state_slots > 0
        self._free_blocks = list(range(num_blocks - 1, NULL_BLOCK, -1))
        self._free_state_slots = list(range(num_state_slots - 1, PAD_SLOT_ID, -1))
        self._block_margin = num_blocks // _EVICTION_MARGIN_DIVISOR
        self._state_slot_margin = num_state_slots // _EVICTION_MARGIN_DIVISOR
        empty = np.zeros(0, np.int32)
        self._root = RadixNode(
            parent=None, start=0, tokens=empty, block_table=empty, owned_blocks=[], state_slot=ZERO_STATE_SLOT
        )
        # Dicts serve as ordered sets: iteration order must be the same on every host.
        self._nodes: dict[RadixNode, None] = {}
        self._allocations: dict[BlockAllocation, None] = {}
        self._logical_time = 0

    def allocate_slots(self, prefix: TokenIds, tail_length: int) -> BlockAllocation | None:
        """Inserts `prefix` in the tree and reserves `tail_length` positions after it. Computes nothing.

        Returns None, and changes nothing, if the running requests leave too few blocks or state slots.
        """
        node, matched_length = self._match_prefix(prefix)
        needs_split = matched_length < node.end
        needs_new_node = matched_length < len(prefix)
        resume_path = self._find_resume_path(node.parent if needs_split and node.parent else node)
        resume_node = next((ancestor for ancestor in resume_path if ancestor.state_slot is not None), resume_path[0])
        stateless_nodes = [ancestor for ancestor in resume_path if self._is_recurrent and ancestor.state_slot is None]
        num_blocks = _count_blocks(matched_length, len(prefix)) + _count_blocks(len(prefix), len(prefix) + tail_length)
        num_new_nodes = sum([needs_split, needs_new_node]) + 1  # The last one is the tail.
        num_state_slots = len(stateless_nodes) + num_new_nodes if self._is_recurrent else 0
        if not self._ensure_capacity(num_blocks, num_state_slots, node, [*resume_path, node]):
            return None

        for stateless_node in stateless_nodes:
            stateless_node.state_slot = self._allocate_state_slot()
        if needs_split:
            node = self._split_node(node, matched_length - node.start)
        if needs_new_node:
            node = self._create_node(node, prefix[matched_length:].copy())
            self._insert_node(node)
        tail = self._create_node(node, np.zeros(tail_length, np.int32))
        self._logical_time += 1
        for ancestor in tail.iter_ancestors():
            ancestor.last_access_time = self._logical_time
        resume_node.last_state_access_time = self._logical_time
        node.last_state_access_time = self._logical_time
        allocation = BlockAllocation(tail)
        self._allocations[allocation] = None
        return allocation

    def free_slots(self, allocation: BlockAllocation) -> None:
        """Frees the tail. The prefix stays cached until it is evicted."""
        del self._allocations[allocation]
        self._free_node(allocation.tail)

    def cache_tail(self, allocation: BlockAllocation, token_ids: TokenIds) -> None:
        """As `free_slots`, but keeps the tail's computed tokens cached. `token_ids` is the request's whole sequence.

        A recurrent model's tail is freed, because a decode step may have advanced its state past the last token.
        """
        tail = allocation.tail
        assert tail.parent is not None
        end = tail.start + tail.num_computed_tokens
        if self._is_recurrent or end == tail.start or int(token_ids[tail.start]) in tail.parent.children:
            self.free_slots(allocation)
            return
        del self._allocations[allocation]
        num_blocks = _count_blocks(tail.start, end)
        self._free_blocks += tail.owned_blocks[num_blocks:]
        tail.owned_blocks = tail.owned_blocks[:num_blocks]
        tail.block_table = tail.block_table[: _count_blocks(0, end)]
        tail.tokens = token_ids[tail.start : end].copy()
        self._insert_node(tail)

    def count_cached_tokens(self, token_ids: TokenIds) -> int:
        """Returns the length of the longest prefix of `token_ids` that is in the tree."""
        return self._match_prefix(token_ids)[1]

    def _match_prefix(self, prefix: TokenIds) -> tuple[RadixNode, int]:
        """Returns the node in which the longest match ends, and the length of the match."""
        node = self._root
        length = 0
        while length == node.end < len(prefix) and (child := node.children.get(int(prefix[length]))):
            node = child
            length += get_common_prefix_length(child.tokens, prefix[length:])
        return node, length

    def _find_resume_path(self, node: RadixNode) -> list[RadixNode]:
        """Returns `node` and its ancestors, up to the first one from which computation can resume."""
        path = [node]
        # A state slot alone is not enough: its request may have been aborted before it computed the node.
        while self._is_recurrent and not node.num_computed_tokens and node.parent:
            node = node.parent
            path.append(node)
        return path

    def _create_node(self, parent: RadixNode, tokens: TokenIds) -> RadixNode:
        blocks = [self._free_blocks.pop() for _ in range(_count_blocks(parent.end, parent.end + len(tokens)))]
        return RadixNode(
            parent=parent,
            start=parent.end,
            tokens=tokens,
            block_table=np.concatenate([parent.block_table[: parent.end // BLOCK_SIZE], np.array(blocks, np.int32)]),
            owned_blocks=blocks,
            state_slot=self._allocate_state_slot(),
        )

    def _allocate_state_slot(self) -> int | None:
        return self._free_state_slots.pop() if self._is_recurrent else None

    def _insert_node(self, node: RadixNode) -> None:
        assert node.parent is not None
        node.parent.children[int(node.tokens[0])] = node
        self._nodes[node] = None

    def _split_node(self, node: RadixNode, length: int) -> RadixNode:
        """Moves the first `length` tokens to a new parent, and returns it. References to `node` stay valid."""
        head_block_table = node.block_table[: _count_blocks(0, node.start + length)]
        num_head_blocks = len(node.owned_blocks) - (len(node.block_table) - len(head_block_table))
        head = RadixNode(
            parent=node.parent,
            start=node.start,
            tokens=node.tokens[:length],
            block_table=head_block_table,
            owned_blocks=node.owned_blocks[:num_head_blocks],
            state_slot=self._allocate_state_slot(),
        )
        if not self._is_recurrent:
            head.num_computed_tokens = min(node.num_computed_tokens, length)
        elif 0 < node.num_computed_tokens <= length:
            head.num_computed_tokens = node.num_computed_tokens
            head.state_slot, node.state_slot = node.state_slot, head.state_slot
        # Otherwise there is no recurrent state at the split, and `head` is recomputed into the same blocks.
        node.parent = head
        node.start = head.end
        node.tokens = node.tokens[length:]
        node.owned_blocks = node.owned_blocks[num_head_blocks:]
        node.num_computed_tokens = max(node.num_computed_tokens - length, 0)
        self._insert_node(head)
        self._insert_node(node)
        return head

    def _ensure_capacity(
        self, num_blocks: int, num_state_slots: int, matched_node: RadixNode, state_nodes: list[RadixNode]
    ) -> bool:
        """Evicts until this many blocks and state slots are free. Returns False, without evicting, if it cannot.

        The blocks on the path to `matched_node`, and the states of `state_nodes`, are not evicted.
        """
        if num_blocks <= len(self._free_blocks) and num_state_slots <= len(self._free_state_slots):
            return True
        pinned_nodes = set(matched_node.iter_ancestors())
        pinned_state_nodes: set[RadixNode | None] = set(state_nodes)
        for allocation in self._allocations:
            pinned_nodes.update(allocation.tail.iter_ancestors())
            for node in allocation.tail.list_uncomputed_nodes():
                pinned_state_nodes.update((node, node.parent))
        evictable_nodes = [node for node in self._nodes if node not in pinned_nodes]
        evictable_states = [node for node in self._nodes if node.state_slot and node not in pinned_state_nodes]
        if num_blocks > len(self._free_blocks) + sum(len(node.owned_blocks) for node in evictable_nodes):
            return False
        if num_state_slots > len(self._free_state_slots) + len(evictable_states):
            return False

        # The search above visits every node, so each eviction frees a margin beyond the request.
        if num_blocks > len(self._free_blocks):
            num_blocks += self._block_margin
        if num_state_slots > len(self._free_state_slots):
            num_state_slots += self._state_slot_margin
        self._evict_blocks(evictable_nodes, num_blocks)
        self._evict_states(evictable_states, num_state_slots)
        return True

    def _evict_blocks(self, candidates: list[RadixNode], num_free_blocks: int) -> None:
        # A child's access time is never later than its parent's, so this order evicts leaves first.
        for node in sorted(candidates, key=lambda node: (node.last_access_time, -node.start)):
            if len(self._free_blocks) >= num_free_blocks:
                break
            assert node.parent is not None
            del node.parent.children[int(node.tokens[0])]
            del self._nodes[node]
            self._free_node(node)

    def _evict_states(self, candidates: list[RadixNode], num_free_state_slots: int) -> None:
        for node in sorted(candidates, key=lambda node: (node.last_state_access_time, node.start)):
            if len(self._free_state_slots) >= num_free_state_slots:
                break
            self._free_state_slot(node)

    def _free_node(self, node: RadixNode) -> None:
        self._free_blocks += node.owned_blocks
        self._free_state_slot(node)

    def _free_state_slot(self, node: RadixNode) -> None:
        if node.state_slot is not None:
            self._free_state_slots.append(node.state_slot)
            node.state_slot = None
            node.num_computed_tokens = 0


def _count_blocks(start: int, end: int) -> int:
    """Returns the number of blocks that contain a position in `range(start, end)`."""
    if end <= start:
        return 0
    return (end - 1) // BLOCK_SIZE - start // BLOCK_SIZE + 1
