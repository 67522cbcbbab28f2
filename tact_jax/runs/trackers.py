"""Sends a run's curves, validation scores and sample nodes to TensorBoard, Trackio or Weights & Biases."""

import contextlib
import html
import importlib
import math
import os
import tempfile
import textwrap
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from tact_jax.dialogue.records import ORIGINAL, NodeRecord
from tact_jax.errors import UserError
from tact_jax.runs.identity import flatten_mapping
from tact_jax.runs.schema import BatchMetrics, JsonObject, StepScore
from tact_jax.utils.escaping import escape_control_characters
from tact_jax.utils.storage import copy_tree, is_remote

_PROJECT = "tact"
_SAMPLE_NODE_COUNT = 3  # For each batch.
_SAMPLES_KEY = "samples"
_BATCH_AXIS = "batch"
_VALIDATION_AXIS = "validation/step"


class Tracker:
    """Base class of the destinations. A batch's values are plotted by batch index, and validation's by update count."""

    def log_batch(self, metrics: BatchMetrics, nodes: Iterable[NodeRecord]) -> None:
        """Logs each finite number of `metrics`, and the original and the reference of the first admitted nodes."""
        scalars = _select_scalars({name: value for name, value in metrics.items() if name != _BATCH_AXIS})
        self._log_values(_BATCH_AXIS, metrics["batch"], scalars, _format_samples(nodes))

    def log_validation(self, score: StepScore) -> None:
        """Logs the primary criterion's mean, the tokens per dialogue and the number of rated cases."""
        values = {"score": score["goal"], "tokens": score.get("tokens"), "rated": score["rated"]}
        self._log_values(_VALIDATION_AXIS, score["step"], _select_scalars({"validation": values}), "")

    def _log_values(self, axis: str, step: int, scalars: dict[str, float], samples: str) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Makes the logged values visible, unless the library does so in the background."""

    def close(self) -> None:
        """Sends the remaining values."""
        raise NotImplementedError


class TensorBoardTracker(Tracker):
    """Replaces the event files in `directory`. For a bucket, it writes them locally and uploads them on `flush`."""

    def __init__(self, directory: Path) -> None:
        import tensorboardX  # It imports torch, if installed, which takes seconds.

        for event_file in directory.glob("events.out.*"):
            event_file.unlink()
        self._directory = directory
        self._local_directory = directory
        self._resources = contextlib.ExitStack()
        if is_remote(directory):
            self._local_directory = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        self._summary_writer = tensorboardX.SummaryWriter(str(self._local_directory))

    def _log_values(self, axis: str, step: int, scalars: dict[str, float], samples: str) -> None:
        for name, value in scalars.items():
            self._summary_writer.add_scalar(name, value, step)
        if samples:
            self._summary_writer.add_text(_SAMPLES_KEY, _make_code_block(samples), step)

    def flush(self) -> None:
        self._summary_writer.flush()
        self._upload_events()

    def close(self) -> None:
        with self._resources:
            self._summary_writer.close()
            self._upload_events()

    def _upload_events(self) -> None:
        if is_remote(self._directory):
            copy_tree(self._local_directory, self._directory)


class TrackioTracker(Tracker):
    """Logs to Trackio's local database, or to the Space or server that its environment variables name."""

    def __init__(self, name: str, run_id: str, settings: JsonObject) -> None:
        self._trackio = _import_extra("trackio")
        # Trackio resumes by name. A new Space is public unless told otherwise, and samples can hold secrets.
        self._run = self._trackio.init(
            project=_PROJECT, name=f"{name}-{run_id}", config=settings, resume="allow", private=True, embed=False
        )

    def _log_values(self, axis: str, step: int, scalars: dict[str, float], samples: str) -> None:
        text = {_SAMPLES_KEY: self._trackio.Markdown(_make_code_block(samples))} if samples else {}
        self._run.log(scalars | text, step=step)

    def close(self) -> None:
        self._run.finish()


class WandbTracker(Tracker):
    """Logs to Weights & Biases, which reads its account, project and mode from its own environment variables."""

    def __init__(self, name: str, run_id: str, settings: JsonObject) -> None:
        self._wandb = _import_extra("wandb")
        # By default it also uploads the command line and the console's output, where a URL can hold a credential.
        wandb_settings = self._wandb.Settings(
            console="off", disable_git=True, x_disable_meta=True, x_disable_machine_info=True, x_disable_stats=True
        )
        try:
            self._run = self._wandb.init(
                project=os.environ.get("WANDB_PROJECT", _PROJECT),
                name=name,
                id=run_id,
                config=settings,
                resume="allow",
                reinit="create_new",
                settings=wandb_settings,
            )
        except self._wandb.Error as error:
            message = f"Weights & Biases cannot start: {error} Run `wandb login`, or set WANDB_MODE=offline."
            raise UserError(message) from None
        self._run.define_metric("*", step_metric=_BATCH_AXIS)
        self._run.define_metric("validation/*", step_metric=_VALIDATION_AXIS)

    def _log_values(self, axis: str, step: int, scalars: dict[str, float], samples: str) -> None:
        page = f"<pre>{html.escape(samples)}</pre>"
        text = {_SAMPLES_KEY: self._wandb.Html(page, data_is_not_path=True)} if samples else {}
        self._run.log({axis: step} | scalars | text)

    def close(self) -> None:
        self._run.finish()


# Each takes the run's name, an id that stays the same on resume, and its settings.
EXTERNAL_TRACKERS: dict[str, Callable[[str, str, JsonObject], Tracker]] = {
    "trackio": TrackioTracker,
    "wandb": WandbTracker,
}


def _import_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(
            f'--tracker={name} needs the extra of that name ({error}): pip install -e ".[{name}]"'
        ) from None


def _select_scalars(values: Mapping[str, Any]) -> dict[str, float]:
    leaves = flatten_mapping(values, "/")
    return {name: value for name, value in leaves if isinstance(value, int | float) and math.isfinite(value)}


def _format_samples(nodes: Iterable[NodeRecord]) -> str:
    """Returns one line for each action."""
    lines = []
    for node in [node for node in nodes if node["admitted"]][:_SAMPLE_NODE_COUNT]:
        for name in filter(None, (ORIGINAL, node["selected"])):
            branch = node["branches"].get(name)
            if branch and (action := branch["action"]):
                gain = "" if branch["gain"] is None else f", gain {branch['gain']:+.3f}"
                label = f"dialogue {node['dialogue']}, turn {node['turn']}, {name} ({branch['cost']} tokens{gain})"
                lines.append(escape_control_characters(f"{label}: [{action['action_type']}] {action['argument']}"))
    return "\n".join(lines)


def _make_code_block(text: str) -> str:
    """Indented lines are literal text in Markdown."""
    return textwrap.indent(text, "    ")
