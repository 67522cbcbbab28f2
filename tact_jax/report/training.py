"""Tables of a training run: exposure, cost by stage, the selection funnel and the development panel."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Self

from tact_jax.dialogue.environment import ChatRules
from tact_jax.dialogue.records import CallRecord, DialogueRecord, NodeRecord, Purpose
from tact_jax.method.funnel import FUNNEL_STAGES, compute_funnel, count_choices
from tact_jax.report.tables import Table, format_number
from tact_jax.runs.directory import RunDirectory
from tact_jax.runs.identity import get_qualified_name
from tact_jax.runs.schema import BatchMetrics, CheckpointChoice
from tact_jax.runs.step_choice import select_default_step

_SCORE_CALL_MARKERS = (b'"purpose":"teacher"', b'"purpose":"student"')  # Other lines of calls.jsonl are not parsed.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """The records of a run's committed batches."""

    name: str
    directory: RunDirectory
    is_chat: bool
    metrics: list[BatchMetrics]
    dialogues: list[DialogueRecord]
    nodes: list[NodeRecord]
    score_calls: dict[str, CallRecord]  # The calls of Eq. 6 by id, without their prompts.

    @classmethod
    def from_directory(cls, directory: RunDirectory, name: str) -> Self:
        """Reads the run. Raises UserError if its manifest or a record is damaged."""
        rules = directory.read_manifest()["settings"]["rules"]
        metrics = directory.metrics()
        batch_indices = [batch["batch"] for batch in metrics]
        return cls(
            name=name,
            directory=directory,
            is_chat=rules.get("class") == get_qualified_name(ChatRules),
            metrics=metrics,
            dialogues=[dialogue for index in batch_indices for dialogue in directory.read_dialogues(index)],
            nodes=[node for index in batch_indices for node in directory.read_nodes(index)],
            score_calls={
                call["id"]: {**call, "prompt_ids": []}
                for index in batch_indices
                for call in directory.read_calls(index, _SCORE_CALL_MARKERS)
            },
        )

    @property
    def failed_action_count(self) -> int:
        """The number of turns of A that have no valid action, and so no node."""
        turns = (turn for dialogue in self.dialogues for turn in dialogue["turns"])
        return sum(turn["seat"] == "A" and not turn["action"] for turn in turns)

    @property
    def total_seconds(self) -> float:
        return sum(batch["seconds"] for batch in self.metrics)


def make_training_tables(runs: Sequence[Run]) -> Iterator[Table]:
    """Yields one table of exposure, and then each run's tables. Yields nothing if `runs` is empty."""
    if runs:
        columns = ["Run", "Updates", "Dialogues", get_turn_heading(runs), "Admitted", "Supervised tokens", "Hours"]
        notes = [
            f"{run.name} stopped early, because its {collapse['behaviour']} rate rose after step "
            f"{collapse['last_good_step']}."
            for run in runs
            if run.metrics and (collapse := run.metrics[-1].get("collapse"))
        ]
        yield Table("Training exposure", columns, [_make_exposure_row(run) for run in runs], notes)
    for run in runs:
        if run.metrics:
            yield _make_cost_table(run)
        if funnel := compute_funnel(run.nodes):
            yield _make_funnel_table(run, funnel)
        if choice := run.directory.read_choice():
            yield _make_development_table(run, choice)


def get_turn_heading(runs: Sequence[Run]) -> str:
    """Returns the name of the agent's turns in `runs`."""
    return "Agent messages" if all(run.is_chat for run in runs) else "Actions of A"


def _make_exposure_row(run: Run) -> list[str]:
    counts = [
        run.metrics[-1]["updates"] if run.metrics else 0,
        sum(batch["dialogues"] for batch in run.metrics),
        len(run.nodes) + run.failed_action_count,
        sum(batch["admitted"] for batch in run.metrics),
        sum(len(call["token_ids"]) for call in run.score_calls.values() if call["purpose"] == Purpose.STUDENT),
    ]
    return [run.name, *(f"{count:,}" for count in counts), format_number(run.total_seconds / 3600)]


def _make_cost_table(run: Run) -> Table:
    rows = []
    for stage in run.metrics[0]["stages"]:
        usages = [batch["stages"][stage] for batch in run.metrics]
        seconds = sum(usage["seconds"] for usage in usages)
        computed_tokens = sum(usage["tokens_computed"] for usage in usages)
        reused_tokens = sum(usage["tokens_reused"] for usage in usages)
        if computed_tokens:
            share = seconds / run.total_seconds
            rows.append([stage, f"{seconds:,.1f}", f"{share:.0%}", f"{computed_tokens:,}", f"{reused_tokens:,}"])
    columns = ["Stage", "Seconds", "Share", "Tokens computed", "Tokens reused"]
    return Table(f"Cost by stage of {run.name}", columns, rows)


def _make_funnel_table(run: Run, funnel: dict[str, dict[str, int]]) -> Table:
    choice_counts = count_choices(run.nodes, run.failed_action_count)
    return Table(
        title=f"Selection funnel of {run.name}",
        columns=["Specialist", *map(str.title, FUNNEL_STAGES)],
        rows=[[name, *(str(counts[stage]) for stage in FUNNEL_STAGES)] for name, counts in funnel.items()],
        notes=[f"{get_turn_heading([run])}: {', '.join(f'{name} {count}' for name, count in choice_counts.items())}."],
    )


def _make_development_table(run: Run, choice: CheckpointChoice) -> Table:
    return Table(
        title=f"Development panel of {run.name}",
        columns=["Step", choice["steps"][-1].get("criterion", "Goal"), "Tokens", "Rated"],
        rows=[
            [
                str(result["step"]),
                format_number(result["goal"]),
                format_number(result.get("tokens"), 1),
                f"{result['rated']}/{result['cases']}",
            ]
            for result in choice["steps"]
        ],
        notes=[f"Step {select_default_step(run.metrics, choice)} is chosen."],
    )
