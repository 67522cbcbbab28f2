"""Groups a panel's cases by the values of their metadata columns."""

import collections
from collections.abc import Iterable, Mapping

from tact_jax.evaluation.records import DialogueLine

MAX_SLICES_PER_COLUMN = 20

type Slices = dict[tuple[str, str], set[str]]  # (column, value) -> case ids.


def find_slices(dialogue_sets: Iterable[Mapping[str, DialogueLine]]) -> Slices:
    """Returns the slices of the cases that any set contains, sorted by column and value.

    Omits a column with one value, with more than `MAX_SLICES_PER_COLUMN`, or with a distinct value for every case.
    """
    metadata = {
        case: dialogue["scenario"].get("metadata", {})
        for dialogues in dialogue_sets
        for case, dialogue in dialogues.items()
    }
    slices: Slices = {}
    for column in sorted({column for values in metadata.values() for column in values}):
        cases_by_value = collections.defaultdict(set)
        for case, values in metadata.items():
            cases_by_value[values.get(column, "")].add(case)
        if 1 < len(cases_by_value) <= min(MAX_SLICES_PER_COLUMN, len(metadata) - 1):
            slices |= {(column, value): cases_by_value[value] for value in sorted(cases_by_value)}
    return slices


def format_slice(column: str, value: str) -> str:
    """Returns the slice's label in tables and filters."""
    return f"{column}: {value or '(empty)'}"
