"""The continuation study (Tables 20 to 22): plays each action of sampled nodes to the end, for a judge to rate."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.context import Policy, RolloutContext
from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.prompts import AGENT_TEMPLATES, Prompts
from tact_jax.dialogue.records import BranchStatus, NodeRecord
from tact_jax.dialogue.scenario import SOTOPIA, Scenario, get_clusters
from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.errors import UserError
from tact_jax.evaluation.config import Hardware
from tact_jax.evaluation.evaluate import ProgressCallback, play_cases
from tact_jax.evaluation.records import build_manifest
from tact_jax.evaluation.store import Evaluation
from tact_jax.inference.model_pool import ModelPool
from tact_jax.inference.model_spec import get_model_name
from tact_jax.inference.request_executor import RequestExecutor
from tact_jax.language_model import Sampling
from tact_jax.method.funnel import get_proposals
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.directory import RunDirectory
from tact_jax.runs.identity import serialize_rules
from tact_jax.runs.schema import Manifest
from tact_jax.training.config import IMPLIED_METHOD_SETTINGS, IMPLIED_SETTINGS, TrainConfig
from tact_jax.training.participants import find_partner
from tact_jax.utils.hashing import hash_json
from tact_jax.utils.seeds import shuffle_deterministically
from tact_jax.utils.validation import validate_fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    """The sample sizes and the seed of a continuation study."""

    nodes: PositiveInt = 300  # Sampled evenly from the thirds of training.
    gap_nodes: NonNegativeInt = 100  # From each third's upper quartile of the gap between the specialists' gains.
    continuations: PositiveInt = 2  # For each distinct action.
    seed: NonNegativeInt = 0

    def __post_init__(self) -> None:
        validate_fields(self)


class StudyNode(NodeRecord):
    third: int  # The index of the third of training that collected the node.
    cluster: str  # The bootstrap cluster of its scenario.


def sample_nodes(nodes: Sequence[NodeRecord], study: Study) -> list[StudyNode]:
    """Returns the sample in training order, with an empty `cluster`. A third with too few nodes gives all of them."""
    sampled: list[StudyNode] = []
    for third, indices in enumerate(np.array_split(np.arange(len(nodes)), 3)):
        order = shuffle_deterministically(indices.tolist(), study.seed, "nodes", third)
        uniform_count = len(range(third, study.nodes, 3))
        gap_count = len(range(third, study.gap_nodes, 3))
        gaps = {index: gap for index in order if (gap := _compute_gain_gap(nodes[index])) is not None}
        threshold = np.percentile(list(gaps.values()), 75) if gaps else 0
        gap_indices = [index for index in order[uniform_count:] if index in gaps and gaps[index] >= threshold]
        for index in sorted(order[:uniform_count] + gap_indices[:gap_count]):
            sampled.append({**nodes[index], "third": third, "cluster": ""})
    return sampled


def _compute_gain_gap(node: NodeRecord) -> float | None:
    gains = [branch["gain"] for branch in get_proposals(node).values() if branch["gain"] is not None]
    return max(gains) - min(gains) if len(gains) > 1 else None


def get_legal_actions(node: NodeRecord) -> dict[str, Action]:
    """Returns the action of each branch that has a legal one."""
    return {
        name: Action(**branch["action"])
        for name, branch in node["branches"].items()
        if branch["action"] and branch["status"] != BranchStatus.CHANGED_TYPE
    }


def get_played_branches(node: NodeRecord) -> dict[str, str]:
    """Maps each branch with a legal action to the first branch with an equal action, which is the one continued."""
    first_names: dict[Action, str] = {}
    return {name: first_names.setdefault(action, name) for name, action in get_legal_actions(node).items()}


def format_case_id(node: NodeRecord, branch: str, repeat_index: int) -> str:
    return f"{node['dialogue']}/{node['turn']}/{branch}/{repeat_index}"


def play_continuations(
    run: RunDirectory,
    study: Study = Study(),
    out: str | Path | None = None,
    hardware: Hardware = Hardware(),
    progress: ProgressCallback = lambda done, total: None,
) -> tuple[Evaluation, list[StudyNode]]:
    """Plays the continuations that `out` lacks, with the snapshot that collected each node.

    The snapshot also plays B, unless the run has a frozen partner. A malformed action ends a continuation, which is
    then not rated.
    """
    manifest = run.read_manifest()
    config = TrainConfig.from_manifest(manifest)
    prompts = Prompts(config.templates)
    partner_spec = find_partner(config, PretrainedModel.from_name(config.student)) if config.partner else None
    nodes = sample_nodes(_read_trained_nodes(run), study)
    histories = _read_histories(run, config, nodes)
    clusters = get_clusters(history.scenario for history in histories)
    metrics = run.metrics()
    starts_by_snapshot: dict[int, dict[str, Dialogue]] = {}
    for node, history in zip(nodes, histories, strict=True):
        node["cluster"] = clusters[history.scenario.source_id]
        snapshot = metrics[node["batch"]]["updates"] - 1
        starts_by_snapshot.setdefault(snapshot, {}).update(_build_starts(node, history, study.continuations))
    scenarios = {case: start.scenario for starts in starts_by_snapshot.values() for case, start in starts.items()}

    version_1_identity = {
        "cases": hash_json([list(scenarios), manifest["hashes"], _get_version_1_settings(manifest)]),
        "study": dataclasses.asdict(study),
        "prompts": prompts.templates.get_identity(*AGENT_TEMPLATES),
        "rules": serialize_rules(config.rules),
    }
    evaluation_manifest = build_manifest(
        # The nodes' scores and actions tie the study to the weights that collected them.
        identity=version_1_identity | {"nodes": hash_json(nodes)},
        version_1_identity=version_1_identity,
        name="continuations",
        partner=get_model_name(partner_spec) if partner_spec else "self",
        panel=run.path.name,
        benchmark=SOTOPIA,
        scenarios=scenarios,
        teacher=manifest["names"]["teacher"],
    )
    evaluation = Evaluation.open_for_writing(out or run.path / "diagnosis", evaluation_manifest)

    def make_context(snapshot: int, pool: ModelPool, executor: RequestExecutor) -> RolloutContext:
        model = pool.acquire_model(AgentCheckpoint.from_name(str(run.path), snapshot), executor)
        student = Policy("student", model, config.constrain_json)
        partner = student
        if partner_spec:
            partner = Policy("partner", pool.acquire_model(partner_spec, executor), config.constrain_json)
        sampling = Sampling(max_tokens=config.sampling.max_tokens)
        return RolloutContext(
            seats=(student, partner), prompts=prompts, rules=config.rules, sampling=sampling, seed=study.seed
        )

    def report_progress(offset: int, finished_count: int, _: int) -> None:
        progress(offset + finished_count, len(scenarios))

    pool = ModelPool(dataclasses.replace(hardware, max_context=config.max_context))
    offset = 0
    for snapshot, starts in starts_by_snapshot.items():
        context_factory = functools.partial(make_context, snapshot)
        play_cases(evaluation, starts, context_factory, pool, functools.partial(report_progress, offset))
        offset += len(starts)
    return evaluation, nodes


def _read_trained_nodes(run: RunDirectory) -> list[NodeRecord]:
    batch_indices = [line["batch"] for line in run.metrics() if line["loss"] is not None]
    nodes = [node for index in batch_indices for node in run.read_nodes(index) if node["admitted"] and node["selected"]]
    if not nodes:
        raise UserError(f"The run in {run.path} has trained on no reference, so there is no selection to study.")
    return nodes


def _read_histories(run: RunDirectory, config: TrainConfig, nodes: Sequence[NodeRecord]) -> list[Dialogue]:
    """Returns the dialogue before each node's action."""
    histories = []
    for batch_index, batch_nodes in itertools.groupby(nodes, lambda node: node["batch"]):
        records = {record["dialogue"]: record for record in run.read_dialogues(batch_index)}
        for node in batch_nodes:
            record = records[node["dialogue"]]
            actions = tuple(Action(**turn["action"]) for turn in record["turns"][: node["turn"]] if turn["action"])
            histories.append(Dialogue(Scenario.from_record(record["scenario"]), config.rules, actions))
    return histories


def _build_starts(node: NodeRecord, history: Dialogue, repeat_count: int) -> dict[str, Dialogue]:
    """Returns `repeat_count` cases for each distinct legal action of `node`."""
    actions = get_legal_actions(node)
    return {
        format_case_id(node, branch, repeat_index): history.with_action(actions[branch])
        for branch in get_played_branches(node).values()
        for repeat_index in range(repeat_count)
    }


def _get_version_1_settings(manifest: Manifest) -> dict[str, Any]:
    """Omits the settings that a resume adds to a manifest of format version 1."""
    added = {*IMPLIED_SETTINGS, *IMPLIED_METHOD_SETTINGS, "cycle_scenarios", "score_raw_goal", "filters"}
    settings = {name: value for name, value in manifest["settings"].items() if name not in added}
    return settings | {"method": {name: value for name, value in settings["method"].items() if name not in added}}
