"""Orbax checkpoints, in one directory for each update count.

Adapters and optimizer states are replicated, so one host saves complete arrays, and any mesh can restore them.
Orbax works in a temporary directory only: it reinterprets characters such as a backslash in a path, and it must not
parse a file whose digest is unverified.
"""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from tact_jax.errors import UserError
from tact_jax.runs.directory import INDEX_GLOB, RunDirectory, report_damage
from tact_jax.runs.schema import FileDigests
from tact_jax.utils.storage import copy_tree, remove_tree

_TEMPORARY_PREFIX = "tact-checkpoint-"  # cli/orbax_errors.py filters log records by it.


class CheckpointStore:
    """Saves and restores pytrees by step and part: "adapter" or "optimizer". No method is a collective."""

    def __init__(self, root: Path, run: RunDirectory | None = None) -> None:
        """`run` holds the digests that `save_tree` returned, which `restore_tree` verifies."""
        self._root = root
        self._run = run

    def get_path(self, step: int, part: str) -> Path:
        """Returns the directory of a checkpoint, which may not exist."""
        return self._root / f"{step:05d}" / part

    def save_tree(self, step: int, part: str, tree: object) -> FileDigests:
        """Replaces the checkpoint, and returns the digests of its files."""
        path = self.get_path(step, part)
        with _open_checkpointer() as (checkpointer, staging_path):
            try:
                checkpointer.save(staging_path, args=ocp.args.StandardSave(jax.tree.map(np.asarray, tree)))
            except ValueError as error:  # TensorStore raises it for a full disk.
                raise OSError(f"Cannot write {path}, staged in {staging_path}: {str(error)[:600]}") from error
            remove_tree(path)
            copy_tree(staging_path, path)
            files = sorted(filter(Path.is_file, staging_path.rglob("*")))
            return {
                str(file.relative_to(staging_path)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files
            }

    def restore_tree[Tree](self, step: int, part: str, like: Tree) -> Tree:
        """Returns host arrays with the shapes and dtypes of `like`. Raises UserError for a damaged checkpoint."""
        path = self.get_path(step, part)
        target = jax.tree.map(lambda array: np.empty(array.shape, array.dtype), like)
        with _open_checkpointer() as (checkpointer, staging_path):
            if not self.verify_files(step, part, copy_to=staging_path):
                copy_tree(path, staging_path)
            try:
                restored: Tree = checkpointer.restore(staging_path, args=ocp.args.StandardRestore(target))
            except Exception as error:  # Orbax propagates any error of its storage layers, plain Exception included.
                raise UserError(f"The checkpoint {path} is missing or damaged: {str(error)[:300]}") from error
        return restored

    def verify_files(self, step: int, part: str, copy_to: Path | None = None) -> bool:
        """Raises UserError if a file differs from its digest. Returns False if the checkpoint has no digests.

        With `copy_to`, writes each verified file to that local directory.
        """
        path = self.get_path(step, part)
        digests = self._run.read_checkpoint_digests(step, part) if self._run else None
        if digests is None:
            return False
        for name, digest in digests.items():
            with report_damage(path):
                content = (path / name).read_bytes()
            if hashlib.sha256(content).hexdigest() != digest:
                raise UserError(f"The checkpoint {path} is missing or damaged: {name} does not match its digest.")
            if copy_to:
                (copy_to / name).parent.mkdir(parents=True, exist_ok=True)
                (copy_to / name).write_bytes(content)
        return True

    def list_steps(self) -> list[int]:
        """Returns the steps that have a directory, committed or not, in ascending order."""
        return sorted(int(directory.name) for directory in self._root.glob(INDEX_GLOB))

    def prune_checkpoints(self, last_step: int) -> None:
        """Deletes the steps after `last_step`, which are uncommitted, and the optimizer states before it."""
        for step in self.list_steps():
            if step > last_step:
                remove_tree(self.get_path(step, "adapter").parent)
        for optimizer_path in self._root.glob(f"{INDEX_GLOB}/optimizer"):
            if int(optimizer_path.parent.name) < last_step:
                remove_tree(optimizer_path)


@contextlib.contextmanager
def _open_checkpointer() -> Iterator[tuple[ocp.Checkpointer, Path]]:
    """Yields a checkpointer that waits for no other host, and an unused path in a temporary directory."""
    process_index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=process_index, active_processes={process_index})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=options)
    with (
        tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX, ignore_cleanup_errors=True) as directory,
        ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer,
    ):
        yield checkpointer, Path(directory) / "checkpoint"
