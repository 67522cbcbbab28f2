"""The summary at the end of a run: the funnel, one example, and the likely cause of a failure."""

import collections
import json
from collections.abc import Iterable, Mapping, Sequence

import rich.box
import rich.console
import rich.table

from tact_jax.cli.terminal import make_console
from tact_jax.dialogue.records import ORIGINAL, ActionFailure, BranchStatus
from tact_jax.method.funnel import FUNNEL_STAGES
from tact_jax.runs.directory import RunDirectory
from tact_jax.runs.schema import BatchMetrics
from tact_jax.training.config import DECAY_FINISHED
from tact_jax.training.loop import COLLAPSED, TrainResult
from tact_jax.utils.escaping import escape_control_characters

_ADVICE: dict[str, str] = {
    ActionFailure.INVALID: "The model writes invalid action JSON. Set CONSTRAIN_JSON=True, or use a larger model.",
    ActionFailure.CUT_OFF: (
        "Actions exceed Sampling.max_tokens. Raise it, lower TEMPERATURE, or set CONSTRAIN_JSON=True."
    ),
    ActionFailure.TOO_LONG: "Prompts exceed the context. Raise TrainConfig.max_context or lower Sampling.max_tokens.",
    BranchStatus.ENDS_DIALOGUE: "An action that ends the dialogue gets no reply, and so no score. Check MAX_TURNS.",
    BranchStatus.REPEAT: "The proposals repeat earlier turns. Check the specialists' prompts.",
    BranchStatus.VETOED: "Method.filters vetoed the proposals.",
    BranchStatus.NO_GAIN: (
        "No proposal raised the goal support. Check the goal scorer's prompts, or use a stronger teacher."
    ),
}
_EQUIVALENT_CAUSES: dict[str, str] = {
    BranchStatus.SKIPPED: BranchStatus.ENDS_DIALOGUE,
    BranchStatus.NOT_BETTER: BranchStatus.NO_GAIN,
}


def print_summary(result: TrainResult, is_chat: bool = False) -> None:
    """Prints to stdout. The counts cover the whole run, including the batches before a resume."""
    console = make_console()
    history = result.folder.metrics()
    _print_funnel(console, history)
    if endings := _sum_counts(metrics["endings"] for metrics in history):
        console.print(f"Dialogues ended by: {_format_counts(endings)}")
    _print_example(console, result.folder, history, is_chat)
    console.print(f"\n{_describe_outcome(result, history)}")


def _print_funnel(console: rich.console.Console, history: Sequence[BatchMetrics]) -> None:
    table = rich.table.Table("Specialist", *FUNNEL_STAGES, "dropped", box=rich.box.SIMPLE_HEAD)
    for specialist in dict.fromkeys(name for metrics in history for name in metrics["funnel"]):
        counts = _sum_counts(metrics["funnel"].get(specialist, {}) for metrics in history)
        stage_counts = [str(counts.pop(stage, 0)) for stage in FUNNEL_STAGES]
        table.add_row(specialist, *stage_counts, _format_counts(counts))
    if table.rows:
        console.print(table)


def _print_example(
    console: rich.console.Console, run: RunDirectory, history: Sequence[BatchMetrics], is_chat: bool
) -> None:
    """Prints the original and the selected action of an admitted node, from the last batch that has one."""
    batch_indices = [metrics["batch"] for metrics in history if metrics["admitted"] and metrics["funnel"]]
    if not batch_indices:
        return
    node = next(node for node in run.read_nodes(batch_indices[-1]) if node["admitted"])
    console.print(f"\nExample, from dialogue {node['dialogue']} at turn {node['turn']}:")
    for name in filter(None, (ORIGINAL, node["selected"])):
        branch = node["branches"][name]
        content = branch["action"]["argument"] if is_chat and branch["action"] else branch["action"]
        action = escape_control_characters(json.dumps(content, ensure_ascii=False))
        console.print(f"  {name} ({branch['cost']} tokens, gain {branch['gain']:+.3f}): {action}")


def _describe_outcome(result: TrainResult, history: Sequence[BatchMetrics]) -> str:
    totals = result.totals
    node_count = sum(metrics["nodes"] for metrics in history)
    updates = "1 update" if totals.updates == 1 else f"{totals.updates} updates"
    batches = "1 batch" if totals.batches == 1 else f"{totals.batches} batches"
    counts = f"{updates} from {totals.admitted} of {node_count} nodes, in {batches}"
    if result.has_degenerated:
        return f"Stopped early: {_describe_degeneration(result, history)} It made {counts}, in {result.folder.path}"
    if result.succeeded:
        rule = f"{'UpdateConfig' if result.stopped_by == DECAY_FINISHED else 'Stopping'}.{result.stopped_by}"
        return f"Finished: {counts} (stopped by {rule}). The run is in {result.folder.path}"
    failure = f"the last {totals.idle_batches} batches made no update" if totals.admitted else "no node was admitted"
    return f"Failed: {failure}; {counts}. {_get_advice(history[-totals.idle_batches :])}"


def _describe_degeneration(result: TrainResult, history: Sequence[BatchMetrics]) -> str:
    reason = "the validation score has stayed clearly below that of step 0"
    if result.stopped_by == COLLAPSED:
        collapse = history[-1]["collapse"]
        reason = (
            f"the {collapse['behaviour']} rate rose from {collapse['rate_before']:.0%} to "
            f"{collapse['rate_after']:.0%} of the actions, from batch {collapse['first_batch']} on"
        )
    step = result.folder.resolve_step(None)
    outcome = f"The last good step is {step}, which other commands use by default."
    if step == 0:
        outcome = "The last good step is 0, the initial student."
    return (
        f"{reason}. {outcome} Read the dialogues with `tact report`, then lower LEARNING_RATE or change the teacher. "
        f"To continue anyway, set Stopping.{result.stopped_by} = None."
    )


def _get_advice(idle_batches: Sequence[BatchMetrics]) -> str:
    """Returns the advice for the most frequent reason why `idle_batches` made no update."""
    if any(metrics["admitted"] for metrics in idle_batches):
        return "Gradients were not finite. Lower LEARNING_RATE, or check the weights."
    causes = collections.Counter[str]()
    for metrics in idle_batches:
        causes.update(metrics["endings"])
        causes.update(metrics["node_statuses"])
        for status, count in _sum_counts(metrics["funnel"].values()).items():
            causes[_EQUIVALENT_CAUSES.get(status, status.removeprefix("reply_"))] += count
    cause = max(_ADVICE, key=causes.__getitem__)
    return _ADVICE[cause] if causes[cause] else "The table gives the reason for each proposal."


def _sum_counts(counters: Iterable[Mapping[str, int]]) -> collections.Counter[str]:
    total = collections.Counter[str]()
    for counter in counters:
        total.update(counter)
    return total


def _format_counts(counts: collections.Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())
