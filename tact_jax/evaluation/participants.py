"""The models of an evaluation, resolved and validated before any weights load."""

import dataclasses
from pathlib import Path
from typing import Any, Self

from tact_jax.dialogue.context import Policy
from tact_jax.dialogue.prompts import CONCISE, PARTNER_SYSTEM_PROMPT, SYSTEM_PROMPT, Prompts
from tact_jax.errors import UserError
from tact_jax.evaluation.config import INITIAL, RUN, SELF, EvalConfig
from tact_jax.evaluation.records import SeedRecord
from tact_jax.inference.endpoint import Endpoint, split_model_at_url
from tact_jax.inference.model_pool import ModelPool
from tact_jax.inference.model_spec import ModelSpec, find_model
from tact_jax.inference.request_executor import RequestExecutor, require_api_key
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.directory import RunDirectory
from tact_jax.runs.seeds import compute_method_hash, get_method_name
from tact_jax.utils.hashing import hash_json


@dataclasses.dataclass(frozen=True)
class Participants:
    """The agent in seat A, its partner in seat B, and the teacher that the reverse KL is measured to."""

    config: EvalConfig
    agent: ModelSpec
    partner: ModelSpec
    teacher: AgentCheckpoint | None

    @classmethod
    def from_config(cls, config: EvalConfig, agent: ModelSpec | None = None) -> Self:
        """Resolves the names in `config`. `agent` replaces the lookup of `config.agent`."""
        agent = agent or find_model(config.agent, config.step, config.base)
        return cls(config, agent, _find_partner(config, agent), _find_teacher(config, agent))

    @property
    def run(self) -> RunDirectory | None:
        return self.agent.run if isinstance(self.agent, AgentCheckpoint) else None

    @property
    def agent_name(self) -> str:
        """The agent's default name in reports."""
        name = _get_short_name(self.config.agent)
        if isinstance(self.agent, AgentCheckpoint) and self.agent.run:
            if not self.agent.adapter:
                return self.config.instruction or INITIAL
            if method_name := get_method_name(self.agent.run):
                name = f"{method_name}/{name}"
            name += f"@{self.agent.step}"
        return self._add_instruction_suffix(name)

    def _add_instruction_suffix(self, name: str) -> str:
        return f"{name}+{CONCISE}" if self.config.concise else name

    def describe_seed(self, prompts: Prompts, name: str | None) -> SeedRecord | None:
        """Returns None unless the agent is one seed of a method. `name` is the user's name for the agent, if any."""
        if not (isinstance(self.agent, AgentCheckpoint) and self.run and (method_name := get_method_name(self.run))):
            return None
        step = self.config.step  # With None, each seed has its own step.
        if step is not None and not self.agent.adapter:
            name = name or self.agent_name
        settings = self.get_identity(prompts)["agent"] | {"adapter": None}
        return SeedRecord(
            name=name or self._add_instruction_suffix(method_name if step is None else f"{method_name}@{step}"),
            method=hash_json([compute_method_hash(self.run), str(step), settings])[:16],
            seed=self.run.read_manifest()["settings"]["seed"],
            step=self.agent.step or 0,
        )

    @property
    def partner_name(self) -> str:
        partner = self.config.partner
        return str(partner) if partner in (INITIAL, SELF) else _get_short_name(partner)

    @property
    def _is_partner_constrained(self) -> bool:
        if self.config.partner == SELF or self.config.constrain_partner is None:
            return self.config.constrain_json
        return self.config.constrain_partner

    def get_identity(self, prompts: Prompts, version_1: bool = False) -> dict[str, Any]:
        """Returns the `agent` and `partner` of the evaluation's identity, optionally in format version 1."""

        def get_model_identity(spec: ModelSpec) -> dict[str, Any]:
            return spec.version_1_identity if version_1 else spec.identity

        agent = get_model_identity(self.agent) | {
            "constrain_json": self.config.constrain_json,
            "instruction": self.config.instruction and prompts.templates.get_identity(CONCISE),
        }
        if self.teacher:
            agent["teacher"] = get_model_identity(self.teacher)
        partner = get_model_identity(self.partner) | {"constrain_json": self._is_partner_constrained}
        identity: dict[str, Any] = {"agent": agent, "partner": SELF if self.config.partner == SELF else partner}
        # A's system prompt is part of the agent, so that agents with different ones can be paired. B's is not.
        for owner, use in ((agent, SYSTEM_PROMPT), (identity, PARTNER_SYSTEM_PROMPT)):
            if use in prompts.templates.sources:
                owner[use] = prompts.templates.get_identity(use)["hash"]
        return identity

    def acquire_policies(self, pool: ModelPool, executor: RequestExecutor) -> tuple[Policy, Policy]:
        """Loads the models, and returns the policies of seats A and B."""
        for spec in (self.agent, self.partner):
            if isinstance(spec, Endpoint):
                require_api_key(spec)  # Before any weights load.
        if self.teacher:  # The largest weights load first, since each cache takes a share of the remaining memory.
            pool.acquire_model(self.teacher)
        config = self.config
        partner_instruction = config.instruction if config.partner == SELF else None
        return (
            Policy("agent", pool.acquire_model(self.agent, executor), config.constrain_json, config.instruction),
            Policy(
                "partner", pool.acquire_model(self.partner, executor), self._is_partner_constrained, partner_instruction
            ),
        )


def _find_teacher(config: EvalConfig, agent: ModelSpec) -> AgentCheckpoint | None:
    if config.teacher is None:
        return None
    if isinstance(agent, Endpoint):
        raise UserError("The reverse KL requires the agent's weights, but the agent is an endpoint. Omit --teacher.")
    if split_model_at_url(config.teacher):
        raise UserError("The reverse KL requires the teacher's weights, but --teacher is an endpoint.")
    if config.teacher != RUN:
        teacher = AgentCheckpoint.from_name(config.teacher)
    elif agent.run:
        if split_model_at_url(agent.run.read_manifest()["names"]["teacher"]):
            raise UserError(
                "The reverse KL requires local weights, but the run's teacher is remote. Set --teacher=MODEL."
            )
        teacher = AgentCheckpoint.find_teacher(agent.run)
    else:
        raise UserError(f"{config.agent} is not a run, so it has no teacher. Name one: --teacher=MODEL.")
    agent.base.require_same_tokens(teacher.base)
    return teacher


def _find_partner(config: EvalConfig, agent: ModelSpec) -> ModelSpec:
    if config.partner == SELF:
        return agent
    if config.partner != INITIAL:
        return find_model(config.partner)
    if isinstance(agent, Endpoint):
        raise UserError("The agent is an endpoint, which has no initial student to be its partner. Set --partner.")
    return AgentCheckpoint(agent.base)


def _get_short_name(model: str | Endpoint) -> str:
    return model.model if isinstance(model, Endpoint) else Path(model.partition("@")[0]).absolute().name
