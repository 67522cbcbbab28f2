"""Stages an export, so that a failure leaves the output directory unchanged and a kill leaves no loadable model."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from tact_jax.errors import UserError
from tact_jax.runs.lock import acquire_lock
from tact_jax.utils.storage import remove_tree

STAGING_DIRECTORY = ".partial"


@contextlib.contextmanager
def stage_output(output_directory: Path, commit_files: Collection[str]) -> Iterator[Path]:
    """Yields an empty directory, and then moves its content into `output_directory`, `commit_files` last.

    The staging directory is inside `output_directory`, which a rename cannot replace if it is a mount point, a
    symbolic link or the working directory. The files that a killed process staged are deleted.
    """
    _require_empty(output_directory)
    staging = output_directory / STAGING_DIRECTORY
    is_new = not output_directory.exists()
    staging.mkdir(parents=True, exist_ok=True)
    with acquire_lock(staging / "lock", f"exporting to {output_directory}"):
        try:
            _require_empty(output_directory)  # Another export may have finished before the lock was taken.
            content = staging / "files"
            remove_tree(content)
            content.mkdir()
            yield content
            for file in filter(Path.is_file, content.rglob("*")):
                with file.open("rb") as stream:
                    os.fsync(stream.fileno())
            for entry in sorted(content.iterdir(), key=lambda entry: entry.name in commit_files):
                entry.rename(output_directory / entry.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            if is_new and not any(output_directory.iterdir()):
                output_directory.rmdir()


def _require_empty(directory: Path) -> None:
    if directory.is_file() or {entry.name for entry in directory.glob("*")} - {STAGING_DIRECTORY, "lost+found"}:
        raise UserError(f"{directory} is not empty. Choose a new or empty directory.")
