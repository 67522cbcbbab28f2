"""A new loss is one file: this one."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import gin
from tact_jax.cli.main import main
from tact_jax.errors import UserError
from tact_jax.method.settings import Method
from tact_jax.runs.directory import RunDirectory
from tact_jax.training.config import TrainConfig
from tact_jax.training.losses import ExactKLLoss, Loss


@gin.configurable
@dataclasses.dataclass(frozen=True)
class SquaredErrorLoss(Loss):
    scale: float = 0.5

    def compute_token_losses(self, predictions):
        return self.scale * jnp.square(predictions.logprobs - predictions.teacher_logprobs)


def test_loss_is_trained_recorded_and_checked_on_resume(models, tmp_path, capsys):
    command = ["train", f"--gin_file={models.write_gin_file()}", f"--run_dir={tmp_path}"]
    command += ["--gin_bindings=Method.loss = @SquaredErrorLoss()"]
    assert main([*command, "--gin_bindings=SquaredErrorLoss.scale = 3.0"]) == 0

    run = RunDirectory(tmp_path)
    logprobs = {"student": [], "teacher": []}
    for call in run.read_calls(0):
        if call["purpose"] in logprobs:
            logprobs[call["purpose"]] += call.get("policy_logprobs", call["logprobs"])
    expected = 3.0 * np.square(np.subtract(logprobs["student"], logprobs["teacher"])).mean()
    assert run.metrics()[0]["loss"] == pytest.approx(expected, rel=1e-3)
    assert TrainConfig.from_manifest(run.read_manifest()).loss.scale == 3.0
    assert main(["audit", str(tmp_path), "--sample=0"]) == 0
    assert main(command) == 2
    assert "method.loss.scale: was 3.0, is now 0.5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (
            {"loss": "exact"},
            "Method.loss must be one of 'sampled', 'top_k', 'exact_kl', 'forward_kl' or an instance of Loss",
        ),
        ({"loss": SquaredErrorLoss}, "instance of Loss"),
        ({"loss": ExactKLLoss(), "source": "teacher"}, "needs the teacher's scores"),
    ],
)
def test_invalid_loss_is_refused(method, message):
    with pytest.raises(UserError, match=message):
        TrainConfig(student="s", teacher="t", method=Method(**method))
