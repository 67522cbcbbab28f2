"""One batch (Algorithm 1): collect nodes, update the adapter, and build the batch's records."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax

from tact_jax.dialogue.context import ModelCall
from tact_jax.dialogue.prompts import Prompts
from tact_jax.dialogue.records import NodeRecord, Purpose
from tact_jax.engine.engine import Engine, Usage
from tact_jax.engine.model_runner import compile_in_parallel
from tact_jax.engine.pretrained import PretrainedModel
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.errors import RetryableError, UserError
from tact_jax.inference.endpoint import Endpoint
from tact_jax.inference.endpoint_client import RequestError
from tact_jax.inference.local_model import LocalModel
from tact_jax.inference.model_pool import ModelPool
from tact_jax.inference.model_spec import ModelSpec
from tact_jax.inference.remote_model import RemoteModel
from tact_jax.inference.remote_teacher import RemoteTeacher
from tact_jax.inference.request_executor import RequestExecutor
from tact_jax.language_model import RequestOrigin
from tact_jax.method.collect import Node, truncate_to_target
from tact_jax.model import lora
from tact_jax.model.fused_attention import FusedAttention
from tact_jax.model.kernels.check import check_fused_attention
from tact_jax.model.sharding import is_cpu_mesh
from tact_jax.model.weights import Model
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.schema import BatchRecords, JsonObject
from tact_jax.training.config import TrainConfig
from tact_jax.training.example_builder import ExampleBuilder
from tact_jax.training.examples import Example, Scores
from tact_jax.training.gradient import LossAndGradient
from tact_jax.training.inputs import Inputs
from tact_jax.training.metrics import CollectedBatch, compute_batch_metrics
from tact_jax.training.planning.plan import Plan
from tact_jax.training.sources import PARTNER, STUDENT, TEACHER, Collector
from tact_jax.training.update import TrainState, UpdateReport, update_adapter
from tact_jax.utils import event_loop
from tact_jax.utils.compilation import get_compile_timer
from tact_jax.utils.memory import get_peak_memory_bytes
from tact_jax.utils.seeds import derive_seed


class Trainer:
    """Runs batches on loaded weights. It holds no training state and writes no file.

    The attributes `student` and `teacher` exist only if the data source generates rollouts. `pool` builds their
    engines, and may use them for other requests between batches.
    """

    def __init__(
        self,
        config: TrainConfig,
        plan: Plan,
        pool: ModelPool,
        student: Model,
        teacher: Model | RemoteTeacher | None,
        tokenizer: ChatTokenizer,
        start_adapter: lora.Adapter | None = None,
        prompts: Prompts | None = None,
        partner: ModelSpec | None = None,
    ) -> None:
        self.config = config
        self.plan = plan
        self.base = student
        self.prompts = prompts or config.build_prompts()
        self.engines: dict[str, Engine] = {}  # By role.
        self._tokenizer = tokenizer
        self._remote_teacher = teacher if isinstance(teacher, RemoteTeacher) else None
        self._start_adapter = start_adapter
        # Sampler, teacher and loss share one grammar, so that they renormalize over the same tokens.
        self._grammar = pool.get_grammar(tokenizer)
        self._needs_compilation = not is_cpu_mesh(student.mesh)  # A CPU has no spare cores to compile ahead on.
        self._partner: LocalModel | Endpoint | None = None
        if config.data_source.generates_rollouts:
            assert teacher is not None
            self.teacher = self._create_teacher(pool, teacher)
            self.student = pool.create_local_model(student, tokenizer, engine_config=plan.engines[STUDENT])
            self._partner = self._load_partner(pool, partner) if isinstance(partner, AgentCheckpoint) else partner
            models = {STUDENT: self.student, TEACHER: self.teacher, PARTNER: self._partner}
            self.engines = {role: model.engine for role, model in models.items() if isinstance(model, LocalModel)}
        fused, self._update_kernels = _select_update_attention(student, config.fused_attention)
        self.loss_and_gradient = LossAndGradient(
            student,
            config.lora.scale,
            self._grammar,
            loss=config.loss,
            temperature=config.get_loss_temperature(),
            teacher=teacher if isinstance(teacher, Model) else None,
            pack_tokens=plan.pack_tokens,
            max_pack_tokens=plan.max_pack_tokens,
            max_saved_matmul_tokens=plan.max_saved_matmul_tokens,
            fused=fused,
        )

    @classmethod
    def from_inputs(
        cls,
        inputs: Inputs,
        pool: ModelPool | None = None,
        plan: Plan | None = None,
        remote_teacher: RemoteTeacher | None = None,
    ) -> Self:
        """Loads the weights into `pool`. By default it makes a new pool, and the plan for this machine.

        `remote_teacher` is the result of `inputs.connect_teacher`.
        """
        config = inputs.config
        pool = pool or ModelPool(config.hardware)
        student = pool.load_weights(inputs.student)
        teacher: Model | RemoteTeacher | None = remote_teacher
        if config.data_source.generates_rollouts and isinstance(inputs.teacher, PretrainedModel):
            teacher = pool.load_weights(inputs.teacher, int8=config.teacher_int8)
        start_adapter = inputs.start.put_adapter_on_devices(inputs.mesh) if inputs.start else None
        plan = plan or inputs.make_plan()
        return cls(
            config,
            plan,
            pool,
            student,
            teacher,
            inputs.student.tokenizer,
            start_adapter,
            inputs.prompts,
            inputs.partner,
        )

    def make_initial_state(self) -> TrainState:
        """Returns the state before the first update."""
        return TrainState.from_adapter(self.config.update, self.base.mesh, self._make_initial_adapter())

    def sync_rollout_weights(self, state: TrainState) -> None:
        """Empties the caches, and gives the student's engine this snapshot if the data source is on-policy."""
        self.student.update_weights(self.base, 0)  # Frees the previous snapshot before the next is allocated.
        if self.config.data_source.is_on_policy:
            self.student.update_weights(lora.apply_adapter(self.base, self.config.lora, state.adapter), state.updates)
        if isinstance(self.teacher, RemoteTeacher):
            self.teacher.reset()
        else:
            self.teacher.engine.reset()
        if isinstance(self._partner, LocalModel):  # Validation may have given its engine other weights.
            self._partner.update_weights(self._partner_weights, 0)

    def compile_programs(self, state: TrainState) -> None:
        """Compiles every bucket in parallel. Call `sync_rollout_weights` first: the adapter is part of the programs."""
        programs = (program for engine in self.engines.values() for program in engine.runner.lower_programs())
        compile_in_parallel(programs, meanwhile=lambda: self.loss_and_gradient.warm_up(state.adapter))
        self._needs_compilation = False

    def describe_kernels(self) -> JsonObject:
        """Returns the kernels in use, and those that failed their check, for each engine and for the update."""
        kernels = {role: engine.model.profile.describe_kernels() for role, engine in self.engines.items()}
        return kernels | {"update": self._update_kernels}

    def run_batch(
        self,
        state: TrainState,
        batch_index: int,
        items: Sequence[tuple[int, Any]],
        *,
        max_nodes: int | None = None,
        learning_rate_scale: float = 1.0,
        on_call: Callable[[], None] = lambda: None,
    ) -> tuple[TrainState, BatchRecords]:
        """Trains on `items`, from `BatchSampler.get_batch`, and returns the new state and the records to commit.

        At most `max_nodes` nodes are admitted. `on_call` is called after each model call.
        """
        start_time = time.perf_counter()
        initial_compile_seconds = get_compile_timer().seconds
        batch = self._collect_batch(state, items, max_nodes, on_call)
        state, report, update_usage = self._update_state(state, batch.admitted_nodes, learning_rate_scale)
        node_records = _build_node_records(batch, report)
        metrics = compute_batch_metrics(
            batch,
            report,
            batch_index=batch_index,
            update_count=state.updates,
            node_records=node_records,
            update_usage=update_usage,
            is_on_policy=self.config.data_source.is_on_policy,
            learning_rate=self.config.update.learning_rate * learning_rate_scale,
            kernels=self.describe_kernels(),
            peak_memory_bytes=get_peak_memory_bytes(),
            seconds=time.perf_counter() - start_time,
            compile_seconds=get_compile_timer().seconds - initial_compile_seconds,
        )
        calls = sorted([*batch.calls, *_build_update_calls(batch, report)], key=lambda call: call.sort_key)
        return state, BatchRecords(
            metrics=metrics,
            calls=[call.to_record() for call in calls],
            dialogues=[trajectory.to_record() for trajectory in batch.trajectories],
            nodes=node_records,
        )

    def _create_teacher(self, pool: ModelPool, teacher: Model | RemoteTeacher) -> LocalModel | RemoteTeacher:
        if isinstance(teacher, RemoteTeacher):
            return teacher
        return pool.create_local_model(
            teacher,
            self._tokenizer,
            engine_config=self.plan.engines[TEACHER],
            keep_hidden=(Purpose.TEACHER,) if self.config.loss.needs_teacher_distribution else (),
            score_temperatures={Purpose.TEACHER: self.config.get_loss_temperature()},
        )

    def _load_partner(self, pool: ModelPool, partner: AgentCheckpoint) -> LocalModel:
        weights = pool.load_weights(partner.base)
        model = pool.create_local_model(weights, partner.base.tokenizer, engine_config=self.plan.engines[PARTNER])
        if partner.settings:
            weights = lora.apply_adapter(weights, partner.settings, partner.put_adapter_on_devices(weights.mesh))
        self._partner_weights = weights
        return model

    def _collect_batch(
        self, state: TrainState, items: Sequence[tuple[int, Any]], max_nodes: int | None, on_call: Callable[[], None]
    ) -> CollectedBatch:
        source = self.config.data_source
        calls = []

        def record_call(call: ModelCall) -> None:
            calls.append(call)
            on_call()

        collector = Collector(config=self.config, prompts=self.prompts, tokenizer=self._tokenizer, record=record_call)
        if source.generates_rollouts:
            self.sync_rollout_weights(state)
            if self._needs_compilation:
                self.compile_programs(state)
            collector = dataclasses.replace(collector, student=self.student, teacher=self.teacher)
        backends: list[event_loop.Backend | event_loop.PipelinedBackend] = [*self.engines.values()]
        if self._remote_teacher:
            backends.append(self._remote_teacher)
        with contextlib.ExitStack() as resources:
            if isinstance(self._partner, Endpoint):
                executor = resources.enter_context(_open_partner_executor(self._partner))
                backends.append(executor)
                collector = dataclasses.replace(collector, partner=RemoteModel(self._partner, executor, fail_fast=True))
            else:
                collector = dataclasses.replace(collector, partner=self._partner)
            tasks = (source.collect_nodes(collector, dialogue_index, item) for dialogue_index, item in items)
            results = event_loop.run(event_loop.gather(tasks, self.plan.dialogues_in_flight), backends)
        return CollectedBatch(
            dialogue_count=len(items),
            trajectories=[trajectory for trajectory, _ in results if trajectory is not None],
            nodes=truncate_to_target([node for _, nodes in results for node in nodes], max_nodes),
            calls=calls,
            usage=self._sum_usage(),
        )

    def _sum_usage(self) -> dict[str, Usage]:
        totals: dict[str, Usage] = collections.defaultdict(Usage)
        for backend in filter(None, (*self.engines.values(), self._remote_teacher)):
            for purpose, usage in backend.usage.items():
                totals[purpose] += usage
        return dict(totals)

    def _update_state(
        self, state: TrainState, nodes: list[Node], learning_rate_scale: float
    ) -> tuple[TrainState, UpdateReport, Usage]:
        if not nodes:
            return state, UpdateReport(), Usage()
        start_time = time.perf_counter()
        config = self.config.update
        usage = Usage()

        def score_with_initial_student(examples: Sequence[Example]) -> list[Scores]:
            result = self.loss_and_gradient(self._make_initial_adapter(), examples, backward=False)
            usage.tokens_computed += result.tokens_computed
            return result.scores

        builder = ExampleBuilder(self.config, self._grammar, self._tokenizer, score_with_initial_student)
        examples = builder.build_examples(nodes)
        state, report = update_adapter(
            config, self.loss_and_gradient, state, examples, learning_rate_scale, self.config.method.imitation_weight
        )
        unpacked_tokens = sum(len(example.prompt_ids) + len(example.token_ids) - 1 for example in examples)
        usage += Usage(
            seconds=time.perf_counter() - start_time,
            tokens_computed=report.tokens_computed,
            tokens_reused=max(unpacked_tokens * config.epochs - report.tokens_computed, 0),
        )
        return state, report, usage

    def _make_initial_adapter(self) -> lora.Adapter:
        if self._start_adapter is not None:
            return self._start_adapter
        seed = derive_seed(self.config.seed, "adapter")
        return lora.init_adapter(self.base.config, self.config.lora, self.base.mesh, seed)


@contextlib.contextmanager
def _open_partner_executor(endpoint: Endpoint) -> Iterator[RequestExecutor]:
    """A failed request ends the batch, before anything is stored. An outage raises RetryableError."""
    # In order, so that network timing cannot change how the student's requests are batched.
    with RequestExecutor(ordered=True) as executor:
        try:
            yield executor
        except RequestError as error:
            # On exit the executor raises its first cause, which may be an earlier failure or a signal.
            error_type = RetryableError if error.is_transient else UserError
            executor.stop(error_type(f"The partner {endpoint.model} at {endpoint.host} failed with {error}."))


def _select_update_attention(model: Model, allow_fused: bool) -> tuple[FusedAttention | None, JsonObject]:
    """Returns the fused kernel if the device has one that passes its check, and the entry for the metrics."""
    device = jax.local_devices()[0]
    fused = FusedAttention.for_device(model.config, model.mesh, model.dtype, device) if allow_fused else None
    if fused is None:
        return None, {"attention": "portable", "failures": []}
    if failure := check_fused_attention(model.config, fused, model.dtype):
        return None, {"attention": "portable", "failures": [failure]}
    return fused, {"attention": fused.name, "failures": []}


def _build_node_records(batch: CollectedBatch, report: UpdateReport) -> list[NodeRecord]:
    groups = iter(report.groups)
    nodes = (dataclasses.replace(node, loss_group=next(groups)) if node.admitted else node for node in batch.nodes)
    return [node.to_record() for node in nodes]


def _build_update_calls(batch: CollectedBatch, report: UpdateReport) -> list[ModelCall]:
    """Returns the update's scores of each admitted action (log p_b of Eq. 6), as calls of the student."""
    calls = []
    for node, scores in zip(batch.admitted_nodes, report.old_scores, strict=True):
        completion = dataclasses.replace(
            node.completion, logprobs=scores.logprobs, policy_logprobs=scores.policy_logprobs, snapshot=report.snapshot
        )
        origin = RequestOrigin(Purpose.STUDENT, node.dialogue, node.turn, node.side)
        calls.append(ModelCall(origin, STUDENT, None, completion))
    return calls
