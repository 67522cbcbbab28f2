"""Fused attention kernels for the update's prefix trees: Splash on a TPU and cuDNN on a GPU."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float

from tact_jax.model.config import ModelConfig
from tact_jax.model.sharding import TENSOR, map_over_heads

Heads = Float[Array, "tokens heads head_dim"]
AttentionMask = Bool[Array, "tokens tokens"]
_SPLASH_BLOCK_SIZE = 256  # Divides every pack size that an accelerator compiles.
# By major compute capability. Only Hopper has a backward pass for 256.
_CUDNN_MAX_HEAD_DIMS = {"8": 128, "9": 256, "10": 128}


@dataclasses.dataclass(frozen=True)
class FusedAttention:
    """A differentiable attention kernel that takes an arbitrary mask. Hashable, so it can be a static argument."""

    name: str  # `splash` or `cudnn`.
    mesh: Mesh | None  # None: one device.
    interpret: bool = False  # Runs on a CPU: Splash in Pallas's interpreter, and XLA's kernel for cuDNN.

    @classmethod
    def for_device(
        cls, config: ModelConfig, mesh: Mesh, dtype: jnp.dtype, device: jax.Device
    ) -> "FusedAttention | None":
        """Returns the kernel for `device`, or None if none supports the model's dtype and head shapes."""
        if config.num_cached_kv_heads % mesh.shape[TENSOR] or dtype != jnp.bfloat16:
            return None
        if device.platform == "tpu":
            return cls("splash", mesh) if config.head_dim % 128 == 0 else None
        major_version = str(getattr(device, "compute_capability", "")).partition(".")[0]
        max_head_dim = _CUDNN_MAX_HEAD_DIMS.get(major_version, 0)
        return cls("cudnn", mesh) if config.head_dim <= max_head_dim and config.head_dim % 8 == 0 else None

    def __call__(self, queries: Heads, keys: Heads, values: Heads, mask: AttentionMask) -> Heads:
        head_spec = PartitionSpec(None, TENSOR)
        kernel = self._run_splash if self.name == "splash" else self._run_cudnn
        run_sharded = map_over_heads(self.mesh, kernel, (head_spec, head_spec, head_spec, PartitionSpec()), head_spec)
        mask = mask | jnp.eye(len(mask), dtype=bool)  # A fully masked padding row would give NaN.
        outputs: Heads = run_sharded(queries, keys, values, mask)
        return outputs

    def _run_splash(self, queries: Heads, keys: Heads, values: Heads, mask: AttentionMask) -> Heads:
        from jax.experimental.pallas.ops.tpu import splash_attention

        names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
        block_sizes = splash_attention.BlockSizes(**dict.fromkeys(names, min(_SPLASH_BLOCK_SIZE, len(queries))))  # type: ignore[arg-type]
        kernel = splash_attention.make_splash_mha_single_device(
            mask[None], block_sizes=block_sizes, interpret=self.interpret
        )
        # Building the kernel converts this flag to an array, but calling it branches on the flag.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        swap_head_axis = functools.partial(jnp.swapaxes, axis1=0, axis2=1)
        scaled_queries = queries * queries.shape[-1] ** -0.5
        return swap_head_axis(kernel(swap_head_axis(scaled_queries), swap_head_axis(keys), swap_head_axis(values)))

    def _run_cudnn(self, queries: Heads, keys: Heads, values: Heads, mask: AttentionMask) -> Heads:
        return jax.nn.dot_product_attention(
            queries[None],
            keys[None],
            values[None],
            mask=mask[None, None],
            implementation="xla" if self.interpret else "cudnn",
        )[0]
