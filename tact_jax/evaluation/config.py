"""The settings of an evaluation and of a judge."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, StrictBool

from tact_jax.data.sources import ScenarioSource, describe_source
from tact_jax.evaluation.benchmark import get_benchmark
from tact_jax.evaluation.benchmarks.agentsense import AgentSense
from tact_jax.evaluation.records import INITIAL
from tact_jax.evaluation.rubric_file import RubricSource
from tact_jax.inference.agent_config import AgentConfig
from tact_jax.inference.endpoint import Endpoint, parse_model_name
from tact_jax.inference.hardware import Hardware
from tact_jax.runs.schema import TrainingRecord
from tact_jax.utils.validation import PathString, validate_fields

__all__ = ["INITIAL", "RUN", "SELF", "AgentSense", "EvalConfig", "Hardware", "JudgeConfig"]

SELF = "self"  # As a partner: the agent itself.
RUN = "run"  # As a teacher: the teacher of the agent's run.


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig(AgentConfig):
    """An agent, its partner and the cases that they play."""

    partner: PathString | Endpoint = INITIAL  # Or SELF, or any value that `agent` accepts.
    teacher: PathString | None = None  # A local model to measure the reverse KL to, or RUN.
    panel: ScenarioSource = "builtin_heldout"  # A name, a path or a list of rows.
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)  # See `load_scenarios`.
    max_cases: PositiveInt | None = None  # The size of a seeded sample of the panel.
    seed: NonNegativeInt = 0
    constrain_partner: StrictBool | None = None  # None: equal to `constrain_json`.
    agentsense: AgentSense = AgentSense()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "partner", parse_model_name(self.partner))

    @classmethod
    def _get_inherited_settings(cls, training: TrainingRecord) -> dict[str, Any]:
        """Adds a run's frozen partner and column mapping."""
        manifest: Mapping[str, Any] = training
        return super()._get_inherited_settings(training) | {
            "partner": manifest.get("names", {}).get("partner", INITIAL),
            "columns": manifest.get("columns", {}),
        }

    @property
    def panel_name(self) -> str:
        return Path(describe_source(self.panel)).name

    def for_benchmark(self, name: str) -> Self:
        """Returns this config with the settings that the benchmark prescribes."""
        return dataclasses.replace(self, **get_benchmark(name).get_config_overrides(self))


@dataclasses.dataclass(frozen=True, kw_only=True)
class JudgeConfig:
    """A judge model, its rubric and its sampling."""

    model: str | Endpoint | None = None  # None: see `select_default_judge`.
    rubric: RubricSource | None = None  # See `load_rubric`. None: the benchmark's. A function needs no model.
    temperature: NonNegativeFloat | None = None  # Of an endpoint. None: the rubric's.
    max_tokens: PositiveInt | None = None  # Of an endpoint's answer. None: the rubric's.
    passes: PositiveInt = 2  # Attempts to get a valid answer from an endpoint.
    explain: StrictBool = True  # A local model also writes a reason for the primary criterion of a YAML or chat rubric.
    # Each of these replaces the rubric's template of the same name.
    rating: str | None = None
    single_score: str | None = None
    agentsense_goal: str | None = None
    agentsense_relationship: str | None = None

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def template_overrides(self) -> dict[str, str]:
        names = ("rating", "single_score", "agentsense_goal", "agentsense_relationship")
        return {name: template for name in names if (template := getattr(self, name))}
