"""The machines that a run can be planned for, and the local machine."""

import dataclasses
import itertools
import math
import os
from typing import Self

import jax

from tact_jax.engine.settings import GIB
from tact_jax.utils.hosts import GPU_MEMORY_FRACTION, broadcast_from_leader

_TPU_MEMORY_FRACTION = 0.96
_MEMORY_GRANULARITY = 2**28


@dataclasses.dataclass(frozen=True)
class MockDevice:
    """The attributes of a `jax.Device` that determine a mesh."""

    id: int
    platform: str
    device_kind: str
    coords: tuple[int, int, int] = (0, 0, 0)
    process_index: int = 0
    core_on_chip: int = 0
    num_cores: int = 1


def make_mock_tpus(device_kind: str, topology: tuple[int, int, int]) -> tuple[MockDevice, ...]:
    """Returns a slice's chips, with x varying fastest. A slice of more than 8 has one host for each 2x2 block."""
    width, height, depth = topology
    core_count = 2 if device_kind == "TPU v5" else 1
    devices = []
    for index, (z, y, x) in enumerate(itertools.product(range(depth), range(height), range(width))):
        host_index = (z * (height // 2) + y // 2) * (width // 2) + x // 2 if math.prod(topology) > 8 else 0
        devices.append(MockDevice(index, "tpu", device_kind, (x, y, z), host_index, num_cores=core_count))
    return tuple(devices)


@dataclasses.dataclass(frozen=True)
class Machine:
    """One chip's memory and peak rates. The rates and `mock_devices` are known only for the entries of MACHINES."""

    name: str
    memory: int  # Bytes that JAX can allocate.
    flops: float | None = None  # Per second, in bfloat16.
    bandwidth: float | None = None  # Bytes per second.
    mock_devices: tuple[MockDevice, ...] = ()

    @classmethod
    def detect_local(cls) -> Self:
        """Returns this machine. On a pod every host must call it, and all get the leader's memory size."""
        device = jax.local_devices()[0]
        if device.platform == "cpu":
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        else:
            # Rounded, so that a resumed run gets the same cache sizes, and thus the same batching and rounding errors.
            memory = device.memory_stats()["bytes_limit"] // _MEMORY_GRANULARITY * _MEMORY_GRANULARITY
        return cls("this machine", broadcast_from_leader(memory))


def _make_tpu_machine(
    name: str, device_kind: str, topology: tuple[int, int, int], *, gib: int, teraflops: float, terabytes: float
) -> Machine:
    memory = int(gib * GIB * _TPU_MEMORY_FRACTION)
    return Machine(name, memory, teraflops * 1e12, terabytes * 1e12, make_mock_tpus(device_kind, topology))


def _make_gpu_machine(name: str, device_kind: str, *, gib: float, teraflops: float, terabytes: float) -> Machine:
    memory = int(gib * GIB * GPU_MEMORY_FRACTION)
    return Machine(name, memory, teraflops * 1e12, terabytes * 1e12, (MockDevice(0, "gpu", device_kind),))


MACHINES = {
    machine.name: machine
    for machine in (
        _make_tpu_machine("v5litepod-8", "TPU v5 lite", (2, 4, 1), gib=16, teraflops=197, terabytes=0.82),
        _make_tpu_machine("v5p-8", "TPU v5", (2, 2, 1), gib=96, teraflops=459, terabytes=2.46),
        _make_tpu_machine("v6e-8", "TPU v6 lite", (2, 4, 1), gib=32, teraflops=920, terabytes=1.64),
        _make_tpu_machine("v6e-16", "TPU v6 lite", (4, 4, 1), gib=32, teraflops=920, terabytes=1.64),
        _make_gpu_machine("h100", "NVIDIA H100 80GB HBM3", gib=78, teraflops=989, terabytes=3.35),
        _make_gpu_machine("h200", "NVIDIA H200", gib=139, teraflops=989, terabytes=4.8),
        _make_gpu_machine("gpu-24gb", "NVIDIA L4", gib=22, teraflops=121, terabytes=0.3),
    )
}
