"""Writes a Hugging Face model with a LoRA adapter merged into its weights."""

import dataclasses
import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.errors import UserError
from tact_jax.model import lora, peft
from tact_jax.model.checkpoint import FLOAT_SIZES, WEIGHTS_INDEX
from tact_jax.model.config import read_json_object
from tact_jax.runs.schema import JsonObject


@dataclasses.dataclass(frozen=True, kw_only=True)
class MergeNorms:
    """L2 norms over all adapted weights."""

    update_norm: float = 0.0  # Of the change to the weights.
    error_norm: float = 0.0  # Of the rounding error in the stored weights.
    bfloat16_error_norm: float = 0.0  # Of the rounding error once a server casts them to bfloat16.

    def describe_rounding(self) -> str:
        """Returns a warning that compares the bfloat16 rounding error with the update."""
        fraction = self.bfloat16_error_norm / self.update_norm if self.update_norm else 0.0
        return (
            f"In bfloat16, which vLLM casts to unless it gets --dtype=float32, the rounding error has norm "
            f"{self.bfloat16_error_norm:.3g}: {fraction:.0%} of the update's. An unmerged adapter keeps the update."
        )


def write_merged_model(
    directory: Path, base: PretrainedModel, adapter: lora.Adapter, scale: float, dtype: str
) -> MergeNorms:
    """Writes the weights and config.json, one shard at a time. Only the adapted weights are converted to `dtype`."""
    checkpoint = base.checkpoint
    checkpoint.locate_tensors(base.config)  # Validates the shapes.
    headers = checkpoint.read_headers()
    factors_by_header = {
        headers[f"{name}.weight"]: factors for name, factors in peft.iterate_factors(base.config, adapter)
    }
    added_bytes = sum(
        math.prod(header.shape) * (jnp.dtype(dtype).itemsize - FLOAT_SIZES[header.dtype])
        for header in factors_by_header
    )
    _require_disk_space(directory, added_bytes + sum(file.stat().st_size for file in checkpoint.get_weight_files()))

    squared_norms = np.zeros(3)
    weight_map: dict[str, str] = {}
    total_size = 0
    for file in checkpoint.get_weight_files():
        tensors = safetensors.numpy.load_file(file)
        for header, (a, b) in factors_by_header.items():
            if header.file != file:
                continue
            weight = tensors[header.key].astype(np.float32)
            update = scale * (b @ a)
            merged = (weight + update).astype(jnp.dtype(dtype))
            tensors[header.key] = merged
            error = merged.astype(np.float32) - weight - update
            bfloat16_error = merged.astype(jnp.bfloat16).astype(np.float32) - weight - update
            squared_norms += [np.square(array).sum() for array in (update, error, bfloat16_error)]
        write_tensors(directory / file.name, tensors)
        weight_map |= dict.fromkeys(tensors, file.name)
        total_size += sum(array.nbytes for array in tensors.values())
    if not (directory / "model.safetensors").exists():
        write_json(directory / WEIGHTS_INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
    for file in checkpoint.directory.glob("*processor_config.json"):
        shutil.copyfile(file, directory / file.name)
    write_json(directory / "config.json", _make_merged_config(base, dtype))
    update_norm, error_norm, bfloat16_error_norm = np.sqrt(squared_norms).tolist()
    return MergeNorms(update_norm=update_norm, error_norm=error_norm, bfloat16_error_norm=bfloat16_error_norm)


def write_json(path: Path, record: Mapping[str, object]) -> None:
    """Writes indented JSON, as transformers does."""
    path.write_text(json.dumps(record, indent=2))


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    """Writes a safetensors file with the default file mode. Raises OSError on failure."""
    path.touch()
    mode = path.stat().st_mode  # safetensors replaces the file with one of mode 0600.
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from error
    path.chmod(mode)


def _make_merged_config(base: PretrainedModel, dtype: str) -> JsonObject:
    config = read_json_object(base.checkpoint.directory / "config.json")
    # transformers casts every weight to the config's dtype, which would round a float32 merge.
    for section in (config, config.get("text_config", {}), config.get("vision_config", {})):
        section.pop("torch_dtype", None)
        section["dtype"] = dtype
    # vLLM skips a stored lm_head if the config says that it is tied.
    if not base.checkpoint.resolve_tied_embeddings(base.config).tie_word_embeddings:
        for section in (config, config.get("text_config", {})):
            section["tie_word_embeddings"] = False
    return config


def _require_disk_space(directory: Path, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes:
        raise UserError(
            f"The merged model needs {required_bytes / 2**20:,.0f} MiB, and the disk of {directory} has "
            f"{free_bytes / 2**20:,.0f} MiB free. Free some space, or export the adapter without --merge."
        )
