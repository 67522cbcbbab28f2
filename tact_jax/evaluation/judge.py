"""Rates stored dialogues. A failed rating stays missing, and a valid one is never requested again."""

import contextlib
import itertools
from collections.abc import Awaitable, Callable, Sequence

from tact_jax.dialogue.environment import Dialogue
from tact_jax.errors import UserError
from tact_jax.evaluation.config import JudgeConfig
from tact_jax.evaluation.evaluate import ProgressCallback
from tact_jax.evaluation.judge_quality import select_default_judge
from tact_jax.evaluation.judge_tasks import EndpointTask, FunctionTask, JudgeTask, LocalTask, ModelTask
from tact_jax.evaluation.rubric_file import load_rubric
from tact_jax.evaluation.rubric_function import FunctionJudge
from tact_jax.evaluation.store import Evaluation
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.hardware import Hardware
from tact_jax.inference.model_pool import ModelPool
from tact_jax.inference.model_spec import ModelSpec, find_model
from tact_jax.inference.request_executor import RequestExecutor, require_api_key
from tact_jax.language_model import RequestOrigin
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.utils import event_loop

_TYPICAL_TURN_COUNT = 20  # For estimating how many of a local judge's prompts fit in its cache.


def judge(
    evaluations: Sequence[Evaluation],
    judges: Sequence[JudgeConfig] = (JudgeConfig(),),
    progress: ProgressCallback = lambda done, total: None,
    pool: ModelPool | None = None,
    hardware: Hardware = Hardware(),
) -> list[str]:
    """Requests the missing ratings. Returns, for each judge in turn, its key in each evaluation.

    Functions run first, then all endpoints concurrently, then each local model.
    Without `pool`, only one local model is loaded at a time.
    """
    # Every rubric, model name and API key is validated before any judge is stored.
    task_factories = [_resolve_judge(config, evaluations) for config in judges]
    tasks_by_judge = [list(map(create_task, evaluations)) for create_task in task_factories]
    distinct_judges = list({tuple(task.key for task in tasks): tasks for tasks in tasks_by_judge}.values())
    with contextlib.ExitStack() as open_logs:
        all_tasks = list(itertools.chain(*distinct_judges))
        for task in all_tasks:
            task.open_log(open_logs)
        total_count = sum(len(task.pending_cases) for task in all_tasks)
        finished_counts = itertools.count()

        def report_progress() -> None:
            progress(next(finished_counts), total_count)

        report_progress()
        for task in all_tasks:
            if isinstance(task, FunctionTask):
                for case in task.pending_cases:
                    task.rate_case(case)
                    report_progress()
        model_judges = [[task for task in tasks if isinstance(task, ModelTask)] for tasks in distinct_judges]
        for group in _group_concurrent_judges(model_judges):
            _run_judges(group, pool or ModelPool(hardware), report_progress)
    return [task.key for task in itertools.chain(*tasks_by_judge)]


def _resolve_judge(config: JudgeConfig, evaluations: Sequence[Evaluation]) -> Callable[[Evaluation], JudgeTask]:
    rubric = None if config.rubric is None else load_rubric(config.rubric)
    if callable(rubric):
        function_judge = FunctionJudge(rubric, _find_first_dialogue(evaluations))
        return lambda evaluation: FunctionTask(evaluation, function_judge)
    spec = find_model(config.model) if config.model else _find_default_judge(evaluations)
    if isinstance(spec, Endpoint):
        require_api_key(spec)
        return lambda evaluation: EndpointTask(evaluation, rubric or evaluation.benchmark.rubric, config, spec)
    return lambda evaluation: LocalTask(evaluation, rubric or evaluation.benchmark.rubric, config, spec)


def _find_first_dialogue(evaluations: Sequence[Evaluation]) -> Dialogue | None:
    for evaluation in evaluations:
        if dialogues := evaluation.read_dialogues():
            return evaluation.restore_dialogue(dialogues[min(dialogues)])
    return None


def get_default_judge_name(evaluations: Sequence[Evaluation]) -> str:
    """Applies `select_default_judge` to the teacher of the first evaluation that has one."""
    teachers = (evaluation.manifest["teacher"] for evaluation in evaluations)
    return select_default_judge(next(filter(None, teachers), None))


def _find_default_judge(evaluations: Sequence[Evaluation]) -> ModelSpec:
    """Raises UserError if the default judge is a local teacher whose files have changed."""
    name = get_default_judge_name(evaluations)
    spec = find_model(name)
    manifests = (evaluation.manifest for evaluation in evaluations)
    revision = next((manifest.get("teacher_revision") for manifest in manifests if manifest["teacher"] == name), None)
    if revision and isinstance(spec, AgentCheckpoint) and not spec.base.checkpoint.has_revision(revision):
        raise UserError(
            f"The default judge is the run's teacher, but {name} has changed since training. "
            "Restore it, or name a judge with --judge."
        )
    return spec


def _group_concurrent_judges(tasks_by_judge: list[list[ModelTask]]) -> list[list[list[ModelTask]]]:
    """Of the judges with pending cases, returns all endpoints as one group, and each local model as its own."""
    pending = [tasks for tasks in tasks_by_judge if any(task.pending_cases for task in tasks)]
    remote_group = [tasks for tasks in pending if isinstance(tasks[0].spec, Endpoint)]
    local_groups = [[tasks] for tasks in pending if not isinstance(tasks[0].spec, Endpoint)]
    return [remote_group, *local_groups] if remote_group else local_groups


def _run_judges(tasks_by_judge: list[list[ModelTask]], pool: ModelPool, on_case_finished: Callable[[], None]) -> None:
    def start_judge(tasks: list[ModelTask], executor: RequestExecutor) -> Awaitable[list[None]]:
        spec = tasks[0].spec
        model = pool.acquire_model(spec, executor)

        async def rate_case(index: int, task: ModelTask, case: str) -> None:
            if not executor.is_stopped:
                await task.rate_case(model, case, RequestOrigin("judge", index))
                on_case_finished()

        cases = ((task, case) for task in tasks for case in task.pending_cases)
        concurrency = spec.concurrency if isinstance(spec, Endpoint) else pool.get_max_concurrency(_TYPICAL_TURN_COUNT)
        coroutines = (rate_case(index, task, case) for index, (task, case) in enumerate(cases))
        return event_loop.gather(coroutines, concurrency)

    with RequestExecutor() as executor:
        judge_coroutines = [start_judge(tasks, executor) for tasks in tasks_by_judge]
        event_loop.run(event_loop.gather(judge_coroutines), pool.get_backends(executor))
        pool.release_all()
