import shlex
import subprocess
import sys

import pytest

import tact_jax
from tact_jax.cli.main import COMMANDS, main


@pytest.mark.parametrize("name", tact_jax.__all__)
def test_each_public_name_is_a_documented_class_or_function(name):
    value = getattr(tact_jax, name)
    assert value.__name__ == name
    assert value.__doc__


def test_importing_the_package_and_the_command_line_loads_no_heavy_library():
    program = "import sys, tact_jax.cli.main; print(*{'jax', 'numpy', 'transformers', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


def test_reading_configs_and_printing_means_load_no_optional_heavy_library():
    heavy_modules = {"matplotlib", "orbax.checkpoint", "scipy.optimize", "tensorboardX", "torch", "transformers"}
    program = f"import sys, tact_jax.cli.gin_config, tact_jax.report.report; print(*{heavy_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


def test_report_of_evaluations_does_not_import_jax():
    program = "import sys, tact_jax.report.report, tact_jax.report.html_page; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


def test_version_flag_prints_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"tact {tact_jax.__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_an_example_that_parses(name, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    program, *arguments = shlex.split(capsys.readouterr().out.partition("example:")[2].replace("\\\n", ""))
    assert (program, arguments[0]) == ("tact", name)
    monkeypatch.setattr(COMMANDS[name], "run", lambda options: 7)
    assert main(arguments) == 7
