"""Runs that differ only in their seed, each in RUN_DIR/seed_N."""

import re
from pathlib import Path

from tact_jax.errors import UserError
from tact_jax.runs.directory import RunDirectory
from tact_jax.utils.hashing import hash_json
from tact_jax.utils.storage import resolve_path

_SEED_DIRECTORY = re.compile(r"seed_(\d+)")


def get_seed_path(parent: str | Path, seed: int) -> Path:
    """Returns the directory of the run with `seed`."""
    return resolve_path(parent) / f"seed_{seed}"


def find_seed_runs(parent: str | Path) -> list[RunDirectory]:
    """Returns the runs in `parent`/seed_N, by seed."""
    paths = {
        int(match[1]): path
        for path in resolve_path(parent).glob("seed_*")
        if (match := _SEED_DIRECTORY.fullmatch(path.name))
    }
    return list(filter(None, (RunDirectory.open_if_exists(paths[seed]) for seed in sorted(paths))))


def reject_seed_directory(path: str | Path) -> None:
    """Raises UserError if `path` holds several seeds, for a command that takes one run."""
    if not RunDirectory.open_if_exists(path) and (runs := find_seed_runs(path)):
        raise UserError(f"{path} holds one run for each seed. Name one of them, such as {runs[0].path}.")


def get_method_name(run: RunDirectory) -> str | None:
    """Returns the name of the directory that contains a run named seed_N, and None for any other run."""
    path = run.path.resolve()
    return path.parent.name if _SEED_DIRECTORY.fullmatch(path.name) else None


def compute_method_hash(run: RunDirectory) -> str:
    """Returns a hash of everything that determines the run's results, except its seed."""
    manifest = run.read_manifest()
    return hash_json([manifest["revisions"], manifest["hashes"], manifest["settings"] | {"seed": None}])
