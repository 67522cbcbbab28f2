"""Training progress: bars on a terminal, and plain lines everywhere."""

import datetime
from typing import Self

import rich.progress
from rich.filesize import decimal

from tact_jax.cli.terminal import make_console
from tact_jax.inference.endpoint import Endpoint
from tact_jax.report.tables import format_number
from tact_jax.runs.schema import BatchMetrics, CheckpointChoice
from tact_jax.training.config import TrainConfig
from tact_jax.training.loop import TrainerCallback
from tact_jax.training.planning.disk import DiskEstimate
from tact_jax.training.schedule import TrainProgress

# The estimate for the first batch. A node covers two turns, with two proposals, three replies and four scores.
_CALLS_PER_TURN = 5.5
_MAX_COLLECTION_FRACTION = 0.95  # The rest of a batch's bar stands for its update.


class ProgressCallback(TrainerCallback):
    """Prints to stderr. Use it as a context manager, which removes the bars at the end."""

    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self._console = make_console(stderr=True)
        self._bars = rich.progress.Progress(
            *rich.progress.Progress.get_default_columns(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=3600,
            disable=not self._console.is_terminal,
        )
        self._calls_per_dialogue = config.rules.max_turns * _CALLS_PER_TURN
        self._run_bar: rich.progress.TaskID | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._run_bar is not None:
            self._bars.stop()

    def on_load_start(self, progress: TrainProgress, disk: DiskEstimate) -> None:
        if progress.batches:
            self._console.print(f"Resuming after {progress.batches} batches and {progress.updates} updates.")
        message = f"The run directory will grow by about {decimal(disk.run_directory_bytes)}"
        if disk.remaining_batches is None:
            message += f", and {decimal(disk.bytes_per_batch)} for each batch"
        if disk.download_bytes:
            message += f". The models to download take about {decimal(disk.download_bytes)}"
        self._console.print(f"{message}.")
        for role in ("student", "teacher", "partner"):
            model = getattr(self._config, role)
            if isinstance(model, Endpoint):
                self._console.print(f"The {role} is {model.model} at {model.host}.")
            elif model:
                self._console.print(f"Loading {model} ({role}).")

    def on_batch_start(self, batch_index: int, expected_batch_count: int | None, dialogue_count: int) -> None:
        if self._run_bar is None:
            self._bars.start()
            self._run_bar = self._bars.add_task("Run", completed=batch_index)
            self._batch_bar = self._bars.add_task("")
        self._batch_index = batch_index
        self._expected_batch_count = expected_batch_count
        self._call_count = 0
        self._expected_call_count = dialogue_count * self._calls_per_dialogue
        self._bars.update(self._run_bar, total=expected_batch_count or batch_index + 1, completed=batch_index)
        self._bars.reset(self._batch_bar, total=1, description=f"Batch {batch_index}")

    def on_call_end(self) -> None:
        assert self._run_bar is not None
        self._call_count += 1
        fraction = min(self._call_count / self._expected_call_count, _MAX_COLLECTION_FRACTION)
        self._bars.update(self._batch_bar, completed=fraction)
        self._bars.update(self._run_bar, completed=self._batch_index + fraction)

    def on_batch_end(self, metrics: BatchMetrics) -> None:
        self._calls_per_dialogue = max(self._call_count / metrics["dialogues"], 1)
        loss = metrics["loss"]
        parts = [
            f"Batch {metrics['batch']}: {metrics['admitted']} of {metrics['nodes']} nodes admitted",
            "no update" if loss is None else f"update {metrics['updates']}, loss {loss:.4f}",
        ]
        if metrics["action_tokens"] is not None:
            parts.append(f"{metrics['action_tokens']:.1f} tokens per action")
        if metrics["skipped_steps"]:
            parts.append(f"{metrics['skipped_steps']} steps skipped for a non-finite gradient")
        parts.append(f"{metrics['seconds']:.0f} s ({metrics['compile_seconds']:.0f} s compiling)")
        remaining_batches = (self._expected_batch_count or 0) - self._batch_index - 1
        if remaining_batches > 0:
            seconds = round(remaining_batches * (metrics["seconds"] - metrics["compile_seconds"]))
            parts.append(f"about {datetime.timedelta(seconds=seconds)} left")
        self._console.print(", ".join(parts))

    def on_validation_end(self, choice: CheckpointChoice) -> None:
        score = choice["steps"][-1]
        criterion = score.get("criterion", "Goal")
        warning = " (clearly below step 0)" if score.get("below_initial") else ""
        self._console.print(
            f"Step {score['step']}: {criterion} {format_number(score['goal'])} on {score['rated']} "
            f"of {score['cases']} development cases{warning}, {format_number(score['tokens'], 1)} tokens per dialogue. "
            f"Step {choice['step']} is chosen so far."
        )
