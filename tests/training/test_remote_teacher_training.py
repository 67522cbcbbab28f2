"""Training with `tact serve` as the teacher."""

import contextlib
import dataclasses
import re
import shutil
from unittest import mock

import numpy as np
import pytest

from tact_jax.cli.main import main
from tact_jax.errors import RetryableError, UserError
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.model_pool import ModelPool
from tact_jax.inference.model_spec import find_model
from tact_jax.method.settings import Method
from tact_jax.model.checkpoint import Checkpoint
from tact_jax.runs.directory import RunDirectory
from tact_jax.training.config import TrainConfig
from tact_jax.training.loop import TrainerCallback, train
from tact_jax.training.schedule import Stopping
from tests.support import tiny
from tests.support.mock_vllm import serve_mock_vllm
from tests.support.runs import get_trained_run
from tests.support.serving import run_server
from tests.support.training import snapshot_run


@pytest.fixture(scope="module")
def teacher(models):
    return ModelPool(tiny.HARDWARE).acquire_local(find_model(str(models.make_action_model(1))))


def make_config(models, url, batch_count):
    endpoint = Endpoint(model="tiny", base_url=url, attempts=1)
    return models.make_train_config(teacher=endpoint, stopping=Stopping(max_batches=batch_count))


@pytest.fixture(scope="module")
def remote_run(models, teacher, tmp_path_factory):
    """Two uninterrupted batches, which loaded only the student's weights."""
    with (
        run_server(teacher) as url,
        mock.patch.object(Checkpoint, "load_model", autospec=True, side_effect=Checkpoint.load_model) as load_model,
    ):
        run = train(make_config(models, url, 2), tmp_path_factory.mktemp("remote")).folder
    assert load_model.call_count == 1
    return run


def test_run_has_the_calls_of_a_local_teacher(models, remote_run):
    local_run = RunDirectory(get_trained_run(models, 2).path)
    for batch_index in range(2):
        expected_calls = local_run.read_calls(batch_index)
        assert {"propose", "teacher"} <= {call["purpose"] for call in expected_calls}
        for actual, expected in zip(remote_run.read_calls(batch_index), expected_calls, strict=True):
            assert (actual["id"], actual["token_ids"]) == (expected["id"], expected["token_ids"])
            np.testing.assert_allclose(actual["logprobs"], expected["logprobs"], atol=1e-3)
    assert remote_run.metrics()[-1]["loss"] == pytest.approx(local_run.metrics()[-1]["loss"], abs=1e-3)


class ServerStopper(TrainerCallback):
    """Stops the server after the first model call of batch 1."""

    def __init__(self, server):
        self._server = server

    def on_batch_start(self, batch_index, expected_batch_count, dialogue_count):
        self._batch_index = batch_index

    def on_call_end(self):
        if self._batch_index == 1:
            self._server.close()


def test_outage_stores_nothing_and_the_run_resumes_at_another_url(models, teacher, remote_run, tmp_path):
    with contextlib.ExitStack() as server:
        config = make_config(models, server.enter_context(run_server(teacher)), 2)
        with pytest.raises(RetryableError):
            train(config, tmp_path, ServerStopper(server))
    assert len(snapshot_run(tmp_path)[0]) == 1
    with pytest.raises(RetryableError):
        train(config, tmp_path)

    with run_server(teacher) as url:
        run = train(make_config(models, url.replace("127.0.0.1", "localhost"), 2), tmp_path).folder
    assert run.read_manifest()["names"]["teacher"].startswith("tiny@http://localhost:")
    for actual, expected in zip(run.read_calls(1), remote_run.read_calls(1), strict=True):
        assert (actual["id"], actual["token_ids"]) == (expected["id"], expected["token_ids"])
        np.testing.assert_allclose(actual["logprobs"], expected["logprobs"], atol=1e-3)


def test_resume_refuses_other_weights_under_the_same_name(models, teacher, remote_run, tmp_path):
    run_path = shutil.copytree(remote_run.path, tmp_path / "run")
    with run_server(teacher, revision="other") as url, pytest.raises(UserError, match=r"revisions\.teacher"):
        train(make_config(models, url, 3), run_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher_int8": True}, "teacher is remote"),
        ({"method": Method(loss="top_k")}, "whole distribution"),
        ({"method": Method(loss="exact_kl")}, "whole distribution"),
        ({"student": "s@http://127.0.0.1:1/v1"}, "must be a local model"),
    ],
)
def test_unsupported_setting_is_refused_without_a_request(changes, message):
    with pytest.raises(UserError, match=message):
        dataclasses.replace(TrainConfig(student="s", teacher="t@http://127.0.0.1:1/v1"), **changes)


def test_command_refuses_what_vllm_cannot_score_and_follows_a_moved_server(models, tmp_path, capsys):
    command = ["train", f"--gin_file={models.write_gin_file()}", f"--run_dir={tmp_path}"]
    command += [f"--gin_bindings={binding}" for binding in ("Method.specialists=()", "MAX_TURNS=2")]
    with serve_mock_vllm(models.make_action_model(1)) as server:
        command.append(f"--teacher=tiny@{server.url}")
        assert main([*command, "--gin_bindings=TEMPERATURE=0.7"]) == 2
        assert "TEMPERATURE = 1" in capsys.readouterr().err
        assert not (tmp_path / "manifest.json").exists()
        assert main(command) == 0

    resume_command = ["train", f"--run_dir={tmp_path}", "--max_updates=2", "--gin_bindings=Endpoint.attempts=1"]
    assert main(resume_command) == 75
    with serve_mock_vllm(models.make_action_model(1)) as server:
        assert main([*resume_command, f"--teacher=tiny@{server.url}"]) == 0
    assert f"tiny@{server.url}" in (tmp_path / "config.gin").read_text()
    assert "Finished: 2 updates" in capsys.readouterr().out


def test_plan_has_no_local_teacher(api, capsys):
    command = ["plan", "--gin_file=paper.gin", "--machine=gpu-24gb", f"--teacher=large@{api.url}"]
    assert main(command) == 0  # With a local teacher this machine is refused.
    assert not re.search("teacher weights|teacher's cache", capsys.readouterr().out)
    assert not api.requests
