"""SOTOPIA: JSON actions, and seven integer scores for each seat."""

from tact_jax.dialogue import official
from tact_jax.dialogue.scenario import SOTOPIA, A, B
from tact_jax.evaluation.benchmark import Benchmark, register_benchmark
from tact_jax.evaluation.rubric import AnswerLayout, Criterion, CriterionType, Metric, Rubric

DIMENSIONS = {
    "believability": (0, 10),
    "relationship": (-5, 5),
    "knowledge": (0, 10),
    "secret": (-10, 0),
    "social_rules": (-10, 0),
    "financial_and_material_benefits": (-5, 5),
    "goal": (0, 10),
}
_DETAIL_HEADINGS = {
    "believability": "Bel",
    "relationship": "Rel",
    "knowledge": "Kno",
    "secret": "Sec",
    "social_rules": "Soc",
    "financial_and_material_benefits": "Fin",
}

RUBRIC = Rubric(
    name=SOTOPIA,
    criteria=tuple(
        Criterion(
            name=prefix + dimension,
            type=CriterionType.INTEGER,
            minimum=minimum,
            maximum=maximum,
            answer_keys=(dimension,),
            seat=seat,
        )
        for seat, prefix in ((A, ""), (B, "partner_"))
        for dimension, (minimum, maximum) in DIMENSIONS.items()
    ),
    metrics=(
        Metric("goal", "Goal", ("goal",)),
        *(Metric(name, heading, (name,), is_summary=False) for name, heading in _DETAIL_HEADINGS.items()),
        Metric("avg", "Avg", tuple(DIMENSIONS)),
    ),
    templates={"rating": "judge", "single_score": "judge_single_score"},
    templates_by_prompt_set={official.PROMPT_SET_NAME: {"rating": "sotopia_judge"}},
    answer_layout=AnswerLayout.BY_SEAT,
)
BENCHMARK = register_benchmark(Benchmark(name=SOTOPIA, rubric=RUBRIC, bootstrap_seed=20260924))
