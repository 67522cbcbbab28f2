"""Writes a run directory so that the run can resume after a kill at any moment.

A batch's checkpoint is saved first, then its records. Its `metrics.json` comes last, and commits both.
`metrics.jsonl` and TensorBoard only repeat the committed metrics, and are rebuilt from them at every start.
"""

import concurrent.futures
import contextlib
import gzip
import importlib.metadata
import json
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from tact_jax.errors import UserError
from tact_jax.model.checkpoint import Checkpoint
from tact_jax.runs.digests import add_digest, compute_digest
from tact_jax.runs.directory import RunDirectory
from tact_jax.runs.identity import format_config_diff, is_endpoint_role
from tact_jax.runs.lock import acquire_lock
from tact_jax.runs.schema import (
    FORMAT_VERSION,
    BatchMetrics,
    BatchRecords,
    CheckpointChoice,
    FileDigests,
    JsonObject,
    Manifest,
    RecordKind,
    RunDescription,
    RunIdentity,
)
from tact_jax.runs.seeds import get_method_name
from tact_jax.runs.trackers import EXTERNAL_TRACKERS, TensorBoardTracker, Tracker
from tact_jax.utils.hosts import broadcast_from_leader
from tact_jax.utils.leader import run_on_leader_and_broadcast
from tact_jax.utils.storage import append_bytes, encode_json_lines, list_unrelated_files, remove_tree, write_atomically

_PACKAGES = ("tact-jax", "jax", "jaxlib", "optax", "orbax-checkpoint", "transformers", "tokenizers", "outlines-core")


class RunWriter:
    """A context manager that locks a run directory and commits batches to it from a background thread.

    Entering it and calling any public method are collectives: the leader does the I/O and broadcasts the result.
    """

    def __init__(self, path: str | Path) -> None:
        from tact_jax.runs.checkpoints import CheckpointStore  # Orbax takes seconds to import.

        self.run_directory = RunDirectory(path)
        self.checkpoints = CheckpointStore(self.run_directory.checkpoints_path, self.run_directory)
        self._resources = contextlib.ExitStack()
        self._executor = concurrent.futures.ThreadPoolExecutor(max_workers=1)
        self._pending_write: concurrent.futures.Future[None] | None = None
        self._uncommitted_checkpoints: dict[str, FileDigests] = {}
        self._check_lock: Callable[[], None] = lambda: None
        self._trackers: list[Tracker] = []
        self._run_id: str | None = None

    def __enter__(self) -> Self:
        self._lock_directory()
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources, self._executor:  # Not a collective, since another host may have died.
            self._wait_for_pending_write()

    @run_on_leader_and_broadcast
    def _lock_directory(self) -> None:
        path = self.run_directory.path
        if self.run_directory.manifest_path.exists():
            self.run_directory.read_manifest()  # Rejects another program's manifest, or a later version's.
        elif file_names := list_unrelated_files(path):
            raise UserError(
                f"{path} holds other files ({min(file_names)}) and no run. Choose a new or empty --run_dir."
            )
        self._check_lock = self._resources.enter_context(acquire_lock(path / ".lock", f"training in {path}"))

    @run_on_leader_and_broadcast
    def read_started_manifest(self) -> Manifest | None:
        """Returns None if the run has committed no batch."""
        run = self.run_directory
        return run.read_manifest() if run.manifest_path.exists() and run.metrics() else None

    def open_run(
        self, identity: RunIdentity, description: RunDescription, config_text: str | None, defaults: JsonObject
    ) -> list[BatchMetrics]:
        """Writes the manifest, deletes uncommitted files, and returns the metrics of the committed batches.

        Raises UserError if `identity` differs from the leader's, or from that of the committed batches.
        `defaults` is a partial identity with the values of settings that an older manifest lacks.
        """
        if diff := format_config_diff(broadcast_from_leader(identity), identity):
            raise UserError(f"This host's run differs from the first host's:\n{diff}")
        return self._prepare_directory(json.loads(json.dumps(identity)), description, config_text, defaults)

    @run_on_leader_and_broadcast
    def _prepare_directory(
        self, identity: RunIdentity, description: RunDescription, config_text: str | None, defaults: JsonObject
    ) -> list[BatchMetrics]:
        run = self.run_directory
        history = run.metrics()
        last_step = history[-1]["updates"] if history else 0
        uncommitted_batch_path = run.get_batch_path(len(history))
        # An interrupted commit leaves at most the next step. A later one means that records were removed.
        if max(self.checkpoints.list_steps(), default=0) > last_step + 1:
            raise UserError(
                f"{uncommitted_batch_path / 'metrics.json'} is missing. Restore it, or choose another --run_dir."
            )
        self._write_manifest(identity, description, defaults, batch_count=len(history))
        if config_text is not None:
            write_atomically(run.path / "config.gin", config_text.encode())

        self.checkpoints.prune_checkpoints(last_step)
        remove_tree(uncommitted_batch_path)
        write_atomically(run.metrics_path, encode_json_lines(history))
        self._add_tracker(TensorBoardTracker(run.path / "tensorboard"), history)
        return history

    @run_on_leader_and_broadcast
    def open_tracker(self, name: str) -> None:
        """Also logs to the tracker `name`, with the earlier batches if it is new to the run. Call `open_run` first."""
        if name not in EXTERNAL_TRACKERS:
            return
        run = self.run_directory
        id_path = run.path / f"{name}_id.txt"
        is_new = not id_path.exists()
        tracker_id = secrets.token_hex(4) if is_new else id_path.read_text()
        run_name = "-".join(filter(None, (get_method_name(run), run.path.name)))
        tracker = EXTERNAL_TRACKERS[name](run_name, tracker_id, run.read_manifest()["settings"])
        self._add_tracker(tracker, run.metrics() if is_new else [])
        write_atomically(id_path, tracker_id.encode())

    def _add_tracker(self, tracker: Tracker, history: list[BatchMetrics]) -> None:
        self._resources.callback(tracker.close)
        self._trackers.append(tracker)
        run = self.run_directory
        for metrics in history:
            tracker.log_batch(metrics, run.read_nodes(metrics["batch"]))
        if history and (choice := run.read_choice()):
            for score in choice["steps"]:
                tracker.log_validation(score)
        tracker.flush()

    def _write_manifest(
        self, identity: RunIdentity, description: RunDescription, defaults: JsonObject, batch_count: int
    ) -> None:
        run = self.run_directory
        manifest: JsonObject = {
            "id": compute_digest(identity),
            "version_1_batch_count": batch_count,
            "packages": {name: importlib.metadata.version(name) for name in _PACKAGES},
        }
        if batch_count:
            stored = run.read_manifest()
            if diff := format_config_diff(_migrate_revisions(stored, identity, description), identity, defaults):
                raise UserError(
                    f"The run in {run.path} cannot resume, because these would change its results:\n{diff}\n"
                    "Undo the change, or choose another --run_dir."
                )
            manifest.update(stored)
        # Rewriting `identity` migrates an older manifest: it states each setting that `defaults` implied.
        manifest |= {"format_version": FORMAT_VERSION, **identity, **description}
        write_atomically(run.manifest_path, json.dumps(add_digest(manifest), indent=2).encode())
        self._run_id = manifest["id"]

    @run_on_leader_and_broadcast
    def save_initial_adapter(self, adapter: object) -> None:
        """Starts saving step 0, which the first batch commits."""
        self._pending_write = self._executor.submit(self._save_checkpoint, 0, "adapter", adapter)

    @run_on_leader_and_broadcast
    def commit_batch(self, records: BatchRecords, checkpoint: Mapping[str, object]) -> None:
        """Waits for the previous commit and starts this one. `checkpoint` is empty if the batch made no update."""
        self._wait_for_pending_write()
        self._pending_write = self._executor.submit(self._write_batch, records, checkpoint)

    @run_on_leader_and_broadcast
    def wait_for_commit(self) -> None:
        """Blocks until the last commit is on disk, and raises its error if it failed."""
        self._wait_for_pending_write()

    @run_on_leader_and_broadcast
    def read_choice(self) -> CheckpointChoice | None:
        """Returns the development panel's scores and chosen step, or None if no step was evaluated."""
        return self.run_directory.read_choice()

    @run_on_leader_and_broadcast
    def write_choice(self, choice: CheckpointChoice) -> None:
        """Replaces development/choice.json, and logs its last score."""
        write_atomically(self.run_directory.choice_path, json.dumps(add_digest(choice), indent=2).encode())
        for tracker in self._trackers:
            tracker.log_validation(choice["steps"][-1])
            tracker.flush()

    def _wait_for_pending_write(self) -> None:
        if pending_write := self._pending_write:
            concurrent.futures.wait([pending_write])  # If a signal interrupts this, `__exit__` still waits.
            self._pending_write = None
            pending_write.result()

    def _save_checkpoint(self, step: int, part: str, tree: object) -> None:
        self._uncommitted_checkpoints[f"{step:05d}/{part}"] = self.checkpoints.save_tree(step, part, tree)

    def _write_batch(self, records: BatchRecords, checkpoint: Mapping[str, object]) -> None:
        assert self._trackers, "Call `open_run` first."
        self._check_lock()
        metrics = records.metrics
        for part, tree in checkpoint.items():
            self._save_checkpoint(metrics["updates"], part, tree)
        batch_path = self.run_directory.get_batch_path(metrics["batch"])
        digests = {
            "run": self._run_id,
            "checkpoints": self._uncommitted_checkpoints,
            "metrics": [compute_digest(metrics)],
        }
        self._uncommitted_checkpoints = {}
        for kind in RecordKind:
            lines = [{"batch": metrics["batch"], **record} for record in getattr(records, kind)]
            digests[kind] = [compute_digest(line) for line in lines]
            content = gzip.compress(encode_json_lines(lines), compresslevel=6, mtime=0)
            write_atomically(batch_path / f"{kind}.jsonl.gz", content)
        write_atomically(batch_path / "digests.json", encode_json_lines([add_digest(digests)]))
        self._check_lock()  # A lease can expire during a long upload.
        write_atomically(batch_path / "metrics.json", encode_json_lines([metrics]))

        self.checkpoints.prune_checkpoints(metrics["updates"])
        append_bytes(self.run_directory.metrics_path, encode_json_lines([metrics]))
        for tracker in self._trackers:
            tracker.log_batch(metrics, records.nodes)
            tracker.flush()


def _migrate_revisions(manifest: Manifest, identity: RunIdentity, description: RunDescription) -> Manifest:
    """Replaces each stored revision with the current one, if both identify the model that `description` names."""
    revisions = dict(manifest["revisions"])
    for role in ("student", "teacher"):  # Format version 1, whose revisions differ, had no partner and no endpoint.
        revision = identity["revisions"][role]
        if revision == revisions[role] or is_endpoint_role(manifest, role) or is_endpoint_role(identity, role):
            continue
        if Checkpoint.from_name(description["names"][role]).has_revision(revisions[role]):
            revisions[role] = revision
    return {**manifest, "revisions": revisions}
