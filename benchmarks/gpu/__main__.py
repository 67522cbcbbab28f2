"""Benchmarks for one GPU, on random weights with no download."""

import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path

from tact_jax.utils.hosts import GPU_MEMORY_FRACTION

COMMANDS = {
    "parity": "compare bf16 scores and gradients with transformers and PEFT",
    "steps": "time each prefill and decode step, and list its kernels",
    "batch": "time compiling and a warm paper-sized batch",
    "peer": "replay all the calls of that batch with transformers, PEFT and flash-linear-attention",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "command", choices=COMMANDS, help="; ".join(f"{name}: {summary}" for name, summary in COMMANDS.items())
    )
    parser.add_argument("--tiny", action="store_true", help="try the command on tiny models, as on a CPU")
    parser.add_argument("--teacher_int8", action="store_true", help="as an H100 needs; transformers stays in bf16")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_FRACTION))
    from benchmarks.paper_batch import PaperBatch

    with tempfile.TemporaryDirectory() as directory:
        workload = PaperBatch(Path(directory), options.teacher_int8, options.tiny)
        sys.exit(importlib.import_module(f"benchmarks.gpu.{options.command}").main(workload))
