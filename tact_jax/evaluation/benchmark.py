"""How a benchmark's cases are played, rated and reported, and the registry of benchmarks."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from tact_jax.errors import UserError
from tact_jax.evaluation import benchmarks
from tact_jax.evaluation.rubric import Rubric


@dataclasses.dataclass(frozen=True, kw_only=True)
class Benchmark:
    """Applies to every scenario whose `benchmark` field equals `name`."""

    name: str
    rubric: Rubric
    # Maps an EvalConfig to the values of the fields that the benchmark prescribes, such as `rules` and `templates`.
    get_config_overrides: Callable[[Any], Mapping[str, Any]] = lambda config: {}
    bootstrap_seed: int = 0
    has_action_types: bool = True  # False if every turn is a plain message.
    turns_heading: str = "Turns"


BENCHMARKS: dict[str, Benchmark] = {}


def register_benchmark(benchmark: Benchmark) -> Benchmark:
    """Adds `benchmark` to the registry and returns it. Raises UserError if its name is in use."""
    if benchmark.name in BENCHMARKS:
        raise UserError(f"A benchmark named {benchmark.name!r} is already registered.")
    BENCHMARKS[benchmark.name] = benchmark
    return benchmark


def get_benchmark(name: str) -> Benchmark:
    """Returns a registered benchmark, or raises UserError. Each module in `benchmarks/` registers its own."""
    if name not in list_benchmark_names():
        raise UserError(
            f"The benchmark {name!r} is not one of {', '.join(list_benchmark_names())}. "
            "Import the module that registers it: --gin_bindings='import MODULE'."
        )
    return BENCHMARKS[name]


def list_benchmark_names() -> list[str]:
    """Returns the sorted names of the built-in and the registered benchmarks."""
    _import_builtin_benchmarks()
    return sorted(BENCHMARKS)


@functools.cache
def _import_builtin_benchmarks() -> None:
    for module in pkgutil.iter_modules(benchmarks.__path__, f"{benchmarks.__name__}."):
        importlib.import_module(module.name)
