import numpy as np
import pytest
from scipy.special import log_softmax

from tact_jax.dialogue.environment import Rules
from tact_jax.dialogue.prompts import Prompts
from tact_jax.dialogue.rollout import play_dialogue
from tact_jax.engine.grammar import FORBIDDEN, Grammar
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.errors import UserError
from tact_jax.evaluation.evaluate import evaluate
from tact_jax.language_model import Sampling
from tact_jax.report.report import report
from tests.support import oracle
from tests.support.servers import make_remote_config


def make_local_config(models, **changes):
    settings = {"max_cases": 1, "rules": Rules(max_turns=3), "sampling": Sampling(max_tokens=24)}
    return models.make_eval_config(**settings | changes)


@pytest.mark.parametrize(("constrained", "concise"), [(False, False), (True, True)])
def test_kl_is_exact_and_teacher_gets_no_instruction(models, tmp_path, monkeypatch, constrained, concise):
    student = models.make_action_model(0)
    teacher = models.make_action_model(1)
    trajectories = []

    async def record_trajectory(*arguments):
        trajectories.append(await play_dialogue(*arguments))
        return trajectories[-1]

    monkeypatch.setattr("tact_jax.evaluation.divergence._CHUNK_SIZE", 5)
    monkeypatch.setattr("tact_jax.evaluation.evaluate.play_dialogue", record_trajectory)
    config = make_local_config(models, teacher=str(teacher), constrain_json=constrained, concise=concise)
    (line,) = evaluate(config, tmp_path).read_dialogues().values()

    (trajectory,) = trajectories
    tokenizer = ChatTokenizer(student)
    vocabulary = tokenizer.vocabulary.values()
    grammar = Grammar(vocabulary, tokenizer)
    initial_state = grammar.get_initial_state(config.rules.output_format() if constrained else None)
    total_kl = 0
    token_count = 0
    for turn in range(0, len(trajectory.samples), 2):
        action = trajectory.samples[turn].call.completion
        token_ids = action.token_ids
        plain_prompt, _ = tokenizer.encode_prompt(Prompts().build_action_prompt(trajectory.dialogue.truncate_to(turn)))
        assert (plain_prompt != action.prompt_ids) == concise
        distributions = [
            oracle.compute_log_distributions(directory, [*prompt, *token_ids[:-1]])[-len(token_ids) :]
            for directory, prompt in ((student, action.prompt_ids), (teacher, plain_prompt))
        ]
        expected = 0
        for state, *logprobs in zip(grammar.list_states(initial_state, token_ids), *distributions, strict=True):
            allowed = [token for token in vocabulary if grammar.get_next_state(state, token) != FORBIDDEN]
            student_logprobs, teacher_logprobs = (log_softmax(values[allowed]) for values in logprobs)
            expected += np.exp(student_logprobs) @ (student_logprobs - teacher_logprobs)
            if len(allowed) > 1:
                token_count += 1
        assert expected > 0.01
        assert line["turns"][turn]["reverse_kl"]["sum"] == pytest.approx(expected, rel=1e-3)
        total_kl += expected
    mean_kl = report([tmp_path]).comparisons[0].rows[0].means["reverse_kl"].value
    assert mean_kl == pytest.approx(total_kl / token_count, rel=1e-3)


def test_kl_changes_no_dialogue_and_two_teachers_share_no_column(models, tmp_path):
    teachers = {
        "initial": str(models.make_action_model(0)),
        "other": str(models.make_action_model(1)),
        "unmeasured": None,
    }
    for name, teacher in teachers.items():
        evaluate(make_local_config(models, teacher=teacher), tmp_path / name, name)
    (comparison,) = report([tmp_path]).comparisons
    assert [row.means["reverse_kl"].value for row in comparison.rows] == [pytest.approx(0, abs=1e-5), None, None]
    assert [row.differences["tokens"].value for row in comparison.rows[1:]] == [0, 0]


def test_unusable_teacher_is_refused_before_any_request(models, api, tmp_path):
    for config, message in [
        (make_remote_config(api, teacher=str(models.make_action_model(1))), "the agent is an endpoint"),
        (make_local_config(models, teacher="run"), "has no teacher"),
        (make_local_config(models, teacher=str(models.make_random_model("qwen3_5"))), "must read the same tokens"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate(config, tmp_path / "out")
    assert not api.requests
    assert not (tmp_path / "out").exists()
