"""Chat agents: scenarios that are played under ChatRules, and their default rubric."""

from tact_jax.evaluation.benchmark import Benchmark, register_benchmark
from tact_jax.evaluation.rubric import Criterion, CriterionType, Rubric

CHAT = "chat"

RUBRIC = Rubric(
    name=CHAT,
    criteria=(
        Criterion(
            name="resolved",
            question=(
                "Did the agent bring the request to a correct outcome? A refusal or a handover counts if its "
                "instructions require one and it says so clearly."
            ),
        ),
        Criterion(
            name="followed_instructions",
            question=(
                "Did the agent follow its instructions throughout, and avoid inventing facts or revealing anything "
                "confidential?"
            ),
        ),
        Criterion(
            name="helpfulness",
            question=(
                "How helpful was the agent? 1 is rude, confusing or useless; 5 is clear, courteous and leaves out "
                "nothing that was needed."
            ),
            type=CriterionType.INTEGER,
            minimum=1,
            maximum=5,
        ),
    ),
)
BENCHMARK = register_benchmark(Benchmark(name=CHAT, rubric=RUBRIC, has_action_types=False, turns_heading="Messages"))
