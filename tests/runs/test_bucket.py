"""Run directories and leases in a bucket: the real gcsfs client against an emulator."""

import concurrent.futures
import contextlib
import json
import pickle
import threading
import time

import pytest

from tact_jax.cli.main import main
from tact_jax.errors import RetryableError, UserError, is_transient
from tact_jax.runs import lock
from tact_jax.utils import bucket
from tact_jax.utils.storage import append_bytes, copy_tree, remove_tree, resolve_path, write_atomically
from tests.support import servers
from tests.support.bucket_emulator import emulator, no_gcsfs_backoff  # noqa: F401
from tests.support.runs import wait_until
from tests.support.training import snapshot_run

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("emulator", "no_gcsfs_backoff")
LEASE_NAME = "run/.lock"


def acquire_lease():
    return lock.acquire_lock(resolve_path(f"gs://bucket/{LEASE_NAME}"), "training")


def make_lease(owner, age_seconds):
    return json.dumps({"owner": owner, "renewed": time.time() - age_seconds}).encode()


@pytest.mark.slow
def test_every_command_works_in_a_bucket_and_a_resumed_run_equals_one_on_disk(models, api, tmp_path):
    url = "gs://bucket/my runs/é%20\\x"
    gin_option = f"--gin_file={models.write_gin_file()}"
    api.answer = lambda request: servers.make_rating(5)
    for run_dir, updates in ((url, 1), (url, 2), (tmp_path / "disk", 2)):
        assert main(["train", gin_option, f"--run_dir={run_dir}", f"--max_updates={updates}"]) == 0
    copy_tree(resolve_path(url), tmp_path / "copy")
    assert snapshot_run(tmp_path / "copy") == snapshot_run(tmp_path / "disk")
    assert not (tmp_path / "copy/.lock").exists()
    assert b"grad_norm" in next((tmp_path / "copy/tensorboard").iterdir()).read_bytes()
    commands = [["evaluate", url, gin_option], ["judge", url, f"--judge=mock@{api.url}"], ["report", url]]
    for command in (*commands, *commands, ["audit", url, gin_option], ["export", url, str(tmp_path / "agent")]):
        assert main(command) == 0
    assert len(api.requests) == 2
    assert "2/2 | 2/2" in (resolve_path(url) / "report/tables.md").read_text()


@pytest.mark.parametrize("name", ["a b", "a%2Fb", "a\\b", "a]", "é+&=;", "a:b", "{a,b}", "~", "$HOME", "a'\""])
def test_accepted_names_reach_the_bucket_unchanged(emulator, name):
    emulator.put_object("a/sibling", b"kept")
    directory = pickle.loads(pickle.dumps(resolve_path(f"gs://bucket/{name}")))
    write_atomically(directory / "batches/file", b"content")
    assert set(emulator.objects) == {"a/sibling", f"{name}/batches/file"}
    assert [path.read_bytes() for path in directory.glob("*/file")] == [b"content"]
    remove_tree(directory)
    assert set(emulator.objects) == {"a/sibling"}


@pytest.mark.parametrize(
    "url",
    [
        *(
            f"gs://bucket/{name}"
            for name in ("run*", "run#1", "run?", "run[1]", "a::b", "a//b", "a/../b", ".", "a\nb", "\udcff")
        ),
        *("gs://", "gs:/bucket/run", "gs:///run", "s3://bucket/run", "runs/a://b"),
    ],
    ids=ascii,
)
def test_urls_that_would_be_reinterpreted_are_refused(url):
    with pytest.raises(UserError, match="Cannot use"):
        resolve_path(url)


@pytest.mark.parametrize("status", [429, 502, 503])
@pytest.mark.parametrize("method", ["exists", "is_file", "is_dir", "read_bytes"])
def test_outage_is_a_transient_error_and_never_a_missing_file(emulator, method, status):
    emulator.put_object("file", b"content")
    emulator.before_request = lambda operation, name: status
    with pytest.raises(Exception) as raised:
        getattr(resolve_path("gs://bucket/file"), method)()
    assert is_transient(raised.value)


@pytest.mark.parametrize(
    ("command", "http_status", "exit_status", "message"),
    [
        *((command, 502, 75, "is transient") for command in ("report ", "audit ", "judge ", "evaluate ")),
        ("train --run_dir=", 503, 75, "is transient"),
        ("train --run_dir=", 401, 2, "credentials"),
        ("train --run_dir=", 403, 2, "Forbidden"),
    ],
)
def test_bucket_error_gives_one_message(emulator, models, capsys, caplog, command, http_status, exit_status, message):
    emulator.before_request = lambda operation, name: http_status
    gin_options = [] if command == "report " else [f"--gin_file={models.write_gin_file()}"]
    assert main([*f"{command}gs://bucket/run".split(), *gin_options]) == exit_status
    stderr = capsys.readouterr().err
    assert message in stderr
    assert "Traceback" not in stderr + caplog.text


def test_missing_bucket_is_named(models, capsys):
    assert main(["train", f"--gin_file={models.write_gin_file()}", "--run_dir=gs://missing/run"]) == 2
    assert "the bucket does not exist" in capsys.readouterr().err


def test_append_is_applied_once_despite_an_outage_and_lost_responses(emulator, monkeypatch):
    monkeypatch.setattr(bucket, "RETRY_SECONDS", 3.0)
    emulator.put_object("log", b"1\n")
    statuses = iter([503] * 8)
    emulator.after_request = lambda operation, name: next(statuses, None) if operation == "upload" else None
    emulator.outage.start(0.3)
    append_bytes(resolve_path("gs://bucket/log"), b"2\n")
    assert emulator.objects["log"][1] == b"1\n2\n"
    assert emulator.outage.failed_request_count > 6


@pytest.mark.parametrize("has_expired_lease", [False, True])
def test_exactly_one_of_several_concurrent_contenders_acquires_the_lease(emulator, has_expired_lease):
    contender_count = 3
    if has_expired_lease:
        emulator.put_object(LEASE_NAME, make_lease("dead machine", age_seconds=121))
    # All contenders read the lease and decide to take it. Then each writes after the previous one has finished.
    attempts = []
    barrier = threading.Barrier(contender_count, timeout=30)

    def block_upload(operation, name):
        if operation == "upload":
            arrival_index = barrier.wait()
            wait_until(lambda: sum(attempt.done() for attempt in attempts) >= arrival_index)

    emulator.before_request = block_upload
    with contextlib.ExitStack() as leases, concurrent.futures.ThreadPoolExecutor(contender_count) as executor:
        attempts += [executor.submit(leases.enter_context, acquire_lease()) for _ in range(contender_count)]
        errors = [attempt.exception() for attempt in attempts if attempt.exception()]
        assert [type(error) for error in errors] == [RetryableError] * (contender_count - 1)
        (check_ownership,) = (attempt.result() for attempt in attempts if not attempt.exception())
        check_ownership()
    assert not emulator.objects


def test_lease_renewed_between_two_requests_of_a_contender_is_not_taken_over(emulator):
    emulator.put_object(LEASE_NAME, make_lease("slow", age_seconds=121))

    def renew_before_download(operation, name):
        if operation == "download":
            emulator.put_object(LEASE_NAME, make_lease("slow, with a longer record", age_seconds=0))

    emulator.before_request = renew_before_download
    with pytest.raises(RetryableError, match="slow, with a longer record is training"), acquire_lease():
        pass


def test_late_renewal_does_not_overwrite_the_new_owner(emulator, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0.3)
    new_lease = make_lease("new owner", age_seconds=-3600)
    taken_over = threading.Event()

    def take_over_before_upload(operation, name):
        if operation == "upload":
            emulator.put_object(LEASE_NAME, new_lease)
            taken_over.set()

    with acquire_lease() as check_ownership:
        emulator.before_request = take_over_before_upload
        assert taken_over.wait(30)
        with pytest.raises(RetryableError, match="new owner is training"):
            check_ownership()
    assert emulator.objects[LEASE_NAME][1] == new_lease


def test_write_whose_response_is_lost_still_acquires_the_lease(emulator):
    statuses = iter([503])
    emulator.after_request = lambda operation, name: next(statuses, None) if operation == "upload" else None
    with acquire_lease() as check_ownership:
        check_ownership()
    assert next(statuses, None) is None
    assert not emulator.objects


@pytest.mark.parametrize("status", [429, 503])
def test_renewal_continues_after_an_outage(emulator, monkeypatch, status):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0.3)
    emulator.outage_status = status
    with acquire_lease() as check_ownership:
        emulator.outage.start(60)
        wait_until(lambda: emulator.outage.failed_request_count > 24)  # Two renewals with all of gcsfs's attempts.
        generation = emulator.objects[LEASE_NAME][0]
        emulator.outage.start(0)
        wait_until(lambda: emulator.objects[LEASE_NAME][0] > generation)
        check_ownership()


def test_failed_release_is_no_error_and_the_lease_expires(emulator, monkeypatch):
    with acquire_lease():
        emulator.outage.start(60)
    emulator.outage.start(0)
    with pytest.raises(RetryableError, match="expires in"), acquire_lease():
        pass
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0.01)
    time.sleep(0.01)
    with acquire_lease():
        pass
