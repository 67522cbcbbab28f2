"""Column mapping, metadata, opening messages and lists of rows."""

import datetime
import hashlib
import json

import pandas as pd
import pytest
import xlsxwriter
import yaml

from tact_jax.cli.main import main
from tact_jax.data.formats import WRITERS
from tact_jax.data.saving import save_scenarios
from tact_jax.data.sources import load_scenarios, reject_evaluation_scenarios
from tact_jax.dialogue.scenario import A, B, Scenario, compute_scenarios_hash
from tact_jax.errors import UserError
from tests.support.tables import load_table

HEADER = ["Situation", "Customer goal", "Agent goal", "First message", "Product", "Tier"]
CELLS = [
    ["A parcel is late.", "Get a date.", "Give the date.", "Hi,\nwhere is it?", "Bike", "Gold"],
    ["A double charge.", "Get a refund.", "Refund once.", "", "Helmet", ""],
]
SUPPORT_ROWS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]
MAPPING = {
    "scenario": "Situation",
    "goal_a": "Agent goal",
    "goal_b": "customer_goal",
    "opening_message": "First message",
}
ROW = {"scenario": "Rent", "goal_a": "Lower it.", "goal_b": "Keep it."}
SUFFIXES = [".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".yaml"]


def write_support_table(directory, suffix):
    path = directory / f"support{suffix}"
    frame = pd.DataFrame(SUPPORT_ROWS)
    if suffix == ".xlsx":
        frame.to_excel(path, engine="xlsxwriter", index=False, startrow=2)
    elif suffix in (".csv", ".tsv"):
        path.write_text("Cases, 2026\n" + frame.to_csv(sep="," if suffix == ".csv" else "\t"))
    elif suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        dump = json.dumps if suffix == ".json" else yaml.safe_dump
        path.write_text(dump({"cases": SUPPORT_ROWS}, sort_keys=False))
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_support_table_loads_with_only_a_mapping(tmp_path, suffix):
    first, second = load_scenarios(write_support_table(tmp_path, suffix), MAPPING)
    assert first.judge_situation == "A parcel is late."
    assert first.judge_goals == ("Give the date.", "Get a date.")
    assert (first.opening_message, first.first_seat, first.first_speaker) == ("Hi,\nwhere is it?", B, None)
    assert (second.opening_message, second.first_seat) == ("", A)
    assert first.metadata == {"product": "Bike", "tier": "Gold"}
    assert second.metadata == {"product": "Helmet", "tier": ""}
    assert [first, second] == load_scenarios(SUPPORT_ROWS, MAPPING)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_missing_header_error_lists_headers_found(tmp_path, suffix):
    with pytest.raises(UserError, match="--column=scenario=HEADER") as raised:
        load_scenarios(write_support_table(tmp_path, suffix))
    assert ", ".join(map(repr, HEADER)) in str(raised.value)


@pytest.mark.parametrize("suffix", [".csv", ".json"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"opening_message": "First mesage"}, "opening_message=First mesage matches no header.*'First message'"),
        ({"scenario": "Situaton"}, "scenario=Situaton matches no header"),
        ({"secrets_b": "Tier"}, "Did you mean secret_b"),
        ({"background_b": "situation"}, "mapped only once"),
        ({"first_speaker": "Tier"}, "column first_speaker: it must be a "),
    ],
)
def test_invalid_mapping_is_rejected(tmp_path, suffix, change, message):
    with pytest.raises(UserError, match=message):
        load_scenarios(write_support_table(tmp_path, suffix), MAPPING | change)


def test_mapping_does_not_affect_tables_that_do_not_need_it():
    assert load_scenarios("builtin_test", MAPPING) == load_scenarios("builtin_test")
    assert load_scenarios([ROW | {"tier": "Gold"}], MAPPING) == load_scenarios([ROW | {"tier": "Gold"}])


def test_mapped_column_may_be_empty_in_every_row(tmp_path):
    (scenario,) = load_table(tmp_path, ",".join(HEADER) + "\nS,b,a,,Bike,", "t.csv", columns=MAPPING)
    assert scenario.opening_message == ""
    assert scenario.metadata == {"product": "Bike", "tier": ""}


def test_mapping_can_swap_columns_and_rename_metadata(tmp_path):
    columns = {"goal_a": "goal_b", "goal_b": "goal_a", "title": "Name"}
    (scenario,) = load_table(tmp_path, "Name,scenario,goal_a,goal_b\nFirst,S,x,y", "t.csv", columns=columns)
    assert scenario.judge_goals == ("y", "x")
    assert scenario.metadata == {"title": "First"}


@pytest.mark.parametrize(
    "heading",
    ["Secrets B", "secret", "secret_customer", "Name", "B name", "opening msg", "backround_a", "first speeker"],
)
def test_near_miss_is_rejected(heading):
    with pytest.raises(UserError, match=f"column '{heading}': unknown column. Did you mean"):
        load_scenarios([ROW | {heading: "x"}])


@pytest.mark.parametrize(
    "key", ["scenario_type", "first_name", "ticket_id", "bid", "language", "template_idx", "größe"]
)
def test_other_column_is_metadata(key):
    assert load_scenarios([ROW | {key: "x"}])[0].metadata == {key: "x"}


def test_metadata_values_become_text(tmp_path):
    row = ROW | {"Seats": 3, "VIP": True, "Tags": ["é"], "Score": float("nan"), "metadata": {"Tier": "Gold"}}
    expected = {"seats": "3", "vip": "true", "tags": '["é"]', "score": "", "tier": "Gold"}
    assert load_scenarios([row])[0].metadata == expected
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row("A1", [*ROW, "Amount", "Opened", "Lookup"])
        sheet.write_row("A2", [*ROW.values(), 12.5])
        sheet.write_datetime("E2", datetime.date(2026, 3, 1), book.add_format({"num_format": "d-mmm"}))
        sheet.write_formula("F2", "=NA()", value="#N/A")
    expected = {"amount": "12.5", "opened": "2026-03-01", "lookup": "#N/A"}
    assert load_scenarios(tmp_path / "t.xlsx")[0].metadata == expected


def test_too_many_metadata_columns_are_rejected():
    with pytest.raises(UserError, match="201 extra columns"):
        load_scenarios([ROW | {f"key {index}": "x"} for index in range(201)])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"first_speaker": " B "}, (B, "b")),
        ({"first_speaker": "a", "opening_message": "Hi."}, (A, "a")),
        ({"first_speaker": None}, (A, None)),
    ],
)
def test_first_speaker_sets_first_seat(cells, expected):
    (scenario,) = load_scenarios([ROW | cells])
    assert (scenario.first_seat, scenario.first_speaker) == expected


def test_record_and_hash_omit_empty_new_fields():
    roles = [
        {"name": name, "situation": "Rent", "goal": goal, "background": "", "secret": ""}
        for name, goal in (("Person A", "Lower it."), ("Person B", "Keep it."))
    ]
    hashed = {"id": "row-1", "source_id": "row-1", "roles": roles, "judge_situation": "Rent"}
    hashed["judge_goals"] = ["Lower it.", "Keep it."]
    scenarios = load_scenarios([ROW | {"notes": None}])
    assert list(scenarios[0].to_record()) == [*hashed, "first_seat", "benchmark"]
    assert (
        compute_scenarios_hash(scenarios) == hashlib.sha256(json.dumps([hashed], sort_keys=True).encode()).hexdigest()
    )


@pytest.mark.parametrize("cells", [{"tier": "Gold"}, {"opening_message": "Hi."}, {"first_speaker": "a"}])
def test_new_field_is_stored_and_hashed(cells):
    (scenario,) = load_scenarios([ROW | cells])
    assert Scenario.from_record(json.loads(json.dumps(scenario.to_record()))) == scenario
    assert load_scenarios([scenario]) == [scenario]
    assert compute_scenarios_hash([scenario]) != compute_scenarios_hash(load_scenarios([ROW]))


@pytest.mark.parametrize("suffix", WRITERS)
def test_new_columns_round_trip(tmp_path, suffix):
    scenarios = load_scenarios([ROW | {"=": "x", "tier": ""}, ROW | {"first_speaker": "a", "opening_message": "Hi."}])
    save_scenarios([(tmp_path / f"t{suffix}", scenarios)])
    assert load_scenarios(tmp_path / f"t{suffix}") == scenarios


def test_split_applies_mapping_and_keeps_metadata(tmp_path):
    path = write_support_table(tmp_path, ".xlsx")
    outputs = [tmp_path / "train.csv", tmp_path / "heldout.csv"]
    flags = [f"--column={name}={heading}" for name, heading in MAPPING.items()]
    assert main(["data", "split", str(path), *map(str, outputs), "--heldout=1", *flags]) == 0
    actual = {scenario for output in outputs for scenario in load_scenarios(output, MAPPING)}
    assert actual == set(load_scenarios(path, MAPPING))


def test_development_panel_is_read_with_the_mapping():
    with pytest.raises(UserError, match="<2 rows> has a scenario of the evaluation panel <1 rows>"):
        reject_evaluation_scenarios(load_scenarios(SUPPORT_ROWS, MAPPING), SUPPORT_ROWS, SUPPORT_ROWS[1:], MAPPING)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "contains no scenario"),
        ([ROW, "text"], "index 1: expected a dict"),
        ([ROW, ROW | {"goal_b": float("nan")}], "index 1, column goal_b: it is empty"),
        (ROW, "a list of dicts, not dict"),
        (pd.DataFrame([ROW]), "to_dict"),
    ],
)
def test_invalid_row_list_is_rejected(source, message):
    with pytest.raises(UserError, match=message):
        load_scenarios(source)
