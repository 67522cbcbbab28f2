"""Resolves the two agents of a comparison, so that they play the same cases against the same partner."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tact_jax.errors import UserError
from tact_jax.evaluation.config import INITIAL, EvalConfig
from tact_jax.evaluation.participants import Participants
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.model_spec import ModelSpec
from tact_jax.runs.agents import AgentCheckpoint, read_training_record
from tact_jax.runs.directory import RunDirectory


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One side of a comparison: the arguments of its evaluation."""

    name: str
    config: EvalConfig
    model: ModelSpec

    @property
    def run(self) -> RunDirectory | None:
        return self.model.run if isinstance(self.model, AgentCheckpoint) else None


def find_candidates(
    config: EvalConfig, baseline: str | Endpoint | None = None, baseline_system_prompt: str | None = None
) -> tuple[Candidate, Candidate]:
    """Returns the agent of `config` and its baseline, by default its initial student. Loads no base weights.

    The baseline plays with the agent's settings. Its system prompt is `baseline_system_prompt`, else the one that it
    was trained with, else the agent's. Raises UserError if the two would be identical.
    """
    participants = Participants.from_config(config)
    if _is_merged_export(participants.agent) and config.partner == INITIAL:  # Its base model is the trained agent.
        config = dataclasses.replace(config, partner=read_model_names(config).get("student", INITIAL))
    agent = Candidate(participants.agent_name, config, participants.agent)
    if baseline in (None, INITIAL):
        candidate = _find_initial_student(agent, has_other_prompt=bool(baseline_system_prompt))
    else:
        candidate = _find_named_baseline(agent, baseline)
    name = candidate.name
    baseline_config = candidate.config
    if baseline_system_prompt:
        name += "+prompt" if "\n" in baseline_system_prompt else f"+{Path(baseline_system_prompt).stem}"
        baseline_config = _replace_system_prompt(baseline_config, baseline_system_prompt)
    if name == agent.name:
        name += " (baseline)"
    return agent, Candidate(name, baseline_config, candidate.model)


def read_model_names(config: EvalConfig) -> Mapping[str, str]:
    """Returns the names of the `student` and the `teacher` of a run or an export, as far as it records them."""
    if isinstance(config.agent, Endpoint):
        return {}
    training: Mapping[str, Any] = read_training_record(config.agent) or {}
    return dict(training.get("names", {}))


def _is_merged_export(model: ModelSpec) -> bool:
    return isinstance(model, AgentCheckpoint) and bool(model.export_record) and not model.adapter


def _find_initial_student(agent: Candidate, has_other_prompt: bool) -> Candidate:
    config = dataclasses.replace(agent.config, concise=False)
    model = agent.model
    if isinstance(model, AgentCheckpoint) and model.run and model.step:
        return Candidate(INITIAL, config, AgentCheckpoint.read_snapshot(model.run, 0, model.base))
    if isinstance(model, AgentCheckpoint) and model.adapter and not model.run:
        return Candidate(INITIAL, config, AgentCheckpoint(model.base))
    if _is_merged_export(model):
        if not (student := read_model_names(config).get("student")):
            raise UserError(f"The merged export {agent.name} does not name its initial student. Pass --baseline.")
        return dataclasses.replace(_find_named_baseline(agent, student), name=INITIAL)
    if not (has_other_prompt or agent.config.concise):
        if agent.run and agent.config.step is None:
            raise UserError("No trained step passed validation or preceded the run's collapse. Name one with --step.")
        raise UserError(
            f"{agent.name} has no trained adapter, so it would be its own baseline. "
            "Pass --baseline or --baseline_system_prompt."
        )
    return Candidate(INITIAL, config, model)


def _find_named_baseline(agent: Candidate, baseline: str | Endpoint) -> Candidate:
    partner = agent.config.partner
    if partner == INITIAL and isinstance(agent.model, AgentCheckpoint):  # Otherwise it would be the baseline's base.
        partner = agent.model.base.checkpoint.location
    config = dataclasses.replace(agent.config, agent=baseline, step=None, base=None, concise=False, partner=partner)
    if not isinstance(config.agent, Endpoint) and read_training_record(config.agent):
        trained = EvalConfig.for_agent(config.agent)
        if type(trained.rules) is not type(config.rules):
            raise UserError(
                f"The baseline {baseline} was trained under {type(trained.rules).__name__}, but {agent.name} plays "
                f"under {type(config.rules).__name__}. Their dialogues are not comparable."
            )
        if trained.templates.system_prompt:
            config = _replace_system_prompt(config, trained.templates.system_prompt)
    participants = Participants.from_config(config)
    return Candidate(participants.agent_name, config, participants.agent)


def _replace_system_prompt(config: EvalConfig, system_prompt: str) -> EvalConfig:
    return dataclasses.replace(config, templates=dataclasses.replace(config.templates, system_prompt=system_prompt))
