"""The metrics that a report shows, with their headings and precision."""

import dataclasses

from tact_jax.evaluation.benchmark import Benchmark
from tact_jax.evaluation.rubric import Rubric
from tact_jax.report import behaviour


@dataclasses.dataclass(frozen=True)
class MetricFormat:
    """How a table shows one metric. `digits` is its number of decimals."""

    heading: str
    digits: int = 2
    is_shown: bool = True  # False if it does not apply to the benchmark. results.csv still has it.


def get_metric_formats(benchmark: Benchmark, rubric: Rubric) -> dict[str, MetricFormat]:
    """Returns every metric by name, in column order: the rubric's, then length, then behaviour."""
    formats = {
        **{metric.name: MetricFormat(metric.heading) for metric in rubric.metrics},
        "tokens": MetricFormat("Tokens", digits=1),
        "turns": MetricFormat(benchmark.turns_heading),
    }
    for name, heading in behaviour.HEADINGS.items():
        is_shown = benchmark.has_action_types or name not in behaviour.ACTION_CATEGORIES
        formats[name] = MetricFormat(heading, digits=3 if name == "reverse_kl" else 1, is_shown=is_shown)
    if not benchmark.has_action_types:
        formats["speak_tokens"] = MetricFormat("Tokens per message", digits=1)
    return formats
