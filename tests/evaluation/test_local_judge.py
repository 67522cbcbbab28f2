"""A local judge's expected scores, against the NumPy decoder."""

import numpy as np
import pytest
from scipy.special import softmax

from benchmarks import judges
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.errors import UserError
from tact_jax.evaluation import judge_quality
from tact_jax.evaluation.config import JudgeConfig
from tact_jax.evaluation.judge import judge
from tact_jax.evaluation.rubric import Criterion, Rubric
from tact_jax.inference.local_model import LocalModel
from tact_jax.inference.model_pool import ModelPool
from tests.support import oracle, tiny
from tests.support.evaluations import read_reasons

RUBRIC = Rubric(
    criteria=[
        Criterion(name="resolved", question="Was it resolved?"),
        Criterion(name="tone", question="How polite?", type="integer", minimum=-1, maximum=11),
    ]
)


@pytest.fixture
def judged(played, models, monkeypatch):
    """One dialogue's scores and reasons, each criterion's prompt, and the number of tokens that the engine computed."""
    prompts = []
    usages = []
    compute_probabilities = LocalModel.compute_answer_probabilities

    async def record_prompt(self, prompt, answers, origin):
        prompts.append(self.tokenizer.encode_prompt(prompt)[0])
        usages.append(self.engine.usage)
        return await compute_probabilities(self, prompt, answers, origin)

    monkeypatch.setattr(LocalModel, "compute_answer_probabilities", record_prompt)
    played.log.path.write_bytes(played.log.path.read_bytes().splitlines(keepends=True)[0])
    config = JudgeConfig(model=str(models.make_random_model("qwen3_5")), rubric=RUBRIC)
    (key,) = judge([played], [config], pool=ModelPool(tiny.HARDWARE))
    (scores,) = played.read_scores(key).values()
    (reasons,) = read_reasons(played, key).values()
    return scores, reasons, prompts, usages[0]["judge"].tokens_computed


def test_scores_are_expectations_and_criteria_share_the_dialogue(judged, models):
    scores, reasons, (boolean_prompt, integer_prompt), computed_token_count = judged
    directory = models.make_random_model("qwen3_5")
    tokenizer = ChatTokenizer(directory)

    def compute_logprob(prompt, text):
        return oracle.compute_logprobs(directory, prompt, tokenizer.encode(text)).sum()

    expected_yes = softmax([compute_logprob(boolean_prompt, answer) for answer in ("Yes", "No")])[0]
    assert scores["resolved"] == pytest.approx(expected_yes, abs=2e-4)

    values = np.arange(-1, 12)
    weights = softmax([compute_logprob(integer_prompt, f'{{"score": {value}') for value in values])
    assert tokenizer.encode('{"score": 10')[:-1] == tokenizer.encode('{"score": 1')
    weights[values == 1] -= weights[values > 9].sum()
    assert scores["tone"] == pytest.approx(weights @ values / weights.sum(), abs=2e-4)
    assert reasons.keys() == {"resolved"}
    assert computed_token_count < 2 * len(boolean_prompt)  # For 15 answers and a reason.


def test_constructed_chats_are_balanced_and_long_ones_are_longer(tmp_path):
    dialogues = judges.write_constructed_chats(tmp_path).read_dialogues()
    lengths = {
        case: sum(len(turn["action"]["argument"]) for turn in line["turns"] if turn["seat"] == "A")
        for case, line in dialogues.items()
    }
    assert len(lengths) == 60
    for case, length in lengths.items():
        if case.endswith("short"):
            assert lengths[case.replace("short", "long")] > 3 * length
    assert sum("/success/" in case for case in lengths) == 30


@pytest.mark.parametrize(
    ("teacher", "is_kept"),
    [
        (None, False),
        ("HuggingFaceTB/SmolLM2-360M-Instruct@a10cc15", False),
        ("/models/SmolLM2-360M-Instruct", False),
        ("SmolLM2-360M-Instruct@http://127.0.0.1:8000/v1", True),
        ("Qwen/Qwen3.5-27B", True),
    ],
)
def test_teacher_is_the_default_judge_unless_measured_to_be_unreliable(teacher, is_kept):
    assert judge_quality.select_default_judge(teacher) == (teacher if is_kept else "HuggingFaceTB/SmolLM3-3B")


@pytest.mark.parametrize(
    ("name", "prompts", "expected"),
    [
        ("SmolLM2-360M-Instruct", "tact, expected score", "Do not rely on its scores"),
        ("SmolLM3-3B", "tact, one score a call", "has not been measured"),
        ("Qwen3.5-27B", "tact, expected score", "has not been measured"),
    ],
)
def test_warning_follows_the_measurement_and_not_the_size(name, prompts, expected):
    record = {"name": name, "parameters": 10**10, "identity": {"prompts": {"name": prompts}}}
    assert expected in judge_quality.get_quality_notes(record)[0]


def test_judge_that_exceeds_the_memory_is_refused(played, models, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 100)
    with pytest.raises(UserError, match="GB of memory"):
        judge([played], [JudgeConfig(model=str(models.make_random_model("qwen3_5")))], hardware=tiny.HARDWARE)
