import dataclasses

import pytest

from tact_jax.data.datasets import registry
from tact_jax.data.datasets.registry import Dataset, register_dataset
from tact_jax.data.records import Record
from tact_jax.data.sources import load_scenarios, reject_evaluation_scenarios
from tact_jax.data.table import parse_table
from tact_jax.errors import UserError
from tests.support.tables import ROWS, load_table, to_json_lines


def make_riddle(text):
    (scenario,) = parse_table([Record("riddle", {"id": text, "scenario": text, "goal_a": "Solve.", "goal_b": "Ask."})])
    return dataclasses.replace(scenario, benchmark="riddles")


def parse_riddles(records, source):
    return [make_riddle(record.fields["riddle"]) for record in records] if "riddle" in records[0].fields else None


def test_registered_dataset_adds_panel_and_file_format(tmp_path, monkeypatch):
    registry.get_datasets()
    monkeypatch.setattr(registry, "DATASETS", dict(registry.DATASETS))
    panels = {"easy_riddles": lambda: [make_riddle("Echo")]}
    register_dataset(Dataset(name="riddles", panels=panels, parse_records=parse_riddles))

    assert load_scenarios("easy_riddles") == [make_riddle("Echo")]
    assert load_table(tmp_path, '{"riddle": "Shadow"}') == [make_riddle("Shadow")]
    assert len(load_table(tmp_path, to_json_lines(ROWS))) == 2
    with pytest.raises(UserError, match="evaluation panel riddles"):
        reject_evaluation_scenarios(load_scenarios("easy_riddles"), "easy_riddles", None)
