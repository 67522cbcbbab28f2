"""Everything that differs between a CPU, a GPU and a TPU: dtypes, compiled shapes and kernels."""

import dataclasses
import enum
import re
from typing import Any

import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from tact_jax.model.sharding import TENSOR


class Kernel(enum.StrEnum):
    """An implementation of paged attention or of the delta rule, in `tact_jax.model.kernels`."""

    PORTABLE = "portable"  # Plain XLA with static shapes.
    CPU = "cpu"  # One chunk at a time, in loops with run-time trip counts.
    CUDNN = "cudnn"
    RAGGED_PAGED_ATTENTION = "ragged_paged_attention"
    TOKAMAX = "tokamax"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlatformProfile:
    """A platform's settings, with defaults that suit any accelerator. Hashable, so it can be a static argument."""

    name: str
    uses_host_memory: bool = False
    default_dtype: str = "bfloat16"
    cache_dtype: str | None = None  # None: the model's.
    layers_per_group: int = 4  # Longer programs hide the host's dispatch time.
    fuse_projections: bool = True
    merge_adapter: bool = False  # Applies in float32 only: in bfloat16 a merge rounds small updates to zero.
    attention_kernel: Kernel = Kernel.PORTABLE
    delta_rule_kernel: Kernel = Kernel.PORTABLE
    kernel_failures: tuple[str, ...] = ()  # Why `kernels.check.select_kernels` replaced a kernel.
    interpret_kernels: bool = False  # Passes cuDNN's arguments to XLA's kernel, which a CPU can run.
    compiler_options: tuple[tuple[str, Any], ...] = ()
    mesh: Mesh | None = None  # None: one device.

    row_buckets: tuple[int, ...] = (16, 32, 64, 128)  # For decoding, and for the output projection.
    token_buckets: tuple[int, ...] = (256, 512, 1024, 2048)  # For prefill.
    max_padding_tokens: int = 256  # About the cost of one pass through the weights.
    attention_chunk_size: int = 64
    partial_chunk_sizes: tuple[int, ...] = ()  # Smaller sizes at which the CPU kernel computes a partial chunk.
    recurrent_chunk_size: int = 64  # For a model with delta-rule layers.
    tokens_per_extra_chunk: int = 192  # Each request ends in a partial chunk, so a step needs extra ones.
    min_table_width: int = 128  # In KV blocks. Wider block tables are powers of two, and compile on first use.
    kv_blocks_per_iteration: int = 128  # Read by one iteration of the online softmax.
    decode_steps: int = 8  # Dispatched before the host reads any token.
    dialogues_per_replica: int = 16

    pack_tokens: int = 4096
    pack_step: int = 1024  # The smallest difference between two compiled pack sizes.
    pad_packs: bool = True  # To `pack_tokens`, so that the update usually compiles for one size only.
    loss_rows: int = 512  # Supervised positions that are projected to the vocabulary at once.

    @property
    def tensor_shard_count(self) -> int:
        return 1 if self.mesh is None else int(self.mesh.shape[TENSOR])

    @property
    def supports_state_chaining(self) -> bool:
        """Whether a sequence can start from a recurrent state that another one writes in the same step."""
        return self.delta_rule_kernel != Kernel.TOKAMAX

    def get_conv_state_dtype(self, model_dtype: jnp.dtype) -> jnp.dtype:
        """tokamax requires float32. Other kernels use the dtype of the KV cache."""
        return jnp.dtype("float32" if self.delta_rule_kernel == Kernel.TOKAMAX else self.cache_dtype or model_dtype)

    def get_chunk_size(self, recurrent: bool) -> int:
        """Returns the prefill chunk size. `recurrent` is ModelConfig.recurrent."""
        return self.recurrent_chunk_size if recurrent else self.attention_chunk_size

    def describe_kernels(self) -> dict[str, Any]:
        """Returns the record that metrics.jsonl stores under `kernels`."""
        kernels = {"attention": str(self.attention_kernel), "delta_rule": str(self.delta_rule_kernel)}
        return {"platform": self.name, **kernels, "failures": list(self.kernel_failures)}

    def get_shard_count(self, *sizes: int) -> int:
        """Returns the length of the tensor axis if it divides every size, and 1 otherwise."""
        return 1 if any(size % self.tensor_shard_count for size in sizes) else self.tensor_shard_count


# Loops are not among XLA's default commands, and the delta rule's scan would split a layer group's CUDA graph.
# A dynamic-slice fusion that depends on the loop's counter would keep the loop out of the graph.
_CUDA_GRAPH_OPTIONS = (
    ("xla_gpu_enable_command_buffer", "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"),
    ("xla_gpu_enable_dynamic_slice_fusion", False),
)
PROFILES = {
    "cpu": PlatformProfile(
        name="cpu",
        uses_host_memory=True,
        default_dtype="float32",
        cache_dtype="float32",  # XLA:CPU converts a whole bfloat16 pool for each write.
        layers_per_group=1,
        fuse_projections=False,
        merge_adapter=True,
        attention_kernel=Kernel.CPU,
        delta_rule_kernel=Kernel.CPU,
        row_buckets=(1, 4, 8, 16, 32),
        token_buckets=(16, 64, 128, 256, 512),
        max_padding_tokens=32,
        attention_chunk_size=128,
        partial_chunk_sizes=(16, 64),
        recurrent_chunk_size=32,  # The delta rule's work for each token grows with the chunk.
        tokens_per_extra_chunk=2,  # The CPU kernels skip padding chunks.
        min_table_width=1024,  # The CPU kernel reads only the KV blocks in use.
        kv_blocks_per_iteration=8,
        decode_steps=2,
        dialogues_per_replica=8,
        pack_tokens=512,  # Attention is dense within a pack, and matmuls gain little past 512 rows.
        pack_step=128,
        pad_packs=False,
        loss_rows=128,
    ),
    "portable": PlatformProfile(name="portable"),
    "gpu": PlatformProfile(name="gpu", attention_kernel=Kernel.CUDNN, compiler_options=_CUDA_GRAPH_OPTIONS),
    "tpu": PlatformProfile(name="tpu", attention_kernel=Kernel.RAGGED_PAGED_ATTENTION),
    "tpu_v6": PlatformProfile(
        name="tpu_v6", attention_kernel=Kernel.RAGGED_PAGED_ATTENTION, delta_rule_kernel=Kernel.TOKAMAX
    ),
}


def detect_platform(mesh: Mesh) -> str:
    """Returns a key of PROFILES."""
    device = mesh.abstract_device if isinstance(mesh, AbstractMesh) else mesh.devices.flat[0]
    assert device is not None
    if device.platform == "cpu":
        return "cpu"
    if device.platform == "tpu":
        return "tpu" if re.match(r"TPU v[2-5]", device.device_kind) else "tpu_v6"
    return "gpu"


def get_profile(mesh: Mesh) -> PlatformProfile:
    """Returns the profile for the devices of `mesh`, which may be abstract."""
    return dataclasses.replace(PROFILES[detect_platform(mesh)], mesh=mesh)
