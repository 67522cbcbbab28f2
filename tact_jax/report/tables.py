"""Text tables, and their Markdown, LaTeX and CSV forms. Each form escapes its cells, so none is read as markup."""

import csv
import dataclasses
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from tact_jax.report.bootstrap import Estimate
from tact_jax.utils.escaping import escape_control_characters

MISSING = "-"
_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        **{character: f"${character}$" for character in "<>|"},
        **{character: f"\\{character}" for character in "&%$#_{}"},
    }
)


@dataclasses.dataclass(frozen=True)
class Table:
    """A titled grid of strings. The constructor escapes control characters in every field."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    notes: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        object.__setattr__(self, "title", escape_control_characters(self.title))
        object.__setattr__(self, "columns", _escape_cells(self.columns))
        object.__setattr__(self, "rows", [_escape_cells(row) for row in self.rows])
        object.__setattr__(self, "notes", _escape_cells(self.notes))


def _escape_cells(cells: Iterable[str]) -> list[str]:
    return [escape_control_characters(cell) for cell in cells]


def format_number(value: float | None, digits: int = 2, sign: str = "") -> str:
    """Returns `value` with `digits` decimals, or `MISSING` for None. `sign="+"` also signs positive values."""
    return MISSING if value is None else f"{value:{sign}z.{digits}f}"


def format_estimate(estimate: Estimate, digits: int = 2, sign: str = "") -> str:
    """Returns `value [low, high]`, or the value alone if `estimate` has no interval."""
    value = format_number(estimate.value, digits, sign)
    if estimate.low is None:
        return value
    return f"{value} [{format_number(estimate.low, digits, sign)}, {format_number(estimate.high, digits, sign)}]"


def format_markdown(tables: Iterable[Table]) -> str:
    """Returns each table as a heading, a pipe table and a paragraph for each note."""
    blocks = []
    for table in tables:
        alignments = ["---", *["---:"] * (len(table.columns) - 1)]
        rows = [map(_escape_markdown, table.columns), alignments, *(map(_escape_markdown, row) for row in table.rows)]
        blocks.append(f"### {_escape_markdown(table.title)}")
        blocks.append("\n".join(f"| {' | '.join(cells)} |" for cells in rows))
        blocks.extend(map(_escape_markdown, table.notes))
    return "\n\n".join(blocks) + "\n"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_<>|&~$#(]|\](?=\[)", r"\\\g<0>", " ".join(text.split()))


def format_latex(tables: Iterable[Table]) -> str:
    """Returns a `table` environment for each table. The document needs the booktabs package."""
    environments = []
    for table in tables:
        caption = _escape_latex(" ".join([f"{table.title}.", *table.notes]))
        lines = [
            r"\begin{table}\centering",
            rf"\caption{{{caption}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}\toprule",
            _format_latex_row(table.columns) + r" \midrule",
            *map(_format_latex_row, table.rows),
            r"\bottomrule\end{tabular}\end{table}",
        ]
        environments.append("\n".join(lines))
    return "\n\n".join(environments) + "\n"


def _format_latex_row(cells: Iterable[str]) -> str:
    # Without the braces, LaTeX parses a leading `[` as an optional argument of the preceding `\\`.
    return "{}" + " & ".join(map(_escape_latex, cells)) + r" \\"


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX_ESCAPES)


def format_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Returns CSV whose header is the keys of the first row."""
    output = io.StringIO()
    writer = csv.writer(output)
    if rows:
        writer.writerow(rows[0].keys())
    writer.writerows(map(_escape_formula, row.values()) for row in rows)
    return output.getvalue()


def _escape_formula(value: object) -> object:
    """Prefixes an apostrophe to a string that a spreadsheet would evaluate."""
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
