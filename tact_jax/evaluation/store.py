"""An evaluation's directory: its manifest, its dialogues and each judge's ratings.

Every reader verifies the digests. Format version 1 has none, and its identities lack an endpoint's URL and hash only
a sample of a local model's files. So the manifest and each judge also store their version 1 form, which is matched
against older records.
"""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, Self, cast

from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.scenario import Scenario
from tact_jax.errors import UserError
from tact_jax.evaluation.benchmark import Benchmark, get_benchmark
from tact_jax.evaluation.discovery import find_directories
from tact_jax.evaluation.rating_parser import InvalidRatingError, parse_rating
from tact_jax.evaluation.records import (
    FORMAT_VERSION,
    CaseRecord,
    DialogueLine,
    Identity,
    JudgeDescription,
    JudgeRecord,
    Manifest,
    RatingLine,
    Scores,
    is_version_1_line,
)
from tact_jax.evaluation.rubric import Rubric
from tact_jax.evaluation.verified_log import VerifiedLog
from tact_jax.runs.digests import add_digest, verify_digest
from tact_jax.runs.directory import RunDirectory, read_json
from tact_jax.runs.identity import deserialize_rules, format_config_diff
from tact_jax.utils.hashing import hash_json
from tact_jax.utils.leader import run_on_leader_and_broadcast
from tact_jax.utils.storage import list_unrelated_files, resolve_path, write_atomically

MANIFEST_FILE = "evaluation.json"


class Evaluation:
    """Reads and writes one evaluation directory. A damaged or edited record raises UserError when it is read.

    With several hosts, every host must make the same calls. Only the leader writes.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = resolve_path(path)
        self.log = VerifiedLog[DialogueLine](self.path / "dialogues.jsonl", lambda: self._identity_hash)
        self.reused_cases: list[str] = []  # The complete cases that `open_for_writing` found.

    @classmethod
    def open_for_writing(cls, path: str | Path, manifest: Manifest) -> Self:
        """Writes `manifest`. Raises UserError if `path` is locked, or has dialogues with another identity."""
        normalized_manifest = json.loads(json.dumps(manifest))
        evaluation = cls(path)
        # A second instance does the writing, since it caches the previous manifest.
        evaluation.manifest, evaluation.reused_cases = cls(path)._write_manifest(normalized_manifest)
        return evaluation

    @run_on_leader_and_broadcast
    def _write_manifest(self, manifest: Manifest) -> tuple[Manifest, list[str]]:
        manifest_path = self.path / MANIFEST_FILE
        if not manifest_path.exists() and (unrelated_files := list_unrelated_files(self.path)):
            raise UserError(
                f"{self.path} holds other files ({min(unrelated_files)}) and no evaluation. Choose another --out."
            )
        complete_cases = []
        with self.log.acquire_lock():
            if manifest_path.exists():
                complete_cases = list(self.read_dialogues())
                key: Literal["version_1_identity", "identity"]
                key = "version_1_identity" if self.is_version_1 else "identity"
                changes = format_config_diff(self.manifest["identity"], manifest[key])
                if changes and complete_cases:
                    raise UserError(f"{self.path} holds an evaluation that differs:\n{changes}\nChoose another --out.")
                if changes:
                    self.log.path.unlink(missing_ok=True)
                else:  # Equal values, such as 1 and 1.0, may hash differently.
                    manifest[key] = self.manifest["identity"]
            write_atomically(manifest_path, json.dumps(add_digest(manifest), indent=1).encode())
        return manifest, complete_cases

    @contextlib.contextmanager
    def append_dialogues(self) -> Iterator[Callable[[DialogueLine], None]]:
        """Holds the lock, and yields the function that appends a line."""
        with self.log.open_writer() as append_line:
            self._require_same_identity()
            yield append_line

    @run_on_leader_and_broadcast
    def _require_same_identity(self) -> None:
        if Evaluation(self.path)._identity_hash != self._identity_hash:
            raise UserError(f"Another process has begun a different evaluation in {self.path}. Choose another --out.")

    @staticmethod
    def write_derived_files[T](write: Callable[[], T]) -> T:
        """Runs `write`, which produces files such as a report, on the leader. Every host gets its result or error."""
        return run_on_leader_and_broadcast(write)()

    @classmethod
    def find_all(cls, path: str | Path) -> list[Self]:
        """Returns the evaluations at or below `path`, except a run's development and diagnosis evaluations."""
        root = resolve_path(path)
        directories = find_directories(root, MANIFEST_FILE)
        return [cls(directory) for directory in directories if not _is_internal(directory, root)]

    @functools.cached_property
    def manifest(self) -> Manifest:
        path = self.path / MANIFEST_FILE
        manifest = read_json(path)
        version = manifest.get("format_version") if isinstance(manifest, dict) else None
        if version not in (1, FORMAT_VERSION):
            raise UserError(f"{path} has format_version {version!r}; this tact_jax reads 1 and {FORMAT_VERSION}.")
        return cast(Manifest, verify_digest(manifest, path, required=version != 1))

    @property
    def is_version_1(self) -> bool:
        return self.manifest["format_version"] == 1

    @property
    def version_1_identity(self) -> Identity:
        return self.manifest["identity"] if self.is_version_1 else self.manifest["version_1_identity"]

    @functools.cached_property
    def _identity_hash(self) -> str:
        return _compute_short_hash(self.manifest["identity"])

    @property
    def cases(self) -> list[CaseRecord]:
        return list(self.manifest["cases"])

    @property
    def benchmark(self) -> Benchmark:
        return get_benchmark(self.manifest["benchmark"])

    def read_dialogues(self) -> dict[str, DialogueLine]:
        """Returns the complete dialogues, by case."""
        return {line["case"]: line for line in self.log.read_lines() if line["complete"]}

    def read_last_lines(self) -> dict[str, DialogueLine]:
        """Returns the most recent line of each case that has one, complete or not."""
        return {line["case"]: line for line in self.log.read_lines()}

    def restore_dialogue(self, line: DialogueLine) -> Dialogue:
        actions = tuple(Action(**turn["action"]) for turn in line["turns"] if turn["action"])
        rules = deserialize_rules(self.manifest["identity"]["rules"])
        return Dialogue(Scenario.from_record(line["scenario"]), rules, actions)

    def compute_dialogue_hash(self, line: DialogueLine) -> str:
        """Hashes everything that a judge reads, which ties a rating to the dialogue that it rated."""
        actions = [turn["action"] for turn in line["turns"]]
        content = [self.manifest["identity"]["rules"], line["scenario"], actions]
        if "system_prompt" in line:
            content.append(line["system_prompt"])
        return _compute_short_hash(content)

    def read_judges(self) -> dict[str, JudgeRecord]:
        """Returns each judge's record, by key."""
        return {file.stem: self._read_judge(file.stem) for file in sorted((self.path / "ratings").glob("*.json"))}

    def _get_judge_path(self, judge_key: str) -> Path:
        return self.path / "ratings" / f"{judge_key}.json"

    def _read_judge(self, judge_key: str) -> JudgeRecord:
        path = self._get_judge_path(judge_key)
        judge = read_json(path)
        has_digest = isinstance(judge, dict) and "version_1_key" in judge
        return cast(JudgeRecord, verify_digest(judge, path, required=has_digest))

    @run_on_leader_and_broadcast
    def add_judge(
        self, identity: Identity, description: JudgeDescription, version_1_identity: Identity | None = None
    ) -> str:
        """Stores a judge unless it exists, and returns its key. Another identity or name is another judge.

        A matching judge of format version 1 keeps its key and ratings, and from then on has the full identity.
        """
        key = compute_judge_key(description["name"], identity)
        version_1_key = compute_judge_key(description["name"], version_1_identity or identity)
        judges = self.read_judges()
        for stored_key, stored in judges.items():
            if "version_1_key" in stored and compute_judge_key(stored["name"], stored["identity"]) == key:
                return stored_key
        if version_1_key in judges and "version_1_key" not in judges[version_1_key]:
            key = version_1_key
        judge: JudgeRecord = {"identity": identity, "version_1_key": version_1_key, **description}
        rating_log = self.get_rating_log(key)
        with rating_log.acquire_lock():
            if self.read_judges().get(key) != judges.get(key):
                raise UserError(f"Another process has just begun writing {rating_log.path}. Rerun the command.")
            write_atomically(self._get_judge_path(key), json.dumps(add_digest(judge)).encode())
        return key

    def get_rubric(self, judge_key: str | None = None) -> Rubric:
        """Returns the rubric that is stored with the judge, or else the benchmark's."""
        if judge_key and self._get_judge_path(judge_key).exists():
            judge = self._read_judge(judge_key)
            if "rubric" in judge:
                return Rubric.from_record(judge["rubric"])
        return self.benchmark.rubric

    def get_rating_log(self, judge_key: str) -> VerifiedLog[RatingLine]:
        """Returns the log of the judge's answers, including those for dialogues that were since replaced."""
        get_identity_hash = functools.cache(lambda: _compute_short_hash(self._read_judge(judge_key)["identity"]))
        return VerifiedLog(self.path / "ratings" / f"{judge_key}.jsonl", get_identity_hash)

    def read_ratings(self, judge_key: str, dialogues: Mapping[str, DialogueLine] | None = None) -> list[RatingLine]:
        """Returns the judge's answers for the current dialogues. Pass `dialogues` if they are already read."""
        dialogues = self.read_dialogues() if dialogues is None else dialogues
        hashes = {case: self.compute_dialogue_hash(line) for case, line in dialogues.items()}

        def is_current(rating: RatingLine) -> bool:
            if rating["case"] not in dialogues:
                return False
            if is_version_1_line(rating):  # It has no hash, but cannot rate a dialogue that a later version played.
                return is_version_1_line(dialogues[rating["case"]])
            return rating["dialogue_hash"] == hashes[rating["case"]]

        return list(filter(is_current, self.get_rating_log(judge_key).read_lines()))

    def read_scores(self, judge_key: str) -> dict[str, Scores]:
        """Returns the judge's complete ratings, by case."""
        return self.select_complete_scores(merge_scores(self.read_ratings(judge_key)), judge_key)

    def select_complete_scores(self, scores: Mapping[str, Scores], judge_key: str | None = None) -> dict[str, Scores]:
        """Returns the cases of `scores` that have every criterion of the judge's rubric."""
        rubric = self.get_rubric(judge_key)
        return {case: case_scores for case, case_scores in scores.items() if rubric.is_complete(case_scores)}

    def get_comparability(self, judge_key: str | None = None) -> str:
        """Returns a hash that is equal for evaluations that differ only in the agent."""
        return _compute_comparability(self.manifest["identity"], judge_key)

    def get_version_1_comparability(self, judge_key: str | None = None) -> str:
        """Returns the value of `get_comparability` for the same evaluation and judge in format version 1."""
        version_1_key = judge_key and self._read_judge(judge_key).get("version_1_key", judge_key)
        return _compute_comparability(self.version_1_identity, version_1_key)


def merge_scores(ratings: Sequence[RatingLine]) -> dict[str, Scores]:
    """Returns the first valid value of each score, by case. A case with only failures maps to an empty dict."""
    scores: dict[str, Scores] = collections.defaultdict(dict)
    for line in ratings:
        scores[line["case"]] = (line["scores"] or {}) | scores[line["case"]]
    return dict(scores)


def merge_reasons(
    ratings: Sequence[RatingLine], rubric: Rubric, dialogues: Mapping[str, DialogueLine]
) -> dict[str, dict[str, str]]:
    """Returns the reason for the first valid value of each score, by case and criterion."""
    reasons: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for line in ratings:
        if line["scores"]:
            line_reasons = line.get("reasons") or _parse_reasons(line, rubric, dialogues[line["case"]])
            reasons[line["case"]] = line_reasons | reasons[line["case"]]
    return dict(reasons)


def _parse_reasons(rating: RatingLine, rubric: Rubric, dialogue: DialogueLine) -> dict[str, str]:
    if "text" not in rating:  # A local judge's rating, or an imported one.
        return {}
    criteria = [criterion for criterion in rubric.criteria if criterion.name in (rating["scores"] or ())]
    names = [role["name"] for role in dialogue["scenario"]["roles"]]
    try:
        return parse_rating(rating["text"], criteria, rubric.answer_layout, names).reasons
    except InvalidRatingError:  # A stored answer of a local judge has only a score.
        return {}


def compute_judge_key(name: str, identity: Identity) -> str:
    """Returns the stem of the judge's file names."""
    return f"{slugify(name)}-{hash_json(identity)[:8]}"


def slugify(name: str) -> str:
    """Returns `name` as a safe file name of at most 80 characters."""
    return re.sub(r"[^\w.-]+", "_", name).strip("._")[:80] or "unnamed"


def _compute_short_hash(value: object) -> str:
    return hash_json(value)[:16]


def _compute_comparability(identity: Identity, judge_key: str | None) -> str:
    return _compute_short_hash([{name: value for name, value in identity.items() if name != "agent"}, judge_key])


def _is_internal(directory: Path, root: Path) -> bool:
    """Returns whether `directory` is RUN/development/STEP or RUN/diagnosis of a run at or below `root`."""
    match directory.relative_to(root).parts:
        case (*_, "development", step) if step.isdecimal():
            return RunDirectory.open_if_exists(directory.parent.parent) is not None
        case (*_, "diagnosis"):
            return RunDirectory.open_if_exists(directory.parent) is not None
    return False
