"""The device mesh: the `data` axis shards dialogues, and `tensor` shards heads, MLP features and the vocabulary."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Shaped
from pydantic import PositiveInt

from tact_jax.errors import UserError
from tact_jax.utils.validation import validate_fields

DATA = "data"
TENSOR = "tensor"
_AXIS_NAMES = (DATA, TENSOR)
_AXIS_TYPES = (AxisType.Auto, AxisType.Auto)
_DEFAULT_TENSOR_SIZE = 8  # Few models have enough heads for more shards.


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig:
    """The sizes of the mesh axes.

    An axis that is None takes the remaining devices. If both are, `tensor` is 8 if that divides the device count, and
    otherwise the device count.
    """

    data: PositiveInt | None = None
    tensor: PositiveInt | None = None

    def __post_init__(self) -> None:
        validate_fields(self)

    def build_mesh(self) -> Mesh:
        """Returns a mesh of `jax.devices()`. Raises UserError if they are too few, or if a pod has idle chips."""
        return Mesh(self._make_device_grid(jax.devices()), _AXIS_NAMES, axis_types=_AXIS_TYPES)

    def build_abstract_mesh(self, devices: Sequence[Any]) -> Mesh:
        """Returns an AbstractMesh with the shape that `build_mesh` would give these mock `devices`."""
        device = AbstractDevice(devices[0].device_kind, devices[0].num_cores, devices[0].platform)
        shape = self._make_device_grid(devices).shape
        return cast(Mesh, AbstractMesh(shape, _AXIS_NAMES, _AXIS_TYPES, abstract_device=device))

    def _make_device_grid(self, devices: Sequence[Any]) -> Shaped[np.ndarray, "data tensor"]:
        """If the grid uses all `devices`, neighbors on an axis are directly linked chips."""
        is_multi_host = len({device.process_index for device in devices}) > 1
        shape = self._resolve_shape(len(devices), is_multi_host)
        if math.prod(shape) < len(devices):
            return np.reshape(np.array(devices[: math.prod(shape)]), shape)
        # A tensor axis of 8 is not a product of the physical axes of a 4x4 or a 16x16 slice.
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)

    def _resolve_shape(self, device_count: int, is_multi_host: bool) -> tuple[int, int]:
        default_data = device_count // _DEFAULT_TENSOR_SIZE if device_count % _DEFAULT_TENSOR_SIZE == 0 else 1
        tensor = self.tensor or max(device_count // (self.data or default_data), 1)
        data = self.data or max(device_count // tensor, 1)
        if data * tensor > device_count or (is_multi_host and data * tensor < device_count):
            constraint = ", and several hosts must use them all" if is_multi_host else ""
            raise UserError(
                f"MeshConfig asks for {data} x {tensor} devices, but there are {device_count}{constraint}. "
                "Change MeshConfig.data or MeshConfig.tensor."
            )
        return data, tensor


def is_cpu_mesh(mesh: Mesh) -> bool:
    """Whether `mesh` is concrete and consists of CPU devices, whichever PlatformProfile runs on them."""
    return not isinstance(mesh, AbstractMesh) and mesh.devices.flat[0].platform == "cpu"


def make_sharding(mesh: Mesh, shape: tuple[int, ...], axes: tuple[str | None, ...]) -> NamedSharding:
    """Shards each dimension over its mesh axis, or replicates it if the axis size does not divide it."""
    spec = (axis if axis and size % mesh.shape[axis] == 0 else None for size, axis in zip(shape, axes, strict=False))
    return NamedSharding(mesh, PartitionSpec(*spec))


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that gives every device a full copy."""
    return NamedSharding(mesh, PartitionSpec())


def get_data_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that splits the first dimension over the data replicas."""
    return NamedSharding(mesh, PartitionSpec(DATA))


def join_by_shard(parts: Sequence[Shaped[Array, "..."]], shard_count: int, axis: int = -1) -> Shaped[Array, "..."]:
    """Concatenates shard by shard, so that neither this nor `split_by_shard` moves data between devices."""
    axis %= parts[0].ndim
    shards = [part.reshape(*part.shape[:axis], shard_count, -1, *part.shape[axis + 1 :]) for part in parts]
    return jax.lax.collapse(jnp.concatenate(shards, axis=axis + 1), axis, axis + 2)


def split_by_shard(
    joined: Shaped[Array, "tokens width"], sizes: Sequence[int], shard_count: int
) -> list[Shaped[Array, "tokens size"]]:
    """Inverts `join_by_shard` on the last axis."""
    shard_sizes = [size // shard_count for size in sizes]
    parts = jax.lax.split(joined.reshape(len(joined), shard_count, -1), shard_sizes, axis=2)
    return [part.reshape(len(joined), -1) for part in parts]


def put_on_devices(tree: Any, sharding: NamedSharding) -> Any:
    """Transfers a pytree of host arrays, which must be equal on every host, to the devices."""
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    # device_put would first compare the arrays between the hosts.
    return jax.tree.map(lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__), tree)


def gather_to_host(tree: Any) -> Any:
    """Returns a pytree's arrays as complete NumPy arrays. It is a collective, so every host must call it."""

    def gather_array(array: Any) -> Any:
        if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
            return array
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.device_get(jax.tree.map(gather_array, tree))


def block_on_multi_device_cpu(mesh: Mesh, outputs: Any) -> None:
    """Waits for `outputs` on a mesh of several CPU devices: XLA:CPU collectives deadlock with 32 programs queued."""
    if mesh.size > 1 and is_cpu_mesh(mesh):
        jax.block_until_ready(outputs)


def make_sharded_zeros(tree: Any) -> Any:
    """Allocates zeros with the shape, dtype and sharding of each leaf, which may be abstract."""
    return jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype, device=array.sharding), tree)


def count_bytes_per_device(tree: Any) -> int:
    """Returns the bytes that one device holds of a pytree of sharded arrays, which may be abstract."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in jax.tree.leaves(tree)
    )


def join_replicas(mesh: Mesh, replica_trees: list[Any]) -> Any:
    """Transfers one pytree of host arrays to each data replica, concatenated along the first axis."""
    joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *replica_trees)
    return put_on_devices(joined, get_data_sharding(mesh))


def shard_map_over_data(mesh: Mesh, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Maps `function(shared, local)` over the data replicas. Each receives only its rows of `local`.

    Indices in `local` are relative to the replica, so no cache is gathered across replicas.
    """
    if mesh.shape[DATA] == 1:
        return function
    in_specs = (PartitionSpec(), PartitionSpec(DATA))
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=PartitionSpec(DATA), axis_names={DATA}, check_vma=False
    )


def map_over_heads(
    mesh: Mesh | None, function: Callable[..., Any], in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    """Maps a kernel that XLA cannot partition over each device's heads. Call it inside `shard_map_over_data`."""
    if mesh is None:
        return function
    is_nested = mesh.shape[DATA] > 1
    return jax.shard_map(
        function,
        mesh=None if is_nested else mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names={TENSOR} if is_nested else {DATA, TENSOR},
        check_vma=False,
    )
