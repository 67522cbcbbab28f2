"""Seeded property tests: however a table is saved, it is read exactly or refused with a UserError."""

import contextlib
import csv
import io
import json
import random

import pandas as pd
import pytest
import xlsxwriter
import yaml

from tact_jax.data.columns import COLUMNS as KNOWN_COLUMNS
from tact_jax.data.columns import REQUIRED
from tact_jax.data.table import convert_to_row
from tact_jax.errors import UserError
from tests.support.tables import load_table

COLUMNS = [*(column for column in KNOWN_COLUMNS if column != "first_speaker"), "product", "customer_tier"]
WORDS = [
    *("Pay", "$1,200", "50%", "Zoë's", "自転車", "👩‍🔬", '"no"', '5"', "a;b", "a|b", "x: y", "#1", "&more", "*now*"),
    *("!", "{{ x }}", "<b>", "no", "007", "1:30", "NA", "C:\\new", "one,\ntwo", "tab\there", "e\u0301", "a\xa0b"),
]
SPELLINGS = [str, str.upper, lambda name: f" {name.replace('_', ' ').title()} ", lambda name: name.replace("_", "-")]


def make_rows(rng, words=WORDS):
    """Returns up to four rows that share a random set of columns, in random order."""
    optional = [column for column in COLUMNS if column not in REQUIRED]
    columns = [*REQUIRED, *rng.sample(optional, rng.randint(0, len(optional)))]
    rng.shuffle(columns)

    def make_cell(column, row_index):
        text = " ".join([*rng.choices(words, k=rng.randint(1, 3)), f"{COLUMNS.index(column)}x{row_index}"])
        return text if column in REQUIRED or rng.random() < 0.7 else ""

    return [{column: make_cell(column, row_index) for column in columns} for row_index in range(rng.randint(1, 4))]


def make_grid(rng, rows):
    """Adds empty rows, empty columns and repeated headers."""
    header = list(map(rng.choice(SPELLINGS), rows[0]))
    grid = [header]
    for row in rows:
        grid += [list(row.values()), *rng.choice([[], [], [[""] * len(header)], [header]])]
    left_padding = rng.choice([[], [""]])
    right_padding = rng.choice([[], ["", ""]])
    return [left_padding + cells + right_padding for cells in grid]


def encode_text(rng, text):
    text = text.rstrip("\n") + rng.choice(["", "\n", "\n\n", "\n \n"])
    prefix, encoding = rng.choice([("", "utf-8"), *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be"))])
    return (prefix + text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))).encode(encoding)


def save_delimited(rng, rows):
    separator = rng.choice(",;\t|")
    text = io.StringIO()
    text.write(rng.choice(["", f"sep={separator}\n", '"Our" cases, v2\n\n', "# Fill in scenario, goal_a, goal_b\n"]))
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n").writerows(make_grid(rng, rows))
    return rng.choice(["t.csv", "T.TSV", "t.txt"]), encode_text(rng, text.getvalue())


def save_workbook(rng, rows):
    content = io.BytesIO()
    # With constant_memory, text is stored inline and not in the shared table.
    with xlsxwriter.Workbook(content, {"constant_memory": rng.random() < 0.5}) as book:
        for name in rng.sample(["Cases", "Notes", "Empty"], 3):
            sheet = book.add_worksheet(name)
            titles = rng.choice([[], [["Our cases"], []], [["Exported", 2024]]])
            grid = {"Cases": titles + make_grid(rng, rows), "Notes": [["Read me"], [0.5, "=1+1"]], "Empty": []}[name]
            for row_index, cells in enumerate(grid):
                sheet.write_row(row_index, 0, cells)
    return rng.choice(["t.xlsx", "T.XLSX"]), content.getvalue()


def make_objects(rng, rows, empty_values):
    spell = rng.choice(SPELLINGS)
    objects = [{spell(column): cell or rng.choice(empty_values) for column, cell in row.items()} for row in rows]
    return rng.choice([objects, {"title": "Ours", "scenarios": objects}, dict(zip("abcd", objects, strict=False))])


def save_json(rng, rows):
    value = make_objects(rng, rows, ["", " ", None, float("nan")])
    values = value if isinstance(value, list) and rng.random() < 0.5 else [value]
    options = {"indent": rng.choice([None, 2]), "ensure_ascii": rng.random() < 0.5}
    text = "\n".join(json.dumps(value, **options) for value in values)
    return rng.choice(["t.json", "t.jsonl", "T.NDJSON"]), encode_text(rng, text)


def save_yaml(rng, rows):
    text = yaml.safe_dump(
        make_objects(rng, rows, ["", None]),
        allow_unicode=rng.random() < 0.5,
        default_flow_style=rng.random() < 0.3,
        explicit_start=rng.random() < 0.5,
        width=rng.choice([20, 1000]),
    )
    return rng.choice(["t.yaml", "T.YML"]), encode_text(rng, text)


def save_with_pandas(rng, rows):
    frame = pd.DataFrame([{column: cell or None for column, cell in row.items()} for row in rows])
    exports = [
        ("t.csv", frame.to_csv(index=rng.random() < 0.5)),
        ("t.json", json.dumps(frame.to_dict("records"))),
        ("t.json", frame.to_json(orient=rng.choice(["records", "index"]))),
    ]
    name, text = rng.choice(exports)
    return name, text.encode()


def assert_rows_match(scenarios, rows):
    empty_row = dict.fromkeys(COLUMNS, "") | {"name_a": "Person A", "name_b": "Person B"}
    expected = [
        empty_row | {"id": f"row-{number}"} | {column: cell for column, cell in row.items() if cell}
        for number, row in enumerate(rows, 1)
    ]
    assert [dict.fromkeys(COLUMNS, "") | convert_to_row(scenario) for scenario in scenarios] == expected


SAVERS = [save_delimited, save_workbook, save_json, save_yaml, save_with_pandas]


@pytest.mark.parametrize("save", SAVERS)
def test_valid_file_is_read_exactly(tmp_path, save):
    for seed in range(50):
        rng = random.Random(seed)
        rows = make_rows(rng)
        name, content = save(rng, rows)
        assert_rows_match(load_table(tmp_path, content, name), rows)


def format_unquoted_csv(rng, rows):
    return "t.csv", "\n".join(rng.choice([",", ", "]).join(cells) for cells in [rows[0], *map(dict.values, rows)])


def format_unquoted_yaml(rng, rows):
    separator = rng.choice([": ", ":\n    "])
    lines = ("\n  ".join(column + separator + cell for column, cell in row.items()) for row in rows)
    return "t.yaml", "".join(f"- {line}\n" for line in lines)


@pytest.mark.parametrize("format_table", [format_unquoted_csv, format_unquoted_yaml])
def test_unquoted_text_is_read_exactly_or_rejected(tmp_path, format_table):
    accepted_count = 0
    for seed in range(400):
        rng = random.Random(seed)
        rows = make_rows(rng, ["plain"] * 15 + [rng.choice(WORDS)])
        name, text = format_table(rng, rows)
        with contextlib.suppress(UserError):
            assert_rows_match(load_table(tmp_path, text, name), rows)
            accepted_count += 1
    assert 200 < accepted_count < 400


@pytest.mark.parametrize("save", SAVERS)
def test_corrupted_file_raises_only_user_error(tmp_path, save):
    refused_count = 0
    for seed in range(50):
        rng = random.Random(seed)
        name, content = save(rng, make_rows(rng))
        offset = rng.randrange(len(content))
        insertion = bytes(rng.choices(b"\"',:{}[]&*#-\n\\\xff", k=rng.randint(0, 2)))
        try:
            load_table(tmp_path, content[:offset] + insertion + content[offset + rng.choice([0, 2, 10**6]) :], name)
        except UserError as error:
            assert name in str(error)
            refused_count += 1
    assert refused_count > 12
