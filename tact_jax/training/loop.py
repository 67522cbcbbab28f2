"""A training run: open or resume the directory, then run and commit batches until a stopping rule holds."""

import dataclasses
from pathlib import Path

from tact_jax.evaluation.judge_quality import select_default_judge
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.model_pool import ModelPool
from tact_jax.inference.remote_teacher import RemoteTeacher
from tact_jax.model.sharding import gather_to_host, get_replicated_sharding, put_on_devices
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.directory import RunDirectory
from tact_jax.runs.schema import BatchMetrics, CheckpointChoice, Collapse
from tact_jax.runs.step_choice import get_last_good_step
from tact_jax.runs.writer import RunWriter
from tact_jax.training.collapse import find_collapse
from tact_jax.training.config import TrainConfig, get_implied_settings
from tact_jax.training.inputs import Inputs
from tact_jax.training.participants import get_location
from tact_jax.training.planning.disk import DiskEstimate, estimate_disk_usage
from tact_jax.training.planning.plan import VALIDATION_PARTNER
from tact_jax.training.resume import read_inputs
from tact_jax.training.schedule import TrainProgress
from tact_jax.training.trainer import Trainer
from tact_jax.training.update import TrainState
from tact_jax.training.validation import Validator
from tact_jax.utils import hosts

# The fields of `Stopping` that end a run because the student has become worse.
COLLAPSED = "max_rate_increase"
VALIDATION_FAILED = "max_bad_validations"


class TrainerCallback:
    """Receives a run's events. The methods of this base class do nothing."""

    def on_load_start(self, progress: TrainProgress, disk: DiskEstimate) -> None:
        """Called before the weights load. `progress` counts the batches that are already committed."""

    def on_batch_start(self, batch_index: int, expected_batch_count: int | None, dialogue_count: int) -> None:
        """`expected_batch_count` estimates the length of the whole run."""

    def on_call_end(self) -> None:
        """Called after each model call of a batch."""

    def on_batch_end(self, metrics: BatchMetrics) -> None:
        """Called once the batch's commit has started."""

    def on_validation_end(self, choice: CheckpointChoice) -> None:
        """The last entry of `choice["steps"]` is the new score."""


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """A run after `train` has returned. All its batches are committed."""

    folder: RunDirectory
    totals: TrainProgress
    stopped_by: str  # A field name of `Stopping`, or DECAY_FINISHED.

    @property
    def has_degenerated(self) -> bool:
        """Whether the run stopped early because the student became worse."""
        return self.stopped_by in (COLLAPSED, VALIDATION_FAILED)

    @property
    def succeeded(self) -> bool:
        """False if the run made no update, stopped making them, or degenerated with no good step after step 0."""
        if self.has_degenerated:
            return self.folder.resolve_step(None) > 0
        return self.totals.updates > 0 and self.stopped_by != "max_idle_batches"


def train(
    config: TrainConfig, run_dir: str | Path, callback: TrainerCallback | None = None, config_text: str | None = None
) -> TrainResult:
    """Trains in `run_dir`, or resumes the run that is there. `config_text` is saved as its config.gin.

    Raises UserError for invalid input, and for settings that would change the results of the run in `run_dir`.
    Raises RetryableError if a remote model is unavailable. An interruption loses only uncommitted batches.
    """
    with RunWriter(run_dir) as writer:
        inputs = read_inputs(config, writer.read_started_manifest())
        teacher = config.teacher
        judge = teacher if isinstance(teacher, Endpoint) else select_default_judge(get_location(inputs.teacher))
        validator = Validator(
            config.development, writer, default_judge=judge, partner=config.partner, columns=config.columns
        )
        defaults = {"settings": get_implied_settings()}
        with inputs.connect_teacher() as remote_teacher:
            history = writer.open_run(
                inputs.compute_identity(remote_teacher), inputs.describe_run(), config_text, defaults
            )
            writer.open_tracker(config.tracker)
            return _TrainingLoop(inputs, writer, validator, callback or TrainerCallback(), history).run(remote_teacher)


class _TrainingLoop:
    def __init__(
        self,
        inputs: Inputs,
        writer: RunWriter,
        validator: Validator,
        callback: TrainerCallback,
        history: list[BatchMetrics],
    ) -> None:
        self._inputs = inputs
        self._config = inputs.config
        self._writer = writer
        self._validator = validator
        self._callback = callback
        self._history = history
        self._progress = TrainProgress.from_metrics(history)
        self._sampler = inputs.config.build_batch_sampler(inputs.items)

    @property
    def _stop_reason(self) -> str | None:
        stopping = self._config.stopping
        # A resume with a larger `max_rate_increase` continues a run that collapsed.
        if self._history and "collapse" in self._history[-1] and self._find_collapse():
            return COLLAPSED
        if stopping.max_bad_validations and self._validator.count_bad_validations() >= stopping.max_bad_validations:
            return VALIDATION_FAILED
        return self._config.get_stop_reason(self._progress, self._sampler.batches_per_pass)

    def _find_collapse(self) -> Collapse | None:
        max_increase = self._config.stopping.max_rate_increase
        if max_increase is None or not self._config.data_source.is_on_policy:
            return None
        return find_collapse(self._history, max_increase)

    def run(self, remote_teacher: RemoteTeacher | None) -> TrainResult:
        # A finished run loads no weights.
        if self._stop_reason is None or self._get_pending_steps():
            pool, trainer = self._load_models(remote_teacher)
            state = self._restore_state(trainer.make_initial_state())
            self._validate_pending_steps(pool, state)
            while self._stop_reason is None:
                hosts.raise_if_terminated()
                state = self._run_batch(trainer, state)
                self._validate_pending_steps(pool, state)
            self._writer.wait_for_commit()
        assert self._stop_reason is not None
        return TrainResult(self._writer.run_directory, self._progress, self._stop_reason)

    def _load_models(self, remote_teacher: RemoteTeacher | None) -> tuple[ModelPool, Trainer]:
        config = self._config
        plan = self._inputs.make_plan()
        plan.require_fit(config)
        disk = estimate_disk_usage(self._inputs, self._progress, self._sampler.batches_per_pass)
        self._callback.on_load_start(self._progress, disk)
        # The trainer sizes its own engines, so the pool's default applies only to those that validation adds.
        validation_engine = plan.engines.get(VALIDATION_PARTNER, config.engine)
        pool = ModelPool(dataclasses.replace(config.hardware, engine=validation_engine))
        return pool, Trainer.from_inputs(self._inputs, pool, plan, remote_teacher)

    def _restore_state(self, initial_state: TrainState) -> TrainState:
        step = self._progress.updates
        if step == 0:
            return initial_state
        parts = _get_checkpoint_parts(initial_state)
        arrays = [self._writer.checkpoints.restore_tree(step, name, tree) for name, tree in parts.items()]
        adapter, opt_state = put_on_devices(arrays, get_replicated_sharding(self._inputs.mesh))
        return TrainState(adapter, opt_state, step)

    def _run_batch(self, trainer: Trainer, state: TrainState) -> TrainState:
        config = self._config
        batch_index = self._progress.batches
        batches_per_pass = self._sampler.batches_per_pass
        items = self._sampler.get_batch(batch_index)
        expected_batch_count = config.estimate_batch_count(self._progress, batches_per_pass)
        self._callback.on_batch_start(batch_index, expected_batch_count, len(items))
        if batch_index == 0:
            self._writer.save_initial_adapter(state.adapter)
        target_nodes = config.stopping.target_nodes
        new_state, records = trainer.run_batch(
            state,
            batch_index,
            items,
            max_nodes=None if target_nodes is None else target_nodes - self._progress.admitted,
            learning_rate_scale=config.update.get_learning_rate_scale(batch_index, batches_per_pass),
            on_call=self._callback.on_call_end,
        )
        self._history.append(records.metrics)
        if collapse := self._find_collapse():
            records.metrics["collapse"] = collapse
        self._writer.commit_batch(
            records, _get_checkpoint_parts(new_state) if new_state.updates > state.updates else {}
        )
        self._progress = TrainProgress.from_metrics(self._history)
        self._callback.on_batch_end(records.metrics)
        return new_state

    def _get_pending_steps(self) -> list[int]:
        final_step = get_last_good_step(self._history) if self._stop_reason else None
        return self._validator.get_pending_steps(self._progress.updates, final_step)

    def _validate_pending_steps(self, pool: ModelPool, state: TrainState) -> None:
        for step in self._get_pending_steps():
            agent = None  # An earlier step is read from the run.
            if step == state.updates:
                adapter = gather_to_host(state.adapter)
                run = self._writer.run_directory
                agent = AgentCheckpoint(self._inputs.student, self._config.lora, adapter, run, step)
            self._callback.on_validation_end(self._validator.validate_step(step, pool, agent))


def _get_checkpoint_parts(state: TrainState) -> dict[str, object]:
    return {"adapter": state.adapter, "optimizer": state.opt_state}
