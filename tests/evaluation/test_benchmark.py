import runpy
from pathlib import Path

import pytest

from tact_jax.data.datasets import registry
from tact_jax.errors import UserError
from tact_jax.evaluation import benchmark
from tact_jax.evaluation.config import JudgeConfig
from tact_jax.evaluation.evaluate import evaluate
from tact_jax.evaluation.judge import judge
from tact_jax.report.report import report
from tests.support.servers import make_remote_config


def test_new_benchmark_is_played_judged_and_reported_from_a_single_file(api, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"'manners' is not one of agentsense, .*sotopia"):
        benchmark.get_benchmark("manners")
    registry.get_datasets()  # The built-in ones register before the registries are copied.
    monkeypatch.setattr(registry, "DATASETS", dict(registry.DATASETS))
    monkeypatch.setattr(benchmark, "BENCHMARKS", dict(benchmark.BENCHMARKS))
    runpy.run_path(str(Path(__file__).with_name("toy_benchmark.py")))

    evaluation = evaluate(make_remote_config(api, panel="manners", max_cases=None), tmp_path)
    answers = iter(['{"politeness": 2}', '{"politeness": 6}', '{"politeness": 5}', '{"politeness": 5}'])
    api.answer = lambda request: next(answers)
    judge([evaluation], [JudgeConfig(model=api.make_endpoint())])

    table = report([tmp_path]).tables[0]
    cells = dict(zip(table.columns, table.rows[0], strict=True))
    assert (cells["Polite"], cells["Turns"], cells["Rated"]) == ("4.00", "2.00", "3/3")
