"""Prints tables and progress bars, with the control characters of untrusted text escaped."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import rich.box
import rich.console
import rich.markup
import rich.progress
import rich.table
import rich.text

from tact_jax.cli.streams import escape_lines
from tact_jax.report.tables import Table
from tact_jax.utils.escaping import escape_control_characters

_SECONDS_BETWEEN_LINES = 30


class _EscapingConsole(rich.console.Console):
    """Escapes each string that it prints, table cells included. Its own escape codes bypass `EscapingStream`."""

    @rich.console.Console.file.getter  # type: ignore[attr-defined]
    def file(self) -> IO[str]:
        stream = super().file
        return getattr(stream, "unescaped_stream", stream)

    def render_str(self, text: str, **options: Any) -> rich.text.Text:
        return super().render_str(escape_lines(text), **options)


def make_console(stderr: bool = False) -> rich.console.Console:
    """Returns a console that prints strings literally, without markup, emoji codes or control characters."""
    return _EscapingConsole(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_tables(tables: Iterable[Table]) -> None:
    """Prints each table to stdout, with its title and notes. `Table` has already escaped their text."""
    console = make_console()
    console.width = 10_000  # A narrow terminal should wrap a line, not truncate its cells.
    for table in tables:
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, column in enumerate(table.columns):
            grid.add_column(column, justify="right" if index else "left")
        for row in table.rows:
            grid.add_row(*row)
        console.print(f"\n{table.title}", style="bold")
        console.print(grid)
        for note in table.notes:
            console.print(note)


@contextlib.contextmanager
def show_progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a callback that takes the completed and total counts.

    It updates a progress bar if stderr is a terminal, and otherwise prints a line at most every 30 seconds.
    """
    console = make_console(stderr=True)
    bar = rich.progress.Progress(
        console=console, transient=True, speed_estimate_period=3600, disable=not console.is_terminal
    )
    task = bar.add_task(rich.markup.escape(escape_control_characters(label)), total=None)
    start_time = last_print_time = time.monotonic()
    initial_count = None  # Nonzero when a command resumes.

    def update_progress(completed_count: int, total_count: int) -> None:
        nonlocal last_print_time, initial_count
        if initial_count is None:
            initial_count = completed_count
        bar.update(task, completed=completed_count, total=total_count)
        now = time.monotonic()
        if console.is_terminal or completed_count <= initial_count or now - last_print_time <= _SECONDS_BETWEEN_LINES:
            return
        seconds_per_item = (now - start_time) / (completed_count - initial_count)
        remaining = datetime.timedelta(seconds=round(seconds_per_item * (total_count - completed_count)))
        console.print(f"{label}: {completed_count} of {total_count}, about {remaining} left")
        last_print_time = now

    with bar if console.is_terminal else contextlib.nullcontext():
        yield update_progress
