"""The real download code, against a mirror on loopback."""

import collections
import dataclasses
import json
import subprocess

import pytest

from tact_jax.data.conversations import load_conversations
from tact_jax.data.datasets.downloads import FILES
from tact_jax.data.sources import load_scenarios, reject_evaluation_scenarios
from tact_jax.errors import UserError
from tests.support import samples, servers


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Maps a name in FILES to the bytes that are served at its address."""
    files = {"sdpo_sft": samples.make_sdpo_file(1000, False), "sdpo_preferences": samples.make_sdpo_file(1500, True)}
    files["agentsense"] = samples.make_agentsense_file()
    blob = subprocess.check_output(["git", "hash-object", "--stdin"], input=files["agentsense"]).decode().strip()
    monkeypatch.setitem(FILES, "agentsense", dataclasses.replace(FILES["agentsense"], git_blob=blob))

    def handle_request(handler):
        body = {f"/{FILES[name].address}": body for name, body in files.items()}.get(handler.path)
        return (404, b"", {}) if body is None else body if isinstance(body, tuple) else (200, body, {})

    with servers.serve_http(handle_request) as address:
        monkeypatch.setenv("TACT_DATA_MIRROR", address)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        yield files


def test_agentsense_panel_is_balanced_and_cached(mirror):
    panel = load_scenarios("agentsense")
    focal = collections.Counter((scenario.source_id, scenario.roles[0].name) for scenario in panel)
    assert (len(panel), len(focal), set(focal.values())) == (500, 200, {2, 3})
    assert set(collections.Counter((scenario.roles[0].name, scenario.first_seat) for scenario in panel).values()) == {
        125
    }
    mirror.clear()
    assert load_scenarios("agentsense") == panel
    with pytest.raises(UserError, match="evaluation panel agentsense"):
        reject_evaluation_scenarios(panel, "mine", None)


def test_preference_loss_starts_at_first_difference(mirror):
    pairs = load_conversations("sdpo_preferences", paired=True)
    actual = [[side.messages[index]["content"] for index in side.supervised_indices] for side in pairs[0]]
    expected = [
        list(map(samples.format_sdpo_action, side)) for side in (["No.", "Good."], ["Well, let me think.", "Maybe."])
    ]
    assert len(pairs) == 1500
    assert actual == expected
    assert list(load_conversations("sdpo_sft", paired=False)[0][0].supervised_indices) == [1, 3, 5, 7]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([samples.make_conversation("a", "b")], "item 1: this rejected conversation has no chosen"),
        ([samples.make_conversation("a", "b"), samples.make_conversation("c", "d")], "item 2: .* not a pair"),
        ([{"conversations": samples.make_conversation("a", "b")["conversations"][:1] * 2}] * 2, "must alternate"),
    ],
)
def test_invalid_preference_error_has_location(tmp_path, records, message):
    (tmp_path / "pairs.json").write_text(json.dumps(records))
    with pytest.raises(UserError, match=message):
        load_conversations(str(tmp_path / "pairs.json"), paired=True)


def test_held_out_scenario_is_rejected_under_any_id_or_seat_order():
    renamed = dataclasses.replace(load_scenarios("builtin_heldout")[1], id="mine", source_id="mine")
    with pytest.raises(UserError, match=r"builtin_heldout \('mine'\)"):
        reject_evaluation_scenarios([*load_scenarios("builtin"), renamed], "table", None)


@pytest.mark.real_data
def test_real_agentsense_sample_gives_its_two_person_instances(data):
    panel = load_scenarios(str(data / "agentsense/final_data_sample.jsonl"))
    assert sorted(scenario.id for scenario in panel) == ["agentsense-0", "agentsense-983"]
