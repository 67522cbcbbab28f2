import dataclasses
import gc
import importlib.util
import os
import tempfile
from pathlib import Path

# Workers and subprocesses inherit the directory, so that each program compiles once for the whole suite.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache_directory = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache_directory.name
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "8",
    "TPU_SKIP_MDS_QUERY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}
os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", os.getenv("no_proxy")]))
# Tiny models spend their time compiling, not running.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
# With one core for each worker, XLA starts no threads that would spin while another worker needs their core.
if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    _cores = sorted(os.sched_getaffinity(0))
    _first_core = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw")) % len(_cores)
    os.sched_setaffinity(0, _cores[_first_core :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])])
gc.set_threshold(100_000)  # Tracing allocates many objects, and each collection visits them all.

import pytest

from tact_jax.cli.compilation_cache import enable_compilation_cache
from tact_jax.model import platform
from tests.support import servers, tiny

enable_compilation_cache()


def pytest_collection_modifyitems(items):
    """Runs the slowest directories first, so that the workers finish together."""
    items.sort(key=lambda item: item.path.parent.name not in ("cli", "training", "engine"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("reference") and not importlib.util.find_spec("peft"):
        pytest.skip("needs the `reference` extra")
    if item.get_closest_marker("sotopia") and not importlib.util.find_spec("uv"):
        pytest.skip("needs the `sotopia` extra")
    if item.get_closest_marker("real_data") and not os.environ.get("TACT_DATA"):
        pytest.skip("set TACT_DATA to the directory of benchmark and model files")


@pytest.fixture(scope="session")
def data():
    return Path(os.environ["TACT_DATA"]).resolve()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tiny.Models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def api():
    with servers.serve_chat_api() as server:
        yield server


def pytest_addoption(parser):
    choices = ("cpu", "portable", "gpu", "tpu", "tpu_v6")
    parser.addoption("--platform", choices=choices, default="cpu", help="the profile that the CPU runs")


@pytest.fixture(autouse=True)
def use_profile(request, monkeypatch):
    """Returns a function that makes later models use a platform's profile, by default `--platform`, with changes."""
    default_name, profiles = request.config.getoption("--platform"), dict(platform.PROFILES)

    def set_profile(name=default_name, **changes):
        monkeypatch.setitem(platform.PROFILES, "cpu", dataclasses.replace(profiles[name], **changes))

    if default_name != "cpu":
        from tests.support import reference_kernels

        reference_kernels.install_reference_kernels(monkeypatch)
        shapes = {"token_buckets": (256, 512), "row_buckets": (16,), "pack_tokens": 512, "pack_step": 256}
        profiles[default_name] = dataclasses.replace(profiles[default_name], **shapes, interpret_kernels=True)
        set_profile()
    return set_profile
