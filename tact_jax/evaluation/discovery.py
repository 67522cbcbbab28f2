"""Finds runs and evaluations below a directory."""

from pathlib import Path

from tact_jax.utils.storage import is_remote


def find_directories(root: Path, file_name: str) -> list[Path]:
    """Returns the directories at or below `root` that contain `file_name`. Follows each symbolic link once."""
    if is_remote(root):
        return sorted(file.parent for file in root.rglob(file_name))
    if not root.is_dir():
        return []
    directories = []
    visited: set[Path] = set()
    for directory, subdirectories, file_names in root.walk(follow_symlinks=True):
        if (target := directory.resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(target)
        # A link to a parent of `root` would add the siblings of `root`.
        subdirectories[:] = sorted(
            name for name in subdirectories if not root.resolve().is_relative_to((directory / name).resolve())
        )
        if file_name in file_names:
            directories.append(directory)
    return sorted(directories)
