"""The metrics of one batch."""

import collections
import dataclasses
import statistics
from collections.abc import Iterable, Mapping, Sequence

from tact_jax.dialogue.behaviour import classify_action, find_repeats
from tact_jax.dialogue.context import ModelCall
from tact_jax.dialogue.records import NodeRecord, Purpose
from tact_jax.dialogue.rollout import Trajectory
from tact_jax.dialogue.scenario import A
from tact_jax.engine.engine import Usage
from tact_jax.method.collect import Node
from tact_jax.method.funnel import compute_funnel
from tact_jax.runs.schema import BatchMetrics, Diagnostics, JsonObject, StageUsage
from tact_jax.training.collapse import BEHAVIOURS
from tact_jax.training.update import UpdateReport

UPDATE_STAGE = "update"
_STAGES = (*(purpose.value for purpose in Purpose if purpose != Purpose.STUDENT), UPDATE_STAGE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CollectedBatch:
    """The output of a batch's collection, before its update."""

    dialogue_count: int
    trajectories: list[Trajectory]  # Empty unless `DataSource.generates_rollouts`.
    nodes: list[Node]
    calls: list[ModelCall]
    usage: dict[str, Usage]  # By purpose.

    @property
    def admitted_nodes(self) -> list[Node]:
        return [node for node in self.nodes if node.admitted]


def compute_batch_metrics(
    batch: CollectedBatch,
    report: UpdateReport,
    *,
    batch_index: int,
    update_count: int,
    node_records: Sequence[NodeRecord],
    update_usage: Usage,
    is_on_policy: bool,
    learning_rate: float,
    kernels: JsonObject,
    peak_memory_bytes: int,
    seconds: float,
    compile_seconds: float,
) -> BatchMetrics:
    """Returns the batch's line of metrics.jsonl. `update_count` includes this batch."""
    action_lengths = [len(node.completion.token_ids) for node in batch.nodes]
    metrics = BatchMetrics(
        batch=batch_index,
        updates=update_count,
        dialogues=batch.dialogue_count,
        turns=sum(trajectory.dialogue.turn for trajectory in batch.trajectories),
        nodes=len(batch.nodes),
        admitted=len(batch.admitted_nodes),
        loss=report.loss,
        grad_norm=report.grad_norm,
        skipped_steps=report.skipped_steps,
        action_tokens=_compute_mean(action_lengths),
        learning_rate=learning_rate,
        teacher_kl=_estimate_teacher_kl(batch, report),
        sampler_gap=_compute_sampler_gap(batch, report) if is_on_policy and report.loss is not None else None,
        endings=_count_values(reason for trajectory in batch.trajectories for reason in trajectory.end_reasons),
        node_statuses=_count_values(node.status for node in batch.nodes),
        funnel=compute_funnel(node_records),
        stages=_describe_stages(batch.usage | {UPDATE_STAGE: update_usage}),
        kernels=kernels,
        peak_memory_bytes=peak_memory_bytes,
        seconds=seconds,
        compile_seconds=compile_seconds,
    )
    return {**metrics, **_measure_actions(batch.trajectories)}


def _measure_actions(trajectories: Sequence[Trajectory]) -> Diagnostics:
    """Covers every action of A, admitted or not. A chat message that reached `max_tokens` counts as invalid."""
    counts: dict[str, list[int]] = {key: [] for key in ("total", *BEHAVIOURS)}
    speech_costs = []
    logprobs = []
    for trajectory in trajectories:
        turns = trajectory.to_record()["turns"]
        dialogue_counts = collections.Counter(repeat=sum(find_repeats(turns).values()))
        for turn, sample in zip(turns, trajectory.samples, strict=True):
            if trajectory.dialogue.get_seat(turn["turn"]) != A or sample.call is None:
                continue
            completion = sample.call.completion
            category = classify_action(turn)
            dialogue_counts["total"] += 1
            dialogue_counts["leave"] += category == "leave"
            dialogue_counts["invalid"] += category in ("malformed", "empty") or not completion.ended
            logprobs += completion.policy_logprobs
            if category in ("speak", "empty"):
                speech_costs.append(len(completion.token_ids))
        if dialogue_counts["total"]:
            for key, values in counts.items():
                values.append(dialogue_counts[key])
    action_count = sum(counts["total"])
    rates = {key: sum(counts[key]) / action_count if action_count else None for key in BEHAVIOURS}
    return Diagnostics(
        entropy=_compute_mean([-logprob for logprob in logprobs]),
        speak_tokens=_compute_mean(speech_costs),
        leave_rate=rates["leave"],
        repeat_rate=rates["repeat"],
        invalid_rate=rates["invalid"],
        action_counts=counts,
    )


def _estimate_teacher_kl(batch: CollectedBatch, report: UpdateReport) -> float | None:
    """The mean of log p - log q (minus Eq. 6's advantage). The student sampled the tokens, so it estimates the KL."""
    if report.loss is None:
        return None
    log_ratios = [
        student_logprob - teacher_logprob
        for node, scores in zip(batch.admitted_nodes, report.old_scores, strict=True)
        if node.teacher_scores
        for student_logprob, teacher_logprob in zip(
            scores.policy_logprobs, node.teacher_scores.policy_logprobs, strict=True
        )
    ]
    return _compute_mean(log_ratios)


def _compute_mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _compute_sampler_gap(batch: CollectedBatch, report: UpdateReport) -> float:
    """The largest difference between a token's log-probability in the sampler and in the update."""
    return max(
        abs(update_logprob - sampler_logprob)
        for node, scores in zip(batch.admitted_nodes, report.old_scores, strict=True)
        for update_logprob, sampler_logprob in zip(scores.logprobs, node.completion.logprobs, strict=True)
    )


def _count_values(values: Iterable[str]) -> dict[str, int]:
    return dict(sorted(collections.Counter(map(str, values)).items()))


def _describe_stages(usage: Mapping[str, Usage]) -> dict[str, StageUsage]:
    stages = {stage: usage.get(stage, Usage()) for stage in _STAGES}
    return {
        stage: StageUsage(seconds=cost.seconds, tokens_computed=cost.tokens_computed, tokens_reused=cost.tokens_reused)
        for stage, cost in stages.items()
    }
