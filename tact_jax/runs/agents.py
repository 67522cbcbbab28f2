"""Finds and verifies an agent's weights: a run at some step, an export, a PEFT adapter or a whole model."""

import dataclasses
import filecmp
import functools
import hashlib
from typing import Any

import jax
from jax.sharding import Mesh

from tact_jax.dialogue.fingerprint import compute_fingerprint
from tact_jax.dialogue.scenario import Scenario
from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.errors import UserError, make_user_error
from tact_jax.model import lora, peft
from tact_jax.model.checkpoint import TOKENIZER_FILES, Checkpoint
from tact_jax.model.sharding import get_replicated_sharding, put_on_devices
from tact_jax.runs.directory import RunDirectory, read_json, verify_versioned_record
from tact_jax.runs.identity import is_endpoint_role
from tact_jax.runs.schema import ExportRecord, Manifest, TrainingRecord
from tact_jax.runs.seeds import reject_seed_directory
from tact_jax.utils.seeds import derive_seed

AGENT_FILE = "tact_agent.json"  # Holds an export's ExportRecord.


@dataclasses.dataclass(frozen=True)
class AgentCheckpoint:
    """A base model, whose weights are not loaded, and an optional LoRA adapter in host memory."""

    base: PretrainedModel
    settings: lora.LoraConfig | None = None
    adapter: lora.Adapter | None = None
    run: RunDirectory | None = None
    step: int | None = None
    export_record: ExportRecord | None = None

    @classmethod
    def from_name(cls, name: str, step: int | str | None = None, base: str | None = None) -> AgentCheckpoint:
        """Resolves a path or a hub id. Raises UserError if the files do not match their digests.

        `step` is as in `RunDirectory.resolve_step`. `base` overrides the location of a run's or adapter's base model.
        """
        if run := RunDirectory.open_if_exists(name):
            step = run.resolve_step(step)
            return cls.read_snapshot(run, step, find_run_model(run, "student", base))
        reject_seed_directory(name)
        if step is not None:
            raise UserError(f"{name} is not a run directory, so it has no step {step}.")
        files = Checkpoint.from_name(name)
        is_adapter = (files.directory / peft.CONFIG).exists()
        agent = cls._read_peft_adapter(files, base) if is_adapter else cls(PretrainedModel.from_name(name))
        agent = dataclasses.replace(agent, export_record=_read_export_record(files))
        agent._verify_export(name)
        return agent

    @classmethod
    def find_teacher(cls, run: RunDirectory, name: str | None = None) -> AgentCheckpoint:
        """Returns the run's teacher, from `name` if it has moved."""
        return cls(find_run_model(run, "teacher", name))

    @classmethod
    def find_start(cls, name: str, student: str, settings: lora.LoraConfig, seed: int) -> AgentCheckpoint:
        """Returns the adapter of `TrainConfig.start_from`, converted to `settings` for further training."""
        start = cls.from_name(name, base=student)
        if start.adapter is None or start.settings is None:
            raise UserError(f"TrainConfig.start_from = {name!r} has no adapter. Give a whole model as the student.")
        if start.settings.rank > settings.rank:
            raise UserError(
                f"TrainConfig.start_from = {name!r} has rank {start.settings.rank}, and LoraConfig.rank is "
                f"{settings.rank}. Set LoraConfig.rank to at least {start.settings.rank}."
            )
        adapter = peft.convert_for_training(
            start.base.config, start.adapter, start.settings.scale, settings, derive_seed(seed, "adapter")
        )
        # Equal settings can differ in repr (alpha 8 and 8.0), which the stored hash of a run's start covers.
        return dataclasses.replace(
            start, adapter=adapter, settings=start.settings if start.settings == settings else settings
        )

    @classmethod
    def read_snapshot(cls, run: RunDirectory, step: int, student: PretrainedModel) -> AgentCheckpoint:
        """Returns `student` with the run's adapter after `step` updates. It does not verify `student`."""
        manifest = run.read_manifest()
        if step == 0 and "start" not in manifest["hashes"]:
            return cls(student, run=run, step=0)
        from tact_jax.runs.checkpoints import CheckpointStore  # Orbax takes seconds to import.

        settings = lora.LoraConfig(**manifest["settings"]["lora"])
        checkpoints = CheckpointStore(run.checkpoints_path, run)
        adapter = checkpoints.restore_tree(step, "adapter", lora.make_zero_adapter(student.config, settings.rank))
        return cls(student, settings, adapter, run, step)

    @classmethod
    def _read_peft_adapter(cls, files: Checkpoint, base: str | None) -> AgentCheckpoint:
        settings = peft.read_settings(files.directory)
        base = base or "@".join(filter(None, [settings.base_model_name_or_path, settings.revision]))
        if not base:
            raise UserError(f"The adapter {files.name} names no base model. Name it with --base.")
        try:
            model = PretrainedModel.from_name(base)
        except UserError as error:
            message = f"The adapter {files.name} needs its base model, which --base can name. {error}"
            raise make_user_error(message, error) from error
        has_tokenizer = (files.directory / "tokenizer_config.json").exists()
        if has_tokenizer and (difference := _find_tokenizer_difference(files, model)):
            raise UserError(f"The adapter {files.name} has another tokenizer than its base model {base}: {difference}.")
        files.fetch_files([peft.WEIGHTS])
        return cls(model, *peft.read_adapter(files.directory, model.config))

    def _verify_export(self, name: str) -> None:
        record = self.export_record
        if record is None or "model_revisions" not in record:  # Not an export, or one of format version 1.
            return
        is_same_model = any(map(self.base.checkpoint.has_revision, record["model_revisions"]))
        if self.adapter and not is_same_model:
            raise UserError(
                f"{self.base.checkpoint.name} is not the student that the export {name} was trained on: its weights, "
                "config, tokenizer or chat template differ. Name that student with --base."
            )
        if not is_same_model or record["adapter_digest"] != self.adapter_digest:
            raise UserError(
                f"The export {name} is damaged or was edited: it does not match the digests in its {AGENT_FILE}. "
                f"Export it again, or delete {AGENT_FILE} to load it as an ordinary model or adapter."
            )

    @functools.cached_property
    def adapter_digest(self) -> str | None:
        """The SHA-256 of the LoRA settings and arrays, or None without an adapter."""
        if not self.adapter:
            return None
        digest = hashlib.sha256(repr(self.settings).encode())
        for array in jax.tree.leaves(self.adapter):
            digest.update(array.tobytes())
        return digest.hexdigest()

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """Equal for the same weights and tokenizer, wherever their files are."""
        return {"model": self.base.checkpoint.get_revision(), "adapter": self.adapter_digest}

    @functools.cached_property
    def version_1_identity(self) -> dict[str, Any]:
        """The identity that format version 1 stored."""
        return {"model": self.base.checkpoint.compute_version_1_revision(), "adapter": self.adapter_digest}

    def get_training_fingerprints(self) -> set[str]:
        """Returns the fingerprints of the scenarios that this agent, or its `start_from`, was trained on."""
        if self.run is None:
            return set(self.export_record.get("training_fingerprints", ())) if self.export_record else set()
        return set(self.run.read_manifest().get("start_fingerprints", ())) | {
            compute_fingerprint(Scenario.from_record(record["scenario"]))
            for metrics in self.run.metrics()
            if metrics["updates"] <= (self.step or 0) and metrics["loss"] is not None
            for record in self.run.read_dialogues(metrics["batch"])
        }

    def put_adapter_on_devices(self, mesh: Mesh) -> lora.Adapter:
        """Returns the adapter, replicated on `mesh`."""
        adapter: lora.Adapter = put_on_devices(self.adapter, get_replicated_sharding(mesh))
        return adapter


def find_run_model(run: RunDirectory, role: str, name: str | None = None) -> PretrainedModel:
    """Returns the run's "student" or "teacher", from `name` if it has moved. Rejects any other model."""
    manifest = run.read_manifest()
    if name is None and is_endpoint_role(manifest, role):
        raise UserError(f"The {role} of the run in {run.path} is an endpoint. Locate its weights with --{role}.")
    model = PretrainedModel.from_name(name or manifest["names"][role])
    if difference := find_model_difference(manifest, role, model):
        raise UserError(f"{model.checkpoint.name} is not the {role} of the run in {run.path}: {difference}.")
    return model


def find_model_difference(manifest: Manifest, role: str, model: PretrainedModel) -> str | None:
    """Describes how `model` differs from the one that had `role` in the run, or returns None.

    Only the tokenizer is compared if the run used an endpoint, whose weights have no stored digest.
    """
    if not model.tokenizer.match_fingerprint(manifest["hashes"]["tokenizer"]):
        return "its tokenizer or chat template differs from the one in training"
    if not is_endpoint_role(manifest, role) and not model.checkpoint.has_revision(manifest["revisions"][role]):
        return "its weights, config or tokenizer files differ from those in training"
    return None


def read_training_record(name: str) -> TrainingRecord | None:
    """Returns the record with the `settings` and `templates` of a run or an export, or None for any other model."""
    if run := RunDirectory.open_if_exists(name):
        return run.read_manifest()
    reject_seed_directory(name)
    return _read_export_record(Checkpoint.from_name(name))


def _read_export_record(files: Checkpoint) -> ExportRecord | None:
    path = files.directory / AGENT_FILE
    return verify_versioned_record(read_json(path), path) if path.exists() else None


def _find_tokenizer_difference(adapter: Checkpoint, base: PretrainedModel) -> str | None:
    """Compares the tokenizer that is saved beside an adapter. Byte-identical copies are not loaded."""
    names = [name for name in TOKENIZER_FILES if (adapter.directory / name).is_file()]
    if filecmp.cmpfiles(adapter.directory, base.checkpoint.directory, names, shallow=False)[0] == names:
        return None
    return ChatTokenizer(adapter.directory, base.checkpoint.directory).describe_difference(base.tokenizer)
