"""Reads evaluations into memory, with the names and judge keys that a report uses."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tact_jax.dialogue.behaviour import count_agent_tokens, find_repeats
from tact_jax.evaluation.benchmarks.chat import CHAT
from tact_jax.evaluation.records import DialogueLine, JudgeRecord, RatingLine
from tact_jax.evaluation.rubric import Rubric
from tact_jax.evaluation.store import Evaluation, compute_judge_key, merge_scores
from tact_jax.report.behaviour import Ratio, compute_behaviour_metrics
from tact_jax.report.naming import make_names_unique
from tact_jax.runs.schema import JsonObject
from tact_jax.utils.escaping import escape_control_characters

type CaseMetrics = dict[str, dict[str, Ratio]]  # Metric -> case -> value. A missing value is absent, never zero.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ratings:
    """One judge's answers for the current dialogues of one evaluation."""

    judge: JudgeRecord
    rubric: Rubric
    lines: list[RatingLine]
    scores: dict[str, dict[str, float]]  # By case, for the cases that have every criterion.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """An evaluation, read into memory."""

    name: str
    evaluation: Evaluation
    comparability: str  # Equal for entries that differ only in the agent.
    lines: list[DialogueLine]
    dialogues: dict[str, DialogueLine]  # The complete ones, by case.
    ratings: dict[str, Ratings]  # By a key that is equal for one judge in every entry.

    @property
    def path(self) -> Path:
        return self.evaluation.path.resolve()

    @property
    def judges(self) -> dict[str, JudgeRecord]:
        return {key: ratings.judge for key, ratings in self.ratings.items()}

    @property
    def is_chat(self) -> bool:
        return self.evaluation.benchmark.name == CHAT

    @functools.cached_property
    def repeats(self) -> dict[str, dict[int, bool]]:
        """The result of `find_repeats`, by case. Each judge's metrics and the transcripts share it."""
        return {case: find_repeats(dialogue["turns"]) for case, dialogue in self.dialogues.items()}

    def get_teacher(self, version_1: bool) -> JsonObject | None:
        """Returns the identity of the model that the reverse KL is measured to."""
        identity = self.evaluation.version_1_identity if version_1 else self.evaluation.manifest["identity"]
        return identity["agent"].get("teacher") if isinstance(identity["agent"], dict) else None

    def compute_metrics(self, judge_key: str | None) -> CaseMetrics:
        """Returns each case's metrics, including the ratings of `judge_key` if the entry has any."""
        metrics: CaseMetrics = collections.defaultdict(dict)
        for case, dialogue in self.dialogues.items():
            metrics["turns"][case] = Ratio(len(dialogue["turns"]))
            if (token_count := count_agent_tokens(dialogue["turns"])) is not None:
                metrics["tokens"][case] = Ratio(token_count)
            for name, ratio in compute_behaviour_metrics(dialogue["turns"], self.repeats[case]).items():
                metrics[name][case] = ratio
        if judge_key and (ratings := self.ratings.get(judge_key)):
            for case, scores in ratings.scores.items():
                for name, value in ratings.rubric.compute_metrics(scores).items():
                    metrics[name][case] = Ratio(value)
        return metrics


def read_entries(evaluations: Sequence[Evaluation]) -> list[Entry]:
    """Reads each distinct evaluation. A name that repeats among comparable entries gets a part of its path."""
    distinct = list({evaluation.path.resolve(): evaluation for evaluation in evaluations}.values())
    stored_judges = [evaluation.read_judges() for evaluation in distinct]
    comparabilities = _map_version_1_keys(
        (evaluation.get_version_1_comparability(), evaluation.get_comparability())
        for evaluation in distinct
        if not evaluation.is_version_1
    )
    judge_keys = _map_version_1_keys(
        (judge["version_1_key"], compute_judge_key(judge["name"], judge["identity"]))
        for judges in stored_judges
        for judge in judges.values()
        if "version_1_key" in judge
    )
    entries = []
    for evaluation, judges in zip(distinct, stored_judges, strict=True):
        comparability = comparabilities.get(evaluation.get_comparability(), evaluation.get_comparability())
        entry = _read_dialogues(evaluation, evaluation.manifest["name"], comparability)
        for key, judge in judges.items():
            current_key = _get_current_judge_key(key, judge, judge_keys)
            entry.ratings[current_key] = _read_ratings(evaluation, key, judge, entry.dialogues)
        entries.append(entry)
    names: dict[Path, str] = {}
    for comparability in {entry.comparability for entry in entries}:
        group = {entry.path: entry.name for entry in entries if entry.comparability == comparability}
        names |= dict(zip(group, make_names_unique(list(group.values()), list(group)), strict=True))
    return [dataclasses.replace(entry, name=names[entry.path]) for entry in entries]


def read_entry(evaluation: Evaluation, judge_key: str) -> Entry:
    """Reads `evaluation` with the ratings of one judge."""
    name = escape_control_characters(evaluation.manifest["name"])
    entry = _read_dialogues(evaluation, name, evaluation.get_comparability())
    judge = evaluation.read_judges()[judge_key]
    entry.ratings[judge_key] = _read_ratings(evaluation, judge_key, judge, entry.dialogues)
    return entry


def _read_dialogues(evaluation: Evaluation, name: str, comparability: str) -> Entry:
    lines = evaluation.log.read_lines()
    dialogues = {line["case"]: line for line in lines if line["complete"]}
    return Entry(
        name=name, evaluation=evaluation, comparability=comparability, lines=lines, dialogues=dialogues, ratings={}
    )


def _read_ratings(
    evaluation: Evaluation, judge_key: str, judge: JudgeRecord, dialogues: Mapping[str, DialogueLine]
) -> Ratings:
    lines = evaluation.read_ratings(judge_key, dialogues)
    scores = evaluation.select_complete_scores(merge_scores(lines), judge_key)
    return Ratings(judge=judge, rubric=evaluation.get_rubric(judge_key), lines=lines, scores=scores)


def _get_current_judge_key(stored_key: str, judge: JudgeRecord, version_1_keys: Mapping[str, str]) -> str:
    if "version_1_key" in judge:
        return compute_judge_key(judge["name"], judge["identity"])
    return version_1_keys.get(stored_key, stored_key)


def _map_version_1_keys(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Maps each key of format version 1 to its current key. Omits one that matches several, such as two URLs."""
    candidates = collections.defaultdict(set)
    for version_1_key, key in pairs:
        candidates[version_1_key].add(key)
    return {version_1_key: keys.pop() for version_1_key, keys in candidates.items() if len(keys) == 1}
