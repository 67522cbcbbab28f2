"""Restores a run's settings from its directory, for `tact train --run_dir=DIR`."""

import os
import re

from tact_jax.cli import gin_config
from tact_jax.dialogue.prompts import SYSTEM_PROMPTS, make_inline_template
from tact_jax.errors import UserError
from tact_jax.runs.directory import RunDirectory
from tact_jax.runs.seeds import find_seed_runs
from tact_jax.training.validation import Development

_IMPORT_STATEMENT = re.compile(r"^\s*(import|from|include)\b", re.MULTILINE)
_PYTHON_RUBRIC = re.compile(r"\.py(:.*)?$")


def read_stored_bindings(run_dir: str) -> list[str]:
    """Returns the run's config.gin, then bindings that make it independent of the working directory.

    Raises UserError if there is no config.gin, or if it names code: no command runs code that a stored run names.
    """
    run = RunDirectory.open_if_exists(run_dir)
    if run is None:
        if find_seed_runs(run_dir):
            raise UserError(f"{run_dir} holds one run for each seed. To resume them, add their --seeds.")
        raise UserError(f"{run_dir} holds no run to resume. To start one, pass --gin_file, or --student and --teacher.")
    config_path = run.path / "config.gin"
    if not config_path.exists():
        raise UserError(f"{config_path} is missing. Resume with the run's gin files, or from Python if it began there.")
    manifest = run.read_manifest()
    text = config_path.read_bytes().decode(errors="replace")
    code_error = UserError(
        f"{config_path} names Python code, and tact_jax runs no code that a stored run names. "
        f"If you trust it, add --gin_file={config_path}."
    )
    if _IMPORT_STATEMENT.search(text):
        raise code_error
    gin_config.parse_config([], [text])
    rubrics = (gin_config.build_configurable(Development).rubric, manifest.get("validation_names", {}).get("rubric"))
    if any(_PYTHON_RUBRIC.search(str(rubric)) for rubric in rubrics):
        raise code_error

    paths = {f"TrainConfig.{field}": name for field, name in manifest["names"].items()}
    paths |= {f"Development.{field}": name for field, name in manifest.get("validation_names", {}).items()}
    overrides = {name: path for name, path in paths.items() if gin_config.get_binding(name) and os.path.exists(path)}
    for use, source in manifest["templates"].items():
        value = gin_config.get_binding(f"Templates.{use}")
        # The name of a built-in template is an identifier. A file may have been edited or deleted since.
        if isinstance(value, str) and (use in SYSTEM_PROMPTS or not value.isidentifier()):
            overrides[f"Templates.{use}"] = make_inline_template(source)
    return [text, *(f"{name} = {value!r}" for name, value in overrides.items())]
