"""The identity, lock and digests of an evaluation directory, and format version 1."""

import json
import random
import shutil
import sys
from pathlib import Path

import pytest

from tact_jax.cli.main import main
from tact_jax.dialogue.environment import Rules
from tact_jax.errors import UserError
from tact_jax.evaluation.config import JudgeConfig
from tact_jax.evaluation.episode_import import import_episodes
from tact_jax.evaluation.evaluate import evaluate, play_cases
from tact_jax.evaluation.judge import judge
from tact_jax.evaluation.records import build_manifest
from tact_jax.evaluation.store import Evaluation
from tact_jax.inference.model_pool import ModelPool
from tact_jax.report import transcripts
from tact_jax.report.entries import read_entries
from tact_jax.report.report import report
from tests.support import servers
from tests.support.servers import make_remote_config

# Written by version 0.2.0 against the mock: four rows on two situations, with the goals 1, 3, 7 and 9.
VERSION_1 = Path(__file__).with_name("version_1")


def read_files(directory):
    return {file: file.read_bytes() for file in sorted(directory.rglob("*.json*")) if file.suffix != ".lock"}


def rate_dialogues(api, evaluation, goal):
    """Returns the stored goals, by case."""
    api.answer = lambda request: servers.make_rating(goal)
    (key,) = judge([evaluation], [JudgeConfig(model=api.make_endpoint(model="judge"))])
    return {case: scores["goal"] for case, scores in evaluation.read_scores(key).items()}


def begin_evaluation(path, **identity):
    manifest = build_manifest(identity=identity, name="a", partner="b", panel="c", benchmark="sotopia", scenarios={})
    return Evaluation.open_for_writing(path, manifest)


def delete_first_line(path):
    first, *rest = path.read_bytes().splitlines()
    path.write_bytes(b"\r\n".join(rest))  # As an editor may save it: with no final line break.
    return json.loads(first)["case"]


def test_another_url_is_another_evaluation_and_another_judge(api, tmp_path, capsys):
    def run_evaluate(url):
        bindings = "--gin_bindings=MAX_TURNS=1"
        return main(["evaluate", f"mock@{url}", "--partner=self", "--max_cases=2", bindings, f"--out={tmp_path}"])

    assert run_evaluate(api.url) == 0
    assert "(2 new, 0 reused)" in capsys.readouterr().out
    assert run_evaluate(f"{api.url}/") == 0
    assert "(0 new, 2 reused)" in capsys.readouterr().out
    with servers.serve_chat_api() as other:
        assert run_evaluate(other.url) == 2
        assert f"agent.base_url: was '{api.url}', is now '{other.url}'" in capsys.readouterr().err
        evaluation = Evaluation(tmp_path)
        assert set(rate_dialogues(api, evaluation, 3).values()) == {3}
        assert set(rate_dialogues(other, evaluation, 8).values()) == {8}


def test_credential_in_url_path_is_not_stored(api, tmp_path):
    secret = "tok_0123456789abcdefghij"
    api.answer = lambda request: (500, {"message": f"No route for /v1/{secret}"})
    endpoint = api.make_endpoint(base_url=f"{api.url}/{secret}")
    evaluate(make_remote_config(api, agent=endpoint), tmp_path)
    assert b"No route" in (content := b"".join(read_files(tmp_path).values()))
    assert secret.encode() not in content
    assert endpoint.identity != api.make_endpoint(base_url=f"{api.url}/{secret}2").identity


def test_second_evaluate_changes_nothing_in_a_directory_in_use(api, tmp_path):
    def run_second_evaluate(done, total):
        expected = read_files(tmp_path)
        with pytest.raises(UserError, match="Another live process"):
            evaluate(make_remote_config(api, seed=1), tmp_path)
        assert read_files(tmp_path) == expected

    assert len(evaluate(make_remote_config(api), tmp_path, progress=run_second_evaluate).read_dialogues()) == 1
    assert Evaluation(tmp_path).manifest["identity"]["seed"] == 0


def test_manifest_replaced_before_the_first_dialogue_is_detected(api, tmp_path):
    first = begin_evaluation(tmp_path, seed=0)
    begin_evaluation(tmp_path, seed=1)
    with pytest.raises(UserError, match="has begun a different evaluation"):
        play_cases(first, {}, None, ModelPool(), lambda done, total: None)


def test_settings_may_change_while_there_are_only_outages(api, tmp_path):
    api.answer = lambda request: (400, {})
    assert not evaluate(make_remote_config(api), tmp_path).read_dialogues()
    api.answer = lambda request: servers.make_speech("Hi.")
    assert len(evaluate(make_remote_config(api, seed=1), tmp_path).read_dialogues()) == 1


def test_replayed_dialogue_loses_its_rating(api, played):
    expected = rate_dialogues(api, played, 8)
    case = delete_first_line(played.log.path)
    api.answer = lambda request: servers.make_speech("Other text.")
    assert len(evaluate(make_remote_config(api, max_cases=3), played.path).reused_cases) == 2
    assert report([played.path]).tables[0].rows[0][-2:] == ["3/3", "2/3"]
    assert rate_dialogues(api, played, 2) == expected | {case: 2}


def test_line_from_another_evaluation_is_refused(api, played, tmp_path):
    shutil.copy(evaluate(make_remote_config(api, seed=1), tmp_path / "other").log.path, played.log.path)
    with pytest.raises(UserError, match=r"line 1, is damaged \(it belongs to another evaluation"):
        report([played.path])


def test_flipped_bit_never_changes_a_result_without_an_error(api, tmp_path):
    config = make_remote_config(api, max_cases=2, rules=Rules(max_turns=2))
    rate_dialogues(api, evaluate(config, tmp_path), 6)
    original = read_files(tmp_path)
    api.requests.clear()

    def get_evaluate_result():
        return evaluate(config, tmp_path).read_dialogues()

    def get_judge_result():
        return rate_dialogues(api, Evaluation(tmp_path), 0)

    def get_report_input():
        (entry,) = read_entries(Evaluation.find_all(tmp_path))
        values = [entry.compute_metrics(key) for key in entry.judges]
        return (
            entry.evaluation.manifest,
            entry.judges,
            entry.lines,
            values,
            transcripts.make_evaluation_transcripts(entry),
        )

    expected = {command: command() for command in (get_evaluate_result, get_judge_result, get_report_input)}
    rng = random.Random(0)
    error_count = 0
    assert len(original) == 4
    for file, content in original.items():
        # Random bytes, and those that decide how the file is read: line breaks, and the keys that mark version 2.
        offsets = [rng.randrange(len(content)) for _ in range(20)] + [content.find(b"\n"), *[len(content) - 1] * 4]
        for marker in (b"digest", b"identity_hash", b"version_1_key", b'version": 2'):
            offsets += [content.rfind(marker) + len(marker) - 1] * 3 if marker in content else []
        for offset in offsets:
            damaged = bytearray(content)
            damaged[offset] ^= 1 << rng.randrange(8)
            for command, result in expected.items():
                file.write_bytes(damaged)
                try:
                    assert command() == result, (file.name, offset)
                except UserError as error:
                    assert file.name in str(error)
                    assert file.read_bytes() == damaged
                    error_count += 1
        file.write_bytes(content)
    assert not api.requests
    assert error_count > 250


def test_edited_divergence_is_refused(tmp_path):
    evaluation = begin_evaluation(tmp_path)
    with evaluation.append_dialogues() as append:
        append({"case": "a", "complete": True, "turns": [{"reverse_kl": {"sum": 1.5, "tokens": 4}}]})
    evaluation.log.path.write_text(evaluation.log.path.read_text().replace("1.5", "1.7"))
    with pytest.raises(UserError, match="digest"):
        evaluation.read_dialogues()


def test_class_named_by_the_manifest_is_not_imported(api, version_1, monkeypatch, capsys):
    (version_1.path.parent / "untrusted_rules.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(version_1.path.parent)
    manifest = version_1.manifest
    manifest["identity"]["rules"]["class"] = "untrusted_rules:Rules"
    (version_1.path / "evaluation.json").write_text(json.dumps(manifest))
    assert main(["judge", str(version_1.path), f"--judge=other@{api.url}"]) == 2
    assert "untrusted_rules" in capsys.readouterr().err
    assert "untrusted_rules" not in sys.modules
    assert main(["report", str(version_1.path)]) == 0


@pytest.mark.real_data
def test_import_refuses_a_repeated_id_and_edited_ratings(data, tmp_path):
    first, second = map(json.loads, (data / "sotopia_episodes/example_episodes.jsonl").read_text().splitlines()[:2])

    def import_records(*episodes):
        (tmp_path / "episodes.jsonl").write_text("\n".join(map(json.dumps, episodes)))
        return import_episodes(tmp_path / "episodes.jsonl", tmp_path / "out")

    with pytest.raises(UserError, match=first["episode_id"]):
        import_records(first, second | {"episode_id": first["episode_id"]})
    assert len(import_records(first, second).read_dialogues()) == 2
    with pytest.raises(UserError, match="differs"):
        import_records(first, second | {"rewards": first["rewards"]})


@pytest.fixture
def version_1(tmp_path):
    return Evaluation(shutil.copytree(VERSION_1 / "initial", tmp_path / "initial"))


def make_version_1_config(api, **changes):
    return make_remote_config(
        api, panel=str(VERSION_1 / "panel.csv"), max_cases=None, rules=Rules(max_turns=2), **changes
    )


def test_version_1_is_reused_and_then_bound_to_the_url(api, version_1):
    evaluation = evaluate(make_version_1_config(api), version_1.path, "initial")
    assert rate_dialogues(api, evaluation, 0) == {"row-1": 1, "row-2": 3, "row-3": 7, "row-4": 9}
    assert len(evaluation.reused_cases) == 4
    assert not api.requests
    with servers.serve_chat_api() as other:
        with pytest.raises(UserError, match="base_url"):
            evaluate(make_version_1_config(other), version_1.path)
        assert set(rate_dialogues(other, evaluation, 0).values()) == {0}


def test_version_1_rating_does_not_apply_to_a_replayed_dialogue(api, version_1):
    case = delete_first_line(version_1.log.path)
    api.answer = lambda request: servers.make_speech("Other text.")
    goals = rate_dialogues(api, evaluate(make_version_1_config(api), version_1.path), 0)
    assert goals == {"row-1": 1, "row-2": 3, "row-3": 7, "row-4": 9} | {case: 0}


def test_version_1_is_paired_with_a_new_evaluation_and_clustered_by_situation(api, version_1, tmp_path):
    config = make_version_1_config(api, agent=api.make_endpoint(model="new"))
    evaluation = evaluate(config, tmp_path / "new")
    rate_dialogues(api, evaluation, 6)
    for _ in range(2):  # Before and after the old directory is upgraded.
        (comparison,) = report([tmp_path]).comparisons
        old, new = comparison.rows
        assert (old.means["goal"].value, old.means["goal"].low, old.means["goal"].high) == (5, 2, 8)
        assert (new.differences["goal"].value, new.differences["goal"].cases, comparison.cluster_count) == (1, 4, 2)
        rate_dialogues(api, evaluate(make_version_1_config(api), version_1.path, "initial"), 0)
    original = Evaluation(VERSION_1 / "initial")
    assert evaluation.get_version_1_comparability(*evaluation.read_judges()) == original.get_comparability(
        *original.read_judges()
    )
