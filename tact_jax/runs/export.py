"""Exports a run's agent in the formats that transformers, PEFT, vLLM and llama.cpp's converter load."""

import dataclasses
from pathlib import Path

from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.errors import UserError
from tact_jax.model import lora, peft
from tact_jax.model.checkpoint import GENERATION_CONFIG, Checkpoint
from tact_jax.model.config import read_json_object
from tact_jax.runs.agents import AGENT_FILE, AgentCheckpoint
from tact_jax.runs.digests import add_digest
from tact_jax.runs.directory import RunDirectory
from tact_jax.runs.export_prompts import select_agent_templates, write_prompts, write_tokenizer
from tact_jax.runs.identity import is_chat_agent, is_endpoint_role
from tact_jax.runs.merge import MergeNorms, write_json, write_merged_model, write_tensors
from tact_jax.runs.model_card import render_model_card
from tact_jax.runs.schema import FORMAT_VERSION, ExportRecord, JsonObject, Manifest
from tact_jax.runs.seeds import reject_seed_directory
from tact_jax.runs.staging import stage_output
from tact_jax.utils.storage import is_remote, resolve_path


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportResult(MergeNorms):
    """The exported step. The norms are 0 for an adapter."""

    step: int


def export(
    run_dir: str | Path,
    out_dir: str | Path,
    step: int | str | None = None,
    merge: str | None = None,
    student: str | None = None,
) -> ExportResult:
    """Writes a PEFT adapter or, if `merge` names a dtype, a whole model.

    `out_dir` must be local, and new or empty. It gets no file until all are complete. `step` is as in
    `RunDirectory.resolve_step`, and `student` locates the run's student if it has moved.
    """
    reject_seed_directory(run_dir)
    manifest = RunDirectory(run_dir).read_manifest()
    is_chat = is_chat_agent(manifest)
    output_directory = resolve_path(out_dir)
    if is_remote(output_directory):
        raise UserError(f"{out_dir} is not a local directory. Export to one, and then copy it.")
    with stage_output(output_directory.resolve(), commit_files=("config.json", peft.CONFIG)) as directory:
        agent = AgentCheckpoint.from_name(str(run_dir), step, student)
        if not (agent.step and agent.settings and agent.adapter):
            cause = "No trained step passed validation or preceded the run's collapse. " if step is None else ""
            raise UserError(f"{cause}There is no step 0 to export: that is the student before any update.")
        base = agent.base
        write_tokenizer(directory, base, is_chat)
        write_json(
            directory / GENERATION_CONFIG, _make_generation_config(base, manifest["settings"]["sampling"], is_chat)
        )
        if merge:
            norms = write_merged_model(directory, base, agent.adapter, agent.settings.scale, merge)
            checkpoint = Checkpoint.from_name(str(directory))
            adapter_digest = None
        else:
            norms = MergeNorms()
            _write_adapter(directory, base, agent.adapter, agent.settings)
            checkpoint = base.checkpoint
            adapter_digest = AgentCheckpoint(base, *peft.read_adapter(directory, base.config)).adapter_digest

        record: ExportRecord = {
            "format_version": FORMAT_VERSION,
            "run": manifest.get("id"),
            "step": agent.step,
            # The digest also matches a local copy of a hub model.
            "model_revisions": [*filter(None, [checkpoint.hub_commit]), checkpoint.compute_digest()],
            "adapter_digest": adapter_digest,
            "training_fingerprints": sorted(agent.get_training_fingerprints()),
            "names": _get_local_model_names(manifest),
            "columns": manifest.get("columns", {}),
            "settings": manifest["settings"],
            "templates": select_agent_templates(manifest["templates"]),
        }
        write_json(directory / AGENT_FILE, add_digest(record))
        write_prompts(directory, record["templates"], is_chat)
        (directory / "README.md").write_text(render_model_card(base.checkpoint, record, merge, norms), encoding="utf-8")
    return ExportResult(step=agent.step, **dataclasses.asdict(norms))


def _get_local_model_names(manifest: Manifest) -> dict[str, str]:
    """An endpoint's URL is omitted, since an export may leave the network in which the run was trained."""
    return {role: manifest["names"][role] for role in manifest["revisions"] if not is_endpoint_role(manifest, role)}


def _make_generation_config(base: PretrainedModel, sampling: JsonObject, is_chat: bool) -> JsonObject:
    """Training ignores the student's own sampling defaults, so the export has those of the run."""
    inherited = read_json_object(base.checkpoint.directory / GENERATION_CONFIG)
    end_of_turn_id = base.tokenizer.end_of_turn_token_id
    config: JsonObject = {name: inherited[name] for name in ("bos_token_id", "pad_token_id") if name in inherited}
    config["eos_token_id"] = [end_of_turn_id, *sorted(base.tokenizer.eos_token_ids - {end_of_turn_id})]
    if is_chat:
        config["max_new_tokens"] = sampling["max_tokens"]  # transformers stops after 20 tokens by default.
    config["do_sample"] = sampling["temperature"] > 0
    if config["do_sample"]:
        # A top_k of 0 turns off the default of transformers, which is 50.
        config |= {"temperature": sampling["temperature"], "top_p": sampling["top_p"], "top_k": sampling["top_k"] or 0}
    return config


def _write_adapter(directory: Path, base: PretrainedModel, adapter: lora.Adapter, settings: lora.LoraConfig) -> None:
    checkpoint = base.checkpoint
    tensors = peft.make_tensors(base.config, adapter)
    write_tensors(directory / peft.WEIGHTS, tensors)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": checkpoint.name if checkpoint.hub_commit else checkpoint.location,
        "revision": checkpoint.hub_commit,
        "r": settings.rank,
        "lora_alpha": int(settings.alpha) if settings.alpha % 1 == 0 else settings.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted({key.split(".")[-3] for key in tensors}),
    }
    write_json(directory / peft.CONFIG, config)
