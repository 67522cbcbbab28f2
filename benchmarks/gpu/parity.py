"""Compares bf16 scores and gradients with transformers and PEFT, on a Qwen3.5 of 300M random parameters."""

import concurrent.futures
import multiprocessing
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from benchmarks import synthetic
from benchmarks.calls import Call
from benchmarks.paper_batch import PaperBatch
from tact_jax.engine.engine import Engine
from tact_jax.engine.grammar import Grammar
from tact_jax.engine.request import Request
from tact_jax.engine.settings import EngineConfig
from tact_jax.language_model import Sampling
from tact_jax.model.checkpoint import Checkpoint
from tact_jax.model.config import read_config
from tact_jax.model.fused_attention import FusedAttention
from tact_jax.model.lora import LoraConfig, init_adapter
from tact_jax.model.sharding import MeshConfig
from tact_jax.model.weights import Model
from tact_jax.training.examples import Example
from tact_jax.training.gradient import LossAndGradient
from tact_jax.training.losses import CrossEntropyLoss


def _run_in_subprocess[T](function: Callable[..., T], *arguments: object) -> T:
    """JAX and torch each reserve most of the device's memory, so they cannot share a process."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _compute_gradient(model: Model, request: Request) -> tuple[list[float], Float[np.ndarray, " parameters"]]:
    """Returns the log-probabilities and the flat gradient, using the device's fused attention if it has one."""
    fused = FusedAttention.for_device(model.config, model.mesh, model.dtype, jax.devices()[0])
    print(f"The update's attention in {model.dtype}: {fused.name if fused else 'portable'}", flush=True)
    lora = LoraConfig()
    grammar = Grammar(range(model.config.vocab_size))
    loss_and_gradient = LossAndGradient(model, lora.scale, grammar, loss=CrossEntropyLoss(), fused=fused)
    example = Example(prompt_ids=request.prompt, token_ids=request.targets or [], weight=1.0)
    result = loss_and_gradient(init_adapter(model.config, lora, model.mesh, 0), [example])
    return result.scores[0].logprobs, np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result.gradient)])


def score_with_tact(directory: Path) -> tuple[Call, dict[str, list[float]], float]:
    """Returns a sampled call, its log-probabilities on each code path, and the bf16 gradient's relative error."""
    config = read_config(directory)
    mesh = MeshConfig().build_mesh()
    checkpoint = Checkpoint.from_name(str(directory))
    prompt = np.random.default_rng(0).integers(0, config.vocab_size, 300).tolist()
    engine_config = EngineConfig(cache_gib=0.25)
    engine = Engine(checkpoint.load_model(config, mesh, jnp.dtype(jnp.bfloat16)), engine_config)
    print(f"Kernels: {engine.model.profile.describe_kernels()}", flush=True)
    (decoded,) = engine.run([Request(prompt=prompt, sampling=Sampling(max_tokens=128))])
    request = Request(prompt=prompt, targets=decoded.tokens)
    engine_f32 = Engine(checkpoint.load_model(config, mesh, jnp.dtype(jnp.float32)), engine_config)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:  # The programs compile in parallel.
        scoring = pool.submit(engine.run, [request])
        update = pool.submit(_compute_gradient, engine.model, request)
        scoring_f32 = pool.submit(jax.default_matmul_precision("highest")(engine_f32.run), [request])
        with jax.default_matmul_precision("highest"):
            _, expected_gradient = _compute_gradient(engine_f32.model, request)
    update_logprobs, gradient = update.result()
    scores = {
        "tact_jax bf16, decoding": decoded.logprobs,
        "tact_jax bf16, scoring": scoring.result()[0].logprobs,
        "tact_jax bf16, update": update_logprobs,
        "tact_jax float32": scoring_f32.result()[0].logprobs,
    }
    error = np.linalg.norm(gradient - expected_gradient) / np.linalg.norm(expected_gradient)
    print(f"Relative error of tact_jax's bf16 gradient against its float32 one: {error:.1e}", flush=True)
    return {"prompt_ids": prompt, "token_ids": decoded.tokens}, scores, float(error)


def score_with_transformers(directory: Path, call: Call) -> tuple[dict[str, list[float]], float]:
    """Returns the log-probabilities of `call` in each dtype, and the bf16 gradient's relative error."""
    import torch

    from benchmarks import transformers_baseline

    scores = {}
    gradients = {}
    for dtype in ("float32", "bfloat16"):
        model = transformers_baseline.load_model(directory, dtype)
        torch.manual_seed(0)  # Gives both dtypes the same adapter.
        (logprobs,) = transformers_baseline.compute_logprobs(transformers_baseline.add_lora(model), [call])
        logprobs.sum().backward()
        scores[f"transformers {dtype}"] = logprobs.tolist()
        trainable = (parameter for parameter in model.parameters() if parameter.requires_grad)
        gradients[dtype] = torch.cat([parameter.grad.ravel() for parameter in trainable]).float()
    error = float((gradients["bfloat16"] - gradients["float32"]).norm() / gradients["float32"].norm())
    print(f"Relative error of PEFT's bf16 gradient against its float32 one: {error:.1e}", flush=True)
    return scores, error


def check_parity(size: str, directory: Path) -> bool:
    """Whether float32 scores are within 1e-4, and bf16 errors are at most twice those of transformers."""
    config = synthetic.write_config(directory, synthetic.make_qwen35_config(size, 4096))
    synthetic.write_weights(directory, config, synthetic.make_random_tensors(config, 0))
    call, scores, gradient_error = _run_in_subprocess(score_with_tact, directory)
    baseline_scores, baseline_gradient_error = _run_in_subprocess(score_with_transformers, directory, call)
    scores |= baseline_scores
    expected = scores["transformers float32"]
    errors = {name: float(np.abs(np.subtract(actual, expected)).mean()) for name, actual in scores.items()}
    for name, error in errors.items():
        print(f"Mean error of a log-probability against transformers float32: {name}: {error:.1e}")
    scores_match = errors["tact_jax float32"] < 1e-4 and max(errors.values()) <= 2 * errors["transformers bfloat16"]
    return scores_match and gradient_error < min(2 * baseline_gradient_error, 0.8)  # A zero gradient has error 1.


def main(workload: PaperBatch) -> int:
    passed = check_parity("tiny" if workload.tiny else "300M", workload.directory / "parity")
    print(f"Parity: {'passed' if passed else 'FAILED'}", flush=True)
    return 0 if passed else 1
