"""A run's memory budget, from the configs alone. It sets the sizes of the caches and of the update's packs."""

import dataclasses
import math

import jax.numpy as jnp
from jax.sharding import Mesh

from tact_jax.engine.cache_arrays import CacheSize
from tact_jax.engine.settings import GIB, Buckets, EngineConfig, estimate_prompt_tokens, get_dialogues_in_flight
from tact_jax.errors import UserError
from tact_jax.model import lora
from tact_jax.model.config import ModelConfig
from tact_jax.model.sharding import DATA, TENSOR, count_bytes_per_device
from tact_jax.model.weights import Model, build_abstract_model
from tact_jax.training.config import TrainConfig
from tact_jax.training.packing import round_up_to_bucket
from tact_jax.training.planning.activations import FLOAT32_BYTES, estimate_engine_step_bytes, estimate_update_bytes
from tact_jax.training.planning.machines import Machine
from tact_jax.training.sources import PARTNER, STUDENT, TEACHER

VALIDATION_PARTNER = "development partner"
_RESERVE_FRACTION = 0.06  # For compiled programs, fragmentation and the error of these estimates.
_PACK_SIZES = (4096, 2048, 1024)
# In each cache. In training, half of them are histories, and half are for the branches.
_PROMPTS_PER_DIALOGUE = {STUDENT: 6, TEACHER: 6, PARTNER: 2, VALIDATION_PARTNER: 1}
_GRAMMAR_STATES = 128
_MIN_PLANNED_TOKENS = 8192  # SOTOPIA's prompts grow from about 670 tokens to 1,500.


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalPartner:
    """A frozen partner that runs on the planned machine."""

    config: ModelConfig
    shares_weights: bool  # With the student or the teacher.
    lora_config: lora.LoraConfig | None = None  # Of its adapter, if it has one.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The sizes that a run uses on `machine`. Its models are abstract: they hold shapes, not arrays."""

    machine: Machine
    mesh: Mesh
    student: Model
    teacher: Model | None  # None if it is remote.
    partner: Model | None  # None unless there is a local frozen partner.
    allocations: dict[str, int]  # Bytes on each chip, by description.
    engines: dict[str, EngineConfig]  # By role: STUDENT, TEACHER, PARTNER or VALIDATION_PARTNER.
    pack_tokens: int
    max_pack_tokens: int  # The largest pack that memory is planned for.
    max_saved_matmul_tokens: int  # In a larger pack, the backward pass recomputes the matmuls.
    dialogues_in_flight: int  # Over all data replicas.

    @property
    def total_bytes(self) -> int:
        return sum(self.allocations.values())

    @property
    def cache_bytes(self) -> int:
        return sum(size for name, size in self.allocations.items() if name.endswith("cache"))

    @property
    def fits(self) -> bool:
        return self.total_bytes <= self.machine.memory

    def require_fit(self, config: TrainConfig) -> None:
        """Raises UserError, with the settings that would save memory, if the plan exceeds the machine's."""
        if self.fits:
            return
        largest = sorted(self.allocations, key=self.allocations.__getitem__, reverse=True)[:3]
        has_fixed_caches = config.engine.cache_gib is not None or self.student.profile.uses_host_memory
        suggestions = {
            "TrainConfig.teacher_int8 = True": not config.teacher_int8 and TEACHER in self.engines,
            "TrainConfig.dtype = 'bfloat16'": self.student.dtype == jnp.float32,
            "a lower MeshConfig.data": self.mesh.shape[DATA] > 1,
            "a lower EngineConfig.cache_gib": has_fixed_caches,
            "a lower TrainConfig.pack_tokens": config.pack_tokens is not None,
            "a lower TrainConfig.max_context": config.max_context > 2048,
            "a remote teacher (--teacher=MODEL@URL)": TEACHER in self.engines,
            "smaller models": True,
        }
        raise UserError(
            f"The run needs {self.total_bytes / GIB:.1f} GiB on each chip, and {self.machine.name} has "
            f"{self.machine.memory / GIB:.1f}. The largest allocations are "
            f"{', '.join(f'{name} ({self.allocations[name] / GIB:.1f})' for name in largest)}. "
            f"Use a larger machine, or {', '.join(text for text, applies in suggestions.items() if applies)}."
        )


def make_plan(
    config: TrainConfig,
    student: ModelConfig,
    teacher: ModelConfig | None,
    machine: Machine,
    mesh: Mesh,
    partner: LocalPartner | None = None,
) -> Plan:
    """Returns the fastest plan that fits `machine`, or else the smallest one; see `Plan.require_fit`.

    `teacher` is None if it is remote. A remote model takes no memory.
    """
    planner = _Planner(config, student, teacher, partner, machine, mesh)
    profile = planner.student.profile
    if profile.uses_host_memory:
        pack_tokens = config.pack_tokens or profile.pack_tokens
        return planner.make_candidate(pack_tokens, max_saved_matmul_tokens=3 * pack_tokens)
    # Saved matmuls are fastest, then large packs. Both may take at most a quarter of the memory for caches.
    pack_sizes = (config.pack_tokens,) if config.pack_tokens else _PACK_SIZES
    plans = [planner.make_candidate(pack_sizes[0], max_saved_matmul_tokens=pack_sizes[0])]
    plans += [planner.make_candidate(size, max_saved_matmul_tokens=0) for size in pack_sizes]
    smallest_plan = plans[-1]
    cache_budget = machine.memory - smallest_plan.total_bytes + smallest_plan.cache_bytes
    activation_limit = smallest_plan.allocations["activations"] + cache_budget / 4
    acceptable = (plan for plan in plans if plan.fits and plan.allocations["activations"] <= activation_limit)
    return next(acceptable, smallest_plan)


def _count_applied_adapter_bytes(model: Model, settings: lora.LoraConfig) -> int:
    """An engine holds merged layers, or a bfloat16 copy of the adapter."""
    if lora.should_merge_adapter(model):
        return count_bytes_per_device(model.weights.layer_groups)
    return 2 * lora.count_adapter_parameters(model.config, settings)


class _Planner:
    def __init__(
        self,
        config: TrainConfig,
        student: ModelConfig,
        teacher: ModelConfig | None,
        partner: LocalPartner | None,
        machine: Machine,
        mesh: Mesh,
    ) -> None:
        dtype = config.get_dtype(mesh)
        self.student = build_abstract_model(student, mesh, dtype)
        self._teacher = build_abstract_model(teacher, mesh, dtype, config.teacher_int8) if teacher else None
        self._partner = partner
        self._config = config
        self._machine = machine
        self._mesh = mesh
        self._is_cpu = self.student.profile.uses_host_memory
        self._prompt_tokens = estimate_prompt_tokens(config.rules.max_turns)
        self._engine_models: dict[str, Model] = {}
        if config.data_source.generates_rollouts:
            if self._teacher:
                self._engine_models[TEACHER] = self._teacher
            self._engine_models[STUDENT] = self.student
        if partner:
            self._engine_models[PARTNER] = build_abstract_model(partner.config, mesh, dtype)
        if config.development.panel and config.partner is None:  # Otherwise validation uses the run's partner.
            self._engine_models[VALIDATION_PARTNER] = self.student

    def make_candidate(self, pack_tokens: int, max_saved_matmul_tokens: int) -> Plan:
        max_pack_tokens = max(pack_tokens, self._estimate_longest_sequence())
        # A CPU can swap, so its plan omits the rare dialogue that exceeds `pack_tokens`.
        bucket = pack_tokens if self._is_cpu else round_up_to_bucket(max_pack_tokens, self.student.profile.pack_step)
        allocations = self._count_fixed_allocations(bucket, max_saved_matmul_tokens)
        engines = self._split_cache_memory(max(self._machine.memory - sum(allocations.values()), 0))
        caches = {role: self._compute_cache_size(role, engine) for role, engine in engines.items()}
        for role, cache in caches.items():
            allocations[f"{role}'s cache"] = cache.count_bytes(self._engine_models[role]) // self._mesh.shape[TENSOR]
        device_count = len(self._mesh.local_devices) if self._is_cpu else 1  # CPU devices share one memory.
        return Plan(
            machine=self._machine,
            mesh=self._mesh,
            student=self.student,
            teacher=self._teacher,
            partner=self._engine_models.get(PARTNER),
            allocations={name: size * device_count for name, size in allocations.items() if size},
            engines=engines,
            pack_tokens=pack_tokens,
            max_pack_tokens=max_pack_tokens,
            max_saved_matmul_tokens=max_saved_matmul_tokens,
            dialogues_in_flight=self._count_dialogues_in_flight(caches.get(STUDENT)),
        )

    def _count_fixed_allocations(self, largest_bucket: int, max_saved_matmul_tokens: int) -> dict[str, int]:
        """Returns the bytes of everything but the caches."""
        config = self._config
        student = self.student
        parameter_count = lora.count_adapter_parameters(student.config, config.lora)
        sampling_bytes = _count_applied_adapter_bytes(student, config.lora) if STUDENT in self._engine_models else 0
        activation_bytes = max(
            estimate_update_bytes(student, config.loss, largest_bucket, save_matmuls=False),
            estimate_update_bytes(student, config.loss, max_saved_matmul_tokens, save_matmuls=True),
            *(estimate_engine_step_bytes(model, config.engine.max_rows) for model in self._engine_models.values()),
        )
        teacher = self._teacher if TEACHER in self._engine_models or config.development.panel else None
        return {
            "student weights": count_bytes_per_device(student.weights.arrays),
            "teacher weights": count_bytes_per_device(teacher.weights.arrays) if teacher else 0,
            "partner weights": self._count_partner_bytes(),
            "adapter and optimiser": 3 * FLOAT32_BYTES * parameter_count,
            # The previous state stays allocated until its checkpoint is written.
            "gradient and new state": 5 * FLOAT32_BYTES * parameter_count,
            "adapter for sampling": sampling_bytes,
            "grammar": 2 * _GRAMMAR_STATES * student.config.vocab_size // self._mesh.shape[TENSOR],
            "activations": activation_bytes,
            "reserve": 0 if self._is_cpu else int(_RESERVE_FRACTION * self._machine.memory),
        }

    def _count_partner_bytes(self) -> int:
        if self._partner is None:
            return 0
        model = self._engine_models[PARTNER]
        weight_bytes = 0 if self._partner.shares_weights else count_bytes_per_device(model.weights.arrays)
        return weight_bytes + (
            _count_applied_adapter_bytes(model, self._partner.lora_config) if self._partner.lora_config else 0
        )

    def _split_cache_memory(self, free_bytes_per_chip: int) -> dict[str, EngineConfig]:
        """Gives each engine a cache for the same number of dialogues, in multiples of 1/64 GiB."""
        engine = self._config.engine
        if self._is_cpu or engine.cache_gib is not None:
            return dict.fromkeys(self._engine_models, engine)
        dialogue_bytes = {}
        for role, model in self._engine_models.items():
            prompt_count = _PROMPTS_PER_DIALOGUE[role]
            dialogue_bytes[role] = CacheSize.from_token_count(self._prompt_tokens * prompt_count).count_bytes(model)
        free_bytes = free_bytes_per_chip * self._mesh.shape[TENSOR]
        total_bytes = sum(dialogue_bytes.values())
        return {
            role: dataclasses.replace(engine, cache_gib=math.floor(64 * free_bytes * size / total_bytes / GIB) / 64)
            for role, size in dialogue_bytes.items()
        }

    def _compute_cache_size(self, role: str, engine: EngineConfig) -> CacheSize:
        model = self._engine_models[role]
        row_count = Buckets(model.config, model.profile, engine.max_rows).row_counts[-1]
        budget = engine.get_cache_bytes(self._mesh)
        return CacheSize.from_memory_budget(model, budget, self._get_context_length(model), row_count)

    def _count_dialogues_in_flight(self, student_cache: CacheSize | None) -> int:
        per_replica = self._config.dialogues_in_flight
        if per_replica is None and not self._is_cpu:
            # Only the two seats' prompts must stay cached: a node's requests wait in the queue for free blocks.
            per_replica = max(student_cache.get_max_concurrency(2, self._prompt_tokens), 1) if student_cache else 1
        return min(get_dialogues_in_flight(self._mesh, per_replica), self._config.dialogues_per_batch)

    def _get_context_length(self, model: Model) -> int:
        return min(self._config.max_context, model.config.max_position_embeddings)

    def _estimate_longest_sequence(self) -> int:
        """Rollouts stay far below a long context, so they are planned at twice a typical prompt of the last turn."""
        context_length = self._get_context_length(self.student)
        if not self._config.data_source.generates_rollouts:
            return context_length
        return min(context_length, max(2 * self._prompt_tokens, _MIN_PLANNED_TOKENS))
