"""Downloads from a mirror on loopback."""

import dataclasses
import hashlib
import re
import socket

import pytest

from tact_jax.cli.main import main
from tact_jax.data.datasets import downloads
from tact_jax.data.datasets.downloads import FILES
from tact_jax.errors import RetryableError, UserError
from tests.support import samples
from tests.support.bucket_emulator import serve_http


@pytest.fixture
def responses(tmp_path, monkeypatch):
    """Maps a key of FILES to the mirror's response."""
    responses = {}
    keys = {f"/{download.address}": key for key, download in FILES.items()}
    with serve_http(lambda method, url, *_: responses.get(keys[url], (404, b""))) as url:
        monkeypatch.setenv("TACT_DATA_MIRROR", url)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        yield responses


def test_every_address_names_a_commit():
    assert all(re.search(r"/[0-9a-f]{40}/", download.address) for download in FILES.values())


@pytest.mark.parametrize(
    ("response", "error_type", "message"),
    [
        ((404, b""), UserError, "404"),
        ((403, b""), UserError, "403"),
        ((200, b"{}"), UserError, "hash differs"),
        ((429, b""), RetryableError, "429"),
        ((503, b""), RetryableError, "503"),
        ((200, b"{}", {"Content-Length": 9}), RetryableError, "7 more expected"),
    ],
)
def test_failed_download_is_classified_and_leaves_no_file(responses, tmp_path, response, error_type, message):
    responses["agentsense"] = response
    with pytest.raises(UserError, match=message) as raised:
        FILES["agentsense"].fetch_file()
    assert type(raised.value) is error_type
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_timeout_and_a_rejected_connection_are_transient(responses, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.05)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        monkeypatch.setenv("TACT_DATA_MIRROR", f"http://127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(RetryableError, match="refused"):
            FILES["agentsense"].fetch_file()
        server.listen()
        with pytest.raises(RetryableError, match="timed out"):
            FILES["agentsense"].fetch_file()


def test_command_exits_with_75_during_an_outage_and_succeeds_after_it(responses):
    responses["sdpo_sft"] = (503, b"")
    assert main(["data", "download", "sdpo_sft"]) == 75
    responses["sdpo_sft"] = (200, samples.make_sdpo_file(2, False))
    assert main(["data", "download", "sdpo_sft"]) == 0


def test_manually_saved_file_is_used_and_not_overwritten(responses):
    download = dataclasses.replace(FILES["pi_episodes"], sha256=hashlib.sha256(b"published").hexdigest())
    download.path.parent.mkdir(parents=True)
    download.path.write_bytes(b"by hand")
    responses["pi_episodes"] = (200, b"published")
    assert FILES["pi_episodes"].fetch_file().read_bytes() == b"by hand"
    with pytest.raises(UserError, match="not the published file"):
        download.fetch_file()
    assert download.path.read_bytes() == b"by hand"
