"""The SOTOPIA panels and the paper's schedule, on the real files."""

import collections
import json

import pytest

from tact_jax.cli.gin_config import read_train_config
from tact_jax.data.datasets.episodes import read_episodes
from tact_jax.data.records import read_records
from tact_jax.data.sources import load_scenarios, reject_evaluation_scenarios
from tact_jax.data.split import compute_situation_key
from tact_jax.dialogue.scenario import compute_scenarios_hash
from tact_jax.errors import UserError
from tests.support import samples, servers

pytestmark = pytest.mark.real_data


@pytest.fixture
def cache(data, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with servers.serve_http(lambda handler: (404, b"", {})) as empty_mirror:
        monkeypatch.setenv("TACT_DATA_MIRROR", empty_mirror)
        yield samples.fill_data_cache(data, tmp_path)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_training_list_is_every_pairing_outside_all(cache, data):
    episodes = read_json_lines(cache / "sotopia_pi_episodes.jsonl")
    splits = json.loads((data / "sotopia_pi/used_env.json").read_text())
    training_ids = {*splits["SFT-round-1"], *splits["selftrain-round-2"]}
    expected = {
        "/".join([episode["environment_id"], *episode["agent_ids"]]): episode["social_goals"]
        for episode in episodes
        if episode["environment_id"] in training_ids
    }
    # The published file has several episodes of each pairing.
    (cache / "sotopia_pi_episodes.jsonl").write_text("\n".join(map(json.dumps, episodes + episodes[::-1])))
    training = load_scenarios("sotopia_pi")
    assert len(training) == 1129
    assert {case.id: {role.name: role.profile["raw_goal"] for role in case.roles} for case in training} == expected
    assert not any("_info>" in role.goal for case in training for role in case.roles)
    # The hash in the manifest of a run that version 0.2.0 trained on this list.
    assert compute_scenarios_hash(training) == "5c453cc13efae108d047775ddd6f997ef11f6911ebdfaa851ae6580675f433a7"


def test_truncated_episode_file_is_rejected(cache):
    path = cache / "sotopia_pi_episodes.jsonl"
    path.write_text("\n".join(path.read_text().splitlines()[:900]))
    with pytest.raises(UserError, match=r"sotopia_pi_episodes.jsonl has .* the published file has 1,129"):
        load_scenarios("sotopia_pi")


def test_panels_match_the_published_lists_and_share_no_situation(cache, data):
    all_cases, hard, development, training = (
        load_scenarios(f"sotopia_{name}") for name in ("all", "hard", "dev", "pi")
    )
    assert all_cases == load_scenarios(str(data / "sotopia"))
    assert len(all_cases) == 450
    pairings = {
        pairing["combo_id"]: (pairing["env_id"], *pairing["agent_ids"])
        for pairing in read_json_lines(cache / "env_agent_combo_storages.jsonl")
    }
    published = json.loads((data / "sotopia/hard_combos.json").read_bytes())
    assert len(hard) == 70
    assert {pairings[case.id] for case in hard} == {(case["env_id"], *case["agent_ids"]) for case in published}

    situations = [set(map(compute_situation_key, panel)) for panel in (all_cases, development, training)]
    assert len(development) == 90
    assert list(map(len, situations)) == [90, 90, 200]
    assert len(set.union(*situations)) == 380
    reject_evaluation_scenarios(training, "sotopia_pi", "sotopia_dev")
    for panel, name in ((hard, "sotopia_all"), (development, "sotopia_dev")):
        with pytest.raises(UserError, match=f"evaluation panel {name}"):
            reject_evaluation_scenarios(panel[-1:], "mine", "sotopia_dev")


def test_paper_schedule_cycles_over_scenarios(cache):
    config, _ = read_train_config(["paper.gin"], [], {})
    training = load_scenarios(config.scenarios)
    schedule = config.build_batch_sampler(training)
    batches = [[case for _, case in schedule.get_batch(number)] for number in range(59)]
    assert all(len({case.source_id for case in batch}) == 16 for batch in batches)
    visited = [case for batch in batches for case in batch]
    assert [case.source_id for case in visited] == ([case.source_id for case in visited[:200]] * 5)[:944]

    # A configuration repeats only where a scenario with four pairings gets a fifth visit: 20 * 144 / 200 on average.
    pairing_counts = collections.Counter(case.source_id for case in training)
    repeat_count = sum(pairing_counts[case.source_id] == 4 for case in visited[800:])
    assert len({case.id for case in visited}) == 944 - repeat_count == pytest.approx(931, abs=3)
    assert schedule.batches_per_pass == 71
    assert len(schedule.get_batch(70)) == 9


def test_repeated_episode_id_is_rejected_with_both_lines(data, tmp_path):
    episodes = read_json_lines(data / "sotopia_episodes/example_episodes.jsonl")[:3]
    episodes[2]["episode_id"] = episodes[0]["episode_id"]
    path = tmp_path / "episodes.jsonl"
    path.write_text("\n".join(map(json.dumps, episodes)))
    assert len(read_episodes(read_records(path)[:2])) == 2
    with pytest.raises(UserError, match=r"line 3: the episode_id .* is already used at .*line 1"):
        read_episodes(read_records(path))
