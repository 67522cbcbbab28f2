"""Measures the error of int8 weights on the teacher's scoring calls of a finished run."""

import argparse

import numpy as np

from benchmarks.calls import select_calls
from tact_jax.engine.engine import Engine
from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.engine.request import Request
from tact_jax.model.sharding import MeshConfig
from tact_jax.model.weights import get_default_dtype
from tact_jax.runs.directory import RunDirectory


def main(run: RunDirectory, max_call_count: int) -> None:
    calls = {call["id"]: call for metrics in run.metrics() for call in run.read_calls(metrics["batch"])}
    teacher_calls = select_calls(list(calls.values()), "teacher")[:max_call_count]
    teacher = PretrainedModel.from_name(run.read_manifest()["names"]["teacher"])
    mesh = MeshConfig().build_mesh()
    engine = Engine(teacher.checkpoint.load_model(teacher.config, mesh, get_default_dtype(mesh), int8=True))
    outputs = engine.run([Request(prompt=call["prompt_ids"], targets=call["token_ids"]) for call in teacher_calls])
    expected = np.concatenate([call["logprobs"] for call in teacher_calls])
    errors = np.abs(np.concatenate([output.logprobs for output in outputs]) - expected)
    student_calls = [calls[f"{call['dialogue']}/{call['turn']}/act"] for call in teacher_calls]
    student_logprobs = np.concatenate([call["logprobs"] for call in student_calls])
    print(f"Absolute error over {len(errors)} tokens: mean {errors.mean():.3f}, maximum {errors.max():.3f}.")
    print(f"The teacher and the student differ by {np.abs(expected - student_logprobs).mean():.3f} on average.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", help="a run whose teacher was not int8")
    parser.add_argument("--calls", type=int, default=200)
    options = parser.parse_args()
    main(RunDirectory(options.run_dir), options.calls)
