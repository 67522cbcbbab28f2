"""Training with `tact serve` as the teacher, against the same run with a local teacher."""

import contextlib
import threading
import urllib.parse

import numpy as np
import pytest

from tact_jax.dialogue.environment import Rules
from tact_jax.errors import RetryableError, UserError
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.model_pool import ModelPool
from tact_jax.inference.model_spec import find_model
from tact_jax.inference.remote_teacher import RemoteTeacher
from tact_jax.language_model import Prompt, RequestOrigin, Sampling
from tact_jax.runs.directory import RunDirectory
from tact_jax.training.loop import TrainerCallback, train
from tact_jax.training.schedule import Stopping
from tact_jax.utils import event_loop
from tests.support import tiny
from tests.support.serving import run_server

# Scoring at a temperature other than 1 needs the `tact` extension.
SETTINGS = {
    "sampling": Sampling(temperature=0.7, max_tokens=64),
    "stopping": Stopping(max_batches=2),
}


class RestartableServer(contextlib.ExitStack):
    """`tact serve` on a fixed loopback port. `close` stops it."""

    def __init__(self, local_model):
        super().__init__()
        self._local_model = local_model
        self.url = self.enter_context(run_server(local_model))

    def start_again(self, **settings):
        self.enter_context(run_server(self._local_model, urllib.parse.urlsplit(self.url).port, **settings))


class OnFirstCall(TrainerCallback):
    """Calls `action` after the first model call of the batch `batch_index`."""

    def __init__(self, batch_index, action):
        self._batch_index = batch_index
        self._action = action
        self._is_due = False

    def on_batch_start(self, batch_index, *_):
        self._is_due = batch_index == self._batch_index

    def on_call_end(self):
        if self._is_due:
            self._is_due = False
            self._action()


@pytest.fixture(scope="module")
def local_run(models, tmp_path_factory):
    path = tmp_path_factory.mktemp("local") / "run"
    train(models.make_train_config(**SETTINGS), path)
    return RunDirectory(path)


def load_teacher(models):
    return ModelPool(tiny.HARDWARE).acquire_local(find_model(str(models.make_action_model(1))))


@pytest.fixture
def server(models):
    with RestartableServer(load_teacher(models)) as server:
        yield server


def make_remote_config(models, server, **endpoint_settings):
    teacher = Endpoint(model="tiny", base_url=server.url, **endpoint_settings)
    return models.make_train_config(teacher=teacher, **SETTINGS)


def assert_calls_match(run, expected_run):
    for batch_index in range(2):
        calls = run.read_calls(batch_index)
        expected_calls = expected_run.read_calls(batch_index)
        assert {"propose", "teacher"} <= {call["purpose"] for call in calls}
        for call, expected in zip(calls, expected_calls, strict=True):
            for key in ("id", "prompt_ids", "token_ids"):
                assert call[key] == expected[key]
            for key in ("logprobs", "policy_logprobs"):
                np.testing.assert_allclose(
                    call.get(key, call["logprobs"]), expected.get(key, expected["logprobs"]), atol=1e-3, rtol=0
                )


def test_constrained_calls_match_local_teacher(models):
    local = load_teacher(models)
    prompt = Prompt([{"role": "user", "content": "Is the price fair?"}])
    output_format = Rules().output_format()

    async def sample_and_score(model):
        sampling = Sampling(temperature=0.7, max_tokens=40)
        sampled = await model.sample(prompt, sampling, 3, output_format, RequestOrigin("propose"))
        return sampled, await model.score(prompt, sampled.token_ids, output_format, RequestOrigin("teacher"))

    expected_completions = event_loop.run(sample_and_score(local), [local.engine])
    with run_server(local) as url:
        endpoint = Endpoint(model="tiny", base_url=url)
        with RemoteTeacher.connect(endpoint, local.tokenizer, max_context=8192, constrain_json=True) as teacher:
            completions = event_loop.run(sample_and_score(teacher), [teacher])
    for actual, expected in zip(completions, expected_completions, strict=True):
        assert actual.token_ids == expected.token_ids
        assert actual.policy_logprobs != actual.logprobs
        np.testing.assert_allclose(actual.logprobs, expected.logprobs, atol=1e-3, rtol=0)
        np.testing.assert_allclose(actual.policy_logprobs, expected.policy_logprobs, atol=1e-3, rtol=0)


def test_run_survives_server_restart_with_local_teacher_scores(models, server, local_run, tmp_path):
    delayed_start = threading.Timer(0.5, server.start_again)

    def restart_server():
        server.close()
        delayed_start.start()

    config = make_remote_config(models, server, first_wait=0.05, attempts=12)
    train(config, tmp_path / "run", OnFirstCall(0, restart_server))
    delayed_start.join()
    assert_calls_match(RunDirectory(tmp_path / "run"), local_run)


@pytest.mark.slow
def test_outage_discards_batch_and_run_resumes_with_same_weights_only(models, server, local_run, tmp_path):
    config = make_remote_config(models, server, first_wait=0.0, attempts=2)
    with pytest.raises(RetryableError, match="tiny at 127"):
        train(config, tmp_path / "run", OnFirstCall(1, server.close))
    assert len(RunDirectory(tmp_path / "run").metrics()) == 1

    server.start_again(revision="other-weights")
    with pytest.raises(UserError, match="other-weights"):
        train(config, tmp_path / "run")
    server.close()

    server.start_again()
    train(config, tmp_path / "run")
    assert_calls_match(RunDirectory(tmp_path / "run"), local_run)
