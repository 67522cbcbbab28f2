import dataclasses

import pytest

import gin
from tact_jax.cli import gin_config
from tact_jax.dialogue.environment import Rules
from tact_jax.errors import UserError
from tact_jax.evaluation.config import EvalConfig


@gin.configurable
@dataclasses.dataclass(frozen=True, kw_only=True)
class BudgetRules(Rules):
    word_count: int = 200


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # As under `python -m`.


def read_config(tmp_path, content):
    (tmp_path / "mine.gin").write_bytes(content if isinstance(content, bytes) else content.encode())
    return gin_config.read_train_config(["quickstart.gin", "mine.gin"], [], {})[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_ending", ["\r\n", "\r"])
def test_file_and_include_are_decoded(tmp_path, encoding, line_ending):
    (tmp_path / "inner.gin").write_bytes(f"MAX_TURNS = 4{line_ending}SEED = 3".encode(encoding))
    config = read_config(tmp_path, f'include "inner.gin"{line_ending}TrainConfig.scenarios = "café"'.encode(encoding))
    assert (config.rules.max_turns, config.seed, config.scenarios) == (4, 3, "café")


def test_working_directory_does_not_affect_shipped_includes(tmp_path):
    (tmp_path / "models").mkdir()
    assert read_config(tmp_path, 'include "models/qwen3_5_4b_27b.gin"').student.startswith("Qwen/")
    (tmp_path / "models/smollm2.gin").write_text('TrainConfig.student = "mine"')
    assert read_config(tmp_path, "").student.startswith("HuggingFaceTB/")
    assert read_config(tmp_path, 'include "models/smollm2.gin"').student == "mine"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('include "mine.gin"', "mine.gin includes itself"),
        ('include "other.gin"', "mine.gin -> other.gin -> mine.gin"),
        ('include "missing.gin"', r"missing.gin, which .*mine.gin includes"),
        ("SEED = %SEED", "refers to itself"),
        ("SEED = %OTHER", "Nothing defines the gin macro %OTHER"),
        ("TrainConfig.rules = @Rules", r"must be a call such as @Rules\(\)"),
        ("SEED = 1\nSEED 2", "mine.gin, line 2"),
        ("SEED = 1\n# Kovač".encode("cp1250"), "mine.gin, line 2: .*Save it as UTF-8"),
    ],
)
def test_invalid_file_is_refused(tmp_path, content, message):
    (tmp_path / "other.gin").write_text('include "mine.gin"')
    with pytest.raises(UserError, match=message):
        read_config(tmp_path, content)
    assert read_config(tmp_path, "SEED = 5").seed == 5


def test_model_is_evaluated_with_the_training_bindings(tmp_path, models):
    bindings = [
        "BudgetRules.word_count = 30",
        "TrainConfig.rules = @BudgetRules()",
        "mine/Templates.act_system = 'concise'",
        "TrainConfig.templates = @mine/Templates()",
        "mine/Sampling.max_tokens = 9",
        "TrainConfig.sampling = @mine/Sampling()",
        "TrainConfig.constrain_json = True",
    ]
    model = str(models.make_random_model("qwen3_5"))
    (tmp_path / "config.gin").write_text(gin_config.parse_config([], bindings))
    configs = [
        gin_config.build_configurable(EvalConfig, agent=model),
        gin_config.read_eval_config([], bindings, model),
        gin_config.read_eval_config(["config.gin"], [], model),
    ]
    for config in configs:
        assert (config.rules, config.templates.act_system) == (BudgetRules(word_count=30), "concise")
        assert (config.constrain_json, config.sampling.max_tokens, config.sampling.temperature) == (True, 9, 0.7)

    overrides = [
        "EvalConfig.rules = @Rules()",
        "EvalConfig.constrain_json = False",
        "evaluation/Sampling.max_tokens = 7",
    ]
    config = gin_config.read_eval_config([], [*overrides, *bindings], model)
    assert (config.rules, config.constrain_json, config.sampling.max_tokens) == (Rules(), False, 7)
