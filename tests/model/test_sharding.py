"""Meshes on mock TPU slices."""

import collections

import jax
import numpy as np
import pytest

from tact_jax.cli.gin_config import read_train_config
from tact_jax.errors import UserError
from tact_jax.model.sharding import MeshConfig
from tact_jax.training.planning.machines import MACHINES, make_mock_tpus

# The slices of 4 to 256 chips in Cloud TPU's documentation.
TOPOLOGIES_2D = [(2, 2, 1), (2, 4, 1), (4, 4, 1), (4, 8, 1), (8, 8, 1), (8, 16, 1), (16, 16, 1)]
TOPOLOGIES_3D = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), (4, 4, 4), (4, 4, 8), (4, 8, 8)]
SLICES = [(kind, shape) for kind in ("TPU v5 lite", "TPU v6 lite") for shape in TOPOLOGIES_2D]
SLICES += [(kind, shape) for kind in ("TPU v5", "TPU v5p") for shape in TOPOLOGIES_3D]


def build_mesh(monkeypatch, config, devices):
    monkeypatch.setattr(jax, "devices", lambda: list(devices))
    mesh = config.build_mesh()
    assert sorted(device.id for device in mesh.devices.flat) == list(range(len(devices)))
    assert config.build_abstract_mesh(devices).shape == mesh.shape
    return mesh


@pytest.mark.parametrize(("kind", "topology"), SLICES)
def test_default_mesh_builds_on_slice(monkeypatch, kind, topology):
    devices = make_mock_tpus(kind, topology)
    host_sizes = set(collections.Counter(device.process_index for device in devices).values())
    assert host_sizes == {4 if len(devices) > 8 else len(devices)}
    mesh = build_mesh(monkeypatch, MeshConfig(), devices)
    assert mesh.shape == {"data": max(len(devices) // 8, 1), "tensor": min(len(devices), 8)}
    # A replica's chips form a cuboid, so its collectives use no other replica's links.
    for replica in mesh.devices:
        coordinates = np.array([device.coords for device in replica])
        assert np.prod(np.ptp(coordinates, axis=0) + 1) == len(replica)


@pytest.mark.parametrize("machine", MACHINES)
def test_machine_file_builds_its_mesh(monkeypatch, machine):
    config, _ = read_train_config(["paper.gin", f"machines/{machine}.gin"], (), {})
    mesh = build_mesh(monkeypatch, config.mesh, MACHINES[machine].mock_devices)
    assert mesh.devices.shape == (config.mesh.data, config.mesh.tensor)


def test_pod_must_use_every_chip():
    with pytest.raises(UserError, match="several hosts must use them all"):
        MeshConfig(data=1, tensor=8).build_abstract_mesh(MACHINES["v6e-16"].mock_devices)
