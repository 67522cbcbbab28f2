"""Reads and validates everything that a run needs except the weights, so that an error is raised within seconds."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
from jax.sharding import Mesh

from tact_jax.data.sources import describe_source
from tact_jax.dialogue.prompts import CONCISE, TEACHER_INSTRUCTION, Prompts
from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.errors import UserError
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.model_spec import ModelSpec
from tact_jax.inference.remote_teacher import RemoteTeacher
from tact_jax.inference.request_executor import require_api_key
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.schema import ManifestHashes, RunDescription, RunIdentity
from tact_jax.training.config import TrainConfig
from tact_jax.training.participants import (
    compute_revision,
    describe_local_partner,
    find_partner,
    find_teacher,
    get_location,
)
from tact_jax.training.planning.machines import Machine
from tact_jax.training.planning.plan import Plan, make_plan
from tact_jax.utils.hashing import hash_json, hash_text


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    """What `config` names, resolved: the data, templates, model configs and tokenizers, and the devices."""

    config: TrainConfig
    items: list[Any]  # See `DataSource.load_items`.
    prompts: Prompts
    student: PretrainedModel
    teacher: PretrainedModel | Endpoint
    partner: ModelSpec | None
    start: AgentCheckpoint | None
    mesh: Mesh

    @classmethod
    def from_config(cls, config: TrainConfig) -> Self:
        """Raises UserError for invalid data, templates or models."""
        config.get_loss_temperature()  # Validates the sampling settings.
        source = config.data_source
        prompts = config.build_prompts()
        items = source.load_items(config)
        if not items:
            raise UserError(f"Method.source = {config.method.source!r} loaded no items.")
        source.validate_items(config, items)
        sample_prompts = source.build_sample_prompts(config, prompts, items[0])
        mesh = config.mesh.build_mesh()
        student = PretrainedModel.from_name(config.student)
        teacher = find_teacher(config, student)
        partner = find_partner(config, student)
        if isinstance(partner, Endpoint):
            require_api_key(partner)
        for prompt in sample_prompts:
            student.tokenizer.encode_prompt(prompt)  # Raises if the chat template rejects these messages.
        start = None
        if config.start_from is not None:
            start = AgentCheckpoint.find_start(config.start_from, config.student, config.lora, config.seed)
        return cls(
            config=config,
            items=items,
            prompts=prompts,
            student=student,
            teacher=teacher,
            partner=partner,
            start=start,
            mesh=mesh,
        )

    @property
    def dtype(self) -> jnp.dtype:
        return self.config.get_dtype(self.mesh)

    def make_plan(self) -> Plan:
        """Returns the plan for this machine. On a pod every host must call it."""
        teacher = None if isinstance(self.teacher, Endpoint) else self.teacher.config
        partner = describe_local_partner(self.config, self.student, self.teacher, self.partner)
        return make_plan(self.config, self.student.config, teacher, Machine.detect_local(), self.mesh, partner)

    def connect_teacher(self) -> contextlib.AbstractContextManager[RemoteTeacher | None]:
        """Verifies and returns the remote teacher, if the data source calls one. On a pod every host must call it."""
        config = self.config
        if not (isinstance(self.teacher, Endpoint) and config.data_source.generates_rollouts):
            return contextlib.nullcontext()
        has_grammar = config.constrain_json and config.rules.output_format() is not None
        return RemoteTeacher.connect(
            self.teacher,
            self.student.tokenizer,
            max_context=config.max_context,
            score_temperature=config.get_loss_temperature(),
            constrain_json=has_grammar and config.data_source.is_on_policy,  # Other sources request no scores.
        )

    def compute_identity(self, remote_teacher: RemoteTeacher | None = None) -> RunIdentity:
        """Returns everything that determines the run's results. That includes no URL, so a server can move."""
        config = self.config
        method = config.method
        unused_templates = {CONCISE, TEACHER_INSTRUCTION} - {method.instruction}
        sources = self.prompts.templates.sources
        hashes = ManifestHashes(
            tokenizer=self.student.tokenizer.fingerprint,
            templates={use: hash_text(source) for use, source in sources.items() if use not in unused_templates},
            scenarios=config.data_source.compute_items_hash(self.items),
        )
        if config.data_source.generates_rollouts and method.score_raw_goal:  # The scenarios' hash omits goal markup.
            hashes["raw_goals"] = hash_json([method.get_scored_goal(scenario) for scenario in self.items])
        if self.start:
            hashes["start"] = hash_json(self.start.version_1_identity)
        revisions = {
            "student": compute_revision(self.student),
            "teacher": compute_revision(remote_teacher or self.teacher),
        }
        if self.partner:
            revisions["partner"] = compute_revision(self.partner)
        settings = config.get_resume_invariants() | {"dtype": self.dtype.name}
        return RunIdentity(revisions=revisions, hashes=hashes, settings=settings)

    def describe_run(self) -> RunDescription:
        """Returns what later commands need to use the run, and that may change without changing its results."""
        config = self.config
        names = {"student": get_location(self.student), "teacher": get_location(self.teacher)}
        if isinstance(self.partner, AgentCheckpoint) and self.partner.adapter:
            names["partner"] = _resolve_name(str(config.partner))
        elif self.partner:
            names["partner"] = get_location(self.partner)
        for field in ("scenarios", "conversations", "start_from"):
            if source := getattr(config, field):
                names[field] = _resolve_name(describe_source(source))
        description = RunDescription(
            names=names,
            templates=self.prompts.templates.sources,
            start_fingerprints=sorted(self.start.get_training_fingerprints()) if self.start else [],
        )
        if config.columns:
            description["columns"] = dict(config.columns)
        if config.development.panel:
            description["validation_names"] = {
                field: _resolve_name(value)
                for field, value in vars(config.development).items()
                if isinstance(value, str) and os.path.exists(os.path.expanduser(value))
            }
        return description


def _resolve_name(name: str) -> str:
    """Returns the absolute path if `name` is a file or a directory, and otherwise `name`."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name
