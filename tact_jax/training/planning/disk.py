"""An estimate of the disk space that the rest of a run needs."""

import dataclasses
import math

from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.engine.settings import estimate_prompt_tokens
from tact_jax.model.lora import count_adapter_parameters
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.training.inputs import Inputs
from tact_jax.training.planning.activations import FLOAT32_BYTES
from tact_jax.training.schedule import TrainProgress

_CALLS_PER_TURN = 6
_COMPRESSED_BYTES_PER_TOKEN = 0.5  # A batch's prompts share most of their text.
_ADMITTED_NODES_PER_DIALOGUE = 3  # As in the paper.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiskEstimate:
    """The growth of the run directory, and the size of the weights that are not downloaded yet."""

    remaining_batches: int | None  # None if no stopping rule bounds the run.
    bytes_per_batch: int
    fixed_bytes: int
    download_bytes: int

    @property
    def run_directory_bytes(self) -> int:
        return self.fixed_bytes + (self.remaining_batches or 0) * self.bytes_per_batch


def estimate_disk_usage(inputs: Inputs, progress: TrainProgress, batches_per_pass: int) -> DiskEstimate:
    """Counts what the batches after `progress` add."""
    config = inputs.config
    batch_count = config.estimate_batch_count(progress, batches_per_pass)
    if batch_count is None and config.stopping.target_nodes:
        nodes_per_batch = _ADMITTED_NODES_PER_DIALOGUE * config.dialogues_per_batch
        batch_count = math.ceil(config.stopping.target_nodes / nodes_per_batch)
    adapter_bytes = FLOAT32_BYTES * count_adapter_parameters(inputs.student.config, config.lora)
    call_count = config.dialogues_per_batch * config.rules.max_turns * _CALLS_PER_TURN
    record_bytes = call_count * estimate_prompt_tokens(config.rules.max_turns // 2) * _COMPRESSED_BYTES_PER_TOKEN
    models = [inputs.student]
    if isinstance(inputs.teacher, PretrainedModel) and config.data_source.generates_rollouts:
        models.append(inputs.teacher)
    if isinstance(inputs.partner, AgentCheckpoint):
        models.append(inputs.partner.base)
    download_sizes = {
        model.checkpoint: 2 * model.parameter_count  # Stored in bfloat16.
        for model in models
        if not any(model.checkpoint.directory.glob("*.safetensors"))
    }
    return DiskEstimate(
        remaining_batches=None if batch_count is None else max(batch_count - progress.batches, 0),
        bytes_per_batch=adapter_bytes + int(record_bytes),
        fixed_bytes=5 * adapter_bytes,  # The initial adapter, and two optimizer states while the later is written.
        download_bytes=sum(download_sizes.values()),
    )
