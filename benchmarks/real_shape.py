"""Measures loading memory, parity and one scripted batch, on random bf16 weights of Qwen3.5-0.8B's shape."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import synthetic, workloads
from tact_jax.engine.engine import Engine
from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.engine.request import Request
from tact_jax.model.sharding import MeshConfig

_CALL = {"prompt_ids": list(range(1000, 1100)), "token_ids": list(range(200_000, 200_030))}
_MESH = MeshConfig(data=1, tensor=1)
_PRINTED_METRICS = ("turns", "nodes", "admitted", "updates", "grad_norm", "seconds", "compile_seconds")


def write_checkpoint(directory: Path) -> None:
    """Writes 1.5 GB of weights, and a tokenizer of the real size."""
    config = synthetic.write_config(directory, synthetic.make_qwen35_config("0.8B", 248_320))
    tensors = synthetic.make_random_tensors(config, 0)
    synthetic.write_weights(directory, config, {name: array.astype(jnp.bfloat16) for name, array in tensors.items()})
    synthetic.write_tokenizer(directory, 248_077)


def _read_memory_gb(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if field in line)
    return int(line.split()[1]) * 1024 / 1e9


def measure_loading_memory(pretrained: PretrainedModel) -> None:
    """Prints the peak growth of resident memory while the weights load. Linux only."""
    mesh = _MESH.build_mesh()
    file_gb = sum(file.stat().st_size for file in pretrained.checkpoint.get_weight_files()) / 1e9
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    initial_gb = _read_memory_gb("VmRSS")
    jax.block_until_ready(pretrained.checkpoint.load_model(pretrained.config, mesh, jnp.dtype("bfloat16")).weights)
    added_gb = _read_memory_gb("VmHWM") - initial_gb
    print(f"Loading {file_gb:.2f} GB took {added_gb:.2f} GB more memory at its peak: {added_gb / file_gb:.2f}x.")


def measure_parity(pretrained: PretrainedModel) -> None:
    """Prints the maximum error of each implementation and dtype against transformers in float32."""
    from benchmarks import transformers_baseline

    def score_with_transformers(dtype: str) -> np.ndarray:
        model = transformers_baseline.load_model(pretrained.checkpoint.directory, dtype)
        return np.array(transformers_baseline.compute_logprobs(model, [_CALL])[0].tolist())

    expected = score_with_transformers("float32")
    errors = {"transformers in bfloat16": float(np.abs(score_with_transformers("bfloat16") - expected).max())}
    for dtype in ("bfloat16", "float32"):
        model = pretrained.checkpoint.load_model(pretrained.config, _MESH.build_mesh(), jnp.dtype(dtype))
        (output,) = Engine(model).run([Request(prompt=_CALL["prompt_ids"], targets=_CALL["token_ids"])])
        errors[f"tact_jax in {dtype}"] = float(np.abs(output.logprobs - expected).max())
    print(f"The largest differences from transformers' float32 log-probabilities: {json.dumps(errors)}", flush=True)


def run_scripted_batch(model_name: str) -> None:
    """Prints the metrics of one bf16 batch, with `model_name` as both student and teacher."""
    config = workloads.make_batch_config((model_name, model_name), max_turns=4, is_scripted=True)
    trainer, inputs = workloads.build_trainer(dataclasses.replace(config, dtype="bfloat16"), is_scripted=True)
    metrics = trainer.run_batch(trainer.make_initial_state(), 0, list(enumerate(inputs.items[:4:2])))[1].metrics
    print({name: value for name, value in metrics.items() if name in _PRINTED_METRICS})


def main() -> None:
    if len(sys.argv) > 1:
        pretrained = PretrainedModel.from_name(sys.argv[1])
        measure_loading_memory(pretrained)
        measure_parity(pretrained)
        run_scripted_batch(sys.argv[1])
        return
    with tempfile.TemporaryDirectory() as directory:
        write_checkpoint(Path(directory))
        # A new process excludes the writer's allocations from the measurement.
        subprocess.run([sys.executable, "-m", "benchmarks.real_shape", directory], check=True)


if __name__ == "__main__":
    main()
