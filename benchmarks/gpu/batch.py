"""Times compiling, from an empty cache, and then paper-sized batches."""

import time

import jax
import jax.numpy as jnp

from benchmarks import compute_bound, synthetic, workloads
from benchmarks.batch import get_stage_seconds
from benchmarks.paper_batch import PaperBatch
from tact_jax.model.sharding import MeshConfig
from tact_jax.training.planning.machines import Machine
from tact_jax.training.trainer import Trainer
from tact_jax.training.update import TrainState


def build_compiled_trainer(workload: PaperBatch) -> tuple[Trainer, TrainState]:
    """Builds a trainer with random bf16 weights, compiles its programs and prints the compile time."""
    mesh = MeshConfig().build_mesh()
    dtype = jnp.dtype(jnp.bfloat16)
    trainer = workload.build_trainer(
        lambda config, int8: synthetic.make_random_model(config, mesh, dtype, int8), Machine.detect_local()
    )
    state = trainer.make_initial_state()
    start_time = time.perf_counter()
    trainer.sync_rollout_weights(state)
    trainer.compile_programs(state)
    print(f"Compiling: {time.perf_counter() - start_time:.1f} s. Kernels: {trainer.describe_kernels()}", flush=True)
    return trainer, state


def time_batch(workload: PaperBatch, trainer: Trainer, state: TrainState, batch_index: int) -> dict[str, float]:
    """Runs one batch, prints its summary and returns its seconds by stage."""
    records = trainer.run_batch(state, batch_index, workload.list_scenarios(batch_index))[1]
    metrics = records.metrics
    flops = compute_bound.count_batch_flops(trainer.base.config, trainer.engines["teacher"].model.config, records.calls)
    min_seconds = flops / compute_bound.measure_matmul_rate(trainer.base.dtype)
    print(
        f"Batch {batch_index}: {metrics['seconds']:.1f} s, of which {metrics['compile_seconds']:.1f} s compiling. "
        f"{len(records.calls)} calls, {metrics['admitted']} of {metrics['nodes']} nodes admitted. "
        f"Its distinct prefixes take {min_seconds:.1f} s at the peak matmul rate.",
        flush=True,
    )
    return get_stage_seconds(metrics)


def main(workload: PaperBatch) -> int:
    trainer, state = build_compiled_trainer(workload)
    # Batch 1 compiles any remaining program, so batch 0, which `peer` replays, is warm but has no cached prompt.
    workloads.print_table({f"Batch {index}": time_batch(workload, trainer, state, index) for index in (1, 0)})
    print(f"Peak device memory: {(jax.devices()[0].memory_stats() or {}).get('peak_bytes_in_use', 0) / 1e9:.1f} GB")
    return 0
