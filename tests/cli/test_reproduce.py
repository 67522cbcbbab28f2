import json
import math
import re
import shutil
import types

import pytest

from tact_jax.cli.gin_config import BUILTIN_GIN_DIRECTORY
from tact_jax.cli.main import main
from tact_jax.engine.engine import Engine
from tact_jax.runs.directory import RunDirectory
from tact_jax.runs.writer import RunWriter
from tact_jax.studies.audit import audit_run
from tests.support import samples, servers

TRAINING_FILES = [
    path
    for directory in ("methods", "beyond")
    for path in sorted(BUILTIN_GIN_DIRECTORY.glob(f"{directory}/*.gin"))
    if path.stem not in ("one_pass", "concise", "sotopia_rl")
]
# No assertion reads the text of an evaluation's dialogues, so each is one exchange of a few tokens.
SHORT_EVALUATIONS = [
    "EvalConfig.rules = @short/Rules()",
    "short/Rules.max_turns = 2",
    "evaluation/Sampling.max_tokens = 8",
    "AgentSense.max_messages = 2",
    "AgentSense.max_tokens = 8",
]


def format_input_bindings(paths):
    return [f"--gin_bindings=Reproduction.{name}={str(path)!r}" for name, path in paths.items()]


def simulate_kill(command, output_directory, method):
    """Runs `command` up to the first commit of `method`, and leaves the files as SIGKILL would: with no cleanup."""
    commit_batch = RunWriter.commit_batch
    snapshot = output_directory.with_name("snapshot")

    def commit_or_interrupt(writer, *args, **kwargs):
        if writer.run_directory.path.name != method:
            return commit_batch(writer, *args, **kwargs)
        writer.wait_for_commit()
        shutil.copytree(output_directory, snapshot)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(RunWriter, "commit_batch", commit_or_interrupt)
        assert main(command) == 130
    shutil.rmtree(output_directory)
    snapshot.rename(output_directory)


@pytest.fixture(scope="module")
def reproduction(models, tmp_path_factory):
    """Tables 1 to 5, resumed after a kill during the first training run."""
    root = tmp_path_factory.mktemp("reproduce")
    files = {
        "agentsense_panel": samples.make_agentsense_file(1, 0),
        "demonstrations": samples.make_sdpo_file(3, False),
        "preferences": samples.make_sdpo_file(2, True),
    }
    inputs = {"llama": models.make_action_model(2), "sotopia_rl": models.make_action_model(1)}
    for name, content in files.items():
        inputs[name] = root / f"{name}.json"
        inputs[name].write_bytes(content)
    rating = json.loads(servers.make_rating(5)) | {"goal_achievement_score": 1, "relation_delta": 0}
    with servers.serve_chat_api() as api:
        api.answer = lambda request: json.dumps(rating)
        flags = [f"--gin_file={models.write_gin_file()}", f"--out={root / 'out'}", f"--judge=kimi-k2.6@{api.url}"]
        flags += format_input_bindings(inputs) + [f"--gin_bindings={binding}" for binding in SHORT_EVALUATIONS]
        command = ["reproduce", *"12345", *flags]
        simulate_kill(command, root / "out", "teacher_sft")
        assert any(root.glob("out/teacher_sft/checkpoints/00000"))
        assert main(command) == 0
        yield types.SimpleNamespace(directory=root / "out", flags=flags, api=api)


def test_every_row_has_the_published_figure(reproduction):
    tables = [(reproduction.directory / f"table{number}/beside_the_paper.md").read_text() for number in range(1, 6)]
    table_rows = [re.findall(r"^\| (\S+) \| \d.*?\((.*?)\).* \| 2/2 \|$", table, re.MULTILINE) for table in tables]
    assert [len(rows) for rows in table_rows] == [8, 7, 4, 12, 4]
    assert "-" not in {figure for rows in table_rows for _, figure in rows}
    assert ("tact", "5.611") in table_rows[0]
    assert ("tact", "5.611") not in table_rows[4]  # Table 5 has a separate figure for the Kimi judge.


def test_rerun_builds_no_engine_and_sends_no_request(reproduction, monkeypatch):
    request_count = len(reproduction.api.requests)
    monkeypatch.delattr(Engine, "__init__")
    assert main(["reproduce", "3", *reproduction.flags]) == 0
    assert len(reproduction.api.requests) == request_count


def test_dry_run_lists_the_steps_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["reproduce", "1", "--dry_run"]) == 0
    steps = [line.split()[2] for line in capsys.readouterr().out.splitlines()]
    assert steps == ["train"] * 6 + ["evaluate"] * 8 + ["judge", "report"]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("missing", ["preferences", "sotopia_rl"])
def test_missing_input_stops_the_command_before_training(models, tmp_path, monkeypatch, capsys, missing):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    inputs = {"sotopia_rl": models.make_action_model(1)}
    for name, is_paired in (("demonstrations", False), ("preferences", True)):
        inputs[name] = tmp_path / f"{name}.json"
        inputs[name].write_bytes(samples.make_sdpo_file(2, is_paired))
    (tmp_path / "empty").mkdir()
    inputs[missing] = "sdpo_preferences" if missing == "preferences" else tmp_path / "empty"
    command = ["reproduce", "1", f"--gin_file={models.write_gin_file()}", f"--out={tmp_path / 'out'}"]
    with servers.serve_http(lambda handler: (404, b"", {})) as empty_mirror:
        monkeypatch.setenv("TACT_DATA_MIRROR", empty_mirror)
        assert main([*command, *format_input_bindings(inputs)]) == 2
    assert ("preference_data_auto.json" if missing == "preferences" else "empty") in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("gin_file", TRAINING_FILES, ids=lambda path: path.stem)
def test_method_makes_an_update_and_passes_its_audit(models, reproduction, gin_file):
    run = RunDirectory(reproduction.directory / gin_file.stem)
    if not run.path.exists():
        gin_flags = [f"--gin_file={models.write_gin_file()}", f"--gin_file={gin_file}"]
        assert main(["train", *gin_flags, f"--run_dir={run.path}"]) == 0
    metrics = run.metrics()[-1]
    assert metrics["updates"] == 1
    assert metrics["grad_norm"] > 0
    result = audit_run(run.path, sample=0)
    assert not result.findings
    assert len(result.unchecked) == 1


def test_sdpo_starts_from_its_reference_policy(reproduction):
    run = RunDirectory(reproduction.directory / "sft_sdpo")
    assert run.metrics()[-1]["loss"] == pytest.approx(math.log(2))
    assert "start" in run.read_manifest()["hashes"]


def test_teacher_sft_has_the_teacher_in_seat_a(reproduction):
    calls = RunDirectory(reproduction.directory / "teacher_sft").read_records(0, "calls")
    speakers = {(call["turn"] % 2, call["model"]) for call in calls if call["purpose"] == "act"}
    assert speakers == {(0, "teacher"), (1, "student")}
