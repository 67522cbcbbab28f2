"""The settings that decide how an agent responds."""

import dataclasses
from typing import Any, Self

from pydantic import StrictBool

from tact_jax.dialogue.environment import ChatRules, Rules
from tact_jax.dialogue.prompts import CONCISE, Templates
from tact_jax.inference.endpoint import Endpoint, parse_model_name
from tact_jax.inference.hardware import Hardware
from tact_jax.language_model import Sampling
from tact_jax.runs.agents import read_training_record
from tact_jax.runs.identity import deserialize_rules
from tact_jax.runs.schema import TrainingRecord
from tact_jax.utils.validation import PathString, validate_fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class AgentConfig:
    """An agent's weights, prompts, rules and sampling. `for_agent` fills in those of its training."""

    agent: PathString | Endpoint  # A run directory, an export, a PEFT adapter, a model or an endpoint.
    step: int | str | None = None
    base: PathString | None = None  # Overrides the location of the model under a run or an adapter.
    concise: StrictBool = False
    constrain_json: StrictBool = False
    rules: Rules = Rules()
    sampling: Sampling = Sampling(temperature=0.7)
    templates: Templates = Templates()
    hardware: Hardware = Hardware()

    def __post_init__(self) -> None:
        validate_fields(self)
        object.__setattr__(self, "agent", parse_model_name(self.agent))

    @classmethod
    def for_agent(cls, agent: str | Endpoint, **changes: Any) -> Self:
        """Uses the rules, prompts, grammar and token limit that a run or an export was trained with, then `changes`."""
        agent = parse_model_name(agent)
        training = None if isinstance(agent, Endpoint) else read_training_record(str(agent))
        inherited = cls._get_inherited_settings(training) if training else {}
        return cls(agent=agent, **inherited | changes)

    @classmethod
    def _get_inherited_settings(cls, training: TrainingRecord) -> dict[str, Any]:
        settings = training["settings"]
        return {
            "constrain_json": settings["constrain_json"],
            "rules": deserialize_rules(settings["rules"]),
            "sampling": dataclasses.replace(cls.sampling, max_tokens=settings["sampling"]["max_tokens"]),
            "templates": Templates.from_sources(training["templates"]),
        }

    @property
    def is_chat(self) -> bool:
        """Whether the agent exchanges plain messages, as with `chat.gin`."""
        return isinstance(self.rules, ChatRules)

    @property
    def instruction(self) -> str | None:
        """The template that is appended to the agent's system message."""
        return CONCISE if self.concise else None
