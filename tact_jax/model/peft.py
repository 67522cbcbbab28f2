"""Converts between PEFT LoRA adapters and the stacked adapter layout."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic
import safetensors.numpy
from jaxtyping import Float

from tact_jax.errors import UserError
from tact_jax.model import lora
from tact_jax.model.config import ModelConfig, read_json_object

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
Factors = tuple[Float[np.ndarray, "rank in"], Float[np.ndarray, "out rank"]]
_KEY = re.compile(
    r"base_model\.model\.(?P<module>(?:model|language_model)[\w.]*?\.(?P<projection>layers\..+))\.lora_[AB]\.weight"
)
# Metadata, and options that take effect only in training, or only together with an unsupported option.
_INERT_OPTIONS = (
    "auto_mapping",
    "ensure_weight_tying",
    "eva_config",
    "fan_in_fan_out",  # PEFT resets it for linear layers.
    "inference_mode",
    "layers_pattern",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
)


class AdapterSettings(pydantic.BaseModel, extra="allow"):
    """The supported options of adapter_config.json. Any other must be unset, or be in _INERT_OPTIONS."""

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: pydantic.PositiveInt = 8
    lora_alpha: pydantic.FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], pydantic.PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], pydantic.FiniteFloat] | None = None
    bias: Literal["none"] = "none"
    # The other initializations, such as PiSSA and OLoRA, also change the base weights or the forward pass.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True
    target_modules: list[str] | re.Pattern[str] | None = None
    exclude_modules: list[str] | re.Pattern[str] | None = None
    layers_to_transform: list[int] | int | None = None

    def is_targeted(self, module: str, layer: int) -> bool:
        """Whether PEFT would attach factors to `module`, which is in the layer with index `layer`."""
        if _match_selector(self.exclude_modules, module):
            return False
        if self.target_modules is None or self.target_modules == re.compile("all-linear"):
            return True
        layers = self.layers_to_transform
        if isinstance(self.target_modules, list) and module not in self.target_modules and layers not in (None, []):
            return _match_selector(self.target_modules, module) and layer in np.atleast_1d(layers)
        return _match_selector(self.target_modules, module)

    def get_rank(self, module: str) -> int:
        """Returns `r`, or the entry of `rank_pattern` that matches `module`."""
        return _get_override(self.rank_pattern, module, self.r)

    def get_scale(self, module: str) -> float:
        """Returns the factor by which PEFT multiplies B @ A for `module`."""
        rank = self.get_rank(module)
        alpha = _get_override(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_settings(directory: Path) -> AdapterSettings:
    """Reads adapter_config.json. Raises a UserError that names the first unsupported option."""
    path = directory / CONFIG
    options = read_json_object(path)
    try:
        settings = AdapterSettings.model_validate(options)
        extra = settings.model_extra or {}
        unsupported = [name for name, value in extra.items() if value and name not in _INERT_OPTIONS]
    except pydantic.ValidationError as error:
        unsupported = [str(error.errors()[0]["loc"][0])]
    if unsupported:
        raise UserError(
            f"{path} has {unsupported[0]} = {options.get(unsupported[0])!r:.100}, and only plain LoRA can be loaded. "
            "Merge the adapter with PEFT's merge_and_unload() first."
        )
    return settings


def read_adapter(directory: Path, config: ModelConfig) -> tuple[lora.LoraConfig, lora.Adapter]:
    """Reads a PEFT adapter, with each projection's scale folded into B. A projection that it lacks gets zeros."""
    settings = read_settings(directory)
    path = directory / WEIGHTS
    try:
        tensors = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged or truncated ({error}). Download it again.") from error
    rank = max((len(array) for key, array in tensors.items() if key.endswith("lora_A.weight")), default=1)
    adapter = lora.make_zero_adapter(config, rank)
    destinations = dict(iterate_factors(config, adapter))
    modules = {}
    for key in tensors:
        if ".visual." in key:  # Text inputs do not use the vision tower.
            continue
        match = _KEY.fullmatch(key)
        if not match or match["projection"] not in destinations:
            raise UserError(f"{path}: {key} is not a LoRA factor of one of the base model's projections.")
        modules[match["module"]] = match["projection"]
    if not modules:
        raise UserError(f"{path} has no LoRA factor for the text model.")

    loaded: dict[str, Factors] = {}
    for module, projection in modules.items():
        a_destination, b_destination = destinations[projection]
        a, b = _read_factors(path, tensors, settings, module, (len(b_destination), a_destination.shape[1]))
        if not settings.is_targeted(module, int(projection.split(".")[1])):
            raise UserError(f"{path} has factors for {module}, which the target_modules of {CONFIG} leave out.")
        first_a, first_b = loaded.setdefault(projection, (a, b))
        if not (np.array_equal(first_a, a) and np.array_equal(first_b, b)):
            raise UserError(f"{path} has two different sets of factors for {projection}.")
        a_destination[: len(a)] = a
        b_destination[:, : len(a)] = b
    return lora.LoraConfig(rank=rank, alpha=rank), adapter


def iterate_factors(config: ModelConfig, adapter: lora.Adapter) -> Iterator[tuple[str, Factors]]:
    """Yields each projection's name, such as `layers.0.mlp.up_proj`, and views of its factors in a host adapter."""
    for spec, layers in lora.iter_projections(config):
        stacks = (np.asarray(adapter[spec.key][name]) for name in "ab")
        for layer, a, b in zip(layers, *stacks, strict=True):
            yield f"layers.{layer}.{spec.name.removesuffix('.weight')}", (a, b)


def make_tensors(config: ModelConfig, adapter: lora.Adapter) -> dict[str, np.ndarray]:
    """Returns the content of adapter_model.safetensors.

    Qwen3.5 gets each factor under two keys. Its text-only class reads the first, its multimodal class and vLLM read
    the second, and each skips the other without an error.
    """
    prefixes = ("model", "model.language_model") if config.recurrent else ("model",)
    return {
        f"base_model.model.{prefix}.{projection}.lora_{name}.weight": array
        for prefix in prefixes
        for projection, factors in iterate_factors(config, adapter)
        for name, array in zip("AB", factors, strict=True)
    }


def convert_for_training(
    config: ModelConfig, adapter: lora.Adapter, scale: float, settings: lora.LoraConfig, seed: int
) -> lora.Adapter:
    """Returns an adapter with the rank and alpha of `settings` that changes the weights as `adapter` does at `scale`.

    A row of A and a column of B that are both zero get no gradient, so such rows are initialized as in a new adapter.
    """
    rng = np.random.default_rng(seed)
    converted = lora.make_zero_adapter(config, settings.rank)
    for key, factors in converted.items():
        a = factors["a"]
        b = factors["b"]
        rank = adapter[key]["a"].shape[1]
        a[:, :rank] = adapter[key]["a"]
        b[:, :, :rank] = adapter[key]["b"] * (scale / settings.scale)
        unused = ~a.any(axis=2) & ~b.any(axis=1)
        a[unused] = rng.uniform(-1, 1, a[unused].shape) * a.shape[-1] ** -0.5
    return converted


def _read_factors(
    path: Path, tensors: dict[str, np.ndarray], settings: AdapterSettings, module: str, shape: tuple[int, int]
) -> Factors:
    """Returns A, and B times the module's scale. `shape` is that of the base weight."""
    a, b = (tensors.get(f"base_model.model.{module}.lora_{name}.weight") for name in "AB")
    rank = settings.get_rank(module)
    if a is None or b is None or (a.shape, b.shape) != ((rank, shape[1]), (shape[0], rank)):
        raise UserError(f"{path}: {module} lacks a factor, or does not have rank {rank} for a weight of shape {shape}.")
    a = a.astype(np.float32)
    b = b.astype(np.float32) * settings.get_scale(module)
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise UserError(f"{path}: the factors of {module} are not finite.")
    return a, b


def _match_selector(selector: list[str] | re.Pattern[str] | None, module: str) -> bool:
    if isinstance(selector, re.Pattern):
        return bool(selector.fullmatch(module))
    return any(module == name or module.endswith(f".{name}") for name in selector or ())


def _get_override[Value](overrides: dict[re.Pattern[str], Value] | None, module: str, default: Value) -> Value:
    matching = (value for key, value in (overrides or {}).items() if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
    return next(matching, default)
