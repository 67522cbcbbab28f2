import base64
import html
import itertools
import re
import statistics
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from benchmarks import reports
from tact_jax.cli.main import main
from tact_jax.dialogue.environment import Rules
from tact_jax.dialogue.prompts import Templates
from tact_jax.evaluation.benchmarks.sotopia import DIMENSIONS
from tact_jax.evaluation.config import JudgeConfig
from tact_jax.evaluation.evaluate import evaluate
from tact_jax.evaluation.judge import judge
from tact_jax.evaluation.store import Evaluation
from tact_jax.report import behaviour
from tact_jax.report.entries import read_entries
from tact_jax.report.report import report
from tact_jax.report.results import compare_agents, group_entries
from tests.fixtures import extract_format_version_1
from tests.support import servers
from tests.support.browser import dump_dom, requires_chromium
from tests.support.servers import make_remote_config

MARKUP = "</script><script>document.title = 'run'</script><img src=x onerror=\"document.title = 'run'\"><!--"


def test_csv_figures_match_pandas(tmp_path):
    cases = pd.concat(reports.write_evaluation(tmp_path / name, name, 60, 0.2) for name in ("tact", "initial"))
    cases["avg"] = cases[list(DIMENSIONS)].mean(axis=1, skipna=False)
    assert main(["report", str(tmp_path)]) == 0
    figures = pd.read_csv(tmp_path / "report/results.csv")
    figures = figures[~figures.metric.isin(behaviour.HEADINGS)]
    assert len(figures) == 2 * 2 * 10
    for row in figures.itertuples():
        values = cases[cases.hard | (row.subset == "all")].pivot(index="case", columns="agent", values=row.metric)
        assert (row.value, row.cases) == pytest.approx((values[row.agent].mean(), values[row.agent].count()))
        assert row.low <= row.value <= row.high
        if row.agent == "tact":
            differences = values.tact - values.initial
            assert row.difference_value == pytest.approx(differences.mean())
            assert row.difference_cases == differences.count()


def test_evaluations_with_different_settings_are_not_paired(api, tmp_path):
    variants = {
        "initial": {},
        "other agent": {"agent": api.make_endpoint(model="other")},
        "cases": {"max_cases": 2},
        "seed": {"seed": 1},
        "partner": {"partner": "self"},
        "prompts": {"templates": Templates(act_system="Be nice.\n")},
    }
    for name, changes in variants.items():
        evaluate(make_remote_config(api, **changes), tmp_path / name, name)
    groups = [[row.name for row in comparison.rows] for comparison in report([tmp_path]).comparisons]
    assert sorted(groups) == [["cases"], ["initial", "other agent"], ["partner"], ["prompts"], ["seed"]]


def test_names_do_not_depend_on_the_order_of_paths(api, tmp_path):
    paths = []
    for directory, name in (("a", "tact"), ("b", "tact"), ("c", "initial"), ("d", "initial")):
        config = make_remote_config(api, agent=api.make_endpoint(model=directory))
        paths.append(evaluate(config, tmp_path / directory / "evaluations/played", name).path)
    for ordered_paths in (paths, paths[::-1]):
        (comparison,) = compare_agents(*group_entries(read_entries(list(map(Evaluation, ordered_paths)))))
        names = {entry.evaluation.manifest["model"]: entry.name for entry in comparison.entries}
        assert names == {"a": "tact (a)", "b": "tact (b)", "c": "initial (c)", "d": "initial (d)"}
        assert comparison.baseline == "initial (c)"


@pytest.fixture
def markup_evaluation(api, tmp_path):
    api.answer = lambda request: servers.make_speech(MARKUP)
    return evaluate(make_remote_config(api), tmp_path, "=cmd|$a_b$ <b>&\x1b").path


def test_agent_name_is_escaped_in_every_format(markup_evaluation, capsys):
    assert main(["report", str(markup_evaluation)]) == 0
    assert "\x1b" not in capsys.readouterr().out
    files = {path.name: path.read_text() for path in (markup_evaluation / "report").iterdir()}
    assert "<b>" not in files["report.html"]
    assert files["report.html"].count("<script") == 2
    assert "\n'=cmd" in files["results.csv"]
    assert r"=cmd\|\$a\_b\$ \<b\>\&" in files["tables.md"]
    assert r"=cmd$|$\$a\_b\$ $<$b$>$\&" in files["tables.tex"]


@requires_chromium
def test_browser_shows_markup_as_text(markup_evaluation):
    dom = dump_dom(report([markup_evaluation]).page.as_uri())
    dialogue = re.search(r'<article id="dialogue">(.*)</article>', dom, re.DOTALL)[1]
    assert "<title>TACT report</title>" in dom
    assert dialogue.count(html.escape(MARKUP, quote=False)) == 4


def test_control_characters_in_names_are_escaped_in_every_file(api, tmp_path):
    name = "\x1b[31mred\x9b\x07\u202e"
    evaluation = evaluate(make_remote_config(api, partner=api.make_endpoint(model=name)), tmp_path / "played", name)
    api.answer = lambda request: servers.make_rating(5)
    judge([evaluation], [JudgeConfig(model=api.make_endpoint(model=name))])
    run_directory = (extract_format_version_1(tmp_path) / "run").rename(tmp_path / name)
    result = report([evaluation.path, run_directory])
    for file in result.page.parent.iterdir():
        assert "x1b[31mred" in file.read_text()
        assert not set("\x1b\x9b\x07\u202e") & set(file.read_text())
    for chart in re.findall(r"svg\+xml;base64,([^\"]+)", result.page.read_text()):
        assert ElementTree.fromstring(base64.b64decode(chart)).tag.endswith("svg")


def test_judge_without_valid_ratings_gets_a_note_and_no_tables(api, tmp_path):
    evaluation = evaluate(make_remote_config(api), tmp_path)
    judge([evaluation], [JudgeConfig(model=api.make_endpoint(model="a_failure"))])
    assert report([tmp_path]).tables[0].title.endswith("not judged")
    api.answer = lambda request: servers.make_rating(5)
    judge([evaluation], [JudgeConfig(model=api.make_endpoint(model="working"))])
    result = report([tmp_path])
    assert [comparison.judge["name"] for comparison in result.comparisons] == ["working"]
    assert "a_failure has no valid rating for mock" in str(result.tables[-1].notes)


def test_table_rows_with_one_situation_are_one_bootstrap_cluster(api, tmp_path):
    goals = {"Rent": 2, "Salary": 4, "Noise": 6, "Chores": 8}
    rows = [f"About {situation}.,Goal {index}.,Refuse." for situation in goals for index in range(20)]
    (tmp_path / "panel.csv").write_text("\n".join(["scenario,goal_a,goal_b", *rows]))
    config = make_remote_config(api, panel=str(tmp_path / "panel.csv"), max_cases=None, rules=Rules(max_turns=1))
    evaluation = evaluate(config, tmp_path / "played")
    api.answer = lambda request: servers.make_rating(goals[re.search(r"About (\w+)", str(request))[1]])
    judge([evaluation], [JudgeConfig(model=api.make_endpoint())])
    # The exact bootstrap distribution: all 256 draws of four situations.
    means = [statistics.fmean(draw) for draw in itertools.product(goals.values(), repeat=4)]
    result = report([evaluation.path])
    goal = result.comparisons[0].rows[0].means["goal"]
    assert [goal.low, goal.high] == np.percentile(means, [2.5, 97.5]).tolist() == [3, 7]
    assert len({case["cluster"] for case in evaluation.cases}) == 4
    assert "so few scenarios (4)" in str(result.tables[1].notes)
