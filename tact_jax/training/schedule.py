"""Which items each batch trains on, and when a run stops."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt

from tact_jax.dialogue.scenario import Scenario
from tact_jax.runs.schema import BatchMetrics
from tact_jax.utils.seeds import shuffle_deterministically
from tact_jax.utils.validation import validate_fields


class BatchSampler:
    """Divides a run into passes of `len(items)` dialogues. The last batch of a pass may be smaller than `batch_size`.

    By default a pass is a new seeded shuffle of the items. With `cycle_scenarios` the items are grouped by
    `source_id`, the groups are visited round-robin in one seeded order, and each visit takes the group's next
    pairing. Every scenario then has the same weight, whatever its number of pairings.
    """

    def __init__(self, items: Sequence[Any], batch_size: int, seed: int, cycle_scenarios: bool = False) -> None:
        self.batches_per_pass = math.ceil(len(items) / batch_size)
        self._items = items
        self._batch_size = batch_size
        self._seed = seed
        self._groups = _group_pairings(items, seed) if cycle_scenarios else None

    def get_batch(self, batch_index: int) -> list[tuple[int, Any]]:
        """Returns the batch's items, each after the index of its dialogue in the run."""
        pass_index, index_in_pass = divmod(batch_index, self.batches_per_pass)
        pass_start = pass_index * len(self._items)
        batch_start = pass_start + index_in_pass * self._batch_size
        dialogue_indices = range(batch_start, min(batch_start + self._batch_size, pass_start + len(self._items)))
        if self._groups is None:
            shuffled_items = shuffle_deterministically(self._items, self._seed, "schedule", pass_index)
            return [(index, shuffled_items[index - pass_start]) for index in dialogue_indices]
        batch = []
        for index in dialogue_indices:
            visit_count, group_index = divmod(index, len(self._groups))
            pairings = self._groups[group_index]
            batch.append((index, pairings[visit_count % len(pairings)]))
        return batch


def _group_pairings(scenarios: Sequence[Scenario], seed: int) -> list[list[Scenario]]:
    """Returns each scenario's pairings. The scenarios and their pairings are both shuffled by `seed`."""
    groups = collections.defaultdict(list)
    for scenario in scenarios:
        groups[scenario.source_id].append(scenario)
    return [
        shuffle_deterministically(groups[source_id], seed, "pairings", source_id)
        for source_id in shuffle_deterministically(groups, seed, "cycle")
    ]


@dataclasses.dataclass(frozen=True)
class TrainProgress:
    """The counts of a run's committed batches."""

    batches: int = 0
    updates: int = 0
    admitted: int = 0  # Nodes.
    idle_batches: int = 0  # Consecutive batches without an update, up to the latest.

    @classmethod
    def from_metrics(cls, history: Sequence[BatchMetrics]) -> Self:
        """`history` holds the metrics of every committed batch, in order."""
        idle_batches = list(itertools.takewhile(lambda metrics: metrics["loss"] is None, reversed(history)))
        return cls(
            batches=len(history),
            updates=history[-1]["updates"] if history else 0,
            admitted=sum(metrics["admitted"] for metrics in history),
            idle_batches=len(idle_batches),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stopping:
    """The run stops at the first rule that holds. Any of them may change before a resume."""

    passes: PositiveInt | None = 1  # Over the items. Ignored if `target_nodes` is set.
    target_nodes: PositiveInt | None = None
    max_batches: PositiveInt | None = None
    max_updates: PositiveInt | None = None
    default_updates: PositiveInt | None = None  # Applies only if none of the three above is set.
    max_idle_batches: PositiveInt | None = 5  # Consecutive batches without an update. The run then fails.
    # The tolerated rise in the fraction of A's actions that leave, repeat or are invalid. See `find_collapse`.
    max_rate_increase: Annotated[float, Field(gt=0, lt=1)] | None = 0.15
    max_bad_validations: PositiveInt | None = 2  # Consecutive validations that are clearly below step 0.

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def _update_limit(self) -> int | None:
        if self.max_updates or self.target_nodes or self.max_batches:
            return self.max_updates
        return self.default_updates

    def get_reason(self, progress: TrainProgress, batches_per_pass: int) -> str | None:
        """Returns the name of the field that ends the run now, or None."""
        rules = {
            "target_nodes": (progress.admitted, self.target_nodes),
            "max_updates": (progress.updates, self._update_limit),
            "max_batches": (progress.batches, self.max_batches),
            "passes": (progress.batches // batches_per_pass, None if self.target_nodes else self.passes),
            "max_idle_batches": (progress.idle_batches, self.max_idle_batches),
        }
        return next((name for name, (count, limit) in rules.items() if limit is not None and count >= limit), None)

    def estimate_batch_count(self, progress: TrainProgress, batches_per_pass: int) -> int | None:
        """Returns the likely length of the whole run, or None if no rule gives an estimate."""
        estimates = [self.max_batches]
        if self._update_limit:
            estimates.append(progress.batches + self._update_limit - progress.updates)
        if self.target_nodes and progress.admitted:
            estimates.append(math.ceil(self.target_nodes * progress.batches / progress.admitted))
        if self.passes and not self.target_nodes:
            estimates.append(self.passes * batches_per_pass)
        return min(filter(None, estimates), default=None)
