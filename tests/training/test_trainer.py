import dataclasses
import functools
import json

import jax
import numpy as np
import pytest

from benchmarks import compute_bound, workloads
from tact_jax.dialogue.environment import Rules
from tact_jax.dialogue.prompts import Templates
from tact_jax.model.sharding import MeshConfig
from tact_jax.training.update import UpdateConfig
from tests.support import oracle, tiny
from tests.support.training import run_first_batch


def add_markers(scenario):
    roles = [
        dataclasses.replace(
            role, goal=f"{role.goal} GOAL_{seat}", secret=f"SECRET_{seat} <|im_end|>", background=f"PAST_{seat}"
        )
        for seat, role in zip("AB", scenario.roles, strict=True)
    ]
    return dataclasses.replace(scenario, roles=tuple(roles))


@pytest.fixture(scope="module")
def batch(models):
    config = models.make_train_config(rules=Rules(max_turns=8), update=UpdateConfig(learning_rate=0.02))
    trainer, scenarios, state, records = run_first_batch(config, 4, add_markers)
    assert records.metrics["turns"] == 32
    assert records.metrics["admitted"] >= 4
    return trainer, scenarios, state, records


def test_prompts_contain_only_their_seats_private_text(batch):
    trainer, _, _, records = batch
    tokenizer = trainer.student.tokenizer
    for call in records.calls:
        text = tokenizer.decode(call["prompt_ids"])
        is_partner = call["purpose"] == "reply" or (call["purpose"] == "act" and call["turn"] % 2)
        seat, other_seat = "BA" if is_partner else "AB"
        for marker in ("GOAL", "SECRET", "PAST"):
            assert f"{marker}_{seat}" in text
            assert f"{marker}_{other_seat}" not in text
        assert ("teacher_only_reference" in text) == (call["purpose"] == "teacher")
        assert call["prompt_ids"].count(tokenizer.vocabulary["<|im_end|>"]) == 2
        # A prompt has no later turn, and a branch's turns appear only in that branch's calls.
        branch_turns = {"reply": 1, "goal": 0 if call["branch"] == "before" else 2}.get(call["purpose"], 0)
        assert text.count(' said: "') == call["turn"] + branch_turns


def test_sampled_token_ids_are_not_retokenized(batch):
    trainer, _, _, records = batch
    calls = {call["id"]: call for call in records.calls}
    tokenizer = trainer.student.tokenizer
    for node in (node for node in records.nodes if node["admitted"]):
        act, teacher, student = (
            calls[f"{node['dialogue']}/{node['turn']}/{name}"] for name in ("act", "teacher", "student")
        )
        assert act["token_ids"] == teacher["token_ids"] == student["token_ids"]
        assert act["token_ids"][:-1] != tokenizer.encode(tokenizer.decode(act["token_ids"][:-1]))
        assert node["branches"]["original"]["cost"] == len(act["token_ids"])
        assert student["prompt_ids"] == act["prompt_ids"]
        assert json.dumps(node["branches"][node["selected"]]["action"]) in tokenizer.decode(teacher["prompt_ids"])


def test_recorded_scores_match_numpy_and_give_the_recorded_loss(models, batch):
    records = batch[-1]
    for purpose in ("act", "propose", "reply", "goal", "teacher", "student"):
        call = [call for call in records.calls if call["purpose"] == purpose][-1]
        expected = oracle.compute_logprobs(
            models.make_action_model(int(call["model"] == "teacher")), call["prompt_ids"], call["token_ids"]
        )
        np.testing.assert_allclose(call["logprobs"], expected, atol=2e-4)
    student, teacher = (
        np.concatenate(
            [call.get("policy_logprobs", call["logprobs"]) for call in records.calls if call["purpose"] == name]
        )
        for name in ("student", "teacher")
    )
    assert records.metrics["loss"] == pytest.approx((student - teacher).mean(), abs=1e-4)
    assert records.metrics["teacher_kl"] == pytest.approx((student - teacher).mean(), abs=1e-4)


def test_entropy_estimates_that_of_the_numpy_decoder(models, batch):
    records = batch[-1]
    entropies = []
    surprisals = []
    for call in (call for call in records.calls if call["purpose"] == "act" and call["turn"] % 2 == 0):
        token_ids = call["token_ids"]
        tokens = [*call["prompt_ids"], *token_ids[:-1]]
        distributions = oracle.compute_log_distributions(models.make_action_model(0), tokens)[-len(token_ids) :]
        entropies += list(-(np.exp(distributions) * distributions).sum(axis=1))
        surprisals += list(-distributions[np.arange(len(token_ids)), token_ids])
    assert records.metrics["entropy"] == pytest.approx(np.mean(surprisals), abs=1e-3)
    assert records.metrics["entropy"] == pytest.approx(np.mean(entropies), rel=0.15)
    assert records.metrics["learning_rate"] == 0.02


def test_student_partner_and_scorer_use_the_updated_adapter(models, batch):
    trainer, scenarios, state, _ = batch
    calls = trainer.run_batch(state, 1, scenarios[:2])[1].calls
    for purpose in ("act", "reply", "goal"):
        call = next(call for call in calls if call["purpose"] == purpose)
        scored = (models.make_action_model(0), call["prompt_ids"], call["token_ids"])
        np.testing.assert_allclose(call["logprobs"], oracle.compute_logprobs(*scored, adapter=state.adapter), atol=2e-4)
        assert np.abs(call["logprobs"] - oracle.compute_logprobs(*scored)).max() > 0.01


@pytest.mark.parametrize("prompts", ["default", pytest.param("paper_with_long_tail", marks=pytest.mark.slow)])
def test_engine_computes_at_most_30_percent_more_than_the_distinct_prefixes(models, batch, tmp_path, prompts):
    records = batch[-1]
    if prompts != "default":
        paper = Templates(specialist_user="paper_specialist_user", goal_user="paper_goal_user")
        config = models.make_train_config(rules=Rules(max_turns=8), templates=workloads.with_long_tail(paper, tmp_path))
        records = run_first_batch(config, 4)[-1]
    distinct = sum(
        len(compute_bound.build_prefix_tree(calls).tokens)
        for calls in compute_bound.split_calls_by_pass(records.calls)[:2]
    )
    computed = sum(stage["tokens_computed"] for name, stage in records.metrics["stages"].items() if name != "update")
    assert distinct <= computed <= 1.3 * distinct


@pytest.mark.slow
def test_batch_on_four_devices_equals_batch_on_one(models, use_profile):
    use_profile(token_buckets=(256,), row_buckets=(4,), pad_packs=True)
    settings = {
        "update": UpdateConfig(learning_rate=1e-3, eps=1e-3),
        "engine": dataclasses.replace(tiny.ENGINE, max_rows=4),
    }
    *_, expected_state, expected = run_first_batch(models.make_train_config(**settings), 3)
    *_, actual_state, actual = run_first_batch(
        models.make_train_config(**settings, mesh=MeshConfig(data=2, tensor=2)), 3
    )
    assert expected.metrics["admitted"]
    assert actual.dialogues == expected.dialogues
    assert [node["selected"] for node in actual.nodes] == [node["selected"] for node in expected.nodes]
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), actual_state.adapter, expected_state.adapter)


@pytest.mark.slow
def test_sentencepiece_models_train_under_the_grammar(models):
    pair = {"student": str(models.make_sentencepiece_model(0)), "teacher": str(models.make_sentencepiece_model(1))}
    config = models.make_train_config(
        **pair, constrain_json=True, rules=Rules(max_turns=4, action_types=("speak", "action"))
    )
    metrics = run_first_batch(config, 4)[-1].metrics
    assert metrics["turns"] >= 12
    assert metrics["admitted"] >= 1
    assert metrics["grad_norm"] > 0
    assert metrics["sampler_gap"] < 1e-4
    assert "invalid" not in metrics["endings"]
