import csv
import random
import zipfile

import pytest

from tact_jax.cli.main import main
from tact_jax.data.columns import COLUMNS
from tact_jax.data.formats import WRITERS
from tact_jax.data.records import Record
from tact_jax.data.saving import save_scenarios
from tact_jax.data.sources import load_scenarios
from tact_jax.data.split import split_scenarios
from tact_jax.data.table import convert_to_row, parse_table
from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.prompts import Prompts
from tact_jax.errors import UserError
from tests.support.tables import ROWS, to_json_lines

TEXT_FRAGMENTS = [
    *"=+-@'\",;|\t\n#:&*\\ ",
    "null",
    "no",
    "007",
    "1e5",
    "é",
    "自転車",
    "שלום",
    "👩‍🔬",
    "{{ x }}",
    "<b>",
    "_x000D_",
]


def make_scenarios(rows):
    return parse_table([Record("row", {"goal_a": "a", "goal_b": "b"} | row) for row in rows])


@pytest.fixture
def run_data_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(command, status=0):
        assert main(["data", *command.split()]) == status
        return "".join(capsys.readouterr())

    return run_command


@pytest.mark.parametrize("suffix", WRITERS)
def test_starter_file_passes_check_and_is_not_overwritten(run_data_command, suffix):
    run_data_command(f"starter new{suffix}")
    assert "already exists" in run_data_command(f"starter new{suffix}", status=2)
    printed = run_data_command(f"check new{suffix}")
    assert "Scenarios: 3\n" in printed
    assert "None is in" in printed


def test_check_reports_evaluation_scenario(run_data_command, tmp_path):
    copied = convert_to_row(load_scenarios("builtin_heldout")[0]) | {"id": "copy"}
    (tmp_path / "t.jsonl").write_text(to_json_lines([*ROWS, copied]), encoding="utf-8")
    assert "panel builtin_heldout: 1, such as 'copy'" in run_data_command("check t.jsonl")


def test_show_prints_messages_by_seat(run_data_command, tmp_path):
    (tmp_path / "t.jsonl").write_text(to_json_lines([ROWS[0], ROWS[1] | {"goal_b": "\x1b[2J"}]), encoding="utf-8")
    output_a, output_b = run_data_command("show t.jsonl").split("=== Seat B", 1)
    assert all(
        message["content"] in output_a
        for message in Prompts().build_action_prompt(Dialogue(load_scenarios("t.jsonl")[0])).messages
    )
    assert "Broke" in output_b
    assert "Broke" not in output_a
    assert "Sell." not in output_b
    assert "goal: \\x1b[2J" in run_data_command("show t.jsonl --id 7")
    assert "has no id '8'" in run_data_command("show t.jsonl --id 8", status=2)
    (tmp_path / "mine.jinja").write_text("Aim: {{ goal }}")
    assert "\nAim: Buy.\n" in run_data_command("show t.jsonl --gin_bindings Templates.act_user='mine.jinja'")


def test_show_prints_chat_with_system_prompt_and_opening_message(run_data_command, tmp_path):
    (tmp_path / "t.csv").write_text("scenario,goal_a,goal_b,Hello,Tier\nRent,Keep it.,Lower it.,Too high!,Gold")
    (tmp_path / "agent.jinja").write_text("Policy for {{ tier }}.")
    options = "--gin_file=chat.gin --system_prompt=agent.jinja --column=opening_message=Hello"
    output_a, output_b = run_data_command(f"show t.csv {options}").split("=== Seat B", 1)
    assert "system message ===\nPolicy for Gold.\n" in output_a
    assert "user message ===\nToo high!\n" in output_a
    assert "Gold" not in output_b


@pytest.mark.parametrize("suffix", WRITERS)
def test_random_text_round_trips(tmp_path, suffix):
    rng = random.Random(suffix)

    def make_text():
        return "".join(rng.choices(TEXT_FRAGMENTS, k=rng.randint(1, 4))).strip() or "x"

    rows = [
        {column: make_text() for column in (*COLUMNS, "tier") if column != "first_speaker"}
        | {"id": f"{n:03}", "name_b": f"{make_text()}."}
        for n in range(200)
    ]
    save_scenarios([(tmp_path / f"t{suffix}", make_scenarios(rows))])
    assert load_scenarios(str(tmp_path / f"t{suffix}")) == make_scenarios(rows)


def test_written_text_is_never_a_formula(tmp_path):
    scenarios = make_scenarios({"scenario": f"{sign}SUM(A1)"} for sign in "=+-@")
    save_scenarios([(tmp_path / name, scenarios) for name in ("t.csv", "t.xlsx")])
    rows = csv.DictReader((tmp_path / "t.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [row["scenario"][0] for row in rows] == ["'"] * 4
    with zipfile.ZipFile(tmp_path / "t.xlsx") as archive:
        assert b"SUM" not in archive.read("xl/worksheets/sheet1.xml")
        assert b"SUM" in archive.read("xl/sharedStrings.xml")


@pytest.mark.parametrize(("name", "text"), [("t.csv", "a\rb"), ("t.xlsx", "x" * 40_000)], ids=["return", "long"])
def test_nothing_is_written_if_a_format_would_change_the_text(tmp_path, name, text):
    with pytest.raises(UserError, match="would change the text of 'row-1'"):
        save_scenarios(
            [(tmp_path / file_name, make_scenarios([{"scenario": text}])) for file_name in ("t.jsonl", name)]
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seed", range(20))
def test_split_sets_share_no_situation(seed):
    rng = random.Random(seed)
    scenarios = make_scenarios(
        {"scenario": rng.choice(["Case {}.", "case  {}"]).format(rng.randrange(30))} for _ in range(50)
    )
    train, heldout = split_scenarios(scenarios, 0.2, seed)
    assert sorted(train + heldout, key=scenarios.index) == scenarios
    assert 8 <= len(heldout) <= 10
    numbers = [{scenario.judge_situation.split()[1].rstrip(".") for scenario in side} for side in (train, heldout)]
    assert not numbers[0] & numbers[1]
    assert (
        split_scenarios(scenarios[::-1], 10, seed)[1]
        == heldout[::-1]
        != split_scenarios(scenarios[::-1], 10, seed + 1)[1]
    )


def test_split_keeps_ids_and_does_not_overwrite(run_data_command, tmp_path):
    (tmp_path / "t.csv").write_text("scenario,goal_a,goal_b\n" + "".join(f"Case {n},a,b\n" for n in range(10)))
    run_data_command("split t.csv train.yaml heldout.xlsx --heldout 30%")
    train, heldout = load_scenarios("train.yaml"), load_scenarios("heldout.xlsx")
    assert (len(heldout), {*train, *heldout}) == (3, set(load_scenarios("t.csv")))
    assert "already exists" in run_data_command("split t.csv new.csv heldout.xlsx", status=2)
    assert "named twice" in run_data_command("split t.csv new.csv ./new.csv", status=2)
    assert "none to train on" in run_data_command("split t.csv new.csv other.csv --heldout 10", status=2)
    assert not (tmp_path / "new.csv").exists()


def test_scenarios_with_non_table_fields_split_only_into_json(run_data_command):
    assert "a table has no column for" in run_data_command("split builtin a.csv b.csv", status=2)
    run_data_command("split builtin a.jsonl b.json")
    assert {*load_scenarios("a.jsonl"), *load_scenarios("b.json")} == set(load_scenarios("builtin"))
