"""Checks a run from its records: digests, replayed dialogues, privacy and a sample of scores."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.records import CallRecord, NodeRecord, Purpose
from tact_jax.dialogue.scenario import Scenario, compute_scenarios_hash
from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.errors import UserError, is_transient
from tact_jax.evaluation.log import JsonlLog
from tact_jax.inference.hardware import Hardware
from tact_jax.method.funnel import compute_funnel
from tact_jax.runs.agents import AgentCheckpoint, find_model_difference
from tact_jax.runs.checkpoints import CheckpointStore
from tact_jax.runs.digests import compute_digest
from tact_jax.runs.directory import RunDirectory
from tact_jax.runs.identity import is_endpoint_role
from tact_jax.runs.schema import BatchMetrics, RecordKind
from tact_jax.runs.seeds import reject_seed_directory
from tact_jax.studies.privacy import find_leaks
from tact_jax.studies.replay import Finding, RunModel, StoredDialogue, replay_dialogue
from tact_jax.studies.rescoring import REDUCED_PRECISION_TOLERANCE, LogprobErrors, Rescorer, is_better_fit
from tact_jax.training.config import TrainConfig
from tact_jax.training.participants import compute_revision
from tact_jax.training.schedule import BatchSampler
from tact_jax.training.sources import PARTNER, STUDENT, TEACHER
from tact_jax.utils.hashing import hash_text
from tact_jax.utils.seeds import derive_seed

_COMPARED_CALL_COUNT = 8  # How many of a snapshot's calls the neighbouring snapshots also score.
# What a record with a missing key, or with a value of the wrong type, can raise.
_MALFORMED_ERRORS = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError, AssertionError)


@dataclasses.dataclass
class AuditResult:
    """The run passes if `findings` is empty. `unchecked` names each check that could not be made, and why."""

    findings: list[str] = dataclasses.field(default_factory=list)
    unchecked: list[str] = dataclasses.field(default_factory=list)
    # The number of records of each RecordKind, and of "rescored" calls.
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    max_logprob_error: float = 0.0


def audit_run(
    run_dir: str | Path,
    sample: int = 4,
    student: str | None = None,
    teacher: str | None = None,
    partner: str | None = None,
    hardware: Hardware = Hardware(),
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> AuditResult:
    """Checks the run in `run_dir`, and writes nothing.

    `sample` is the number of nodes whose calls are scored again; with 0, no weights are loaded. `student`,
    `teacher` and `partner` locate models that have moved. No endpoint is contacted, so a remote teacher's scores are
    checked only if `teacher` names a local copy. `progress` receives the number of checked batches and their total.
    """
    reject_seed_directory(run_dir)
    model_names = {STUDENT: student, TEACHER: teacher, PARTNER: partner}
    auditor = _Auditor(RunDirectory(run_dir, verify=False), model_names, sample)
    history = auditor.run.metrics()
    auditor.check_metrics_log(history)
    step = 0
    for batch_index, metrics in enumerate(history):
        progress(batch_index, len(history))
        auditor.check_batch(batch_index, metrics, snapshot=step)
        step = metrics["updates"]
    progress(len(history), len(history))
    auditor.check_checkpoints(last_step=step)
    auditor.check_scores(hardware, last_step=step)
    return dataclasses.replace(auditor.result, findings=list(dict.fromkeys(auditor.result.findings)))


class _SampledNode(NamedTuple):
    sort_key: tuple[bool, int]
    calls: list[CallRecord]


class _Auditor:
    def __init__(self, run: RunDirectory, model_names: Mapping[str, str | None], sample_size: int) -> None:
        self.run = run
        self.result = AuditResult()
        self._sample_size = sample_size
        self._sampled_nodes: list[_SampledNode] = []
        self._manifest = run.read_manifest()
        try:
            self._config = TrainConfig.from_manifest(self._manifest)
        except _MALFORMED_ERRORS:
            RunDirectory(run.path).read_manifest()  # Raises if damage or a later format is the cause.
            raise
        self._prompts = self._config.build_prompts()
        self._student = self._find_pretrained_model(STUDENT, model_names[STUDENT])
        self._models = {
            STUDENT: RunModel(AgentCheckpoint(self._student), self._student.tokenizer),
            TEACHER: self._find_teacher(model_names[TEACHER]),
        }
        if PARTNER in self._manifest["revisions"]:
            self._models[PARTNER] = self._find_partner(model_names[PARTNER])
        self._check_manifest()
        self._batch_sampler = self._load_batch_sampler()

    @contextlib.contextmanager
    def _report_error(self, prefix: str = "") -> Iterator[None]:
        """Turns an error that the run's files cause into a finding."""
        try:
            yield
        except _MALFORMED_ERRORS as error:
            if is_transient(error):
                raise
            self.result.findings.append(f"{prefix}{error}")

    def _find_pretrained_model(self, role: str, name: str | None) -> PretrainedModel:
        model = PretrainedModel.from_name(name or self._manifest["names"][role])
        if difference := find_model_difference(self._manifest, role, model):
            self.result.findings.append(f"manifest.json: {model.checkpoint.name} is not the {role}: {difference}")
        return model

    def _find_teacher(self, name: str | None) -> RunModel:
        is_endpoint = is_endpoint_role(self._manifest, TEACHER)
        if is_endpoint and name is None:
            return RunModel(None, self._student.tokenizer, is_endpoint=True)
        teacher = self._find_pretrained_model(TEACHER, name)
        return RunModel(AgentCheckpoint(teacher), teacher.tokenizer, is_endpoint)

    def _find_partner(self, name: str | None) -> RunModel:
        if is_endpoint_role(self._manifest, PARTNER):
            return RunModel(None, None, is_endpoint=True)
        name = name or self._manifest["names"][PARTNER]
        partner = AgentCheckpoint.from_name(name)
        if compute_revision(partner) != self._manifest["revisions"][PARTNER]:
            self.result.findings.append(f"manifest.json: {name} is not the partner: its weights or tokenizer differ")
        return RunModel(partner, partner.base.tokenizer)

    def _check_manifest(self) -> None:
        with self._report_error():
            RunDirectory(self.run.path).read_manifest()
        with self._report_error():
            self.run.read_choice()
        for name, stored_hash in self._manifest["hashes"]["templates"].items():
            if stored_hash != hash_text(self._manifest["templates"][name]):
                self.result.findings.append(f"manifest.json: the template {name} does not match its hash")

    def _load_batch_sampler(self) -> BatchSampler | None:
        """Returns None if the training data is unavailable or has changed."""
        config = self._config
        try:
            items = config.data_source.load_items(config)
        except UserError as error:
            if is_transient(error):
                raise
            self.result.unchecked.append(f"the training data and its order: {error}")
            return None
        if config.data_source.compute_items_hash(items) != self._manifest["hashes"]["scenarios"]:
            name = config.conversations or config.scenarios
            self.result.findings.append(f"manifest.json: {name} does not match its hash")
            return None
        return config.build_batch_sampler(items)

    def check_metrics_log(self, history: Sequence[BatchMetrics]) -> None:
        """metrics.jsonl may lack the last committed batch, since it is appended to after the commit."""
        lines = JsonlLog(self.run.metrics_path).read_records()
        if len(lines) > len(history):
            self.result.findings.append(f"batch {len(history)}: it is in metrics.jsonl, but its directory is missing")
        for batch_index, (line, metrics) in enumerate(zip(lines, history, strict=False)):
            if line != metrics:
                self.result.findings.append(f"batch {batch_index}: its line in metrics.jsonl has been changed")

    def check_checkpoints(self, last_step: int) -> None:
        if last_step == 0:
            return
        store = CheckpointStore(self.run.checkpoints_path, self.run)
        checkpoints = [(step, "adapter") for step in range(last_step + 1)] + [(last_step, "optimizer")]
        unverified_steps = []
        for step, part in checkpoints:
            with self._report_error():
                if not store.verify_files(step, part):
                    unverified_steps.append(step)
        if unverified_steps:
            self.result.unchecked.append(
                f"the checkpoints up to step {max(unverified_steps)}: format version 1 has no digests of them"
            )

    def check_batch(self, batch_index: int, metrics: BatchMetrics, snapshot: int) -> None:
        """`snapshot` is the number of updates before this batch."""
        findings = self.result.findings
        try:
            records: dict[str, list[Any]] = {kind: self.run.read_records(batch_index, kind) for kind in RecordKind}
        except UserError as error:
            findings.append(f"batch {batch_index}: {error}")
            return
        self.result.counts.update({kind: len(lines) for kind, lines in records.items()})
        with self._report_error(f"batch {batch_index}: "):
            findings += self._find_changed_records(batch_index, records | {"metrics": [metrics]})

        items = dict(self._batch_sampler.get_batch(batch_index)) if self._batch_sampler else {}
        dialogues = {index: StoredDialogue(index) for index in items}
        for kind, lines in records.items():
            for record in lines:
                index = record.get("dialogue", -1)
                getattr(dialogues.setdefault(index, StoredDialogue(index)), kind).append(record)
        for index, stored in dialogues.items():
            try:
                for turn, description in sorted(self._check_dialogue(stored, items.get(index), snapshot)):
                    findings.append(f"{_format_location(batch_index, index, turn)}: {description}")
            except _MALFORMED_ERRORS as error:
                location = _format_location(batch_index, index)
                findings.append(f"{location}: its records are incomplete or malformed ({error!r})")
        for key in _find_inconsistent_metrics(metrics, records[RecordKind.NODES]):
            findings.append(f"batch {batch_index}: the metrics' {key} does not follow from the nodes")

    def _find_changed_records(self, batch_index: int, records: Mapping[str, list[Any]]) -> Iterator[str]:
        batch_digests: Mapping[str, Any] = self.run.read_batch_digests(batch_index, self._manifest)
        for kind, lines in records.items():
            expected = batch_digests[kind]
            expected_set = set(expected)
            actual = [compute_digest(record) for record in lines]
            for record, digest in zip(lines, actual, strict=True):
                if digest not in expected_set:
                    location = _format_location(batch_index, record.get("dialogue"), record.get("turn"))
                    yield f"{location}: its record in {kind} has been changed"
            if len(actual) != len(expected):
                yield f"batch {batch_index}: {kind} has {len(actual)} records, and was written with {len(expected)}"
            elif actual != expected and expected_set.issuperset(actual):
                yield f"batch {batch_index}: the records in {kind} have been reordered or repeated"

    def _check_dialogue(self, stored: StoredDialogue, item: Any, snapshot: int) -> Iterator[Finding]:
        """`item` is the data source's item that the batch sampler gives, if the training data is available."""
        source = self._config.data_source
        if source.generates_rollouts:
            (dialogue,) = stored.dialogues
            scenario = Scenario.from_record(dialogue["scenario"])
            yield from self._check_scenario(scenario, item, stored.calls)
            item = scenario
        elif self._batch_sampler is None:
            return
        yield from replay_dialogue(self._config, self._prompts, self._models, stored, item, snapshot)
        rollout_snapshot = snapshot if source.is_on_policy else 0
        for call in stored.calls:
            if call["model"] == STUDENT and call["purpose"] != Purpose.STUDENT and call["snapshot"] != rollout_snapshot:
                yield call["turn"], f"the call {call['id']} is from snapshot {call['snapshot']}, not {rollout_snapshot}"
        self._sample_nodes(stored)

    def _check_scenario(
        self, scenario: Scenario, expected: Scenario | None, calls: Sequence[CallRecord]
    ) -> Iterator[Finding]:
        config = self._config
        if self._batch_sampler:
            expected_scenarios = [Dialogue.start(expected, config.rules).scenario] if expected else []
            if compute_scenarios_hash(expected_scenarios) != compute_scenarios_hash([scenario]):
                yield 0, "the scenario is not the one that the batch sampler gives"
        partner_tokenizer = self._models.get(PARTNER, self._models[STUDENT]).tokenizer
        yield from find_leaks(
            scenario,
            calls,
            self._student.tokenizer.decode,
            config.method.show_reference,
            prompts=self._prompts,
            partner_decode=partner_tokenizer.decode if partner_tokenizer else None,
            rules=config.rules,
        )

    def _sample_nodes(self, stored: StoredDialogue) -> None:
        """Keeps a seeded sample of the run's nodes. Admitted nodes come first: they also have the scores of Eq. 6."""
        for node in stored.nodes:
            sort_key = (not node["admitted"], derive_seed("audit", stored.index, node["turn"]))
            calls = [call for call in stored.calls if call["turn"] == node["turn"]]
            self._sampled_nodes.append(_SampledNode(sort_key, calls))
        self._sampled_nodes.sort(key=lambda node: node.sort_key)
        del self._sampled_nodes[self._sample_size :]

    def check_scores(self, hardware: Hardware, last_step: int) -> None:
        """Scores the calls of the sampled nodes again."""
        if not self._sampled_nodes:
            self.result.unchecked.append("the recorded scores against the saved weights")
            return
        calls_by_model: dict[tuple[str, int], list[CallRecord]] = collections.defaultdict(list)
        for node in self._sampled_nodes:
            for call in node.calls:
                calls_by_model[call["model"], call["snapshot"]].append(call)
        rescorer = Rescorer(self._config, hardware)
        for (role, step), calls in sorted(calls_by_model.items()):
            if role in self._models and self._models[role].agent is None:
                advice = ". To check them, name a local copy with --teacher" if role == TEACHER else ""
                self.result.unchecked.append(f"the outputs of the {role}, which is an endpoint{advice}")
                continue
            with self._report_error(f"snapshot {step} of the {role} cannot score its calls: "):
                errors = self._rescore_calls(rescorer, role, step, calls)
                for other_step in sorted({0, step - 1, step + 1} - {step}):
                    if role == STUDENT and 0 <= other_step <= last_step:
                        self._compare_snapshots(rescorer, step, other_step, calls, errors)

    def _load_agent(self, role: str, step: int) -> AgentCheckpoint:
        if role == STUDENT:
            return AgentCheckpoint.read_snapshot(self.run, step, self._student)
        agent = self._models[role].agent
        assert agent
        return agent

    def _rescore_calls(self, rescorer: Rescorer, role: str, step: int, calls: list[CallRecord]) -> LogprobErrors:
        int8 = role == TEACHER and self._config.teacher_int8
        errors = rescorer.compute_errors(self._load_agent(role, step), calls, int8)
        # An endpoint's dtype and hardware are unknown.
        tolerance = REDUCED_PRECISION_TOLERANCE if self._models[role].is_endpoint else rescorer.tolerance
        self.result.counts["rescored"] += len(calls)
        for call, call_errors in zip(calls, errors, strict=True):
            max_error = float(np.abs(call_errors).max())
            self.result.max_logprob_error = max(self.result.max_logprob_error, max_error)
            if not max_error <= tolerance:  # Also true for NaN.
                self.result.findings.append(
                    f"{_format_location(call['batch'], call['dialogue'], call['turn'])}: the saved {role} gives "
                    f"the call {call['id']} scores that differ by {max_error:.3g}"
                )
        return errors

    def _compare_snapshots(
        self, rescorer: Rescorer, step: int, other_step: int, calls: list[CallRecord], errors: LogprobErrors
    ) -> None:
        """`errors` are those of snapshot `step`, to which the records attribute `calls`."""
        calls = calls[:_COMPARED_CALL_COUNT]
        errors = errors[:_COMPARED_CALL_COUNT]
        other_errors = rescorer.compute_errors(self._load_agent(STUDENT, other_step), calls)
        if is_better_fit(other_errors, errors):
            self.result.findings.append(
                f"{_format_location(calls[0]['batch'])}: the saved student of step {other_step} fits the calls of "
                f"snapshot {step} better than that of step {step}"
            )
        elif not is_better_fit(errors, other_errors):
            self.result.unchecked.append(
                f"whether the calls of snapshot {step} came from it or from snapshot {other_step}: "
                "their scores differ by no more than rounding does"
            )


def _find_inconsistent_metrics(metrics: Mapping[str, object], nodes: Sequence[NodeRecord]) -> list[str]:
    try:
        expected: dict[str, object] = {"nodes": len(nodes), "admitted": sum(node["admitted"] for node in nodes)}
        if nodes:
            expected["funnel"] = compute_funnel(nodes)
        return [key for key, value in expected.items() if metrics[key] != value]
    except _MALFORMED_ERRORS:
        return ["nodes"]


def _format_location(batch: int, dialogue: int | None = None, turn: int | None = None) -> str:
    parts = {"batch": batch, "dialogue": dialogue, "turn": turn}
    return ", ".join(f"{name} {value}" for name, value in parts.items() if value is not None)
