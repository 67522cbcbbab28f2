"""AgentSense: plain messages, a verdict on the agent's goals, and a change in the relationship."""

import dataclasses
from typing import TYPE_CHECKING, Any

from tact_jax.dialogue.environment import AgentSenseRules
from tact_jax.dialogue.prompts import Templates
from tact_jax.dialogue.scenario import AGENTSENSE
from tact_jax.evaluation.benchmark import Benchmark, register_benchmark
from tact_jax.evaluation.rubric import AnswerLayout, Criterion, CriterionType, Metric, Rubric
from tact_jax.language_model import Sampling

if TYPE_CHECKING:
    from tact_jax.evaluation.config import EvalConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class AgentSense:
    """The settings that replace an evaluation's rules, sampling and prompts on an AgentSense panel."""

    max_messages: int = 20
    temperature: float = 1.0
    max_tokens: int = 128
    system: str = "agentsense_system"
    opening: str = "agentsense_user"


def _get_config_overrides(config: EvalConfig) -> dict[str, Any]:
    settings = config.agentsense
    return {
        "constrain_json": False,
        "constrain_partner": False,
        "rules": AgentSenseRules(max_turns=settings.max_messages),
        "sampling": Sampling(temperature=settings.temperature, max_tokens=settings.max_tokens),
        "templates": Templates(act_system=settings.system, act_user=settings.opening, concise=config.templates.concise),
    }


RUBRIC = Rubric(
    name=AGENTSENSE,
    criteria=(
        Criterion(
            name="goal",
            type=CriterionType.INTEGER,
            minimum=0,
            maximum=1,
            answer_keys=("goal_achievement_score",),
            template="agentsense_goal",
        ),
        Criterion(
            name="relationship",
            type=CriterionType.NUMBER,
            minimum=-1,
            maximum=1,
            answer_keys=("relation_delta", "delta_relation"),
            template="agentsense_relationship",
        ),
    ),
    metrics=(Metric("goal", "Goal %", ("goal",), scale=100), Metric("relationship", "Rel", ("relationship",))),
    templates={
        "agentsense_goal": "agentsense_goal_judge",
        "agentsense_relationship": "agentsense_relationship_judge",
        "single_score": "judge_single_score",
    },
    answer_layout=AnswerLayout.SINGLE,
    temperature=0.1,
    max_tokens=2048,
)
BENCHMARK = register_benchmark(
    Benchmark(
        name=AGENTSENSE,
        rubric=RUBRIC,
        get_config_overrides=_get_config_overrides,
        bootstrap_seed=20260925,
        has_action_types=False,
        turns_heading="Messages",
    )
)
