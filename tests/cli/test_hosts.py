"""Pods of two processes, connected on loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from tact_jax.cli.main import main
from tact_jax.evaluation.store import Evaluation
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.directory import RunDirectory
from tests.support import oracle, servers
from tests.support.bucket_emulator import emulator  # noqa: F401
from tests.support.runs import wait_until

PROGRAM = "import sys; from tact_jax.cli.main import main; sys.exit(main(sys.argv[1:]))"
TIMEOUT_SECONDS = 400


@contextlib.contextmanager
def start_pod(*arguments, program=PROGRAM, devices_per_host=2):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": str(devices_per_host),
        "TACT_COORDINATOR": coordinator,
        "TACT_PROCESSES": "2",
    }
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", program, *arguments],
            env=environment | {"TACT_PROCESS_INDEX": index},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index in "01"
    ]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.communicate()


def wait_for_exit(host, timeout=TIMEOUT_SECONDS):
    output, _ = host.communicate(timeout=timeout)
    return host.returncode, output


def wait_for_file(path, hosts):
    wait_until(lambda: path.exists() or any(host.poll() is not None for host in hosts), TIMEOUT_SECONDS)
    for host in hosts:
        assert host.poll() is None, host.communicate()[0]


def make_gin_options(models, data, tensor, *extra_bindings, use_tact=False):
    """Configures vanilla OPD on Llama or, with `use_tact`, TACT on Qwen3.5, which compiles much longer."""
    bindings = [
        f"MeshConfig.data={data}",
        f"MeshConfig.tensor={tensor}",
        "EngineConfig.max_rows=4",
        "UpdateConfig.eps=1e-3",  # With the default, Adam's first steps magnify rounding errors.
    ]
    if not use_tact:
        bindings += [
            f"TrainConfig.student={str(models.make_action_model(0, 'llama'))!r}",
            f"TrainConfig.teacher={str(models.make_action_model(1, 'llama'))!r}",
            "Method.specialists=()",
            "MAX_TURNS=2",
        ]
    options = [f"--gin_bindings={binding}" for binding in (*bindings, *extra_bindings)]
    return [f"--gin_file={models.write_gin_file()}", *options]


def make_development_bindings(api):
    api.answer = lambda request: servers.make_rating(5)
    return [
        "Development.panel='builtin_heldout'",
        "Development.max_cases=2",
        "Development.every=3",
        "Development.judge=@Endpoint()",
        f"Endpoint.base_url={api.url!r}",
        "Endpoint.model='mock'",
    ]


def read_dialogues(directory):
    """Omits the hashes, which cover the adapter's bytes and so differ with the mesh's rounding."""
    return {
        case: {key: value for key, value in record.items() if key not in ("identity_hash", "digest")}
        for case, record in Evaluation(directory).read_dialogues().items()
    }


def assert_runs_match(actual_path, expected_path):
    actual = RunDirectory(actual_path)
    expected = RunDirectory(expected_path)
    assert [line["admitted"] for line in actual.metrics()] == [line["admitted"] for line in expected.metrics()]
    for batch_index in range(len(expected.metrics())):
        for call, expected_call in zip(actual.read_calls(batch_index), expected.read_calls(batch_index), strict=True):
            assert call["token_ids"] == expected_call["token_ids"]
            np.testing.assert_allclose(call["logprobs"], expected_call["logprobs"], atol=1e-3)
    jax.tree.map(
        lambda array, expected_array: np.testing.assert_allclose(array, expected_array, atol=1e-5),
        AgentCheckpoint.from_name(str(actual_path), "last").adapter,
        AgentCheckpoint.from_name(str(expected_path), "last").adapter,
    )


@pytest.mark.slow
def test_two_hosts_train_and_validate_with_the_leader_as_the_only_writer(models, api, tmp_path):
    """Uses the collectives of the run writer, the evaluation store and the request executor."""
    options = make_gin_options(models, 2, 1, *make_development_bindings(api), "DIALOGUES_PER_BATCH=2")
    with start_pod("train", *options, f"--run_dir={tmp_path}", "--max_updates=1", devices_per_host=1) as hosts:
        (leader_status, leader_output), (follower_status, follower_output) = map(wait_for_exit, hosts)

    assert (leader_status, follower_status) == (0, 0), leader_output + follower_output
    assert "Finished" in leader_output
    assert "Finished" not in follower_output
    assert len(api.requests) == 2  # One for each case, so the follower sent none.
    run = RunDirectory(tmp_path)
    assert run.read_choice()["goal"] == 5
    calls = run.read_calls(0)
    assert {call["purpose"] for call in calls} == {"act", "teacher", "student"}
    for call in calls:
        model = run.read_manifest()["names"][call["model"]]
        expected = oracle.compute_logprobs(models.root / model, call["prompt_ids"], call["token_ids"])
        np.testing.assert_allclose(call["logprobs"], expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("use_tact", [False, True])
def test_two_hosts_match_one_host_after_a_lost_host(models, api, tmp_path, use_tact):
    development_bindings = make_development_bindings(api)

    def make_command(name, data, tensor):
        options = make_gin_options(models, data, tensor, *development_bindings, use_tact=use_tact)
        return ["train", *options, f"--run_dir={tmp_path / name}", "--max_updates=3"]

    with start_pod(*make_command("pod", 2, 2)) as hosts:
        wait_for_file(tmp_path / "pod/batches/00000/metrics.json", hosts)
        hosts[1].kill()
        status, output = wait_for_exit(hosts[0], timeout=120)
    assert status == 75, output
    assert "Another host was lost" in output
    shutil.copytree(tmp_path / "pod", tmp_path / "moved")

    with start_pod(*make_command("pod", 2, 2)) as hosts:
        (leader_status, leader_output), (follower_status, follower_output) = map(wait_for_exit, hosts)
    assert (leader_status, follower_status) == (0, 0), leader_output + follower_output
    assert "Finished: 3 updates" in leader_output

    assert main(make_command("single_host", 1, 1)) == 0
    assert main(make_command("moved", 1, 1)) == 0  # Resumes on another number of devices.
    assert_runs_match(tmp_path / "pod", tmp_path / "single_host")
    assert_runs_match(tmp_path / "moved", tmp_path / "single_host")
    dialogues = read_dialogues(tmp_path / "pod/development/00003")
    assert dialogues == read_dialogues(tmp_path / "single_host/development/00003")
    assert len(dialogues) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host_index", "signal_number"),
    [(0, signal.SIGKILL), (0, signal.SIGTERM), (1, signal.SIGTERM), (1, signal.SIGSTOP)],
)
def test_signal_to_one_host_ends_the_other(models, tmp_path, host_index, signal_number):
    """The tensor axis spans both hosts."""
    with start_pod("train", *make_gin_options(models, 1, 4), f"--run_dir={tmp_path}", "--max_updates=20") as hosts:
        wait_for_file(tmp_path / "batches/00000/metrics.json", hosts)
        hosts[host_index].send_signal(signal_number)
        status, output = wait_for_exit(hosts[1 - host_index], timeout=120)
        if signal_number == signal.SIGTERM:
            assert status == 75
            assert wait_for_exit(hosts[host_index])[0] == 75
            assert "Stopped by SIGTERM" in output
        else:
            assert status != 0
            assert "Another host was lost" in output or "another task died" in output
    max_updates = len(RunDirectory(tmp_path).metrics()) + 1
    assert (
        main(["train", *make_gin_options(models, 1, 1), f"--run_dir={tmp_path}", f"--max_updates={max_updates}"]) == 0
    )


@pytest.mark.slow
def test_two_hosts_match_one_host_against_an_endpoint(models, api, tmp_path):
    api.answer = lambda request: servers.make_speech(str(len(str(request))))
    command = ["evaluate", f"--partner=mock@{api.url}", "--max_cases=4"]
    with start_pod(*command, *make_gin_options(models, 2, 2), f"--out={tmp_path / 'pod'}") as hosts:
        assert [status for status, _ in map(wait_for_exit, hosts)] == [0, 0]
    assert len(api.requests) == 4
    assert main([*command, *make_gin_options(models, 1, 1), f"--out={tmp_path / 'single_host'}"]) == 0
    assert Evaluation(tmp_path / "pod").read_dialogues() == Evaluation(tmp_path / "single_host").read_dialogues()


def make_program(setup, body):
    """Returns a program whose `tact audit` runs `body` on each host."""
    return f"""
import sys, jax
from tact_jax import distributed, errors
from tact_jax.cli import audit, compilation_cache, main
from tact_jax.utils import hosts
{setup}
def run(options):
    {body}
    return 0
audit.run = run
sys.exit(main.main())
"""


@pytest.mark.slow
def test_leader_is_worker_0_even_if_jax_numbers_it_1():
    setup = """
initialize = jax.distributed.initialize
def initialize_in_reverse_order(*args, **kwargs):
    initialize(*args, **kwargs)
    distributed.global_state.process_id = 1 - jax.process_index()
jax.distributed.initialize = initialize_in_reverse_order"""
    body = "print('Result from process', hosts.broadcast_from_leader(jax.process_index()))"
    with start_pod("audit", "run", program=make_program(setup, body)) as hosts:
        (first_status, first_output), (second_status, second_output) = map(wait_for_exit, hosts)
    assert (first_status, second_status) == (0, 0), first_output + second_output
    assert "Result" not in first_output
    assert "Result from process 1" in second_output


@pytest.mark.slow
def test_every_host_reads_the_compilation_cache_in_a_bucket(emulator, monkeypatch):  # noqa: F811
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "gs://bucket/.tact-compilation-cache")
    setup = """
compilation_cache.enable_compilation_cache()
jax.monitoring.register_event_listener(lambda event, **_: print(event, file=sys.stderr))"""
    for is_cached in (False, True):
        with start_pod("audit", "run", program=make_program(setup, "pass")) as hosts:
            results = [wait_for_exit(host) for host in hosts]
        assert [status for status, _ in results] == [0, 0], results
        assert ("cache_misses" in results[0][1]) != is_cached
    assert all("cache_hits" in output for _, output in results), results
    assert all(name.startswith(".tact-compilation-cache/") for name in emulator.objects)


@pytest.mark.slow
@pytest.mark.parametrize(("error_type", "expected_status"), [("RetryableError", 75), ("UserError", 2)])
def test_error_on_one_host_keeps_its_exit_status(error_type, expected_status):
    body = f"if not hosts.is_leader(): raise errors.{error_type}('Cannot download')"
    with start_pod("audit", "run", program=make_program("main._SHUTDOWN_TIMEOUT_SECONDS = 1", body)) as hosts:
        (leader_status, leader_output), (follower_status, follower_output) = map(wait_for_exit, hosts)
    assert follower_status == expected_status
    assert "error: Cannot download" in follower_output
    assert leader_status == 75 or "JAX distributed service detected fatal errors" in leader_output
