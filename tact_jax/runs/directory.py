"""Reads a run directory and verifies its digests. A batch is committed once it has its metrics.json; see `writer`.

Format version 1 has digests of the batches' records only. `writer` migrates its manifest when the run resumes.
"""

import contextlib
import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, cast

from tact_jax.dialogue.records import CallRecord, DialogueRecord, NodeRecord
from tact_jax.errors import UserError, is_transient
from tact_jax.runs.digests import compute_digest, verify_digest
from tact_jax.runs.schema import (
    FORMAT_VERSION,
    BatchDigests,
    BatchMetrics,
    CheckpointChoice,
    FileDigests,
    Manifest,
    RecordKind,
)
from tact_jax.runs.step_choice import select_default_step
from tact_jax.utils.storage import resolve_path

INDEX_GLOB = "[0-9]" * 5  # Matches the directory of a batch or of a checkpoint.


class RunDirectory:
    """A training run on a disk or in a bucket. Its methods raise UserError for a missing or damaged file."""

    def __init__(self, path: str | Path, verify: bool = True) -> None:
        """`verify=False` skips the digests of the manifest, metrics and records, so that an audit can locate damage."""
        self.path = resolve_path(path)
        self.manifest_path = self.path / "manifest.json"
        self.checkpoints_path = self.path / "checkpoints"
        self.choice_path = self.path / "development" / "choice.json"
        self.metrics_path = self.path / "metrics.jsonl"
        self._verify = verify

    @classmethod
    def open_if_exists(cls, path: str | Path) -> Self | None:
        """Returns None unless `path` is a run. A model's directory may have a manifest.json too."""
        run = cls(path)
        return run if run.manifest_path.is_file() and not (run.path / "config.json").exists() else None

    def read_manifest(self) -> Manifest:
        """Also raises for another program's manifest.json, and for a later format version."""
        manifest = read_json(self.manifest_path)
        if not isinstance(manifest, dict) or "format_version" not in manifest or "hashes" not in manifest:
            raise UserError(f"{self.manifest_path} is not a training run's. Choose a new or empty --run_dir.")
        return cast(Manifest, verify_versioned_record(manifest, self.manifest_path) if self._verify else manifest)

    def get_batch_path(self, batch_index: int) -> Path:
        """Returns the directory of a batch, which may not exist."""
        return self.path / "batches" / f"{batch_index:05d}"

    def metrics(self) -> list[BatchMetrics]:
        """Returns the metrics of each committed batch, in order."""
        history = [self._read_batch_metrics(batch_index) for batch_index in range(self._count_batches())]
        if self._verify and history:
            manifest = self.read_manifest()
            for batch_index, metrics in enumerate(history):
                digests = self.read_batch_digests(batch_index, manifest)
                if digests.get("metrics") != [compute_digest(metrics)] or metrics["batch"] != batch_index:
                    raise _make_mismatch_error(self.get_batch_path(batch_index) / "metrics.json")
        return history

    def _count_batches(self) -> int:
        """Includes batches that only metrics.jsonl lists, so that reading a deleted one fails."""
        batch_count = 0
        # Read metrics.jsonl first: a live writer appends to it after the commit.
        if self._verify and self.metrics_path.exists():
            batch_count = self.metrics_path.read_bytes().count(b"\n")
        for path in (self.path / "batches").glob(f"{INDEX_GLOB}/metrics.json"):
            batch_count = max(batch_count, int(path.parent.name) + 1)
        return batch_count

    def _read_batch_metrics(self, batch_index: int) -> BatchMetrics:
        return cast(BatchMetrics, read_json(self.get_batch_path(batch_index) / "metrics.json"))

    def read_calls(self, batch_index: int, containing: tuple[bytes, ...] = (b"",)) -> list[CallRecord]:
        """Returns a batch's model calls. `containing` is as in `read_records`."""
        return self.read_records(batch_index, RecordKind.CALLS, containing)

    def read_dialogues(self, batch_index: int) -> list[DialogueRecord]:
        """Returns a batch's dialogues."""
        return self.read_records(batch_index, RecordKind.DIALOGUES)

    def read_nodes(self, batch_index: int) -> list[NodeRecord]:
        """Returns a batch's nodes."""
        return self.read_records(batch_index, RecordKind.NODES)

    def read_records(self, batch_index: int, kind: str, containing: tuple[bytes, ...] = (b"",)) -> list[Any]:
        """Returns the records of a RecordKind. Only lines with one of the substrings `containing` are parsed."""
        path = self.get_batch_path(batch_index) / f"{kind}.jsonl.gz"
        with report_damage(path):
            lines = gzip.decompress(path.read_bytes()).splitlines()
            records = {
                index: json.loads(line) for index, line in enumerate(lines) if any(part in line for part in containing)
            }
        if self._verify:
            digests = cast(list[str], self.read_batch_digests(batch_index).get(kind, []))
            if len(digests) != len(lines) or any(compute_digest(records[index]) != digests[index] for index in records):
                raise _make_mismatch_error(path)
        return list(records.values())

    def read_batch_digests(self, batch_index: int, manifest: Manifest | None = None) -> BatchDigests:
        """With `manifest`, also checks that this run wrote the batch."""
        path = self.get_batch_path(batch_index) / "digests.json"
        if manifest is None or manifest["format_version"] == 1 or batch_index < manifest["version_1_batch_count"]:
            return cast(BatchDigests, verify_digest(read_json(path), path, required=False))
        digests: BatchDigests = verify_digest(read_json(path), path)
        if digests["run"] != manifest["id"]:
            raise UserError(f"{path.parent} was written by another run than that of {self.manifest_path}.")
        return digests

    def read_checkpoint_digests(self, step: int, part: str) -> FileDigests | None:
        """Returns None for a checkpoint of format version 1."""
        batch_index = max(step - 1, 0)  # A batch makes at most one update.
        while self._read_batch_metrics(batch_index)["updates"] < step:
            batch_index += 1
        checkpoints = self.read_batch_digests(batch_index, self.read_manifest()).get("checkpoints")
        if checkpoints is None:
            return None
        name = f"{step:05d}/{part}"
        if name not in checkpoints:
            raise UserError(f"The run in {self.path} has committed no checkpoint {name}.")
        return checkpoints[name]

    def read_choice(self) -> CheckpointChoice | None:
        """Returns the development panel's scores and chosen step, or None if no step was evaluated."""
        if not self.choice_path.exists():
            return None
        return cast(CheckpointChoice, verify_digest(read_json(self.choice_path), self.choice_path, required=False))

    def resolve_step(self, step: int | str | None) -> int:
        """Returns the update count that `step` selects: a number, "last" or None.

        For None, see `select_default_step`.
        """
        history = self.metrics()
        last_step = max((metrics["updates"] for metrics in history), default=0)
        if step is None:
            if last_step == 0:
                raise UserError(f"The run in {self.path} has made no update yet.")
            return select_default_step(history, self.read_choice())
        if step == "last":
            return last_step
        if not (str(step).isdecimal() and int(step) <= last_step):
            raise UserError(f"The run in {self.path} has made {last_step} updates, so there is no step {step}.")
        return int(step)


def verify_versioned_record(record: object, path: Path) -> Any:
    """Checks the `format_version` and the digest of a manifest or an export's record. Returns it without the digest."""
    version = record.get("format_version", 1) if isinstance(record, dict) else 1
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format_version {version}, and this tact_jax reads 1 to {FORMAT_VERSION}. Upgrade tact_jax."
        )
    return verify_digest(record, path, required=version > 1)


def read_json(path: Path) -> Any:
    """Parses a stored JSON file. Raises UserError if it is missing or damaged."""
    with report_damage(path):
        return json.loads(path.read_bytes())


@contextlib.contextmanager
def report_damage(path: Path) -> Iterator[None]:
    """Turns a failure to read or parse `path` into a UserError. A transient error propagates unchanged."""
    try:
        yield
    except (OSError, EOFError, ValueError, zlib.error) as error:
        if is_transient(error):
            raise
        raise UserError(f"{path} is missing or damaged: {error}") from error


def _make_mismatch_error(path: Path) -> UserError:
    return UserError(
        f"{path} is damaged or was edited: it does not match digests.json. `tact audit` locates the change."
    )
