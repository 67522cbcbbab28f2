"""A scenario with a character in each seat, which the paper calls a configuration."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, ClassVar

from tact_jax.utils.hashing import hash_json

A = 0
B = 1
# Values of `Scenario.benchmark`, which is stored in records.
SOTOPIA = "sotopia"
AGENTSENSE = "agentsense"
_OMITTED_IF_EMPTY = ("first_speaker", "opening_message", "metadata")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Role:
    """The information available to one seat. Of the other seat's role, only `name` is visible."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}  # Rejects a saved record with an unknown field.

    name: str
    situation: str
    goal: str
    background: str = ""
    secret: str = ""
    # The same information in a benchmark's fields, for that benchmark's templates.
    profile: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scenario:
    """The input of one dialogue. `roles` and `judge_goals` are indexed by seat. Field names are stored in records."""

    __pydantic_config__: ClassVar = Role.__pydantic_config__

    id: str
    source_id: str  # Shared by the pairings and seat orders of one record. For statistics, see `get_clusters`.
    roles: tuple[Role, Role]
    # The texts shown to a judge. SOTOPIA's markup can hide parts of them from the agents.
    judge_situation: str
    judge_goals: tuple[str, str]
    first_seat: int = A
    benchmark: str = SOTOPIA  # The name of the Benchmark that evaluates it. Only SOTOPIA scenarios are trained on.
    # Records and hashes omit each of the fields below while it is empty.
    first_speaker: str | None = None  # "a" or "b" if the table states it. `first_seat` agrees with it.
    opening_message: str = ""  # B's first turn, which no model generates.
    # A table's other columns. Templates can use them, and reports are sliced by them.
    metadata: dict[str, str] = dataclasses.field(default_factory=dict, hash=False)

    def with_seats_swapped(self) -> "Scenario":
        """Returns a copy with the roles exchanged, a distinct `id`, the same `source_id` and no opening message."""
        return dataclasses.replace(
            self,
            id=f"{self.id}/swapped",
            roles=(self.roles[B], self.roles[A]),
            judge_goals=(self.judge_goals[B], self.judge_goals[A]),
            opening_message="",
        )

    def to_record(self) -> dict[str, Any]:
        """Returns the JSON object that runs and evaluations store."""
        record = {name: value for name, value in vars(self).items() if value or name not in _OMITTED_IF_EMPTY}
        return record | {"roles": [dict(vars(role)) for role in self.roles], "judge_goals": list(self.judge_goals)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Scenario":
        """Inverts `to_record`, without validation."""
        roles = tuple(Role(**role) for role in record["roles"])
        fields: dict[str, Any] = record | {"roles": roles, "judge_goals": tuple(record["judge_goals"])}
        return cls(**fields)


def compute_scenarios_hash(scenarios: Iterable[Scenario]) -> str:
    """Returns the hash that a manifest stores. It omits profiles, and the default `first_seat` and `benchmark`."""
    records = [scenario.to_record() for scenario in scenarios]
    for record in records:
        for role in record["roles"]:
            del role["profile"]
        if (record["first_seat"], record["benchmark"]) == (A, SOTOPIA):
            del record["first_seat"], record["benchmark"]
    return hash_json(records)


def get_clusters(scenarios: Iterable[Scenario]) -> dict[str, str]:
    """Maps each `source_id` to its bootstrap cluster: the smallest `source_id` with the same situation text.

    Each row of a table has a distinct `source_id`, but rows that share a situation are not independent samples.
    Letter case, spacing and punctuation are ignored, as in `tact data split`.
    """
    situations: dict[str, str] = {}
    for scenario in sorted(scenarios, key=lambda scenario: (scenario.source_id, scenario.id)):
        text = unicodedata.normalize("NFKC", scenario.judge_situation).casefold()
        situations.setdefault(scenario.source_id, re.sub(r"\W+", "", text))
    clusters: dict[str, str] = {}
    return {source_id: clusters.setdefault(situation, source_id) for source_id, situation in situations.items()}
