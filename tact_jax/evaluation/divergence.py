"""The reverse KL from an agent to a teacher: exact over the vocabulary, at each token of the agent's actions."""

import functools
from typing import cast

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from tact_jax.dialogue.context import Policy, RolloutContext
from tact_jax.dialogue.rollout import Trajectory
from tact_jax.dialogue.scenario import A
from tact_jax.engine.grammar import FORBIDDEN
from tact_jax.evaluation.records import Divergence
from tact_jax.inference.local_model import LocalModel
from tact_jax.inference.model_pool import DIVERGENCE_PURPOSE
from tact_jax.language_model import Completion
from tact_jax.model import decoder
from tact_jax.model.config import ModelConfig
from tact_jax.model.sharding import gather_to_host, get_replicated_sharding, put_on_devices
from tact_jax.model.weights import LMHeadParams
from tact_jax.utils import event_loop

_CHUNK_SIZE = 64  # Tokens whose logits are computed at once.


async def compute_divergences(
    context: RolloutContext, teacher: Policy, trajectory: Trajectory
) -> dict[int, Divergence | None]:
    """Returns the divergence of each action of A, by turn, or None where the turn exceeds a model's context.

    Both models must be local. The teacher reads A's prompt with no instruction and no reference.
    """
    policies = (context.seats[A], teacher)
    actions = {
        turn: sample.call.completion
        for turn, sample in enumerate(trajectory.samples)
        if sample.call and trajectory.dialogue.get_seat(turn) == A
    }

    async def score_turn(turn: int) -> Divergence | None:
        dialogue = trajectory.dialogue.truncate_to(turn)
        origin = context.make_origin(DIVERGENCE_PURPOSE, turn)
        prompts = [context.prompts.build_action_prompt(dialogue, policy.instruction) for policy in policies]
        agent_scores, teacher_scores = await event_loop.gather(
            context.score_tokens(policy, origin, prompt, actions[turn].token_ids, is_action=True)
            for policy, prompt in zip(policies, prompts, strict=True)
        )
        if agent_scores is None or teacher_scores is None:
            return None
        return _sum_divergence(context, policies, agent_scores, teacher_scores)

    divergences = await event_loop.gather(map(score_turn, actions))
    return dict(zip(actions, divergences, strict=True))


def _sum_divergence(
    context: RolloutContext, policies: tuple[Policy, Policy], agent_scores: Completion, teacher_scores: Completion
) -> Divergence:
    engines = [cast(LocalModel, policy.model).engine for policy in policies]
    grammar = engines[0].grammar
    mesh = engines[0].model.mesh
    output_format = context.rules.output_format() if policies[0].constrain_json else None
    states = np.array(grammar.list_states(grammar.get_initial_state(output_format), agent_scores.token_ids), np.int32)
    configs = tuple(engine.model.config for engine in engines)
    lm_heads = tuple(engine.model.weights.lm_head_params for engine in engines)
    chunks = []
    for start in range(0, len(states), _CHUNK_SIZE):
        indices = np.arange(start, start + _CHUNK_SIZE) % len(states)  # The last chunk wraps around, to keep one shape.
        hidden_states = (agent_scores.hidden[indices], teacher_scores.hidden[indices])
        inputs = put_on_devices((hidden_states, states[indices]), get_replicated_sharding(mesh))
        chunks.append(gather_to_host(_compute_reverse_kl(configs, lm_heads, grammar.get_device_table(mesh), *inputs)))
    # A forced token has zero KL. Counting it would lower the mean of an agent whose actions are merely shorter.
    sampled_count = sum(grammar.get_forced_token(state) is None for state in states.tolist())
    return {"sum": float(np.concatenate(chunks)[: len(states)].sum()), "tokens": sampled_count}


@functools.partial(jax.jit, static_argnums=0)
def _compute_reverse_kl(
    configs: tuple[ModelConfig, ...],
    lm_heads: tuple[LMHeadParams, ...],
    grammar_table: Int[Array, "states width"],
    hidden_states: tuple[decoder.Hidden, ...],
    states: Int[Array, " tokens"],
) -> Float[Array, " tokens"]:
    is_allowed = grammar_table[states] != FORBIDDEN
    agent_logprobs, teacher_logprobs = (
        decoder.compute_masked_logprobs(decoder.compute_logits(config, lm_head, hidden), is_allowed)
        for config, lm_head, hidden in zip(configs, lm_heads, hidden_states, strict=True)
    )
    return decoder.compute_kl(agent_logprobs, teacher_logprobs)
