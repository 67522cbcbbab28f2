"""Damaged or replaced files give an error, never another result."""

import datetime
import gzip
import json
import random
import shutil
import sys
from types import SimpleNamespace

import matplotlib
import pytest

from tact_jax.cli.main import main
from tact_jax.errors import UserError
from tact_jax.evaluation.config import EvalConfig
from tact_jax.evaluation.evaluate import evaluate
from tact_jax.report.report import report
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.digests import add_digest
from tact_jax.runs.directory import RunDirectory
from tact_jax.runs.export import export
from tact_jax.runs.identity import resolve_qualified_name
from tact_jax.studies.audit import audit_run
from tact_jax.training.loop import train
from tact_jax.training.schedule import Stopping
from tact_jax.training.validation import Development
from tests.support import servers, tiny
from tests.support.runs import get_trained_run, write_run


@pytest.fixture(scope="module")
def finished_run(models, tmp_path_factory):
    """Two updates. The development panel chooses the first."""
    with servers.serve_chat_api() as api:
        goals = iter([9, 9, 3])
        api.answer = lambda request: servers.make_rating(next(goals))
        development = Development(panel="builtin_heldout", every=1, max_cases=1, judge=api.make_endpoint())
        config = models.make_train_config(stopping=Stopping(max_updates=2), development=development)
        path = shutil.copytree(get_trained_run(models, 2).path, tmp_path_factory.mktemp("finished") / "run")
        train(config, path)
    return path


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def corrupt_bit(file, generator):
    content = bytearray(file.read_bytes())
    content[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
    file.write_bytes(content)


def find_largest_file(directory):
    return max(filter(lambda path: path.is_file(), directory.rglob("*")), key=lambda file: file.stat().st_size)


def run_evaluate(run, output_directory):
    config = EvalConfig.for_agent(str(run), max_cases=1, hardware=tiny.HARDWARE)
    evaluate(config, output_directory)


def run_report(run, output_directory):
    with matplotlib.rc_context({"svg.hashsalt": "fixed"}):  # By default, element ids in an SVG are random.
        report([run], output_directory)


COMMANDS = {"export": export, "evaluate": run_evaluate, "report": run_report}


def collect_output(command, run):
    """Returns the content of each file that `command` writes, or None if it reports an error."""
    output_directory = run.parent / "output"
    shutil.rmtree(output_directory, ignore_errors=True)
    try:
        COMMANDS[command](run, output_directory)
    except UserError:
        return None
    return {str(file): file.read_bytes() for file in output_directory.rglob("*") if file.is_file()}


def assert_flips_are_detected_or_harmless(command, run, files, flip_count):
    expected = collect_output(command, run)
    generator = random.Random(0)
    error_count = 0
    assert expected
    for file in sorted(files) * flip_count:
        original = file.read_bytes()
        corrupt_bit(file, generator)
        actual = collect_output(command, run)
        assert actual is None or actual == expected, file
        if actual is None:
            error_count += 1
        file.write_bytes(original)
    assert error_count


def list_stored_files(directory):
    return [file for file in directory.rglob("*") if file.is_file() and file.stat().st_size]


@pytest.mark.parametrize("command", COMMANDS)
def test_flipped_bit_never_changes_output(run, command):
    files = [run / "manifest.json", run / "development/choice.json", *run.glob("batches/00000/*")]
    if command == "export":
        files += list_stored_files(run / "checkpoints/00001")
    if command == "evaluate":
        files.append(find_largest_file(run / "checkpoints/00001"))
    assert_flips_are_detected_or_harmless(command, run, files, 1)


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_flipped_bit_in_any_file_never_changes_output(run, command):
    assert_flips_are_detected_or_harmless(command, run, list_stored_files(run), 2)


@pytest.mark.parametrize("part", ["adapter", "optimizer"])
def test_damaged_checkpoint_is_named_by_audit_and_resume(models, run, part):
    corrupt_bit(find_largest_file(run / "checkpoints/00002" / part), random.Random(0))
    (finding,) = audit_run(run, sample=0).findings
    assert f"00002/{part} is missing or damaged" in finding
    with pytest.raises(UserError, match=f"00002/{part} is missing or damaged"):
        train(models.make_train_config(stopping=Stopping(max_updates=3)), run)


def test_edited_record_and_deleted_batch_are_refused(run):
    path = run / "batches/00001/nodes.jsonl.gz"
    path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()).replace(b'"turn":0', b'"turn":9', 1)))
    with pytest.raises(UserError, match=r"nodes\.jsonl\.gz is damaged or was edited"):
        report([run])
    shutil.rmtree(run / "batches/00001")
    with pytest.raises(UserError, match=r"00001/metrics\.json is missing"):
        export(run, run.parent / "out", step="last")


def test_batch_of_another_run_is_refused(models, run, tmp_path):
    write_run(models, "qwen3_5", tmp_path / "other")
    for name in ("batches/00001", "checkpoints/00002"):
        shutil.rmtree(run / name)
        shutil.copytree(tmp_path / "other" / name, run / name)
    with pytest.raises(UserError, match="00001 was written by another run"):
        export(run, tmp_path / "out", step=2)


@pytest.mark.parametrize(
    "edit", ["You are a pirate.{0}", "{0}{{% if messages | length > 3 %}}Only in long chats.{{% endif %}}"]
)
def test_edited_chat_template_is_refused(models, finished_run, tmp_path, edit):
    student = shutil.copytree(models.make_action_model(0), tmp_path / "student")
    export(finished_run, tmp_path / "export", student=str(student))
    template = student / "chat_template.jinja"
    template.write_text(edit.format(template.read_text()))
    with pytest.raises(UserError, match=r"is not the student of the run.*tokenizer"):
        export(finished_run, tmp_path / "out", student=str(student))
    with pytest.raises(UserError, match="tokenizer"):
        AgentCheckpoint.from_name(str(tmp_path / "export"))
    assert "is not the student" in audit_run(finished_run, sample=0, student=str(student)).findings[0]


def test_replaced_teacher_is_refused(models, finished_run):
    assert AgentCheckpoint.find_teacher(
        RunDirectory(finished_run)
    ).base.checkpoint.directory == models.make_action_model(1)
    with pytest.raises(UserError, match="is not the teacher of the run"):
        AgentCheckpoint.find_teacher(RunDirectory(finished_run), str(models.make_action_model(0)))


@pytest.mark.parametrize("merge", [None, "float32"])
def test_export_is_verified_and_knows_its_training_scenarios(models, finished_run, tmp_path, merge):
    directory = tmp_path / "export"
    export(finished_run, directory, step=1, merge=merge)
    fingerprints = AgentCheckpoint.from_name(str(directory)).get_training_fingerprints()
    assert len(fingerprints) == len({line["scenario"]["judge_situation"] for line in read_dialogues(finished_run, 0)})
    assert fingerprints < AgentCheckpoint.from_name(str(finished_run), 2).get_training_fingerprints()
    if not merge:
        with pytest.raises(UserError, match="is not the student that the export"):
            AgentCheckpoint.from_name(str(directory), base=str(models.make_action_model(1)))
    for file in (find_largest_file(directory), directory / "tact_agent.json"):
        original = file.read_bytes()
        corrupt_bit(file, random.Random(0))
        with pytest.raises(UserError, match=r"damaged|two different"):
            AgentCheckpoint.from_name(str(directory))
        file.write_bytes(original)


def read_dialogues(run, batch):
    return map(json.loads, gzip.decompress((run / f"batches/{batch:05d}/dialogues.jsonl.gz").read_bytes()).splitlines())


def test_stored_class_name_is_imported_only_on_request(models, finished_run, tmp_path, monkeypatch, capsys):
    (tmp_path / "stored_rules.py").write_text(
        "from tact_jax.dialogue.environment import Rules\nclass StoredRules(Rules): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    export(finished_run, tmp_path / "export")
    path = tmp_path / "export/tact_agent.json"
    record = json.loads(path.read_text())
    record["settings"]["rules"]["class"] = "stored_rules:StoredRules"
    path.write_text(json.dumps(add_digest(record)))
    command = [
        "evaluate",
        str(path.parent),
        f"--gin_file={models.write_gin_file()}",
        "--max_cases=1",
        f"--out={tmp_path}/out",
    ]
    assert main(command) == 2
    assert "--gin_bindings='import stored_rules'" in capsys.readouterr().err
    assert "stored_rules" not in sys.modules
    assert main([*command, "--gin_bindings=import stored_rules"]) == 0


@pytest.mark.parametrize("name", ["builtins:print", "tact_jax.runs.identity:sys.exit", "tact_jax.errors:absent"])
def test_stored_name_must_be_defined_in_an_imported_user_module(name):
    with pytest.raises(UserError, match="not a class or function of your own module"):
        resolve_qualified_name(name)


def test_run_with_dated_chat_template_resumes_and_audits_on_a_later_day(models, tmp_path, monkeypatch):
    names = {}
    for seed, role in enumerate(("student", "teacher")):
        names[role] = str(shutil.copytree(models.make_action_model(seed), tmp_path / role))
        template = tmp_path / role / "chat_template.jinja"
        template.write_text("Today: {{ strftime_now('%d %b %Y') }}\n" + template.read_text())
    train(models.make_train_config(stopping=Stopping(max_batches=1), **names), tmp_path / "run")
    tomorrow = datetime.datetime.now() + datetime.timedelta(days=1)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: tomorrow))
    assert (
        train(models.make_train_config(stopping=Stopping(max_batches=1), **names), tmp_path / "run").totals.batches == 1
    )
    assert not audit_run(tmp_path / "run", sample=0).findings
