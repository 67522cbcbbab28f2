"""The engine's configuration, and the shapes that it compiles."""

import dataclasses
import math

from jax.sharding import Mesh
from pydantic import NonNegativeFloat, PositiveInt

from tact_jax.model.config import ModelConfig
from tact_jax.model.layout import BLOCK_SIZE
from tact_jax.model.platform import PlatformProfile, get_profile
from tact_jax.model.sharding import DATA, TENSOR, is_cpu_mesh
from tact_jax.utils.hosts import broadcast_from_leader
from tact_jax.utils.validation import validate_fields

GIB = 2**30
INITIAL_PROMPT_TOKENS = 600  # Of a typical prompt before the first turn.
_TOKENS_PER_TURN = 60
_CACHE_MEMORY_FRACTION = 0.45


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Cache size and batch size. They affect speed, and results only through floating-point rounding."""

    # For each model and data replica. None: 1 on a CPU; otherwise the training plan's, or 45% of the free memory.
    cache_gib: NonNegativeFloat | None = None
    max_rows: PositiveInt | None = None  # Concurrent requests for each replica. None: 32 on a CPU, otherwise 128.

    def __post_init__(self) -> None:
        validate_fields(self)

    def get_cache_bytes(self, mesh: Mesh) -> int:
        """Returns one replica's cache budget. On a pod, every host must call it."""
        if self.cache_gib is not None:
            return int(self.cache_gib * GIB)
        if is_cpu_mesh(mesh):
            return GIB
        memory_stats = broadcast_from_leader(mesh.local_devices[0].memory_stats())
        # Rounded to whole GiB, so that a resumed run gets the same cache size, and so the same batches and rounding.
        free_gib = (memory_stats["bytes_limit"] - memory_stats["bytes_in_use"]) // GIB
        return int(_CACHE_MEMORY_FRACTION * free_gib * GIB * mesh.shape[TENSOR])


def estimate_prompt_tokens(turn_count: int) -> int:
    """Returns the typical length of a prompt after `turn_count` turns."""
    return INITIAL_PROMPT_TOKENS + _TOKENS_PER_TURN * turn_count


def get_dialogues_in_flight(mesh: Mesh, per_replica: int | None) -> int:
    """Returns the number of concurrent dialogues on `mesh`. `per_replica` defaults to the platform's value."""
    return (per_replica or get_profile(mesh).dialogues_per_replica) * int(mesh.shape[DATA])


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepShape:
    """The static sizes of one replica's step. In a decode step, `chunk_size` is 1."""

    token_count: int
    chunk_size: int
    chunk_count: int
    copy_count: int  # Of KV cache slots; see `RadixNode.list_slot_copies`.
    table_width: int  # The maximum number of blocks in a sequence.
    window_length: int  # Of the convolution state; 0 for a model without a convolution.


class Buckets:
    """Pads a step's sizes to a small set of shapes, each of which is compiled once."""

    def __init__(self, config: ModelConfig, profile: PlatformProfile, max_rows: int | None) -> None:
        self._profile = profile
        self._chunk_size = profile.get_chunk_size(config.recurrent)
        self._window_length = max(config.conv_kernel_size - 1, 0)
        max_rows = max_rows or profile.row_buckets[-1]
        self.row_counts = (*(size for size in profile.row_buckets if size < max_rows), max_rows)
        self.token_counts = profile.token_buckets

    def get_row_bucket(self, row_count: int) -> int:
        """Returns the smallest padded row count that is at least `row_count`."""
        return next(size for size in self.row_counts if size >= row_count)

    def get_token_bucket(self, lengths: list[int]) -> int:
        """Returns the padded token count of a prefill step for spans of these lengths.

        That is the next larger bucket, unless its padding would cost more than another pass through the weights.
        """
        token_count = sum(lengths)
        chunk_count = sum(math.ceil(length / self._chunk_size) for length in lengths)
        largest_size = self.token_counts[-1]
        padded_size = next((size for size in self.token_counts if size >= token_count), largest_size)
        if self._count_chunks(padded_size) < chunk_count:  # Many short spans.
            return next((size for size in self.token_counts if self._count_chunks(size) >= chunk_count), largest_size)
        if padded_size - token_count <= self._profile.max_padding_tokens:
            return padded_size
        return max((size for size in self.token_counts if size <= token_count), default=padded_size)

    def get_table_width(self, position_count: int) -> int:
        """Returns the padded number of blocks for `position_count` positions: a power of two, or the minimum."""
        return max(self._profile.min_table_width, 1 << ((position_count - 1) // BLOCK_SIZE).bit_length())

    def make_prefill_shape(self, token_count: int, position_count: int = 1) -> StepShape:
        """`token_count` is a bucket, and `position_count` the length of the longest sequence."""
        chunk_count = self._count_chunks(token_count)
        return StepShape(
            token_count=token_count,
            chunk_size=min(self._chunk_size, token_count),
            chunk_count=chunk_count,
            copy_count=(BLOCK_SIZE - 1) * chunk_count // 2,
            table_width=self.get_table_width(position_count),
            window_length=self._window_length,
        )

    def make_decode_shape(self, row_count: int, position_count: int = 1) -> StepShape:
        """`row_count` is a bucket, and `position_count` the length of the longest sequence."""
        return StepShape(
            token_count=row_count,
            chunk_size=1,
            chunk_count=row_count,
            copy_count=0,
            table_width=self.get_table_width(position_count),
            window_length=self._window_length,
        )

    def _count_chunks(self, token_count: int) -> int:
        extra_count = min(token_count // self._profile.tokens_per_extra_chunk, self.row_counts[-1])
        return token_count // self._chunk_size + extra_count + 3
