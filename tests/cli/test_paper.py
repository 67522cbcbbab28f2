"""`paper.gin` on the real training list, with SOTOPIA's own prompts."""

import json
import subprocess
import sys

import pytest

from tact_jax.cli.main import main
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.runs.directory import RunDirectory
from tests.support import samples


@pytest.mark.real_data
@pytest.mark.sotopia
def test_paper_config_makes_an_update_and_passes_its_audit(models, data, tmp_path, monkeypatch, api):
    monkeypatch.setenv(
        "UV_CACHE_DIR", subprocess.check_output([sys.executable, "-m", "uv", "cache", "dir"], text=True).strip()
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TACT_DATA_MIRROR", api.url)  # A file that is not in the cache cannot be downloaded.
    episode_lines = (samples.fill_data_cache(data, tmp_path) / "sotopia_pi_episodes.jsonl").read_text().splitlines()
    run = RunDirectory(tmp_path / "run")
    # The tiny models' mesh, cache and adapter shapes, so that the programs of the other tests are reused.
    command = ["train", "--gin_file=paper.gin", f"--gin_file={models.write_gin_file()}", f"--run_dir={run.path}"]
    assert (
        main([*command, "--gin_bindings=DIALOGUES_PER_BATCH=4", "--gin_bindings=MAX_TURNS=2", "--max_updates=1"]) == 0
    )

    metrics = run.metrics()[-1]
    assert metrics["updates"] == 1
    assert metrics["grad_norm"] > 0
    assert not run.choice_path.exists()
    assert main(["audit", str(run.path), "--sample=0"]) == 0

    tokenizer = ChatTokenizer(models.make_action_model(0))
    calls = {call["id"]: call for call in run.read_calls(0)}
    scenario = run.read_dialogues(0)[0]["scenario"]
    episode = next(
        episode
        for episode in map(json.loads, episode_lines)
        if scenario["id"] == "/".join([episode["environment_id"], *episode["agent_ids"]])
    )
    raw_goal = episode["social_goals"][scenario["roles"][0]["name"]]
    assert "<" in raw_goal
    assert tokenizer.decode(calls["0/0/goal/before"]["token_ids"]) == raw_goal
    prompt = tokenizer.decode(calls["0/0/act"]["prompt_ids"])
    assert "none speak non-verbal communication action leave" in prompt
    assert "extra_info" not in prompt
    assert run.read_manifest()["templates"]["act_user"].startswith("{# sotopia-0.1.5")
