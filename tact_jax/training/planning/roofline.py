"""A roofline bound on a batch's time: each step takes the longer of its arithmetic and its memory traffic."""

import dataclasses
import math

import jax

from tact_jax.engine.cache_arrays import CacheSize
from tact_jax.engine.settings import INITIAL_PROMPT_TOKENS
from tact_jax.model.config import FULL_ATTENTION
from tact_jax.model.layout import BLOCK_SIZE
from tact_jax.model.sharding import DATA, TENSOR
from tact_jax.model.weights import Model
from tact_jax.training.config import TrainConfig
from tact_jax.training.planning.plan import Plan

# Typical values of the paper's run.
_TURN_COUNT = 14
_ADMITTED_FRACTION = 0.44
_ACTION_TOKENS = 40
_SUFFIX_TOKENS = 250  # SOTOPIA's instructions after the history.
_GOAL_TOKENS = 60


@dataclasses.dataclass(frozen=True)
class Cost:
    """The work of one data replica, over all its chips."""

    flops: float
    bytes_moved: float

    def estimate_seconds(self, plan: Plan) -> float:
        """Requires a plan for one of MACHINES, whose peak rates are known."""
        machine = plan.machine
        assert machine.flops
        assert machine.bandwidth
        return max(self.flops / machine.flops, self.bytes_moved / machine.bandwidth) / int(plan.mesh.shape[TENSOR])


def estimate_step_cost(
    model: Model, *, token_count: float, logit_count: float, sequence_count: float, context_length: float
) -> Cost:
    """One forward pass, which reads the weights once, and each sequence's keys, values and recurrent state."""
    config = model.config
    lm_head = model.weights.lm_head
    matrices = [array for array in jax.tree.leaves(model.weights.layer_groups) if array.ndim == 2]
    flops_per_key = 4 * config.layer_types.count(FULL_ATTENTION) * config.num_attention_heads * config.head_dim
    flops = token_count * (2 * sum(array.size for array in matrices) + flops_per_key * context_length)
    flops += 2 * logit_count * lm_head.size
    read_arrays = [*matrices, lm_head] if logit_count else matrices
    weight_bytes = sum(array.size * array.dtype.itemsize for array in read_arrays)
    block_bytes = CacheSize(num_blocks=1, num_state_slots=0).count_bytes(model)
    state_bytes = CacheSize(num_blocks=0, num_state_slots=1).count_bytes(model)
    cache_bytes = sequence_count * (context_length / BLOCK_SIZE * block_bytes + 2 * state_bytes)
    return Cost(flops, weight_bytes + cache_bytes)


def estimate_batch_seconds(config: TrainConfig, plan: Plan) -> dict[str, float]:
    """Returns the seconds of each stage. Communication, the host's time and remote models are not counted."""
    method = config.method
    dialogue_count = math.ceil(config.dialogues_per_batch / plan.mesh.shape[DATA])
    wave_count = math.ceil(config.dialogues_per_batch / plan.dialogues_in_flight)
    turn_count = min(config.rules.max_turns, _TURN_COUNT)
    node_count = dialogue_count * math.ceil(turn_count / 2)
    proposal_count = len(config.specialists)
    branch_count = (proposal_count + 1) * method.replies if proposal_count else 0
    admitted_count = node_count * _ADMITTED_FRACTION if proposal_count else node_count
    context_length = INITIAL_PROMPT_TOKENS + turn_count * _ACTION_TOKENS

    def estimate_step(model: Model, token_count: float, logit_count: float, sequence_count: float) -> float:
        counts = {"token_count": token_count, "logit_count": logit_count, "sequence_count": sequence_count}
        return estimate_step_cost(model, **counts, context_length=context_length).estimate_seconds(plan)

    def estimate_scoring(model: Model, call_count: float, target_tokens: int) -> float:
        prompt_tokens = dialogue_count * context_length + call_count * _SUFFIX_TOKENS
        return estimate_step(model, prompt_tokens + call_count * target_tokens, call_count * target_tokens, call_count)

    def estimate_sampling(model: Model, call_count: float, *, history_count: int, round_count: int) -> float:
        """Each dialogue prefills `history_count` histories. Its calls depend on each other in `round_count` rounds."""
        prompt_tokens = history_count * dialogue_count * context_length + call_count * _SUFFIX_TOKENS
        seconds = estimate_step(model, prompt_tokens, call_count, call_count)
        if call_count:
            batch_count = max(wave_count * round_count, call_count / (config.engine.max_rows or 128))
            row_count = call_count / batch_count
            seconds += _ACTION_TOKENS * batch_count * estimate_step(model, row_count, row_count, row_count)
        return seconds

    student, teacher = plan.student, plan.teacher
    partner = student if config.partner is None else plan.partner
    pass_count = config.update.epochs * (2 if plan.max_saved_matmul_tokens else 3)
    update_seconds = pass_count * estimate_scoring(student, admitted_count, _ACTION_TOKENS)
    if not config.data_source.generates_rollouts:
        return {"update": update_seconds}
    reply_turns = 2 * method.exchanges - 1
    reply_count = node_count * branch_count * reply_turns
    stages = dict.fromkeys(("act", "propose", "reply", "goal", "teacher"), 0.0)
    if config.partner is None:
        stages["act"] = estimate_sampling(student, dialogue_count * turn_count, history_count=2, round_count=turn_count)
    else:
        for model in filter(None, (student, partner)):
            stages["act"] += estimate_sampling(
                model, node_count, history_count=1, round_count=math.ceil(turn_count / 2)
            )
    if partner:
        stages["reply"] = estimate_sampling(partner, reply_count, history_count=0, round_count=reply_turns)
    if proposal_count:
        stages["goal"] = estimate_scoring(student, node_count * (branch_count + 1), _GOAL_TOKENS)
    if teacher:
        call_count = node_count * proposal_count
        stages["propose"] = estimate_sampling(teacher, call_count, history_count=proposal_count, round_count=1)
        stages["teacher"] = estimate_scoring(teacher, admitted_count, _ACTION_TOKENS)
    return stages | {"update": update_seconds}
