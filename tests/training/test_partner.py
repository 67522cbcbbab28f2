"""Training against a frozen partner, local or remote."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from tact_jax.errors import RetryableError, UserError
from tact_jax.method.settings import Method
from tact_jax.training.config import TrainConfig
from tact_jax.training.inputs import Inputs
from tact_jax.training.loop import train
from tact_jax.training.schedule import Stopping
from tact_jax.training.update import UpdateConfig
from tact_jax.training.validation import Development
from tests.support import oracle, servers
from tests.support.training import snapshot_run


def make_config(models, batch_count, partner, **changes):
    update = UpdateConfig(learning_rate=0.02)
    return models.make_train_config(
        partner=partner, stopping=Stopping(max_batches=batch_count), update=update, **changes
    )


def is_partner_turn(call):
    return call["purpose"] == "reply" or (call["purpose"] == "act" and call["turn"] % 2 == 1)


def make_length_reply(request):
    return servers.make_speech(f"I have read {len(json.dumps(request['messages']))} characters.")


@pytest.mark.slow
def test_local_partner_keeps_its_adapter_through_updates_and_validation(models, tmp_path, api):
    api.answer = lambda request: servers.make_rating(5)
    partner_run = train(make_config(models, 1, partner=None), tmp_path / "partner").folder
    development = Development(panel="builtin_heldout", every=1, max_cases=1, judge=api.make_endpoint())
    config = make_config(models, 2, partner=partner_run.path, development=development, seed=1)
    run = train(config, tmp_path / "run").folder
    partner = Inputs.from_config(config).partner

    calls = run.read_calls(1)
    assert [call["model"] == "partner" for call in calls] == list(map(is_partner_turn, calls))
    for purpose in ("act", "reply"):
        call = next(call for call in calls if call["model"] == "partner" and call["purpose"] == purpose)
        scored = (models.make_action_model(0), call["prompt_ids"], call["token_ids"])
        np.testing.assert_allclose(
            call["logprobs"], oracle.compute_logprobs(*scored, adapter=partner.adapter), atol=2e-4
        )
        assert np.abs(call["logprobs"] - oracle.compute_logprobs(*scored)).max() > 0.01
    validation = json.loads((run.path / "development/00002/evaluation.json").read_text())
    assert validation["identity"]["partner"]["adapter"] == partner.adapter_digest
    assert TrainConfig.from_manifest(run.read_manifest()).partner == str(partner_run.path)
    for other_partner in (None, "initial"):
        with pytest.raises(UserError, match=r"revisions\.partner"):
            train(dataclasses.replace(config, partner=other_partner), run.path)


def test_plan_counts_a_partners_weights_only_if_it_loads_them(models, api):
    def make_plan(partner, **changes):
        return Inputs.from_config(models.make_train_config(partner=partner, **changes)).make_plan()

    teacher = str(models.make_action_model(1))
    other_family = make_plan(str(models.make_random_model("llama")))
    file_bytes = sum(path.stat().st_size for path in models.make_random_model("llama").glob("*.safetensors"))
    assert other_family.allocations["partner weights"] >= 0.9 * file_bytes
    assert list(other_family.engines) == ["teacher", "student", "partner"]
    assert "partner weights" not in make_plan("initial").allocations
    assert "partner weights" not in make_plan(teacher).allocations
    assert "partner weights" in make_plan(teacher, teacher_int8=True).allocations
    assert make_plan(f"mock@{api.url}").allocations == make_plan(None).allocations


@pytest.mark.slow
def test_remote_partner_outage_stores_nothing_and_the_run_resumes_at_another_url(models, tmp_path, api):
    api.answer = make_length_reply
    endpoint = api.make_endpoint()
    train(make_config(models, 1, endpoint), tmp_path / "interrupted")
    expected = shutil.copytree(tmp_path / "interrupted", tmp_path / "expected")
    first_batch = snapshot_run(expected)
    run = train(make_config(models, 2, endpoint), expected).folder
    partner_turns = [turn for dialogue in run.read_dialogues(1) for turn in dialogue["turns"] if turn["seat"] == "B"]
    assert partner_turns
    assert all(turn["action"]["argument"].startswith("I have read") for turn in partner_turns)

    outage_start = len(api.requests) + 4
    api.answer = lambda request: (503, "down") if len(api.requests) > outage_start else make_length_reply(request)
    with pytest.raises(RetryableError, match="503"):
        train(make_config(models, 2, endpoint), tmp_path / "interrupted")
    assert snapshot_run(tmp_path / "interrupted") == first_batch

    with servers.serve_chat_api() as moved_api:
        moved_api.answer = make_length_reply
        train(make_config(models, 2, moved_api.make_endpoint()), tmp_path / "interrupted")
    assert snapshot_run(tmp_path / "interrupted") == snapshot_run(expected)
    with pytest.raises(UserError, match=r"revisions\.partner"):
        train(make_config(models, 3, api.make_endpoint(model="another")), expected)


def test_rejected_partner_request_is_not_retryable(models, tmp_path, api):
    api.answer = lambda request: (400, "rejected")
    with pytest.raises(UserError, match="400") as error:
        train(make_config(models, 1, api.make_endpoint()), tmp_path)
    assert not isinstance(error.value, RetryableError)


def test_source_without_rollouts_refuses_a_partner():
    with pytest.raises(UserError, match="takes no partner"):
        TrainConfig(student="s", teacher="t", partner="p", conversations="c", method=Method(source="demonstrations"))
