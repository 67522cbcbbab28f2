"""The settings of a training run, and their form in its manifest."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import jax.numpy as jnp
from jax.sharding import Mesh
from pydantic import Field, NonNegativeInt, PositiveInt, StrictBool

from tact_jax.data.sources import ScenarioSource
from tact_jax.dialogue.environment import Rules
from tact_jax.dialogue.prompts import Prompts, Templates, make_inline_template
from tact_jax.engine.settings import EngineConfig
from tact_jax.errors import UserError
from tact_jax.evaluation.config import SELF
from tact_jax.inference.endpoint import Endpoint, parse_model_name
from tact_jax.inference.hardware import Hardware
from tact_jax.language_model import Sampling
from tact_jax.method.settings import RANKINGS, Method, Specialist
from tact_jax.model.lora import LoraConfig
from tact_jax.model.sharding import MeshConfig
from tact_jax.model.weights import get_default_dtype
from tact_jax.runs.identity import deserialize_rules, get_qualified_name, resolve_qualified_name, serialize_rules
from tact_jax.runs.schema import JsonObject, Manifest
from tact_jax.training.losses import NAMED_LOSSES, Loss
from tact_jax.training.schedule import BatchSampler, Stopping, TrainProgress
from tact_jax.training.sources import NAMED_SOURCES, DataSource
from tact_jax.training.update import UpdateConfig
from tact_jax.training.validation import Development
from tact_jax.utils.validation import PathString, validate_fields

DECAY_FINISHED = "cosine_passes"  # The only stop reason that is not a field of `Stopping`.
# These change when the run stops, or its results only by rounding.
_MUTABLE_ON_RESUME = (
    "stopping",
    "mesh",
    "engine",
    "dialogues_in_flight",
    "pack_tokens",
    "fused_attention",
    "development",
    "allow_evaluation_scenarios",
    "tracker",
)
# The manifest holds hashes of what these name, so that the files can move.
_COMPARED_BY_CONTENT = (
    "student",
    "teacher",
    "partner",
    "scenarios",
    "columns",
    "templates",
    "start_from",
    "conversations",
)
# The values in effect for a run whose manifest lacks these keys, where they differ from today's defaults.
IMPLIED_SETTINGS: JsonObject = {"loss_temperature": 1.0, "escape_history": False}
IMPLIED_METHOD_SETTINGS: JsonObject = {"allow_repeats": True, "train_action_type": True}
_MIN_LOSS_TEMPERATURE = 1e-3
# The fields of `Method` that hold a name or an object: the object's base class, and the names.
_EXTENSION_FIELDS = {"source": (DataSource, tuple(NAMED_SOURCES)), "loss": (Loss, tuple(NAMED_LOSSES))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """All settings of `train`; docs/configuration.md describes them. Raises UserError for an invalid one."""

    student: PathString
    teacher: PathString | Endpoint  # `MODEL@URL` becomes an Endpoint.
    # A frozen model for seat B: any value of `EvalConfig.partner`. None: the student that is being trained.
    partner: PathString | Endpoint | None = None
    scenarios: ScenarioSource = "builtin"  # A name, a path or a list of rows.
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)  # See `load_scenarios`.
    # The data of the sources "demonstrations" and "preferences": a name, a path or a list of records.
    conversations: str | os.PathLike[str] | Sequence[Mapping[str, Any]] | None = None
    start_from: PathString | None = None  # A run, an export or a PEFT adapter that initializes the adapter.
    seed: NonNegativeInt = 0
    dialogues_per_batch: PositiveInt = 16
    constrain_json: StrictBool = False
    cycle_scenarios: StrictBool = False  # See `BatchSampler`.
    score_all_branches: StrictBool = False
    # None: Sampling.temperature, which makes the gradient unbiased.
    loss_temperature: Annotated[float, Field(ge=_MIN_LOSS_TEMPERATURE)] | None = None
    escape_history: StrictBool = True  # Prompts escape an action that could be read as several turns.
    allow_evaluation_scenarios: StrictBool = False
    max_context: PositiveInt = 8192
    dtype: Literal["float32", "bfloat16"] | None = None  # None: float32 on a CPU, else bfloat16.
    teacher_int8: StrictBool = False
    method: Method = Method()
    rules: Rules = Rules()
    sampling: Sampling = Sampling()
    templates: Templates = Templates()
    lora: LoraConfig = LoraConfig()
    update: UpdateConfig = UpdateConfig()
    stopping: Stopping = Stopping()
    development: Development = Development()
    tracker: Literal["tensorboard", "trackio", "wandb"] = "tensorboard"  # TensorBoard's files are always written.
    mesh: MeshConfig = MeshConfig()
    engine: EngineConfig = EngineConfig()
    dialogues_in_flight: PositiveInt | None = None  # For each data replica. None: 8 on a CPU, else as many as fit.
    pack_tokens: PositiveInt | None = None  # The update's micro-batch. None: 512 on a CPU, else up to 4,096.
    fused_attention: StrictBool = True  # Splash or cuDNN in the update, where the shapes allow.

    def __post_init__(self) -> None:
        validate_fields(self)
        self._normalize_names()
        if self.sampling.max_tokens >= self.max_context:
            raise UserError(
                f"Sampling.max_tokens ({self.sampling.max_tokens}) leaves no room for a prompt "
                f"in TrainConfig.max_context ({self.max_context})."
            )
        for field, (base_class, names) in _EXTENSION_FIELDS.items():
            value = getattr(self.method, field)
            if not isinstance(value, base_class) and value not in names:
                raise UserError(
                    f"Method.{field} must be one of {', '.join(map(repr, names))} or an instance of "
                    f"{base_class.__name__}, not {value!r}."
                )
        self.data_source.validate_config(self)
        if self.loss.needs_teacher_distribution and not self.data_source.is_on_policy:
            raise UserError(
                f"Method.loss = {self.method.loss!r} needs the teacher's scores, which "
                f"Method.source = {self.method.source!r} does not collect."
            )
        if self.method.imitation_weight and not self.specialists:
            raise UserError("Method.imitation_weight trains on references, but this method calls no specialist.")
        if self.partner and not self.data_source.generates_rollouts:
            raise UserError(f"Method.source = {self.method.source!r} plays no dialogue, so it takes no partner.")
        if isinstance(self.teacher, Endpoint):
            self._validate_remote_teacher()

    def _normalize_names(self) -> None:
        if isinstance(parse_model_name(self.student), Endpoint):
            raise UserError("TrainConfig.student must be a local model: training needs its weights.")
        object.__setattr__(self, "teacher", parse_model_name(self.teacher))
        if self.partner is not None:
            object.__setattr__(self, "partner", None if self.partner == SELF else parse_model_name(self.partner))
        for field in ("scenarios", "conversations"):
            value = getattr(self, field)
            if isinstance(value, os.PathLike):
                object.__setattr__(self, field, os.fspath(value))
            elif not isinstance(value, Sequence | None):
                raise UserError(
                    f"TrainConfig.{field} must be a name, a path or a list of dicts, not {type(value).__name__}."
                )

    def _validate_remote_teacher(self) -> None:
        """Refuses what no server can provide. `RemoteTeacher.connect` checks what depends on the server."""
        if self.teacher_int8:
            raise UserError("TrainConfig.teacher_int8 quantizes local weights, but the teacher is remote. Remove it.")
        if self.method.imitation_weight and self.constrain_json:
            raise UserError(
                "Method.imitation_weight needs references that the student's grammar allows, but a remote teacher "
                "samples under its own. Set it to 0, or CONSTRAIN_JSON to False."
            )
        if self.loss.needs_teacher_distribution:
            raise UserError(
                f"Method.loss = {self.method.loss!r} needs the teacher's whole distribution, but a remote teacher "
                "returns only the scored tokens' log-probabilities. Use a local teacher, or add "
                """--gin_bindings='Method.loss="sampled"'."""
            )

    @property
    def data_source(self) -> DataSource:
        source = self.method.source
        return source if isinstance(source, DataSource) else NAMED_SOURCES[source]

    @property
    def loss(self) -> Loss:
        loss = self.method.loss
        return loss if isinstance(loss, Loss) else self.data_source.get_loss(self.method)

    @property
    def specialists(self) -> list[Specialist]:
        """The specialists that the run calls."""
        return self.method.proposers if self.data_source.is_on_policy else []

    @property
    def hardware(self) -> Hardware:
        return Hardware(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Hardware)})

    def get_loss_temperature(self) -> float:
        """Returns the temperature at which the loss scores student and teacher.

        Raises UserError if the student's actions are not samples from the distribution that the loss differentiates.
        """
        if not self.data_source.is_on_policy:
            return 1.0
        if self.loss_temperature is not None:
            return float(self.loss_temperature)
        if self.sampling.is_truncated:
            name = "top_p" if self.sampling.top_p < 1 else "top_k"
            raise UserError(
                f"Sampling.{name} = {getattr(self.sampling, name)} truncates the student's distribution, which biases "
                f"the distillation gradient. Remove it, and lower TEMPERATURE instead. For evaluation alone, "
                f"bind evaluation/Sampling.{name}."
            )
        if self.sampling.temperature < _MIN_LOSS_TEMPERATURE:
            raise UserError(
                f"Sampling.temperature (TEMPERATURE) is {self.sampling.temperature}, and a greedy student has no "
                f"distillation gradient. Set it to at least {_MIN_LOSS_TEMPERATURE}."
            )
        return float(self.sampling.temperature)

    def build_prompts(self) -> Prompts:
        """Reads the run's templates."""
        return Prompts(self.templates, self.method.templates if self.specialists else {}, self.escape_history)

    def build_batch_sampler(self, items: Sequence[Any]) -> BatchSampler:
        """`items` are those of `data_source.load_items`."""
        cycle_scenarios = self.cycle_scenarios and self.data_source.generates_rollouts
        return BatchSampler(items, self.dialogues_per_batch, self.seed, cycle_scenarios)

    def get_dtype(self, mesh: Mesh) -> jnp.dtype:
        """Returns the dtype of weights and activations on `mesh`."""
        return jnp.dtype(self.dtype or get_default_dtype(mesh))

    def get_stop_reason(self, progress: TrainProgress, batches_per_pass: int) -> str | None:
        """Returns a field name of `Stopping`, DECAY_FINISHED, or None if the run continues."""
        has_decayed = progress.batches // batches_per_pass == self.update.cosine_passes
        return self.stopping.get_reason(progress, batches_per_pass) or (DECAY_FINISHED if has_decayed else None)

    def estimate_batch_count(self, progress: TrainProgress, batches_per_pass: int) -> int | None:
        """Returns the likely length of the whole run, or None if no rule gives an estimate."""
        decay_batches = (self.update.cosine_passes or 0) * batches_per_pass
        estimates = (self.stopping.estimate_batch_count(progress, batches_per_pass), decay_batches)
        return min(filter(None, estimates), default=None)

    def get_resume_invariants(self) -> JsonObject:
        """Returns the manifest's `settings`: the values that cannot change when a run resumes."""
        excluded = _MUTABLE_ON_RESUME + _COMPARED_BY_CONTENT
        settings = {
            name: dataclasses.asdict(value)
            if dataclasses.is_dataclass(value) and not isinstance(value, type)
            else value
            for name, value in vars(self).items()
            if name not in excluded
        }
        settings["rules"] = serialize_rules(self.rules)
        method = settings["method"]
        if callable(self.method.ranking):
            method["ranking"] = get_qualified_name(self.method.ranking)
        method["filters"] = [get_qualified_name(function) for function in self.method.filters]
        for field in _EXTENSION_FIELDS:
            if not isinstance(value := getattr(self.method, field), str):
                method[field]["class"] = get_qualified_name(type(value))
        for specialist in method["specialists"]:
            del specialist["instruction"]
        json_settings: JsonObject = json.loads(json.dumps(settings))
        return json_settings

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        """Returns the config that a run was trained with. The settings that may change on resume are the defaults."""
        settings = IMPLIED_SETTINGS | manifest["settings"]
        sections = {
            "method": _deserialize_method(settings["method"], manifest["templates"]),
            "rules": deserialize_rules(settings["rules"]),
            "sampling": Sampling(**settings["sampling"]),
            "lora": LoraConfig(**settings["lora"]),
            "update": UpdateConfig(**settings["update"]),
            "templates": Templates.from_sources(manifest["templates"]),
            "columns": manifest.get("columns", {}),
        }
        arguments: dict[str, Any] = {**settings, **manifest["names"], **sections}
        return cls(**arguments)


def get_implied_settings() -> JsonObject:
    """Returns the value of each setting for a run whose manifest lacks it."""
    settings = TrainConfig(student="", teacher="").get_resume_invariants() | IMPLIED_SETTINGS
    settings["method"] |= IMPLIED_METHOD_SETTINGS
    for field in _EXTENSION_FIELDS:  # Every manifest has these, as a name or as an object.
        del settings["method"][field]
    return settings


def _deserialize_method(record: JsonObject, template_sources: dict[str, str]) -> Method:
    fields = IMPLIED_METHOD_SETTINGS | record
    fields["filters"] = [resolve_qualified_name(name) for name in record.get("filters", ())]
    # A run whose data source calls no specialist stores no template for one.
    fields["specialists"] = [
        Specialist(**entry, instruction=make_inline_template(template_sources.get(f"{entry['name']}_system", "")))
        for entry in record["specialists"]
    ]
    if record["ranking"] not in RANKINGS:
        fields["ranking"] = resolve_qualified_name(record["ranking"])
    for field, (base_class, _) in _EXTENSION_FIELDS.items():
        if isinstance(record[field], dict):
            arguments = dict(record[field])
            subclass = resolve_qualified_name(arguments.pop("class"))
            if not (isinstance(subclass, type) and issubclass(subclass, base_class)):
                raise UserError(f"{record[field]['class']} is not a subclass of {base_class.__name__}.")
            fields[field] = subclass(**arguments)
    return Method(**fields)
