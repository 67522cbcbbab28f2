"""TACT: train a language agent to reach its goals in fewer words.

The public names are imported on first use, so `import tact_jax` does not import JAX.
"""

import importlib
from typing import Any

__version__ = "0.3.0"

_NAMES_BY_MODULE = {
    "cli.compilation_cache": ["enable_compilation_cache"],
    "dialogue.environment": ["ChatRules", "Rules"],
    "dialogue.prompts": ["Templates"],
    "errors": ["UserError"],
    "evaluation.benchmark": ["Benchmark", "register_benchmark"],
    "evaluation.config": ["EvalConfig", "JudgeConfig"],
    "evaluation.evaluate": ["evaluate"],
    "evaluation.judge": ["judge"],
    "evaluation.rubric": ["Criterion", "Rubric"],
    "inference.agent": ["Agent"],
    "inference.endpoint": ["Endpoint"],
    "language_model": ["Sampling"],
    "method.settings": ["Method", "Specialist"],
    "model.lora": ["LoraConfig"],
    "report.compare": ["compare"],
    "runs.export": ["export"],
    "training.config": ["TrainConfig"],
    "training.loop": ["TrainerCallback", "train"],
    "training.schedule": ["Stopping"],
    "training.update": ["UpdateConfig"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
