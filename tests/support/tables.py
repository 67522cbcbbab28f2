"""Example table rows, and a loader for table files given as text."""

import json

from tact_jax.data.sources import load_scenarios

ROWS = [
    {"scenario": "A <b>café</b> {{ sale }}", "goal_a": "Sell.", "goal_b": "Buy.", "secret_b": "Broke"},
    {"id": 7, "scenario": "Rent", "goal_a": "Lower it.", "goal_b": "Keep it.", "name_a": "Ann"},
]


def load_table(directory, content, name="table.jsonl", **options):
    """Writes `content`, which is text or bytes, to `directory / name` and loads it."""
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_scenarios(str(directory / name), **options)


def to_json_lines(rows):
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
