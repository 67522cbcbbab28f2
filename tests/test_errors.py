"""`is_transient`, on the errors that the real clients raise."""

import os
import pickle
import socket
import ssl
import subprocess
import sys

import huggingface_hub
import pytest
import requests

from tact_jax.errors import RetryableError, UserError, is_transient
from tact_jax.utils import hosts
from tact_jax.utils.leader import run_on_leader_and_broadcast
from tests.support.bucket_emulator import serve_http
from tests.support.hub_emulator import redirect_hub_client

STATUSES = [(401, False), (403, False), (404, False), (429, True), (500, True), (503, True)]


def capture_hub_error(monkeypatch, url, cache_directory):
    redirect_hub_client(monkeypatch, url, cache_directory)
    with pytest.raises(Exception) as raised:
        huggingface_hub.snapshot_download("tiny/student")
    return raised.value


@pytest.mark.parametrize(("status", "expected"), STATUSES)
def test_hub_statuses(tmp_path, monkeypatch, status, expected):
    with serve_http(lambda *_: (status, b"")) as url:
        assert is_transient(capture_hub_error(monkeypatch, url, tmp_path)) == expected


def test_unreachable_hub_is_transient_but_offline_mode_is_not(tmp_path, monkeypatch):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        assert is_transient(capture_hub_error(monkeypatch, url, tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert not is_transient(capture_hub_error(monkeypatch, url, tmp_path))


def capture_uv_error(index_url, directory):
    command = [sys.executable, "-m", "uv", "pip", "install", "--no-config", "--no-cache", f"--target={directory}"]
    command += [f"--python={sys.executable}", f"--default-index={index_url}", "example"]
    environment = {"PATH": os.environ["PATH"], "UV_HTTP_RETRIES": "0", "UV_HTTP_TIMEOUT": "1"}
    with pytest.raises(subprocess.CalledProcessError) as raised:
        subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
    return raised.value


@pytest.mark.sotopia
@pytest.mark.parametrize(("status", "expected"), STATUSES)
def test_uv_statuses(tmp_path, status, expected):
    with serve_http(lambda *_: (status, b"")) as url:
        error = capture_uv_error(url, tmp_path)
    assert is_transient(error) == expected, error.stderr


@pytest.mark.sotopia
def test_refused_connection_and_a_timeout_of_uv_are_transient(tmp_path):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        assert is_transient(capture_uv_error(url, tmp_path))
        server.listen()
        assert is_transient(capture_uv_error(url, tmp_path))


def attach_cause(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (attach_cause(UserError("Cannot read"), TimeoutError()), True),
        (attach_cause(UserError("Cannot read"), RetryableError("busy")), True),
        (attach_cause(requests.exceptions.SSLError(), ssl.SSLCertVerificationError()), False),
        (UserError("Line 3 of cases.csv: 'operation timed out'"), False),
        (FileNotFoundError("manifest.json"), False),
        (BrokenPipeError(), False),
    ],
    ids=repr,
)
def test_causes(error, expected):
    assert is_transient(error) == expected


def test_follower_receives_the_leaders_transient_error_as_transient(monkeypatch):
    class RecordingProcessGroup:
        index = 0

        def broadcast_bytes(self, message):
            self.message = message

    @run_on_leader_and_broadcast
    def read_manifest():
        raise UserError("Cannot read manifest.json") from TimeoutError()

    monkeypatch.setattr(hosts, "process_group", RecordingProcessGroup())
    with pytest.raises(RetryableError):
        read_manifest()
    assert is_transient(pickle.loads(hosts.process_group.message)[1])
