"""A complete benchmark in one file: its cases, its rules, its rubric and its report columns."""

import dataclasses

from tact_jax.data.datasets.registry import Dataset, register_dataset
from tact_jax.data.sources import load_scenarios
from tact_jax.dialogue.environment import Rules
from tact_jax.evaluation.benchmark import Benchmark, register_benchmark
from tact_jax.evaluation.rubric import Criterion, CriterionType, Metric, Rubric

POLITENESS = Criterion(name="politeness", question="How polite?", type=CriterionType.INTEGER, minimum=1, maximum=5)


def build_panel():
    return [dataclasses.replace(scenario, benchmark="manners") for scenario in load_scenarios("builtin_heldout")[:3]]


register_dataset(Dataset(name="manners", panels={"manners": build_panel}))
register_benchmark(
    Benchmark(
        name="manners",
        get_config_overrides=lambda config: {"rules": Rules(max_turns=2)},
        rubric=Rubric(criteria=[POLITENESS], metrics=[Metric("politeness", "Polite", ("politeness",))]),
    )
)
