"""Evaluation on a development panel during training, and the choice of checkpoint."""

import dataclasses
import itertools
import os
import statistics
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from pydantic import PositiveInt

from tact_jax.data.sources import ScenarioSource, describe_source, load_scenarios
from tact_jax.dialogue.behaviour import count_agent_tokens
from tact_jax.errors import RetryableError
from tact_jax.evaluation.comparison import PairedValues, resolve_margin
from tact_jax.evaluation.config import INITIAL, EvalConfig, JudgeConfig
from tact_jax.evaluation.evaluate import evaluate
from tact_jax.evaluation.judge import judge
from tact_jax.evaluation.rubric_file import RubricSource, load_rubric
from tact_jax.evaluation.store import Evaluation
from tact_jax.inference.endpoint import Endpoint, parse_model_name
from tact_jax.inference.model_pool import ModelPool
from tact_jax.inference.request_executor import require_api_key
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.schema import CheckpointChoice, StepScore
from tact_jax.runs.step_choice import select_best_step
from tact_jax.runs.writer import RunWriter
from tact_jax.utils.validation import validate_fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class Development:
    """The settings of validation."""

    panel: ScenarioSource | None = None  # None: no validation.
    every: PositiveInt = 5  # Updates between validations. Step 0 and the last step are also validated.
    max_cases: PositiveInt | None = None
    judge: str | Endpoint | None = None  # None: see `select_default_judge`.
    rubric: RubricSource | None = None  # Its primary criterion chooses the step. None: the benchmark's rubric.

    def __post_init__(self) -> None:
        validate_fields(self)
        for field, value in vars(self).items():
            if isinstance(value, os.PathLike):
                object.__setattr__(self, field, os.fspath(value))


class Validator:
    """Scores a run's steps, and records the best one in development/choice.json.

    The constructor raises UserError for an invalid panel or rubric, or a missing API key, before training starts.
    `partner` and `columns` are those of the run's TrainConfig.
    """

    def __init__(
        self,
        config: Development,
        writer: RunWriter,
        *,
        default_judge: str | Endpoint,
        partner: str | Endpoint | None,
        columns: Mapping[str, str],
    ) -> None:
        self._config = config
        self._writer = writer
        self._partner = partner or INITIAL
        self._columns = columns
        if config.panel:
            load_scenarios(config.panel, columns)
            # Loaded once, so that an edit of the file during the run cannot make its steps incomparable.
            rubric = None if config.rubric is None else load_rubric(config.rubric)
            judge_model = parse_model_name(config.judge or default_judge)
            if isinstance(judge_model, Endpoint) and not callable(rubric):
                require_api_key(judge_model)
            self._judge_config = JudgeConfig(model=judge_model, rubric=rubric)

    def get_pending_steps(self, update_count: int, final_step: int | None) -> list[int]:
        """Returns the steps that are due and have no score, in order. `final_step` is None while the run continues."""
        if not self._config.panel or not update_count:
            return []
        scored_steps = {score["step"] for score in self._read_scores()}
        # Step 0 is only ever the first, so that rerunning a validated run cannot change its choice.
        steps = set(range(self._config.every if scored_steps else 0, update_count + 1, self._config.every))
        if final_step:
            steps.add(final_step)
        return sorted(steps - scored_steps)

    def count_bad_validations(self) -> int:
        """Returns how many of the latest scores, in a row, are clearly below that of step 0."""
        scores = self._read_scores() if self._config.panel else []
        return len(list(itertools.takewhile(lambda score: score.get("below_initial"), reversed(scores))))

    def validate_step(self, step: int, pool: ModelPool, agent: AgentCheckpoint | None = None) -> CheckpointChoice:
        """Plays and judges the panel, and returns the choice so far, whose last entry in `steps` is this step's.

        `agent` is the step's adapter, if it is in memory. Otherwise it is read from the run.
        Raises RetryableError, and records no score, if an endpoint had an outage.
        """
        config = self._config
        assert config.panel
        self._writer.wait_for_commit()
        run = self._writer.run_directory
        eval_config = EvalConfig.for_agent(
            str(run.path),
            step=step,
            partner=self._partner,
            columns=self._columns,
            panel=config.panel,
            max_cases=config.max_cases,
            hardware=pool.hardware,
        )
        with pool.unload_on_exit():
            evaluation = evaluate(eval_config, self._get_path(step), pool=pool, agent=agent)
            _raise_for_outage(step, evaluation)
            (judge_key,) = judge([evaluation], [self._judge_config], pool=pool)
            _raise_for_outage(step, evaluation, judge_key)
        criterion = evaluation.get_rubric(judge_key).primary.name
        values = [scores[criterion] for scores in evaluation.read_scores(judge_key).values()]
        token_counts = [count_agent_tokens(line["turns"]) or 0 for line in evaluation.read_dialogues().values()]
        score = StepScore(
            step=step,
            goal=statistics.fmean(values) if values else None,
            tokens=statistics.fmean(token_counts) if token_counts else None,
            rated=len(values),
            cases=len(evaluation.cases),
            judge=judge_key,
            comparable=evaluation.get_comparability(judge_key),
        )
        if criterion != "goal":
            score["criterion"] = criterion
        scores = [*self._read_scores(), score]
        # Only steps with the same cases, partner, prompts, judge and rubric are compared.
        comparability_keys = (score["comparable"], evaluation.get_version_1_comparability(judge_key))
        comparable_scores = [entry for entry in scores if entry["comparable"] in comparability_keys]
        if step > 0 and comparable_scores[0]["step"] == 0:
            score["below_initial"] = is_clearly_below(evaluation, Evaluation(self._get_path(0)), judge_key)
        best = select_best_step(comparable_scores)
        choice = CheckpointChoice(
            step=best["step"], goal=best["goal"], panel=describe_source(config.panel), steps=scores
        )
        self._writer.write_choice(choice)
        return choice

    def _get_path(self, step: int) -> Path:
        return self._writer.run_directory.choice_path.parent / f"{step:05d}"

    def _read_scores(self) -> list[StepScore]:
        choice = self._writer.read_choice()
        return list(choice["steps"]) if choice else []


def is_clearly_below(evaluation: Evaluation, initial: Evaluation, judge_key: str) -> bool:
    """Whether the primary criterion's paired 95% interval is below 0, and its mean lower by 5% of the scale."""
    criterion = evaluation.get_rubric(judge_key).primary
    scores = evaluation.read_scores(judge_key)
    initial_scores = initial.read_scores(judge_key)
    cases = [case for case in evaluation.cases if case["id"] in scores and case["id"] in initial_scores]
    # Without `limits` this is the t interval. The score interval of `tact compare` is too wide for a small panel.
    difference = PairedValues(
        clusters=np.array([case["cluster"] for case in cases]),
        agent=np.array([scores[case["id"]][criterion.name] for case in cases], float),
        baseline=np.array([initial_scores[case["id"]][criterion.name] for case in cases], float),
    ).estimate_difference()
    margin = resolve_margin(None, criterion.limits) if criterion.limits else 0
    if difference.difference is None or difference.difference >= -margin:
        return False
    return difference.high is None or difference.high < 0  # One scenario gives no interval.


def _raise_for_outage(step: int, evaluation: Evaluation, judge_key: str | None = None) -> None:
    """Checks the dialogues, or the ratings of `judge_key`. A rerun requests only the missing ones."""
    log = evaluation.log if judge_key is None else evaluation.get_rating_log(judge_key)
    last_lines = {line["case"]: line for line in log.read_records()}
    for line in last_lines.values():
        if "outage" in line and not line.get("permanent"):
            raise RetryableError(
                f"The validation of step {step} is incomplete, because an endpoint failed with {line['outage']}. "
                "Rerun the command to continue."
            )
