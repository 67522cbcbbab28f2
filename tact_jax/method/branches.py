"""Plays actions in copies of a dialogue, and measures goal support before and after each (Eq. 2 and 3)."""

import dataclasses
import statistics
from collections.abc import Mapping

from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.context import ActionSample, RolloutContext
from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.records import BranchStatus, Purpose
from tact_jax.dialogue.scenario import A
from tact_jax.method.settings import Method
from tact_jax.utils.event_loop import gather


@dataclasses.dataclass(frozen=True)
class Rollout:
    """The turns that followed an action, and the goal support after them. A `failure` leaves `support` None."""

    samples: list[ActionSample]
    support: float | None = None
    failure: BranchStatus | None = None


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The rollouts of one action. `failure` is set if there is none, or if all of them failed."""

    failure: BranchStatus | None = None
    rollouts: list[Rollout] = dataclasses.field(default_factory=list)

    @property
    def support(self) -> float | None:
        """The mean over the scored rollouts. Failed rollouts are excluded, not imputed."""
        supports = [rollout.support for rollout in self.rollouts if rollout.support is not None]
        return statistics.fmean(supports) if supports else None


async def evaluate_branches(
    context: RolloutContext, method: Method, dialogue: Dialogue, branch_names: Mapping[Action, str]
) -> tuple[float | None, dict[Action, Outcome]]:
    """Returns the goal support of `dialogue`, and the outcome of playing each action in `branch_names`."""
    turn = dialogue.turn
    scorer = context.seats[A]
    goal_ids = scorer.model.encode(method.get_scored_goal(dialogue.scenario))

    async def score_goal(state: Dialogue, branch: str) -> float | None:
        origin = context.make_origin(Purpose.GOAL, turn, branch)
        prompt = context.prompts.build_goal_prompt(state)
        scores = await context.score_tokens(scorer, origin, prompt, goal_ids, is_action=False)
        return statistics.fmean(scores.logprobs) if scores else None

    async def run_rollout(state: Dialogue, name: str, rollout_index: int) -> Rollout:
        # A call's branch is NAME[.ROLLOUT_INDEX][+TURN_OFFSET]; zeros are omitted.
        rollout_suffix = f".{rollout_index}" if rollout_index else ""
        samples: list[ActionSample] = []
        while len(samples) < 2 * method.exchanges - 1 and not state.end_reasons:
            suffix = rollout_suffix + (f"+{len(samples)}" if samples else "")
            seed = context.get_seed(turn, f"reply{suffix}")  # Common random numbers: the seed omits the branch name.
            sample = await context.sample_turn(state, context.make_origin(Purpose.REPLY, turn, name + suffix), seed)
            samples.append(sample)
            if sample.action is None:
                return Rollout(samples, failure=BranchStatus(f"reply_{sample.failure}"))
            state = state.with_action(sample.action)
        return Rollout(samples, await score_goal(state, name + rollout_suffix))

    async def evaluate_action(action: Action, name: str) -> Outcome:
        state = dialogue.with_action(action)
        if state.end_reasons and not method.score_endings:
            return Outcome(BranchStatus.ENDS_DIALOGUE)
        rollout_count = 1 if state.end_reasons else method.replies
        rollouts = await gather(run_rollout(state, name, index) for index in range(rollout_count))
        all_failed = all(rollout.failure for rollout in rollouts)
        return Outcome(rollouts[0].failure if all_failed else None, rollouts)

    async def score_before() -> Outcome:
        return Outcome(rollouts=[Rollout([], await score_goal(dialogue, "before"))])

    evaluations = [evaluate_action(action, name) for action, name in branch_names.items()]
    before, *outcomes = await gather([score_before(), *evaluations])
    return before.support, dict(zip(branch_names, outcomes, strict=True))
