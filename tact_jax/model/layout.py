"""The caches, and the metadata that maps a flat array of tokens from many sequences onto them.

Projections and MLPs read only the flat array, so they compute no padding between sequences.
A *chunk* is up to a fixed number of consecutive tokens of one sequence.
"""

from collections.abc import Sequence
from typing import Any

import flax.struct
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from tact_jax.model.fused_attention import FusedAttention

BLOCK_SIZE = 16  # Tokens in one block of the KV cache.
NULL_BLOCK = 0  # The block that padding tokens write to.
ZERO_STATE_SLOT = 0  # The state slot that always holds zeros.
PAD_SLOT_ID = 1  # The state slot that padding chunks write to.

ChunkRange = tuple[int, int, int, int]  # A chunk's start, end, `state_in` and `state_out`.
KVPool = Float[Array, "blocks block_size heads head_dim"]
StatePool = Float[Array, "slots heads key value"]
ConvStatePool = Float[Array, "slots kernel_size-1 conv_dim"]


@flax.struct.dataclass
class KVCache:
    """The paged cache of one full-attention layer."""

    arrays: tuple[KVPool, ...]  # In the layout of `kernels.pack_keys_values`.


@flax.struct.dataclass
class RecurrentStates:
    """The cache of one linear-attention layer, with one slot for each stored state."""

    recurrent_state: StatePool
    conv_state: ConvStatePool  # The convolution's window: its last inputs, oldest first.


@flax.struct.dataclass
class ChunkMetadata:
    """Chunks in execution order: each follows the chunk that writes its `state_in`. A padding chunk has length 0."""

    starts: Int[Array, " chunks"]  # Indices into the flat array.
    lengths: Int[Array, " chunks"]
    state_in: Int[Array, " chunks"]
    state_out: Int[Array, " chunks"]
    count: Int[Array, " 1"]  # The number of chunks that are not padding.
    token_slots: Int[Array, " tokens"]  # chunk * size + offset for each token; out of range for padding.
    size: int = flax.struct.field(pytree_node=False)

    @classmethod
    def from_ranges(
        cls, ranges: Sequence[ChunkRange], *, capacity: int, size: int, token_count: int
    ) -> "ChunkMetadata":
        """Builds host arrays, padded to `capacity` chunks."""
        padding = [(0, 0, ZERO_STATE_SLOT, PAD_SLOT_ID)] * (capacity - len(ranges))
        starts, ends, state_in, state_out = np.array([*ranges, *padding], np.int32).T
        token_slots = np.full(token_count, capacity * size, np.int32)
        for index, (start, end, _, _) in enumerate(ranges):
            token_slots[start:end] = range(index * size, index * size + end - start)
        host_arrays: dict[str, Any] = {
            "starts": starts,
            "lengths": ends - starts,
            "state_in": state_in,
            "state_out": state_out,
            "count": np.array([len(ranges)], np.int32),
            "token_slots": token_slots,
        }
        return cls(size=size, **host_arrays)

    @property
    def token_indices(self) -> Int[Array, "chunks size"]:
        """Indices into the flat array; out of range for padding."""
        offsets = jnp.arange(self.size)
        return jnp.where(offsets < self.lengths[:, None], self.starts[:, None] + offsets, len(self.token_slots))

    def flatten_tokens(self, chunked: Shaped[Array, "chunks size ..."]) -> Shaped[Array, "tokens ..."]:
        """Returns the rows of `chunked` in the order of the flat array, with zeros for padding tokens."""
        return gather_rows(chunked.reshape(-1, *chunked.shape[2:]), self.token_slots)


def gather_rows(array: Shaped[Array, "rows ..."], indices: Int[Array, "*indices"]) -> Shaped[Array, "*indices ..."]:
    """Returns `array[indices]`, with zeros for an index that is out of range."""
    return array.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@flax.struct.dataclass
class PagedAttentionMetadata:
    """Describes tokens that continue cached sequences. Only a sequence's last block may be partly filled.

    A KV slot is block * BLOCK_SIZE + offset. A convolution source below the token count is a token of this step;
    larger values index the rows of the windows that are stored in each chunk's `state_in`.
    """

    positions: Int[Array, " tokens"]
    slot_mapping: Int[Array, " tokens"]  # The KV slot that each token writes.
    copy_sources: Int[Array, " copies"]  # KV slots that are copied after that write, to fill a fork's first block.
    copy_targets: Int[Array, " copies"]
    chunks: ChunkMetadata
    block_table: Int[Array, "chunks max_blocks"]
    conv_sources: Int[Array, "tokens kernel_size-1"]  # Each token's predecessors, oldest first.
    window_sources: Int[Array, "chunks kernel_size-1"]  # The window after each chunk.
    window_slots: Int[Array, " chunks"]  # That window's state slot; PAD_SLOT_ID if a later chunk overwrites it.


@flax.struct.dataclass
class TreeAttentionMetadata:
    """Describes complete sequences as a prefix tree in depth-first order. It needs no cache, and is differentiable."""

    positions: Int[Array, " tokens"]
    subtree_ends: Int[Array, " tokens"]  # Token i descends from token j if j <= i < subtree_ends[j].
    parents: Int[Array, " tokens"]  # The token count for a root.
    chunks: ChunkMetadata
    state_slots: int = flax.struct.field(pytree_node=False)
    fused: FusedAttention | None = flax.struct.field(pytree_node=False, default=None)


AttentionMetadata = PagedAttentionMetadata | TreeAttentionMetadata
