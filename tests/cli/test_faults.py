"""Each common fault gives one message and an exit status, and leaves the committed files unchanged."""

import errno
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import jax
import pytest

from tact_jax.cli.main import COMMANDS, main
from tact_jax.engine.engine import Engine
from tests.support.runs import get_trained_run
from tests.support.training import snapshot_run


def make_error_injector(owner, name, error, after_calls=0):
    """Makes `owner.name` raise `error`, or handle it if it is a signal, once it has been called `after_calls` times."""

    def inject_error(run, monkeypatch):
        original = getattr(owner, name)
        call_indices = itertools.count()

        def call_or_fail(*args, **kwargs):
            if next(call_indices) < after_calls:
                return original(*args, **kwargs)
            if isinstance(error, signal.Signals):
                # A background job starts with SIGINT ignored.
                handler = signal.default_int_handler if error == signal.SIGINT else signal.getsignal(error)
                handler(error, None)
            raise error

        monkeypatch.setattr(owner, name, call_or_fail)

    return inject_error


def make_truncator(pattern):
    def truncate_files(run, monkeypatch):
        for file in filter(Path.is_file, run.parent.glob(pattern)):
            os.truncate(file, file.stat().st_size // 2)

    return truncate_files


GATED = make_error_injector(huggingface_hub, "snapshot_download", OSError("401 Client Error. Cannot access gated repo"))
DISK_FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
OUT_OF_MEMORY = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9GiB")
TRAIN = "train --run_dir=run --max_updates=2"
FAULTS = [
    (f"{TRAIN} --gin_bindings=MAX_TURN=3", None, 2, "Did you mean MAX_TURNS?"),
    (f"{TRAIN} --gin_bindings=LoraConfig.rnk=3", None, 2, "Did you mean LoraConfig.rank?"),
    ("evaluate run --gin_bindings=EvalConfig.pannel='x'", None, 2, "Did you mean EvalConfig.panel?"),
    (f"{TRAIN} --gin_bindings=LoraConfg.rank=3", None, 2, "Did you mean LoraConfig.rank?"),
    (f"{TRAIN} --gin_bindings=CONSTRAIN_JSON=true", None, 2, "Bad gin setting"),
    (f"{TRAIN} --gin_file=quickstrat.gin", None, 2, "quickstart.gin"),
    (f"{TRAIN} --gin_bindings=MAX_TURNS=0", None, 2, "Rules.max_turns must be"),
    (f"{TRAIN} --gin_bindings=TEMPERATURE='hot'", None, 2, "Sampling.temperature must be"),
    (f"{TRAIN} --gin_bindings=Method.ranking='best'", None, 2, "Method.ranking must be"),
    (f"{TRAIN} --gin_bindings=TrainConfig.scenarios=5", None, 2, "TrainConfig.scenarios must be"),
    ("evaluate run --step=9", None, 2, "there is no step 9"),
    ("diagnose run --nodes=0", None, 2, "Study.nodes must be"),
    (f"{TRAIN} --scenarios=nowhere.jsonl", None, 2, "no such file"),
    (f"{TRAIN} --scenarios=builtin_heldout", None, 2, "evaluation panel builtin_heldout"),
    (f"{TRAIN} --scenarios=~cases.xlsx", None, 2, "a name that starts with a tilde"),
    ("train --run_dir=gs:/bucket/run", None, 2, "expected a local path or gs://BUCKET/PATH"),
    ("judge nowhere", None, 2, "holds no evaluation"),
    ("report nowhere", None, 2, "holds no run"),
    ("audit nowhere", None, 2, "manifest.json is missing"),
    (f"{TRAIN} --student=./no/such/directory", None, 2, "is not a directory"),
    ("evaluate run --partner=meta/gated", GATED, 2, "hf auth login"),
    ("chat student", make_truncator("student/*.safetensors"), 2, "damaged or truncated"),
    ("report run", make_truncator("run/batches/00000/nodes*"), 2, "nodes.jsonl.gz is missing or damaged"),
    (TRAIN, make_truncator("run/batches/00000/metrics.json"), 2, "metrics.json is missing or damaged"),
    (TRAIN, make_truncator("run/checkpoints/00001/optimizer/**/d/*"), 2, "00001/optimizer is missing or damaged"),
    (
        "export run out",
        make_truncator("run/checkpoints/00001/adapter/**/d/*"),
        2,
        "00001/adapter is missing or damaged",
    ),
    (TRAIN, make_error_injector(os, "fsync", DISK_FULL, after_calls=4), 2, "The disk is full"),
    ("evaluate run", make_error_injector(os, "fsync", DISK_FULL, after_calls=1), 2, "The disk is full"),
    (TRAIN, make_error_injector(Engine, "collect_step", OUT_OF_MEMORY, after_calls=9), 2, "Out of memory"),
    (TRAIN, make_error_injector(Engine, "collect_step", signal.SIGINT, after_calls=9), 130, "Interrupted"),
    (
        "evaluate run",
        make_error_injector(Engine, "collect_step", signal.SIGTERM, after_calls=9),
        75,
        "Stopped by SIGTERM",
    ),
]


@pytest.mark.parametrize(("command", "inject", "status", "message"), FAULTS, ids=[fault[-1] for fault in FAULTS])
def test_fault_gives_one_message_and_loses_no_data(
    models, tmp_path, monkeypatch, capsys, command, inject, status, message
):
    run = shutil.copytree(get_trained_run(models, 1).path, tmp_path / "run")
    shutil.copytree(models.make_action_model(0), tmp_path / "student")
    monkeypatch.chdir(tmp_path)
    name, *arguments = command.split()
    if name not in ("report", "export"):
        arguments.insert(0, f"--gin_file={models.write_gin_file()}")
    with monkeypatch.context() as patch:
        if inject:
            inject(run, patch)
        committed = {file: file.read_bytes() for file in run.glob("[bc]*/**/*") if file.is_file()}
        assert main([name, *arguments]) == status
    stderr = capsys.readouterr().err
    assert message in stderr
    assert "Traceback" not in stderr
    assert {file: file.read_bytes() for file in committed} == committed
    if status in (75, 130) or message == "The disk is full":
        assert main([name, *arguments]) == 0
        assert snapshot_run(run) == snapshot_run(get_trained_run(models, 2 if name == "train" else 1).path)


@pytest.mark.slow
def test_run_killed_during_a_commit_resumes_to_the_same_bytes(models, tmp_path):
    """SIGKILL arrives when the checkpoint and the records are written, and metrics.json is not yet renamed."""
    program = """
import os, pathlib, signal, sys
from tact_jax.cli.main import main
replace = pathlib.Path.replace
def replace_or_die(source, target):
    if target.name == "metrics.json":
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(source, target)
pathlib.Path.replace = replace_or_die
main(sys.argv[1:])
"""
    run = shutil.copytree(get_trained_run(models, 1).path, tmp_path / "run")
    expected = snapshot_run(get_trained_run(models, 2).path)
    arguments = ["train", f"--gin_file={models.write_gin_file()}", f"--run_dir={run}", "--max_updates=2"]

    process = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)

    assert process.returncode == -signal.SIGKILL, process.stderr
    assert (run / "checkpoints/00002/optimizer").is_dir()
    assert main(arguments) == 0
    assert snapshot_run(run) == expected


def test_disk_estimate_is_within_twice_the_usage(models):
    run = get_trained_run(models, 1)
    amount, unit = re.search(r"will grow by about ([\d.]+) (kB|MB)", run.stderr).groups()
    used_bytes = sum(file.stat().st_size for file in run.path.rglob("*") if file.is_file())
    assert used_bytes <= float(amount) * {"kB": 1e3, "MB": 1e6}[unit] <= 2 * used_bytes


def test_help_imports_nothing_heavy():
    program = f"""
import contextlib, sys
from tact_jax.cli.main import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {{"numpy", "pydantic", "rich", "gin"}} & sys.modules.keys()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).count("usage: tact") == len(COMMANDS)


@pytest.mark.slow
def test_truncated_checkpoint_of_many_arrays_prints_no_late_traceback(tmp_path):
    program = """
import pathlib, sys, numpy, pytest
from tact_jax.cli.orbax_errors import suppress_orbax_teardown_errors
from tact_jax.errors import UserError
from tact_jax.runs.checkpoints import CheckpointStore
suppress_orbax_teardown_errors()
root = pathlib.Path(sys.argv[1])
random = numpy.random.default_rng(0)
tree = {str(index): random.random((300, 1000)) for index in range(14)}
CheckpointStore(root).save_tree(1, "adapter", tree)
largest = max(root.glob("**/d/*"), key=lambda file: file.stat().st_size)
largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2])
for _ in range(10):
    pytest.raises(UserError, CheckpointStore(root).restore, 1, "adapter", tree)
"""
    process = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert process.returncode == 0
    assert "Traceback" not in process.stderr
