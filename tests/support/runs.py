"""Training runs that several test modules read. Copy one before changing it."""

import contextlib
import dataclasses
import functools
import io
import shutil
import time
from pathlib import Path

import numpy as np

from tact_jax.cli.main import main
from tact_jax.model import lora
from tact_jax.runs.schema import BatchRecords
from tact_jax.runs.writer import RunWriter
from tact_jax.training.inputs import Inputs
from tests.support import oracle, tiny

CALL = (tiny.make_token_ids(20, 0), tiny.make_token_ids(10, 1))  # A prompt, and the tokens to score after it.


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    path: Path
    stderr: str  # Of the command that made the last update.


@functools.cache
def get_trained_run(models, update_count):
    """Returns a run of `models.write_gin_file()`. Each update is made once in a process."""
    path = models.root / f"run_of_{update_count}_updates"
    if update_count > 1:
        shutil.copytree(get_trained_run(models, update_count - 1).path, path)
    arguments = [f"--gin_file={models.write_gin_file()}", f"--run_dir={path}", f"--max_updates={update_count}"]
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        status = main(["train", *arguments])
    assert status == 0, stderr.getvalue()
    return TrainedRun(path, stderr.getvalue())


def write_run(models, family, path, student=None):
    """Commits two random adapters, and returns the reference log-probabilities of CALL under each.

    The adapters are far from zero, so a loader that skips a key changes the scores.
    """
    student = student or models.make_random_model(family)
    config = models.make_train_config(student=str(student), teacher=str(student))
    inputs = Inputs.from_config(config)
    expected = []
    with RunWriter(path) as writer:
        writer.open_run(inputs.compute_identity(), inputs.describe_run(), None, {})
        for step in (1, 2):
            adapter = lora.init_adapter(inputs.student.config, config.lora, config.mesh.build_mesh(), step)
            for factors in adapter.values():
                factors["b"] += np.random.default_rng(step).normal(0, 0.1, factors["b"].shape).astype(np.float32)
            metrics = {"batch": step - 1, "updates": step, "loss": 1.0}
            writer.commit_batch(BatchRecords(metrics, calls=[], dialogues=[], nodes=[]), {"adapter": adapter})
            expected.append(oracle.compute_logprobs(student, *CALL, adapter=adapter))
    assert np.abs(expected[-1] - oracle.compute_logprobs(student, *CALL)).max() > 0.1
    return expected


def wait_until(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
