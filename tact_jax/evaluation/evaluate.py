"""Plays a panel with an agent in seat A, and stores each dialogue when it ends."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import cast

from tact_jax.data.sources import load_scenarios
from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.context import Policy, RolloutContext
from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.fingerprint import compute_fingerprint
from tact_jax.dialogue.prompts import AGENT_TEMPLATES, Prompts
from tact_jax.dialogue.records import ActionFailure
from tact_jax.dialogue.rollout import play_dialogue
from tact_jax.dialogue.scenario import SOTOPIA, A, Scenario, compute_scenarios_hash
from tact_jax.errors import UserError
from tact_jax.evaluation.benchmarks.chat import CHAT
from tact_jax.evaluation.config import INITIAL, EvalConfig
from tact_jax.evaluation.divergence import compute_divergences
from tact_jax.evaluation.participants import Participants
from tact_jax.evaluation.records import (
    CaseStatus,
    DialogueLine,
    EvaluationTurn,
    Manifest,
    build_manifest,
    get_case_status,
)
from tact_jax.evaluation.store import Evaluation, slugify
from tact_jax.inference.endpoint_client import is_permanent_failure
from tact_jax.inference.model_pool import ModelPool
from tact_jax.inference.model_spec import ModelSpec, get_model_name
from tact_jax.inference.remote_model import RemoteModel, has_default_temperature
from tact_jax.inference.request_executor import RequestExecutor
from tact_jax.language_model import EndpointUnavailableError
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.identity import serialize_rules
from tact_jax.utils import event_loop
from tact_jax.utils.seeds import derive_seed, shuffle_deterministically

type ProgressCallback = Callable[[int, int], None]  # Takes the finished count and the total count.


def evaluate(
    config: EvalConfig,
    out: str | Path | None = None,
    name: str | None = None,
    progress: ProgressCallback = lambda done, total: None,
    pool: ModelPool | None = None,
    agent: ModelSpec | None = None,
) -> Evaluation:
    """Plays the cases that the directory `out` lacks. Raises UserError if it has dialogues with other settings.

    `name` is the agent's name in reports. `pool` supplies models that are already loaded, and `agent` is a checkpoint
    in memory to use instead of reading `config.agent`.
    """
    scenarios = load_cases(config)
    config = config.for_benchmark(scenarios[0].benchmark)
    prompts = Prompts(config.templates)
    participants = Participants.from_config(config, agent)
    starts = {scenario.id: Dialogue.start(scenario, config.rules) for scenario in scenarios}
    first_start = starts[scenarios[0].id]
    for dialogue in (first_start, first_start.with_action(Action("speak"))):  # Raises a template's error early.
        prompts.build_action_prompt(dialogue, config.instruction)
    seed_record = participants.describe_seed(prompts, name)
    name = name or participants.agent_name
    manifest = _describe_evaluation(participants, prompts, name, scenarios)
    if seed_record:
        manifest["seed"] = seed_record
    evaluation = Evaluation.open_for_writing(out or _get_default_directory(participants, name), manifest)

    def make_context(pool: ModelPool, executor: RequestExecutor) -> RolloutContext:
        return RolloutContext(
            seats=participants.acquire_policies(pool, executor),
            prompts=prompts,
            rules=config.rules,
            sampling=config.sampling,
            seed=config.seed,
            recover=True,
        )

    play_cases(evaluation, starts, make_context, pool or ModelPool(config.hardware), progress, participants.teacher)
    return evaluation


def load_cases(config: EvalConfig) -> list[Scenario]:
    """Returns the seeded sample of the panel that `config` plays. Raises UserError if it mixes benchmarks."""
    scenarios = load_scenarios(config.panel, config.columns)
    benchmarks = sorted({scenario.benchmark for scenario in scenarios})
    if len(benchmarks) > 1:
        raise UserError(f"{config.panel_name} mixes {' and '.join(benchmarks)} cases. Evaluate them separately.")
    sampled_indices = sorted(shuffle_deterministically(range(len(scenarios)), "cases")[: config.max_cases])
    # Cases with one source_id then run concurrently, and share a cached prefix.
    return sorted((scenarios[index] for index in sampled_indices), key=lambda scenario: scenario.source_id)


def _get_default_directory(participants: Participants, name: str) -> Path:
    parts = (name, Path(participants.config.panel_name).stem, "vs", participants.partner_name)
    parent = participants.run.path if participants.run else Path("runs")
    return parent / "evaluations" / "-".join(map(slugify, parts))


def _describe_evaluation(
    participants: Participants, prompts: Prompts, name: str, scenarios: list[Scenario]
) -> Manifest:
    config = participants.config
    identity = {
        "cases": compute_scenarios_hash(scenarios),
        **participants.get_identity(prompts),
        "prompts": prompts.templates.get_identity(*AGENT_TEMPLATES),
        "rules": serialize_rules(config.rules),
        "sampling": dataclasses.asdict(config.sampling),
        "seed": config.seed,
    }
    run_manifest = participants.run.read_manifest() if participants.run else None
    return build_manifest(
        identity=identity,
        version_1_identity=identity | participants.get_identity(prompts, version_1=True),
        name=name,
        partner=get_model_name(participants.partner) if config.partner == INITIAL else participants.partner_name,
        panel=config.panel_name,
        benchmark=CHAT if config.is_chat and scenarios[0].benchmark == SOTOPIA else scenarios[0].benchmark,
        scenarios={scenario.id: scenario for scenario in scenarios},
        teacher=run_manifest["names"]["teacher"] if run_manifest else None,
        teacher_revision=run_manifest["revisions"]["teacher"] if run_manifest else None,
        model=get_model_name(participants.agent),
        trained_on=count_training_cases(participants.agent, scenarios),
    )


def count_training_cases(agent: ModelSpec, scenarios: list[Scenario]) -> int:
    """Returns how many of `scenarios` a run or an export was trained on."""
    fingerprints = agent.get_training_fingerprints() if isinstance(agent, AgentCheckpoint) else set()
    return sum(compute_fingerprint(scenario) in fingerprints for scenario in scenarios)


def play_cases(
    evaluation: Evaluation,
    starts: Mapping[str, Dialogue],
    make_context: Callable[[ModelPool, RequestExecutor], RolloutContext],
    pool: ModelPool,
    progress: ProgressCallback,
    teacher: AgentCheckpoint | None = None,
) -> None:
    """Continues each case's dialogue in `starts` to its end, unless `evaluation` already has the result.

    `make_context` is called, and models are loaded, only if a case is pending. Cases that failed before run last.
    With `teacher`, each turn of A also gets its reverse KL.
    """
    max_context = pool.hardware.max_context
    with evaluation.append_dialogues() as append_line, RequestExecutor() as executor:
        last_lines = evaluation.read_last_lines()
        pending_cases = [case for case in starts if _should_play(last_lines.get(case), max_context)]
        pending_cases.sort(key=lambda case: case in last_lines)
        finished_counts = itertools.count(len(starts) - len(pending_cases))
        progress(next(finished_counts), len(starts))
        if not pending_cases:
            return
        context = make_context(pool, executor)
        teacher_policy = (
            Policy("teacher", pool.acquire_model(teacher), context.seats[A].constrain_json) if teacher else None
        )

        async def run_case(index: int, case: str) -> None:
            if executor.is_stopped:
                return
            # Seeds depend only on the case. `index` distributes the dialogues over the data replicas.
            case_context = dataclasses.replace(
                context, seed=derive_seed(context.seed, case), dialogue=index, seed_by_dialogue_index=False
            )
            try:
                line = await _play_case(case_context, case, starts[case], teacher_policy)
            except EndpointUnavailableError as error:
                outage: DialogueLine = {"case": case, "complete": False, "outage": str(error)}
                if is_permanent_failure(error):
                    outage["permanent"] = True
                append_line(outage)
                return
            if get_case_status(line) == CaseStatus.TOO_LONG:
                line["max_context"] = max_context
            append_line(line)
            progress(next(finished_counts), len(starts))

        endpoints = [seat.model.endpoint for seat in context.seats if isinstance(seat.model, RemoteModel)]
        remote_concurrency = sum(endpoint.concurrency for endpoint in endpoints)
        concurrency = max(pool.get_max_concurrency(context.rules.max_turns), remote_concurrency)
        coroutines = itertools.starmap(run_case, enumerate(pending_cases))
        event_loop.run(event_loop.gather(coroutines, concurrency), pool.get_backends(executor))
        pool.release_all()


def _should_play(last_line: DialogueLine | None, max_context: int) -> bool:
    if last_line is None:
        return True
    status = get_case_status(last_line)
    if status == CaseStatus.TOO_LONG:
        return last_line.get("max_context", 0) < max_context
    return status == CaseStatus.OUTAGE


async def _play_case(context: RolloutContext, case: str, start: Dialogue, teacher: Policy | None) -> DialogueLine:
    trajectory = await play_dialogue(context, start)
    record = trajectory.to_record()
    turns = []
    for turn_record, sample in zip(record["turns"], trajectory.samples, strict=True):
        # An evaluation stores no calls for a turn to refer to.
        turn = cast(EvaluationTurn, {key: value for key, value in turn_record.items() if key != "call"})
        if sample.call and has_default_temperature(sample.call.completion):
            turn["default_temperature"] = True
        turns.append(turn)
    line: DialogueLine = {
        "case": case,
        "complete": bool(trajectory.dialogue.end_reasons),
        "scenario": record["scenario"],
        "turns": turns,
        "end_reasons": record["end_reasons"],
    }
    if system_prompt := context.prompts.render_system_prompt(start, A):
        line["system_prompt"] = system_prompt  # For the judge.
    if teacher and line["complete"]:
        for turn_index, divergence in (await compute_divergences(context, teacher, trajectory)).items():
            if divergence is None:  # A mean over only the early turns would be biased.
                return line | {"complete": False, "end_reasons": [ActionFailure.TOO_LONG]}
            turns[turn_index]["reverse_kl"] = divergence
    return line
