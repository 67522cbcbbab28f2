import shlex

import pytest

TRAIN = ("--", "train", "--run_dir=gs://bucket/run")
ARGUMENTS_THAT_NEED_QUOTING = [
    "train",
    "a  b",
    "it's",
    '"x"',
    "$HOME",
    "$(touch x)",
    "`id`",
    "",
    "~",
    "*",
    "a\\&b",
    "1\n2\n",
    "é",
    "--help",
]
SCRIPTS = dict.fromkeys(["create", "install", "stop", "logs", "delete"], ()) | {"start": TRAIN, "keep_alive": TRAIN}


def read_environment(home):
    return dict(entry.split("=", 1) for entry in (home / "environment").read_text().split("\0")[:-1])


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_errors_and_dry_run_make_no_gcloud_call(cloud, script):
    arguments = SCRIPTS[script]
    assert f"Usage: {script}.sh" in cloud.run_script(script, "--help", TPU_ZONE="")
    assert "TPU_ZONE is not set" in cloud.run_script(script, *arguments, TPU_ZONE="", status=2)
    assert "Unknown option --dryrun" in cloud.run_script(script, "--dryrun", *arguments, status=2)
    commands = [shlex.split(line) for line in cloud.run_script(script, "--dry-run", *arguments).splitlines()]
    assert commands
    assert all(command[0] == "gcloud" and {"--project=project", "--zone=zone"} <= set(command) for command in commands)
    assert not cloud.get_calls()


def test_error_names_invalid_setting(cloud):
    assert "Set TPU_RUNTIME" in cloud.run_script("create", TPU_TYPE="v4-8", status=2)
    assert "TPU_SPOT is no" in cloud.run_script("create", TPU_SPOT="no", status=2)
    assert "TPU_CACHE_GB is 70GB" in cloud.run_script("install", TPU_CACHE_GB="70GB", status=2)
    assert "after --" in cloud.run_script("start", "train", status=2)
    assert "HF_TOKEN, which is not set" in cloud.run_script("start", "--secret=HF_TOKEN", *TRAIN, status=2)
    assert "hf_abc" not in cloud.run_script("start", "--secret=hf_abc", *TRAIN, status=2)


def test_create_and_delete_are_idempotent(cloud):
    assert "WAITING_FOR_RESOURCES" in cloud.run_script("create")
    cloud.run_script("create")
    (call,) = cloud.get_calls("create")
    assert {"--spot", "--node-id=pod", "--accelerator-type=v6e-16", "--runtime-version=v2-alpha-tpuv6e"} <= set(call)
    assert "--scopes=https://www.googleapis.com/auth/cloud-platform" in call
    cloud.run_script("delete")
    assert "There is no pod" in cloud.run_script("delete")


def test_create_supports_on_demand_and_extra_flags(cloud):
    words = cloud.run_script("create", "--dry-run", TPU_SPOT="0", TPU_CREATE_FLAGS="--reserved --network=n").split()
    assert {"--reserved", "--network=n"} <= set(words)
    assert "--spot" not in words


@pytest.mark.parametrize(
    "hook",
    ["exit 1", "[[ $verb != *create ]] || exit 1", "[[ ! -f request ]] || echo FAILED >request"],
    ids=["query", "create", "request"],
)
def test_create_aborts_after_five_failures(cloud, hook):
    cloud.write_files(hook=hook)
    assert "(5 of 5)" in cloud.run_script("create", status=1)


def test_install_uploads_only_tracked_files_and_keeps_run_output(ready_cloud):
    for name in ["tracked file", "untracked", "deleted", "old", ".env", "key.json"]:
        (ready_cloud.checkout / name).touch()
    ready_cloud.run_git("add", "tracked file", "deleted", "old")
    ready_cloud.run_git("init", "nested")
    (ready_cloud.checkout / "deleted").unlink()
    ready_cloud.run_script("install")
    (ready_cloud.checkout / "old").unlink()
    for home in ready_cloud.homes:
        (home / "tact/src/results").touch()
    ready_cloud.run_script("install")

    for home in ready_cloud.homes:
        assert {path.name for path in (home / "tact/src").iterdir()} == {"launch", "tracked file", "results"}
        assert "--python 3.14" in (home / "uv_calls").read_text()
        assert "[tpu,sotopia]" in (home / "uv_calls").read_text()


def list_sent_files(home):
    source_directory = home / "tact/src"
    paths = (path for path in source_directory.rglob("*") if path.is_file() and path.parent.name != "launch")
    return {str(path.relative_to(source_directory)): path.read_text() for path in paths}


@pytest.mark.parametrize("script", ["start", "keep_alive"])
def test_untracked_files_are_sent_only_if_the_command_names_them(installed_cloud, tmp_path, script):
    named_files = {
        "my cases.csv": "cases",
        "configs/run.gin": "include 'configs/base.gin'  # Don't send '.env'.\nA.b = \"#1.jinja\"\nA.c = ''",
        "configs/base.gin": "include 'configs/run.gin'\nA.d = '.'",
        "#1.jinja": "template",
        "panel.jsonl": "panel",
        "rubric.py": "rubric",
        "model/weights/part": "weights",
    }
    other_files = {".env": "KEY=1", "train": "", "model/.env": "KEY=1", "configs/other.gin": "", "gin/mine.gin": "#"}
    for name, text in (named_files | other_files).items():
        (installed_cloud.checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (installed_cloud.checkout / name).write_text(text)
    (installed_cloud.checkout / ".gitignore").write_text("*.csv")
    (tmp_path / "outside").write_text("linked")
    (installed_cloud.checkout / "model/link").symlink_to(tmp_path / "outside")

    arguments = ["--scenarios", "./my cases.csv", "--gin_file=configs/run.gin", "--gin_file=mine.gin"]
    arguments += ["--student=model/", "--rubric=rubric.py:rate", "--gin_bindings=Development.panel='panel.jsonl'"]
    installed_cloud.run_script(script, *TRAIN, *arguments)
    for home in installed_cloud.homes:
        assert list_sent_files(home) == named_files | {"model/link": "linked", "mine.gin": "#"}


def test_input_replaces_its_earlier_copy_but_never_a_result(installed_cloud):
    for text in ("first", "second"):
        (installed_cloud.checkout / "cases.csv").write_text(text)
        installed_cloud.run_to_end(*TRAIN, "--scenarios=cases.csv")
    (installed_cloud.checkout / "result").write_text("local")
    for home in installed_cloud.homes:
        (home / "tact/src/result").write_text("remote")
    assert "would overwrite" in installed_cloud.run_script("start", "--", "report", "result", status=2)
    assert list_sent_files(installed_cloud.homes[0]) == {"cases.csv": "second", "result": "remote"}
    assert "outside the checkout" in installed_cloud.run_script("start", *TRAIN, "--scenarios=../cloud/plan", status=2)


@pytest.mark.parametrize(
    "command",
    [
        "train",
        "train --run_dir=runs/a --gin_bindings=TrainConfig.start_from='gs://bucket/run'",
        "train --run_dir=gs://bucket/run --run runs/a",
        "train --run_dir=gs:/bucket/run",
        "reproduce 1",
        "evaluate gs://bucket/run --out=results",
        "evaluate --partner gs://bucket/run Qwen/Qwen3.5-4B",
        "judge gs://bucket/run runs/a",
        "diagnose runs/a",
        "compare gs://bucket/run --panel=heldout.xlsx",
        "export gs://bucket/run agent",
    ],
)
def test_keep_alive_rejects_results_on_the_machines_disk(cloud, command):
    for options in (["--delete"], []):
        assert "error: tact " in cloud.run_script("keep_alive", *options, "--", *command.split(), status=2)
    assert not cloud.get_calls()


@pytest.mark.parametrize(
    "command",
    [
        "train --run_dir gs://bucket/run",
        "reproduce 1 2 --out=gs://bucket/tables",
        "evaluate --concise gs://bucket/run --teacher",
        "evaluate Qwen/Qwen3.5-4B --out gs://bucket/initial",
        "judge --judge deepseek gs://bucket/a gs://bucket/b",
    ],
)
def test_keep_alive_accepts_results_in_a_bucket(cloud, command):
    assert "queued-resources delete" in cloud.run_script("keep_alive", "--dry-run", "--delete", "--", *command.split())


def test_weight_cache_is_selected_by_free_space(ready_cloud):
    home = ready_cloud.homes[1]
    assert f"{home}/tact/tact-weights" in ready_cloud.run_script("install", TPU_CACHE_GB="10")
    assert not (home / "sudo_calls").exists()
    assert "/dev/shm/tact-weights" in ready_cloud.run_script("install")
    assert "enable-linger" in (home / "sudo_calls").read_text()
    assert "200 GB free" in ready_cloud.run_script("install", TPU_CACHE_GB="200", status=1)


def test_start_fails_without_a_tpu(ready_cloud):
    assert "Has install.sh run?" in ready_cloud.run_script("start", *TRAIN, status=1)
    ready_cloud.write_files(no_tpu="")
    assert "JAX sees no TPU" in ready_cloud.run_script("install", status=1)
    assert "Run install.sh first" in ready_cloud.run_script("start", *TRAIN, status=1)


def test_arguments_reach_every_worker_verbatim(installed_cloud):
    installed_cloud.run_to_end("--", *ARGUMENTS_THAT_NEED_QUOTING)
    for home in installed_cloud.homes:
        assert (home / "arguments").read_text().split("\0")[:-1] == ARGUMENTS_THAT_NEED_QUOTING
        assert read_environment(home)["TACT_DISTRIBUTED"] == "1"
        assert read_environment(home)["HF_HOME"] == "/dev/shm/tact-weights"
        assert "TPU_SKIP_MDS_QUERY" not in read_environment(home)


def test_only_named_secrets_are_sent_and_none_is_shown(installed_cloud):
    secrets = {"HF_TOKEN": "hush 'a' $b=\nc", "OPENAI_API_KEY": "hush2"}
    shown = installed_cloud.run_script("start", "--dry-run", "--secret=HF_TOKEN", *TRAIN, **secrets)
    shown += installed_cloud.run_to_end("--secret=HF_TOKEN", *TRAIN, SHELLOPTS="xtrace", **secrets)
    shown += installed_cloud.run_script("logs", "--no-follow", "--worker=all")

    assert "hush" not in shown + str(installed_cloud.get_calls())
    assert not list(installed_cloud.temporary_directory.iterdir())
    for home in installed_cloud.homes:
        assert read_environment(home)["HF_TOKEN"] == secrets["HF_TOKEN"]
        assert "OPENAI_API_KEY" not in read_environment(home)
        assert (home / "tact/secrets").stat().st_mode & 0o077 == 0
    installed_cloud.run_to_end(*TRAIN, **secrets)
    assert "HF_TOKEN" not in read_environment(installed_cloud.homes[0])
    cache_directories = {read_environment(home)["JAX_COMPILATION_CACHE_DIR"] for home in installed_cloud.homes}
    assert cache_directories == {"gs://bucket/.tact-compilation-cache"}


def test_run_is_detached_and_exclusive_until_stopped(installed_cloud):
    installed_cloud.write_files(plan="hang")
    installed_cloud.run_script("start", *TRAIN)
    installed_cloud.wait_until(lambda: installed_cloud.get_start_counts() == [1, 1])

    assert installed_cloud.run_script("start", *TRAIN).count("Already running") == 2
    assert "Another command is running" in installed_cloud.run_script("start", "--", "plan", status=2)
    assert "Another command is running" in installed_cloud.run_script("keep_alive", "--delete", "--", "plan", status=2)
    assert "A run is in progress" in installed_cloud.run_script("install", status=2)
    assert installed_cloud.get_running_homes() == installed_cloud.homes

    installed_cloud.run_script("stop")
    assert not installed_cloud.get_running_homes()
    assert installed_cloud.get_start_counts() == [1, 1]
    log = installed_cloud.run_script("logs", "--no-follow", "--worker=1")
    assert "hello from worker1" in log
    assert "saved" in log
    assert "worker0" not in log


@pytest.mark.parametrize(
    ("plan", "starts", "status"), [("1", 1, 1), ("2", 1, 2), ("75\n134\n0", 3, 0), ("134", 6, 134), ("75", 21, 75)]
)
def test_exit_status_determines_restart_count(installed_cloud, plan, starts, status):
    installed_cloud.write_files(plan=plan)
    installed_cloud.run_to_end(*TRAIN)
    assert installed_cloud.get_start_counts() == [starts, starts]
    assert int((installed_cloud.homes[1] / "tact/exited").read_text()) == status


def test_abort_caused_by_another_host_counts_as_transient(installed_cloud):
    abort_message = "Terminating process because the JAX distributed service detected fatal errors."
    installed_cloud.write_files(plan="134", tact_hook=f"(($(wc -l <~/starts) > 2)) || echo '{abort_message}'")
    installed_cloud.run_to_end(*TRAIN)
    assert installed_cloud.get_start_counts() == [2 + 6, 2 + 6]


def make_hook_after_start(action):
    """A hook that acts once, at the first query after tact has started on both workers."""
    return f"""
    if [[ $verb == 'queued-resources describe' && -f worker0/starts && -f worker1/starts && ! -f fired ]]; then
      touch fired
      {action}
    fi"""


@pytest.mark.parametrize("loss", ["echo PREEMPTED >node", "echo SUSPENDED >request", "echo FAILED >request"])
def test_keep_alive_resumes_on_a_new_machine_with_the_same_code(cloud, loss):
    cloud.write_files(plan="hang", hook=make_hook_after_start(f"{loss}; echo 0 >plan; touch '{cloud.checkout}/edited'"))
    output = cloud.run_script("keep_alive", "--secret=HF_TOKEN", *TRAIN, HF_TOKEN="hush")

    assert (len(cloud.get_calls("create")), len(cloud.get_calls("delete"))) == (2, 1)
    assert cloud.get_start_counts() == [1, 1]
    assert read_environment(cloud.homes[1])["HF_TOKEN"] == "hush"
    assert (cloud.checkout / "edited").exists()
    assert not (cloud.homes[1] / "tact/src/edited").exists()
    assert "is billed" in output.splitlines()[-1]


def test_keep_alive_keeps_a_machine_through_failed_queries(ready_cloud):
    # The first call of each kind fails.
    ready_cloud.write_files(
        hook="""
        for kind in 'queued-resources describe' 'tpu-vm describe' 'tpu-vm ssh' 'tpu-vm scp'; do
          if [[ $verb == "$kind" && ! -f "failed $kind" ]]; then touch "failed $kind"; echo UNAVAILABLE >&2; exit 1; fi
        done"""
    )
    assert ready_cloud.run_script("keep_alive", *TRAIN).count("UNAVAILABLE") == 4
    assert not ready_cloud.get_calls("delete")
    assert not ready_cloud.get_calls("create")
    assert ready_cloud.get_start_counts() == [1, 1]


def test_keep_alive_starts_a_rebooted_machine_again(ready_cloud):
    reboot = 'for home in worker*; do kill -KILL -- "-$(<$home/tact/group)"; done'
    ready_cloud.write_files(plan="hang\n0", hook=make_hook_after_start(reboot))
    ready_cloud.run_script("keep_alive", *TRAIN)
    assert ready_cloud.get_start_counts() == [2, 2]
    assert not ready_cloud.get_calls("delete")


def test_keep_alive_ends_when_one_worker_fails(ready_cloud):
    ready_cloud.write_files(**{"plan": "hang", "worker1/plan": "1"})
    assert "hello from worker1" in ready_cloud.run_script("keep_alive", *TRAIN, status=1)
    assert not ready_cloud.get_running_homes()
    assert ready_cloud.get_start_counts()[1] == 1


def test_keep_alive_ignores_an_earlier_run_and_deletes_on_request(installed_cloud):
    installed_cloud.write_files(plan="1\n0")
    installed_cloud.run_to_end(*TRAIN)
    output = installed_cloud.run_script("keep_alive", "--delete", *TRAIN)
    assert not (installed_cloud.directory / "request").exists()
    assert "is billed" not in output


# What uv 0.14 prints when its index answers 503.
UV_OUTAGE = "Caused by: HTTP status server error (503 Service Unavailable) for url (http://127.0.0.1/simple/jax/)"


def fail_calls(counter_name, count, message):
    """A hook that fails its first `count` calls."""
    counter = f'"$CLOUD/{counter_name}"'
    return f"echo >>{counter}; if (($(wc -l <{counter}) <= {count})); then echo '{message}' >&2; exit 2; fi"


def test_outage_of_uv_gives_status_75(ready_cloud):
    ready_cloud.write_files(uv_hook=fail_calls("uv_count", 2, UV_OUTAGE))
    ready_cloud.run_script("install", status=75)
    ready_cloud.write_files(uv_hook="echo 'No solution found when resolving dependencies' >&2; exit 1")
    ready_cloud.run_script("install", status=1)


def test_keep_alive_does_not_count_transient_errors(cloud):
    outage = fail_calls("count $verb", 6, "ERROR: (gcloud) UNAVAILABLE: The service is currently unavailable.")
    cloud.write_files(hook=outage.replace("exit 2", "exit 1"), uv_hook=fail_calls("uv_count", 12, UV_OUTAGE))
    assert "The run ended with status 0" in cloud.run_script("keep_alive", "--delete", *TRAIN)
    assert (len(cloud.get_calls("create")), len(cloud.get_calls("delete"))) == (7, 7)
    assert not (cloud.directory / "request").exists()


def test_deletion_whose_response_is_lost_keeps_the_runs_status(ready_cloud):
    ready_cloud.write_files(
        hook="if [[ $verb == *delete && -f request ]]; then rm request; echo UNAVAILABLE >&2; exit 1; fi"
    )
    assert "is billed" not in ready_cloud.run_script("keep_alive", "--delete", *TRAIN)
