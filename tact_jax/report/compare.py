"""Plays and judges an agent and its baseline, and writes the verdict and its report."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable
from pathlib import Path

from tact_jax.dialogue.prompts import PARTNER_SYSTEM_PROMPT, SYSTEM_PROMPT, Prompts
from tact_jax.dialogue.scenario import Scenario
from tact_jax.errors import UserError
from tact_jax.evaluation.baseline import Candidate, find_candidates, read_model_names
from tact_jax.evaluation.comparison import Limits, Verdict, resolve_margin
from tact_jax.evaluation.config import EvalConfig, JudgeConfig
from tact_jax.evaluation.evaluate import ProgressCallback, count_training_cases, evaluate, load_cases
from tact_jax.evaluation.judge import judge
from tact_jax.evaluation.judge_quality import select_default_judge
from tact_jax.evaluation.rubric import Rubric
from tact_jax.evaluation.rubric_file import load_rubric
from tact_jax.evaluation.store import Evaluation, slugify
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.model_pool import ModelPool
from tact_jax.inference.model_spec import find_model
from tact_jax.inference.request_executor import require_api_key
from tact_jax.report.entries import read_entry
from tact_jax.report.html_page import render_verdict_page
from tact_jax.report.paired_metrics import get_primary_limits
from tact_jax.report.tables import Table
from tact_jax.report.verdict import VerdictReport
from tact_jax.runs.schema import JsonObject
from tact_jax.utils.hashing import hash_json
from tact_jax.utils.storage import resolve_path, write_atomically

COMPARISON_FILE = "comparison.json"
PAGE_FILE = "report.html"

type ProgressFactory = Callable[[str], contextlib.AbstractContextManager[ProgressCallback]]  # Takes a step's label.


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareResult:
    """`record` is the content of comparison.json, which is in `directory` beside report.html."""

    verdict: Verdict
    record: JsonObject
    tables: list[Table]
    directory: Path


def compare(
    config: EvalConfig,
    *,
    baseline: str | Endpoint | None = None,
    baseline_system_prompt: str | None = None,
    judge_config: JudgeConfig = JudgeConfig(),
    margin: float | None = None,
    score_range: Limits | None = None,
    out: str | Path | None = None,
    show_progress: ProgressFactory = lambda label: contextlib.nullcontext(lambda done, total: None),
) -> CompareResult:
    """Compares the agent of `config` with `baseline` (default: its initial student) on `config.panel`.

    `margin` is the tolerated loss on the primary criterion, by default 5% of its scale. `score_range` is that scale,
    for a rubric function that returns numbers. Dialogues and ratings that are already stored are reused.
    Raises UserError, before any weights load, if either agent was trained on a case of the panel.
    """
    candidates = find_candidates(config, baseline, baseline_system_prompt)
    scenarios = load_cases(config)
    for candidate in candidates:
        _validate_candidate(candidate, scenarios)
    input_hashes = [_hash_inputs(candidate, scenarios) for candidate in candidates]
    judge_config = _resolve_judge(judge_config, candidates[0])
    _validate_scale(judge_config, margin, score_range)
    directory = resolve_path(out) if out else _get_default_directory(*candidates)
    # A run's comparisons share their evaluations, so that another baseline does not replay the agent.
    evaluations_directory = (directory.parent if candidates[0].run and not out else directory) / "evaluations"

    pool = ModelPool(config.hardware)
    evaluations = []
    with pool.unload_on_exit():
        for role, candidate, input_hash in zip(("agent", "baseline"), candidates, input_hashes, strict=True):
            path = evaluations_directory / f"{role}-{input_hash}"
            with show_progress(f"Dialogues of {candidate.name}") as progress:
                evaluations.append(evaluate(candidate.config, path, candidate.name, progress, pool, candidate.model))
    with show_progress("Ratings") as progress:
        judge_keys = judge(evaluations, [judge_config], progress, pool)

    def write_results() -> CompareResult:
        agent_entry, baseline_entry = map(read_entry, evaluations, judge_keys, strict=True)
        report = VerdictReport.from_entries(agent_entry, baseline_entry, margin, score_range)
        record = report.to_record()
        write_atomically(directory / PAGE_FILE, render_verdict_page(report).encode(errors="replace"))
        write_atomically(directory / COMPARISON_FILE, json.dumps(record, indent=1, allow_nan=False).encode())
        return CompareResult(
            verdict=report.decision.verdict, record=record, tables=report.make_tables(), directory=directory
        )

    return Evaluation.write_derived_files(write_results)


def _validate_candidate(candidate: Candidate, scenarios: list[Scenario]) -> None:
    if overlap_count := count_training_cases(candidate.model, scenarios):
        raise UserError(
            f"{candidate.name} was trained on {overlap_count} of the panel's {len(scenarios)} cases. "
            "A verdict needs held-out cases; `tact data split` creates them."
        )
    if isinstance(candidate.model, Endpoint):
        require_api_key(candidate.model)


def _hash_inputs(candidate: Candidate, scenarios: list[Scenario]) -> str:
    """Names an evaluation's directory, so that the same command still works after an edit of a prompt or the panel."""
    sources = Prompts(candidate.config.templates).templates.sources
    system_prompts = [sources.get(SYSTEM_PROMPT), sources.get(PARTNER_SYSTEM_PROMPT)]
    return hash_json([candidate.model.identity, system_prompts, [scenario.to_record() for scenario in scenarios]])[:8]


def _resolve_judge(config: JudgeConfig, agent: Candidate) -> JudgeConfig:
    """Loads the rubric and finds the judge, so that an error appears before any dialogue is played."""
    if config.rubric:
        config = dataclasses.replace(config, rubric=load_rubric(config.rubric))
    if callable(config.rubric):
        return config
    name = config.model or select_default_judge(read_model_names(agent.config).get("teacher"))
    if isinstance(model := find_model(name), Endpoint):
        require_api_key(model)
    # `judge` finds a run's teacher itself, and verifies that its files have not changed since training.
    return config if agent.run else dataclasses.replace(config, model=name)


def _validate_scale(judge_config: JudgeConfig, margin: float | None, score_range: Limits | None) -> None:
    if score_range and not -math.inf < score_range[0] < score_range[1] < math.inf:
        raise UserError(f"--score_range needs a finite minimum and a larger maximum, not {score_range}.")
    if margin is not None and not 0 <= margin < math.inf:
        raise UserError(f"--margin must be a finite number of at least 0, not {margin}.")
    if isinstance(judge_config.rubric, Rubric):
        resolve_margin(margin, get_primary_limits(judge_config.rubric, score_range))


def _get_default_directory(agent: Candidate, baseline: Candidate) -> Path:
    parts = (agent.name, "vs", baseline.name, "on", Path(agent.config.panel_name).stem)
    return (agent.run.path if agent.run else Path("runs")) / "comparisons" / "-".join(map(slugify, parts))
