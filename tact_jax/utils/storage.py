"""File operations for local and bucket paths. A killed process leaves no partially overwritten file."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import platformdirs

from tact_jax.errors import UserError

PARTIAL_SUFFIX = ".partial"


def get_cache_directory() -> Path:
    """Returns the user's cache directory for this package: ~/.cache/tact_jax on Linux, unless XDG_CACHE_HOME is set."""
    return platformdirs.user_cache_path("tact_jax")


def resolve_path(path: str | Path) -> Path:
    """Returns an absolute local path, or a BucketPath with the same methods for a URL such as gs://bucket/run."""
    text = str(path).removeprefix("file://")
    if "://" not in text and not text.startswith("gs:"):
        return Path(os.path.expanduser(text)).absolute()
    from tact_jax.utils.bucket import parse_bucket_url

    return cast(Path, parse_bucket_url(text))


def is_remote(path: Path) -> bool:
    """Whether `path`, from `resolve_path`, is in a bucket."""
    return not isinstance(path, Path)


def list_unrelated_files(directory: Path) -> list[str]:
    """Returns the names in `directory`, except hidden files, such as locks, and unfinished writes."""
    if directory.is_file():
        raise UserError(f"{directory} is a file, not a directory.")
    entries = directory.glob("*")
    return [entry.name for entry in entries if not entry.name.startswith(".") and entry.suffix != PARTIAL_SUFFIX]


def append_bytes(path: Path, content: bytes) -> None:
    """Appends durably. Object stores do not support append, so a remote file is rewritten."""
    if is_remote(path):
        from tact_jax.utils.bucket import call_with_retries

        existing = call_with_retries(lambda: path.read_bytes() if path.exists() else b"")
        write_atomically(path, existing + content)
    else:
        _write_and_sync(path, content, mode="ab")


def write_atomically(path: Path, content: bytes) -> None:
    """Creates or replaces `path`, and creates its parents. A reader sees the old content or the new."""
    if is_remote(path):  # An object appears only when its upload is complete.
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(path.name + PARTIAL_SUFFIX)
    _write_and_sync(partial_path, content, mode="wb")
    partial_path.replace(path)


def _write_and_sync(path: Path, content: bytes, mode: str) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def copy_tree(source: Path, target: Path) -> None:
    """Copies each file below `source` atomically. Either directory may be in a bucket."""
    for path in source.rglob("*"):
        if path.is_file():
            write_atomically(target / str(path.relative_to(source)), path.read_bytes())


def remove_tree(directory: Path) -> None:
    """Deletes `directory` and its content, if it exists."""
    if not directory.exists():
        return
    if is_remote(directory):
        directory.fs.rm(directory.path, recursive=True)  # type: ignore[attr-defined]
    else:
        shutil.rmtree(directory)


def encode_json_lines(records: Iterable[object]) -> bytes:
    """Returns one line of compact ASCII JSON for each record."""
    return "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records).encode()
