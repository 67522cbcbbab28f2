"""A real training run survives an outage of each external service, with the results of an uninterrupted run."""

import concurrent.futures
import os
import shlex
import sys
import threading
import time
import types

import pytest

from tact_jax.cli.main import main
from tact_jax.runs import lock
from tact_jax.utils import bucket
from tact_jax.utils.storage import copy_tree, resolve_path
from tests.support import samples
from tests.support.bucket_emulator import Outage, emulator, no_gcsfs_backoff, serve_http  # noqa: F401
from tests.support.fake_cloud import REPOSITORY_ROOT, FakeCloud
from tests.support.hub_emulator import HubEmulator, redirect_hub_client
from tests.support.training import snapshot_run

# ruff: noqa: F811
RUN_URL = "gs://bucket/run"
OUTAGE_SECONDS = 60


def download_run(directory):
    copy_tree(resolve_path(RUN_URL), directory)
    return snapshot_run(directory)


def start_outage_at_upload(emulator, name_prefix, duration_seconds):
    def start_once(operation, name):
        if operation == "upload" and name.startswith(name_prefix) and not emulator.outage.end_time:
            emulator.outage.start(duration_seconds)
            return emulator.outage_status

    emulator.before_request = start_once


@pytest.mark.usefixtures("no_gcsfs_backoff")
@pytest.mark.slow
def test_restarts_after_status_75_finish_the_run(models, emulator, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bucket, "RETRY_SECONDS", 0.1)
    hub = HubEmulator({"tiny/restarted": models.make_action_model(0)})
    options = [f"--gin_file={models.write_gin_file()}", "--max_updates=2"]
    command = ["train", *options, "--student=tiny/restarted", f"--run_dir={RUN_URL}"]
    with serve_http(hub.respond) as url:
        redirect_hub_client(monkeypatch, url, tmp_path / "hub")
        hub.outage.start(3600)
        assert main(command) == 75
        hub.outage.start(0)

        start_outage_at_upload(emulator, "run/batches/00001", 3600)
        assert main(command) == 75
        emulator.outage.start(0)
        assert main(command) == 75
        assert "its lease expires" in capsys.readouterr().err

        emulator.put_object("run/.lock", b'{"owner": "expired", "renewed": %d}' % (time.time() - lock.EXPIRY_SECONDS))
        monkeypatch.setattr(bucket, "RETRY_SECONDS", 5.0)
        emulator.outage = Outage()
        start_outage_at_upload(emulator, "run/checkpoints/00002", 0.3)
        assert main(command) == 0
        assert emulator.outage.failed_request_count > 6
    assert "Resuming after 1 batches" in capsys.readouterr().err
    assert main(["train", *options, f"--run_dir={tmp_path / 'expected'}"]) == 0
    assert download_run(tmp_path / "actual") == snapshot_run(tmp_path / "expected")


@pytest.fixture
def services(models, emulator, tmp_path, monkeypatch):
    """The hub, the download host and the bucket, a run that needs all three, and its uninterrupted result."""
    hub = HubEmulator({"tiny/student": models.make_action_model(0)})
    download_outage = Outage()
    demonstrations = samples.make_sdpo_file(9, False)
    with (
        serve_http(hub.respond) as hub_url,
        serve_http(lambda *_: (503, b"") if download_outage.should_fail() else (200, demonstrations)) as mirror_url,
    ):
        options = [f"--gin_file={models.write_gin_file()}", "--gin_file=methods/sft.gin", "--max_updates=3"]
        monkeypatch.setenv("TACT_DATA_MIRROR", mirror_url)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        assert main(["train", *options, f"--run_dir={tmp_path / 'expected'}"]) == 0
        yield types.SimpleNamespace(
            outages={"hub": hub.outage, "download host": download_outage},
            environment=emulator.environment | {"HF_ENDPOINT": hub_url, "TACT_DATA_MIRROR": mirror_url},
            arguments=["--delete", "--", "train", *options, "--student=tiny/student", f"--run_dir={RUN_URL}"],
            expected_contents=snapshot_run(tmp_path / "expected"),
        )


@pytest.fixture
def make_cloud(services, tmp_path):
    """Returns a function that makes a fake cloud of one worker, which runs the real tact."""
    names = ("JAX_COMPILATION_CACHE_DIR", "JAX_PLATFORMS", "JAX_NUM_CPU_DEVICES", "TPU_SKIP_MDS_QUERY", "XLA_FLAGS")
    environment = (
        services.environment | {name: os.environ[name] for name in names} | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    )
    environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
    assignments = shlex.join(f"{name}={value}" for name, value in environment.items())
    program = shlex.join([sys.executable, "-c", "import sys; from tact_jax.cli.main import main; sys.exit(main())"])
    clouds = []

    def make_cloud(hook=""):
        clouds.append(cloud := FakeCloud(tmp_path / f"launcher{len(clouds)}"))
        cloud.env |= {"TPU_POLL_SECONDS": "2", "TPU_RESTART_SECONDS": "5", "TPU_CACHE_GB": "1"}
        # With TACT_DISTRIBUTED, JAX would query the metadata server.
        cloud.write_files(
            hook=f"rm -rf worker1\n{hook}", tact_hook=f'exec env -u TACT_DISTRIBUTED {assignments} {program} "$@"'
        )
        return cloud

    yield make_cloud
    for cloud in clouds:
        cloud.kill_workers()


def make_outage_hook(failure_command):
    """A hook that runs `failure_command` for OUTAGE_SECONDS from its first call."""
    return f"""
    [[ -f $CLOUD/outage_start ]] || date +%s >"$CLOUD/outage_start"
    if (($(date +%s) - $(<"$CLOUD/outage_start") <= {OUTAGE_SECONDS})); then {failure_command}; fi"""


@pytest.mark.slow
@pytest.mark.parametrize("service", ["gcloud", "gcloud while training", "uv", "hub", "download host", "bucket"])
def test_60_second_outage_does_not_change_results(services, make_cloud, emulator, tmp_path, service):
    gcloud_outage = make_outage_hook("echo 'ERROR: UNAVAILABLE: The service is currently unavailable.' >&2; exit 1")
    hooks = {"gcloud": gcloud_outage, "gcloud while training": f"if [[ -f worker0/starts ]]; then {gcloud_outage}; fi"}
    cloud = make_cloud(hooks.get(service, ""))
    with serve_http(lambda *_: (503, b"")) as index_url:
        if service == "uv":
            uv = pytest.importorskip("uv").find_uv_bin()
            command = [uv, "pip", "install", f"--python={sys.executable}", "--target=unused", "--no-config", "example"]
            cloud.write_files(uv_hook=make_outage_hook(f"exec {shlex.join(command)} --default-index={index_url}"))
        elif service == "bucket":
            start_outage_at_upload(emulator, "run/checkpoints/00002", OUTAGE_SECONDS)
        elif service in services.outages:
            services.outages[service].start_at_next_request(OUTAGE_SECONDS)
        start_time = time.monotonic()
        output = cloud.run_script("keep_alive", *services.arguments, timeout=900)

    assert time.monotonic() - start_time > OUTAGE_SECONDS
    assert "Traceback" not in output, output
    assert "Finished" in output, output
    if service in services.outages:
        assert "tact exited with status 75" in output
    assert len(cloud.get_calls("create")) == 1
    assert not (cloud.directory / "request").exists()
    assert download_run(tmp_path / "actual") == services.expected_contents
    assert "run/.lock" not in emulator.objects


@pytest.mark.slow
def test_two_launchers_racing_for_expired_lease_finish_one_run(services, make_cloud, emulator, tmp_path):
    emulator.put_object("run/.lock", b'{"owner": "dead machine", "renewed": 0}')
    barrier = threading.Barrier(2, timeout=30)
    uploaded_names = []

    def sync_first_uploads(operation, name):
        if operation == "upload":
            uploaded_names.append(name)
            if len(uploaded_names) <= 2:
                barrier.wait()

    emulator.before_request = sync_first_uploads
    clouds = [make_cloud(), make_cloud()]
    with concurrent.futures.ThreadPoolExecutor(2) as executor:
        outputs = list(
            executor.map(lambda cloud: cloud.run_script("keep_alive", *services.arguments, timeout=900), clouds)
        )

    assert uploaded_names[:2] == ["run/.lock"] * 2
    assert not barrier.broken
    assert ["tact exited with status 75" in output for output in outputs].count(True) == 1
    commits = [name for name in uploaded_names if name.endswith("/metrics.json")]
    assert commits == [f"run/batches/{batch:05d}/metrics.json" for batch in range(3)]
    assert download_run(tmp_path / "actual") == services.expected_contents
