import datetime
import re
import zipfile

import pytest
import xlsxwriter

from tact_jax.data import xlsx_scan
from tact_jax.data.records import Record
from tact_jax.data.sources import load_scenarios
from tact_jax.data.table import parse_table
from tact_jax.errors import UserError
from tests.support.tables import load_table

HEADER = ["id", "scenario", "goal_a", "goal_b", "secret_b"]
CELLS = [
    ["7", "Zoë's café, at <b>1:30</b>; {{ x }}", 'Say "no".\nGet 5 €.', "Buy.", ""],
    ["b", "Rent", "Lower it.", "Keep it.", "Broke"],
]
CSV_HEADER = "scenario,goal_a,goal_b,secret_b\n"


def make_scenarios(rows):
    return parse_table([Record("row", dict(zip(HEADER, row, strict=True))) for row in rows])


def write_workbook(tmp_path, rows, update_workbook=lambda book, sheet: None):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet("Mine")
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
        update_workbook(book, sheet)
    return str(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    "text",
    [
        'scenario, goal_a, goal_b\nRent, "Pay, then go", Keep',
        ',scenario,goal_a,goal_b\n0,Rent,"Pay, then go",Keep',
        'scenario,goal_a,goal_b\nRent,"Pay, then go",Keep,\n',
        "sep=^\nscenario^goal_a^goal_b\nRent^Pay, then go^Keep",
        CSV_HEADER + 'Rent,"Pay, then go",Keep',
        CSV_HEADER + 'Rent, "Pay, then go", Keep',
        "| scenario | goal_a | goal_b |\n|:--|---|--:|\n| Rent | Pay, then go | Keep |",
        "scenario | goal_a | goal_b\n---------+--------+-------\nRent | Pay, then go | Keep",
    ],
)
def test_delimited_variants_are_read(tmp_path, text):
    assert [scenario.judge_goals for scenario in load_table(tmp_path, text, "t.csv")] == [("Pay, then go", "Keep")]


def test_multiline_cell_with_separators_is_read(tmp_path):
    (scenario,) = load_table(tmp_path, 'scenario,goal_a,goal_b\r\nSale,"Ask $1,200.\nTake $1,000.",Pay.\r\n', "t.csv")
    assert scenario.judge_goals == ("Ask $1,200.\nTake $1,000.", "Pay.")


def test_row_that_resembles_its_header_is_read(tmp_path):
    assert load_table(tmp_path, CSV_HEADER + "Rent,Goal A,Goal B,", "t.csv")[0].judge_goals == ("Goal A", "Goal B")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV_HEADER + '"A\nB",a,b,\nC,,b,', r"t.csv, row 3 \(line 4\), column goal_a: it is empty"),
        ("Title\nscenario,goal_a,goal_b,Secret\nA,a,b,", "row 2, column 'Secret': unknown"),
        ("scenario,goal_a,goal_b,Goal A\nA,a,b,c", "row 1, column goal_a: it occurs twice"),
        ("scenario,goal_a\nA,a", "required columns goal_b. The headers found are 'scenario', 'goal_a'"),
        ("A,a,b", "no header"),
        ("A,a,b,\n" + CSV_HEADER + "B,a,b,", "row 1 looks like a scenario"),
        (CSV_HEADER + "A,Sell, fast,b,", "row 2 has 5 cells and the header 4"),
        (CSV_HEADER + "A,a,b,\nB,Get 1,000,b,", "row 3 has 5 cells"),
        (CSV_HEADER + "A,a,b\nB,Sell, fast,b", "row 2 has 3 cells"),
        (CSV_HEADER + "A,Get 1,000,b,", "row 2 has 5 cells"),
        ("scenario,goal_a,goal_b,secret_a,secret_b\nRent,Get 1,000 off,Keep it", "row 2 has 4 cells and the header 5"),
        ("id," + CSV_HEADER + "Rent,a,b,Broke", "row 2 has 4 cells and the header 5"),
        (CSV_HEADER + "A,a,b,s\nscenario,goal_a,goal_b,secret_a\nB,a,b,s", "row 3 is a second header"),
        (CSV_HEADER + "A,a,b,s\nscenario,goal_a,goal_b,Notes\nB,a,b,s", "row 3 is a second header"),
        (CSV_HEADER + "A,a,b,s\nSituation,goal_b,goal_a,secret_b\nB,b,a,s", "row 3 is a second header"),
        ("scenario,goal_a,goal_b\nA,a,b\nid,scenario,goal_a,goal_b\n1,B,a,b", "row 3 has 4 cells"),
        (CSV_HEADER + 'A,"a,b,\nB,a,b,', "row 2: invalid CSV .* double quotes"),
        (CSV_HEADER + 'A,"a,b,\nB,"c",d,', "row 2: invalid CSV .* double quotes"),
        ("scenario,goal_a,goal_b,\nA,a,b,c", "row 2, column 4: 'c' is in a column that has no header"),
        (CSV_HEADER + "A,#NAME?,b,", "row 2, column goal_a: it holds the spreadsheet error"),
        (b"scenario,goal_a,goal_b\n\x81\x8d,a,b", "Save it as UTF-8"),
        pytest.param(CSV_HEADER + "x" * 1_000_001, "row 2: .* field limit", id="long"),
    ],
)
def test_ambiguous_delimited_text_is_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_table(tmp_path, text, "t.csv")


def test_workbook_with_title_formulas_merges_and_extra_sheets_is_read(tmp_path):
    def update_workbook(book, sheet):
        sheet.merge_range("A1:E1", "Our scenarios")
        sheet.write_number("A4", 7)
        sheet.write_string("C4", CELLS[0][2].replace("\n", "\r\n"))  # Stored as _x000D_.
        sheet.write_formula("B6", '="Re"&"nt"', value="Rent")
        sheet.write_datetime("A7", datetime.date(2024, 3, 1), book.add_format({"num_format": "d-mmm"}))
        sheet.merge_range("E6:E8", "Broke")
        book.add_worksheet("Help").write_column("A1", [*HEADER, "=1+1"])
        review = book.add_worksheet("Review")
        review.write_row("A1", ["id", "scenario", "Reviewer"])
        review.write_row("A2", ["b", "Rent", "Kim"])
        old = book.add_worksheet("Old")
        old.write_row("A1", HEADER)
        old.write_row("A2", CELLS[1])
        old.hide()

    path = write_workbook(tmp_path, [[], [], HEADER, CELLS[0], [], CELLS[1], ["", "S", "a", "b"]], update_workbook)
    assert load_scenarios(path) == make_scenarios([*CELLS, ["2024-03-01", "S", "a", "b", "Broke"]])


def add_sheet(book, header):
    sheet = book.add_worksheet("More")
    sheet.write_row("A1", header)
    sheet.write_row("A2", CELLS[0][: len(header)])


def write_number(cell, number, number_format):
    return lambda book, sheet: sheet.write_number(cell, number, book.add_format({"num_format": number_format}))


@pytest.mark.parametrize("number_format", ["General", "0", "@"])
def test_integer_in_a_plain_format_is_read(tmp_path, number_format):
    path = write_workbook(tmp_path, [HEADER, *CELLS], write_number("E3", -1200, number_format))
    assert load_scenarios(path)[1].roles[1].secret == "-1200"


def test_cells_without_coordinates_are_read(tmp_path):
    """The attribute `r` is optional in the file format."""
    original = write_workbook(tmp_path, [HEADER, [7, "S", "a", "b", 42]])
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(tmp_path / "bare.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(rb' r="\w+"', b"", source.read(name)))
    assert load_scenarios(str(tmp_path / "bare.xlsx")) == make_scenarios([["7", "S", "a", "b", "42"]])


def test_distant_cell_is_rejected_before_calamine_allocates_the_sheet(tmp_path, monkeypatch):
    path = write_workbook(tmp_path, [HEADER, *CELLS], lambda _, sheet: sheet.write_string("CV1000000", " "))
    monkeypatch.delattr("python_calamine.CalamineWorkbook")
    with pytest.raises(UserError, match="A1:CV1000000 exceeds the limit"):
        load_scenarios(path)


@pytest.mark.parametrize(
    ("update_workbook", "message"),
    [
        (lambda _, sheet: sheet.write_formula("E2", "=B2", value=""), "'Mine', row 2, column secret_b: .* not saved"),
        (lambda _, sheet: sheet.write_formula("E2", "=B2"), "row 2, column secret_b: .* not saved"),
        (
            lambda _, sheet: sheet.write_formula("E3", "=1/0", value="#DIV/0!"),
            "row 3, column secret_b: .* error #DIV/0!",
        ),
        (lambda _, sheet: sheet.write_number("C2", 0.5), "column goal_a: .* not as it is displayed"),
        *(
            (write_number("E3", 1, number_format), "row 3, column secret_b: .* not as it is displayed")
            for number_format in ("0%", "$#,##0", "000", '0" kg"', "d-mmm", "h:mm")
        ),
        (lambda _, sheet: sheet.write_row("A5", ["id", "scenario", "goal_b", "goal_a"]), "row 5 is a second header"),
        (lambda _, sheet: sheet.write_number("A2", 12345678901234567), "column id: .* too long"),
        (lambda _, sheet: sheet.merge_range("D2:E2", "Both"), "column goal_b: it is merged"),
        (lambda book, _: add_sheet(book, HEADER), "sheets .'Mine', 'More'."),
        (lambda book, _: add_sheet(book, ["id", "scenario", "Goal 1", "Goal 2"]), "'More', row 1: .*'Goal 1'"),
        (
            lambda book, _: add_sheet(book, ["id", "secret_a"]),
            "'More', row 1: the table lacks the required columns scenario",
        ),
    ],
)
def test_ambiguous_workbook_is_rejected(tmp_path, update_workbook, message):
    with pytest.raises(UserError, match=message):
        load_scenarios(write_workbook(tmp_path, [HEADER, *CELLS], update_workbook))


@pytest.mark.parametrize(("copies", "padding"), [(1, 200_000), (20, 0)])
def test_workbook_over_decompressed_size_limit_is_rejected(tmp_path, monkeypatch, copies, padding):
    monkeypatch.setattr(xlsx_scan, "MAX_FILE_BYTES", 100_000)
    path = write_workbook(tmp_path, [HEADER, *[["", "x" * 10_000, "a", "b"]] * copies])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("padding", b" " * padding)
    with pytest.raises(UserError, match="unpacks to more than"):
        load_scenarios(path)


def test_corrupted_workbook_is_rejected(tmp_path):
    write_workbook(tmp_path, [HEADER, *CELLS])
    content = (tmp_path / "t.xlsx").read_bytes()
    for cut in range(100, len(content) - 100, 200):
        with pytest.raises(UserError, match="as a workbook"):
            load_table(tmp_path, content[:cut] + content[cut + 3 :], "cut.xlsx")


@pytest.mark.parametrize("name", ["t.ods", "t.numbers", "t.xlsx", "t.xls"])
def test_unreadable_spreadsheet_error_suggests_xlsx(tmp_path, name):
    with pytest.raises(UserError, match=r"Open it, and save .* \.xlsx"):
        load_table(tmp_path, b"PK, but broken", name)


@pytest.mark.parametrize("text", ["no", "007", "1:30", "2024-03-01", "1e3", "0x1F", "1.10", "=", "C# <b>{{ x }}</b>"])
def test_yaml_values_stay_as_typed(tmp_path, text):
    (scenario,) = load_table(
        tmp_path, f"id: {text}\nscenario: {text} # A note\ngoal_a: a\ngoal_b: b\nsecret_a: ~", "t.yaml"
    )
    assert (scenario.id, scenario.judge_situation, scenario.roles[0].secret) == (text, text, "")


@pytest.mark.parametrize(
    "text",
    [
        "scenario: S\ngoal_a: a\ngoal_b: b\n---\nScenario: S\nGoal A: c\nGoal B: b\n---\n",
        "title: Mine\nscenarios:\n- {scenario: &s S, goal_a: a, goal_b: b}\n-\n- {scenario: *s, goal_a: c, goal_b: b}",
        "- &first\n  scenario: >\n    S\n  goal_a: a\n  goal_b: b\n- goal_a: c\n  <<: *first",
        "base: &base {scenario: S, goal_b: b}\nscenarios:\n- {<<: *base, goal_a: a}\n- {<<: *base, goal_a: c}",
        "- scenario: S\n  #id: x\n  goal_a: a # Note\n  goal_b: b\n#Next\n- {scenario: S, goal_a: c, goal_b: b}",
    ],
)
def test_yaml_layouts_give_same_scenarios(tmp_path, text):
    assert load_table(tmp_path, text, "t.yml") == make_scenarios([["", "S", "a", "b", ""], ["", "S", "c", "b", ""]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scenarios:\n- scenario: S\n  goal_a:\n  goal_b: b", "t.yaml, line 2, column goal_a: it is empty"),
        ("- scenario: S\n  scenario: T", "line 2, column 3: .*the key 'scenario' occurs twice"),
        ("- id: é\n  goal_a: Bök room #5", "line 2, column 11: .*text from '#' on is dropped"),
        ("- id: 自😀\n  secret_a: #1 fan\n  goal_a: a", "line 2, .* is dropped"),
        ("- secret_a:\n    #1 fan\n  goal_a: a", "line 1, .* is dropped"),
        ("- goal_a: Be the\n    #1 seller", "line 1, .* is dropped"),
        ("- goal_a: &more money", "line 1, column 11: .*'&more' is read as an anchor"),
        ("- goal_a: ! Sell", "as a tag"),
        ("- goal_a: *Sell", "undefined alias"),
        ("defaults: {secret_b: s}\nrows: [{scenario: S, goal_a: a, goal_b: b}]", "'defaults' is beside the rows"),
        ("- goal_a: !urgent Sell", "as a tag"),
        ("- goal_a: {{ name }}", "in quotes"),
        ("- {scenario: Hello, you, goal_a: a, goal_b: b}", "'you' has no value"),
        ("- goal_a: Say this: no", "line 1, column 19: invalid YAML"),
        ("&a [*a]", "recursive"),
        ("Only prose", "expected an object"),
        pytest.param("[" * 51 + "]" * 51, "limit of 50 levels", id="deep"),
        pytest.param(
            "- &n0 x\n" + "".join(f"- &n{n + 1} [*n{n}, *n{n}]\n" for n in range(40)), "aliases expand", id="aliases"
        ),
    ],
)
def test_ambiguous_yaml_is_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_table(tmp_path, text, "t.yaml")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Снизить цену", "cp1251"),
        ("Μείωση τιμής", "cp1253"),
        ("Kovač", "cp1250"),
        ("Zoë", "cp1252"),
        ("Zoë", "mac_roman"),
        ("Yılmaz", "cp1254"),
        ("Sumažinti kainą. Ačiū", "cp1257"),
        ("値段を下げる", "shift_jis"),
        ("降低价格", "gbk"),
    ],
)
def test_legacy_encoding_is_rejected(tmp_path, text, encoding):
    with pytest.raises(UserError, match=r"t.csv, line 3: .*Save it as UTF-8"):
        load_table(tmp_path, f"{CSV_HEADER}A,a,b,\r{text},a,b,".encode(encoding), "t.csv")


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("space_before_quote.csv", ("Pay less, or leave", "GB")),
        ("multiline_cell.csv", ("Ask for $1,200.\nAccept $1,000.", "Pay less.")),
        ("markdown_table.txt", ("GA1", "GB1")),
        ("review_sheet.xlsx", ("GA1", "GB1")),
        ("percent_cell.xlsx", "column secret_a: .* not as it is displayed"),
        ("second_header.xlsx", "row 4 is a second header"),
        ("far_cell.xlsx", "exceeds the limit"),
    ],
)
def test_files_written_by_other_programs(data, name, expected):
    path = str(data / "faults" / name)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            load_scenarios(path)
    else:
        assert [scenario.judge_goals for scenario in load_scenarios(path)] == [expected]
