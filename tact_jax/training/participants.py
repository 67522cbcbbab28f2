"""Resolves a run's teacher and partner, local or remote, and names them in its manifest."""

from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.evaluation.config import INITIAL
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.model_spec import ModelSpec, find_model
from tact_jax.inference.remote_teacher import RemoteTeacher
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.training.config import TrainConfig
from tact_jax.training.planning.plan import LocalPartner
from tact_jax.utils.hashing import hash_json


def find_teacher(config: TrainConfig, student: PretrainedModel) -> PretrainedModel | Endpoint:
    """Raises UserError if a local teacher's tokens differ from the student's. Contacts no endpoint."""
    if isinstance(config.teacher, Endpoint):
        return config.teacher
    teacher = PretrainedModel.from_name(config.teacher)
    student.require_same_tokens(teacher)
    return teacher


def find_partner(config: TrainConfig, student: PretrainedModel) -> ModelSpec | None:
    """Returns the frozen partner, if there is one. Its tokenizer may differ from the student's."""
    if config.partner is None:
        return None
    return AgentCheckpoint(student) if config.partner == INITIAL else find_model(config.partner)


def describe_local_partner(
    config: TrainConfig, student: PretrainedModel, teacher: PretrainedModel | Endpoint, partner: ModelSpec | None
) -> LocalPartner | None:
    """Returns what `make_plan` needs to know of `partner`, or None if it takes no local memory."""
    if not isinstance(partner, AgentCheckpoint):
        return None
    loaded_checkpoints = [student.checkpoint]
    if isinstance(teacher, PretrainedModel) and not config.teacher_int8:
        loaded_checkpoints.append(teacher.checkpoint)
    return LocalPartner(
        config=partner.base.config,
        shares_weights=partner.base.checkpoint in loaded_checkpoints,
        lora_config=partner.settings,
    )


def compute_revision(model: PretrainedModel | ModelSpec | RemoteTeacher) -> str:
    """Returns the model's entry in the manifest's `revisions`. It is independent of the model's path or URL."""
    if isinstance(model, PretrainedModel):
        return model.checkpoint.get_revision()
    if isinstance(model, AgentCheckpoint):
        return "+".join(filter(None, (model.base.checkpoint.get_revision(), model.adapter_digest)))
    if isinstance(model, RemoteTeacher):
        return model.revision
    return f"endpoint:{model.model}:{hash_json([model.temperature, model.extra_body])[:16]}"


def get_location(model: PretrainedModel | ModelSpec) -> str:
    """Returns the location of the base weights, or `MODEL@URL` without any credential in the URL's path."""
    if isinstance(model, Endpoint):
        return f"{model.model}@{model.redact_path(model.base_url)}"
    return (model.base if isinstance(model, AgentCheckpoint) else model).checkpoint.location
