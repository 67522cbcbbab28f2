"""Runs the Python examples of the README and of docs/, with tiny models in place of the named ones."""

import importlib.util
import re
import shutil
import sys
import types
from pathlib import Path

import pytest

from tact_jax.cli.main import main
from tact_jax.evaluation.config import EvalConfig
from tact_jax.training.config import TrainConfig
from tests.support import tiny
from tests.support.runs import get_trained_run

ROOT = Path(__file__).parents[1]
SLOW_PAGES = {"evaluation.md"}
# A block is skipped if the line before it is `<!-- not executed: reason -->`.
PYTHON_BLOCK = re.compile(r"^(<!-- not executed: .*? -->\n+)?```python\n((?s:.*?))^```", re.MULTILINE)


def read_examples(page):
    """Pads each block with line breaks, so that a traceback has the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    matches = [match for match in PYTHON_BLOCK.finditer(text) if not match[1]]
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in matches]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if read_examples(page)]


@pytest.fixture(scope="module")
def runs_directory(models, tmp_path_factory):
    """The run and the export that the pages' shell commands create."""
    directory = tmp_path_factory.mktemp("runs")
    shutil.copytree(get_trained_run(models, 1).path, directory / "quickstart")
    assert main(["export", str(directory / "quickstart"), str(directory / "agent")]) == 0
    return directory


@pytest.fixture
def tiny_defaults(models, monkeypatch):
    """Gives the configs the array shapes of the other tests, so that their compiled programs are reused."""
    config = models.make_train_config()
    for name in ("lora", "update", "sampling", "mesh", "engine"):
        monkeypatch.setitem(TrainConfig.__init__.__kwdefaults__, name, getattr(config, name))
    for config_class in EvalConfig.__mro__[:-1]:
        monkeypatch.setitem(config_class.__init__.__kwdefaults__, "hardware", tiny.HARDWARE)


def test_pages_with_examples_are_found():
    assert {"extending.md", "evaluation.md"} <= {page.name for page in PAGES}


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=pytest.mark.slow if page.name in SLOW_PAGES else ()) for page in PAGES],
)
def test_python_examples_run(page, models, runs_directory, tiny_defaults, tmp_path, monkeypatch):
    shutil.copytree(runs_directory, tmp_path / "runs")
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"example_{page.stem.replace('-', '_')}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for source in read_examples(page):
        if "from peft " in source and not importlib.util.find_spec("peft"):
            continue
        source = source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(models.make_action_model(0)))
        source = source.replace("HuggingFaceTB/SmolLM2-360M-Instruct", str(models.make_action_model(1)))
        exec(compile(source, page, "exec"), vars(module))
