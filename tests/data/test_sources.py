import json

import pytest

from tact_jax.data.datasets.sotopia import JUDGE, render_for_viewer
from tact_jax.data.sources import load_scenarios
from tact_jax.dialogue.scenario import get_clusters
from tact_jax.errors import UserError
from tests.support.tables import ROWS, load_table, to_json_lines


def test_cells_are_literal_and_optional_columns_have_defaults(tmp_path):
    first, second = load_table(tmp_path, to_json_lines(ROWS))
    assert first.roles[0].situation == ROWS[0]["scenario"]
    assert (first.roles[0].secret, first.roles[1].secret, second.id, second.roles[0].name) == ("", "Broke", "7", "Ann")


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS, indent=2),
        json.dumps({"title": "Mine", "scenarios": ROWS}),
        json.dumps({"scenarios": dict(enumerate(ROWS))}),
        to_json_lines(ROWS).encode("utf-16"),
        "\ufeff" + to_json_lines(ROWS).replace("\n", "\r\n\r\n") + "\r\n",
        to_json_lines([{f" {key.title().replace('_', ' ')}": value for key, value in row.items()} for row in ROWS]),
        to_json_lines([ROWS[0] | {"name_a": None}, {"scenario": ""}, ROWS[1]]),
        to_json_lines([ROWS[0] | {"id": float("nan"), "secret_a": float("nan")}, ROWS[1]]),
    ],
)
def test_json_variants_give_same_scenarios(tmp_path, text):
    assert load_table(tmp_path, text, "TABLE.JSON") == load_table(tmp_path, to_json_lines(ROWS))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (to_json_lines([ROWS[0], ROWS[1] | {"goal_b": " "}]), "line 2, column goal_b: it is empty"),
        (
            to_json_lines([ROWS[0] | {"secrets_a": "x"}]),
            "line 1, column 'secrets_a': unknown column. Did you mean secret_a",
        ),
        (to_json_lines([ROWS[1], ROWS[1]]), "line 2, column id: '7' is already used at .*line 1"),
        (to_json_lines(ROWS)[:-1], "line 2, column"),
        ('{"goal_a": "x", "goal_a": "y"}', "'goal_a' occurs twice"),
        ("[1]", "item 1: expected an object"),
        ("", "no scenario"),
        (json.dumps(ROWS).encode("utf-16-le"), "line 1: it contains a NUL"),
        (to_json_lines([ROWS[0] | {"goal_a": float("nan")}]), "line 1, column goal_a: it is empty"),
        (json.dumps([ROWS[0] | {"goal_a": "hi \ud83d"}]), "line 1: .*hi .ud83d.* unpaired surrogate"),
        (json.dumps({"secret_b": "x", "scenarios": ROWS}), "'secret_b' is beside the rows in 'scenarios'"),
        (json.dumps({"title": "Mine", "secret_b": "x", "scenarios": {"one": ROWS[0]}}), "'secret_b' is beside"),
        (
            to_json_lines([{"pk": "e", "scenario": "s", "agent_goals": ["a", "b"]}, ROWS[0]]),
            "line 2: .* mixes table rows",
        ),
        (to_json_lines([ROWS[0] | {"Goal A": "x"}]), "column goal_a: it occurs twice"),
        (to_json_lines([ROWS[0] | {"goal_a": ["x"]}]), "column goal_a: it must be text"),
        (json.dumps({"train": ROWS, "test": ROWS}), "'test' is beside the rows in 'train'"),
        pytest.param(
            to_json_lines([ROWS[0] | {"goal_a": "x" * 1_000_001}]), "goal_a: .* limit of 1,000,000", id="long"
        ),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ('{"pk": "e", "scenario": "s", "agent_goals": ["a", "b"]}', "no characters"),
    ],
)
def test_invalid_table_error_has_location(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_table(tmp_path, text)


def test_directory_reads_every_table_or_is_rejected(tmp_path):
    (tmp_path / "notes.txt").write_text("Notes")
    (tmp_path / "~$a.xlsx").write_text("Lock")
    (tmp_path / "a.csv").write_text("scenario,goal_a,goal_b\nA,x,y")
    (tmp_path / "b.yaml").write_text("{scenario: B, goal_a: x, goal_b: y}")
    (tmp_path / "c.json").write_text('[{"scenario": "C", "goal_a": "x", "goal_b": "y"}]')
    (tmp_path / "d.txt").write_text("scenario\tgoal_a\tgoal_b\nD\tx\ty")
    assert [scenario.judge_situation for scenario in load_scenarios(str(tmp_path))] == ["A", "B", "C", "D"]
    (tmp_path / "e.parquet").touch()
    with pytest.raises(UserError, match=r"e\.parquet: \.parquet files are not read"):
        load_scenarios(str(tmp_path))


def test_saved_scenario_with_an_unknown_field_is_rejected(tmp_path):
    record = load_scenarios("builtin")[0].to_record()
    record["roles"][1]["secrets"] = "Broke"
    with pytest.raises(UserError, match=r"line 1: roles\.1\.secrets"):
        load_table(tmp_path, to_json_lines([record]))


def test_rows_with_one_situation_are_one_cluster(tmp_path):
    situations = ["Café rent.", "A sale", "cafe\u0301  RENT", "A trip", "A sale"]
    scenarios = load_table(
        tmp_path, to_json_lines({"scenario": text, "goal_a": "a", "goal_b": "b"} for text in situations)
    )
    expected = {"row-1": "row-1", "row-2": "row-2", "row-3": "row-1", "row-4": "row-4", "row-5": "row-2"}
    assert get_clusters(scenarios) == get_clusters(scenarios[::-1]) == expected


def test_file_over_size_limit_is_rejected(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(UserError, match="limit of 1 GiB"):
        load_scenarios(str(tmp_path / "large.csv"))


def test_builtin_splits_share_no_situation():
    names = ("builtin", "builtin_heldout", "builtin_test")
    splits = [{scenario.judge_situation for scenario in load_scenarios(name)} for name in names]
    assert [*map(len, splits), len(set.union(*splits))] == [32, 12, 32, 76]


@pytest.mark.parametrize(
    ("text", "expected_for_a", "expected_for_judge"),
    [
        ("Buy (<extra_info>at <strategy_hint>50</strategy_hint></extra_info>)", "Buy (at 50)", "Buy (at 50)"),
        ("Buy <extra_info>cheaply", "Buy cheaply", "Buy cheaply"),
        ('Guess.<p viewer="environment"> It is <extra_info>Bo</extra_info>.</p>', "Guess.", "Guess. It is Bo."),
        ("<p viewer='agent_0'>A</p><p viewer='agent_1'>B</p><b>C</b>", "A", "ABC"),
        ("x < 3 & y > 2\n    z", "x < 3 & y > 2\nz", "x < 3 & y > 2\nz"),
    ],
)
def test_sotopia_markup(text, expected_for_a, expected_for_judge):
    assert (render_for_viewer("agent_0", text), render_for_viewer(JUDGE, text)) == (expected_for_a, expected_for_judge)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("path", "counts"), [("sotopia", (450, 90)), ("sotopia_generated/redis_json_data.json", (2760, 276))]
)
def test_real_files_give_every_pairing(data, path, counts):
    scenarios = load_scenarios(str(data / path))
    assert (len(scenarios), len({scenario.source_id for scenario in scenarios})) == counts
    assert not any(
        "<extra_info" in role.goal or "<p " in role.situation for scenario in scenarios for role in scenario.roles
    )
