"""SOTOPIA's official action and judge prompts, extracted from the `sotopia` package as templates."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tact_jax.errors import UserError, make_user_error
from tact_jax.utils.hashing import hash_text

PROMPT_SET_NAME = "sotopia-0.1.5"
TEMPLATES = ("sotopia_act", "sotopia_judge")
_SCRIPT_DIRECTORY = Path(__file__).parent
# Without these, importing the package connects to Redis, downloads a price table and reads a .env file.
_OFFLINE_VARIABLES = {
    "SOTOPIA_STORAGE_BACKEND": "local",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",
}


def is_official(source: str) -> bool:
    """Whether `source` is an unedited result of `get_template`."""
    return source.strip() == _add_checksum(source.partition("#}")[2].strip())


def _add_checksum(source: str) -> str:
    return f"{{# {PROMPT_SET_NAME} {hash_text(source)[:16]} #}}{source}"


def get_template(name: str) -> str:
    """Returns the source of one of TEMPLATES. The first call runs the package in a subprocess."""
    return _add_checksum(_capture_templates()[name])


@functools.cache
def _capture_templates() -> dict[str, str]:
    sources: dict[str, str] = json.loads(run_with_package(_SCRIPT_DIRECTORY / "official_capture.py"))
    return sources


def run_with_package(script: Path, *arguments: str) -> str:
    """Runs `script` with `sotopia` importable, and returns the last line that it prints.

    The package requires an older Python, so uv installs it in a separate environment.
    """
    if not importlib.util.find_spec("uv"):
        raise UserError(
            "SOTOPIA's prompts come from its package: install tact_jax with the `sotopia` extra. To use the "
            "built-in prompts, bind Templates.act_user = 'act_user' and Templates.act_system = 'act_system'."
        )
    uv_command = [sys.executable, "-P", "-m", "uv", "run", "--script", str(_SCRIPT_DIRECTORY / "official_python.py")]
    with tempfile.TemporaryDirectory() as home:  # Importing the package creates a directory in HOME.
        python = _run_command(uv_command, home, {}).strip()
        output = _run_command([python, "-I", str(script), *arguments], home, _OFFLINE_VARIABLES | {"HOME": home})
    return output.splitlines()[-1]


def _run_command(command: list[str], directory: str, variables: dict[str, str]) -> str:
    environment = os.environ | variables
    try:
        process = subprocess.run(command, env=environment, cwd=directory, check=True, capture_output=True, text=True)
    except subprocess.CalledProcessError as error:
        cause = " ".join(line.strip() for line in error.stderr.strip().splitlines()[-3:])
        message = f"Cannot take the prompts from the sotopia package, which uv installs on first use: {cause}"
        raise make_user_error(message, error) from error
    return process.stdout
