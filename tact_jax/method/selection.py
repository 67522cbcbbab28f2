"""Selects a reference for one action of A (Algorithm 2)."""

import dataclasses
import math
import random
from collections.abc import Sequence
from typing import Self

from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.context import ActionSample, Policy, RolloutContext
from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.records import ORIGINAL, BranchRecord, BranchStatus, Purpose, SelectionRecord
from tact_jax.errors import UserError
from tact_jax.method.branches import Outcome, evaluate_branches
from tact_jax.method.settings import Candidate, Method, Proposal, Specialist
from tact_jax.utils.event_loop import gather

_SKIPPED = Outcome(BranchStatus.SKIPPED)


@dataclasses.dataclass(frozen=True)
class Branch:
    """The original action or a proposal, with the result of playing it."""

    sample: ActionSample
    status: BranchStatus
    outcome: Outcome = Outcome()
    gain: float | None = None  # I_k (Eq. 3).

    def to_record(self, original_gain: float | None) -> BranchRecord:
        replies = [sample for rollout in self.outcome.rollouts for sample in rollout.samples]
        record: BranchRecord = {
            **self.sample.to_record(),
            "status": self.status,
            "skipped": self.outcome == _SKIPPED,
            "reply": replies[0].to_record() if replies else None,
            "support": self.outcome.support,
            "gain": self.gain,
            "gain_over_original": None if self.gain is None or original_gain is None else self.gain - original_gain,
        }
        if len(replies) > 1:
            record["rollouts"] = [
                {"turns": [sample.to_record() for sample in rollout.samples], "support": rollout.support}
                for rollout in self.outcome.rollouts
            ]
        return record


@dataclasses.dataclass(frozen=True)
class Selection:
    """The branches of a node, keyed by name. `selected` names the reference; `tie_seed` is set after a tie."""

    branches: dict[str, Branch]
    support_before: float | None = None
    selected: str | None = None
    tie_seed: int | None = None

    @classmethod
    def from_original(cls, original: ActionSample) -> Self:
        """Returns the selection of a method that makes no proposals."""
        return cls({ORIGINAL: Branch(original, BranchStatus.SKIPPED, _SKIPPED)})

    @property
    def reference(self) -> Action | None:
        return self.branches[self.selected].sample.action if self.selected else None

    @property
    def reference_ids(self) -> Sequence[int]:
        """The token ids that the teacher generated for the reference. Empty if there is none."""
        call = self.branches[self.selected].sample.call if self.selected else None
        return call.completion.token_ids if call else ()

    def to_record(self) -> SelectionRecord:
        return {
            "selected": self.selected,
            "support_before": self.support_before,
            "tie_seed": self.tie_seed,
            "branches": {
                name: branch.to_record(self.branches[ORIGINAL].gain) for name, branch in self.branches.items()
            },
        }


async def select_reference(
    context: RolloutContext,
    teacher: Policy,
    method: Method,
    dialogue: Dialogue,
    original: ActionSample,
    score_all_branches: bool,
) -> Selection:
    """Samples the proposals for `original`, A's valid action after `dialogue`, and selects at most one of them.

    Unless `score_all_branches` is set, model calls that cannot change the selection are skipped.
    """
    assert original.action is not None
    if not score_all_branches and not _is_scorable(method, dialogue, original.action):
        skipped_branch = Branch(ActionSample(None), BranchStatus.SKIPPED, _SKIPPED)
        skipped = {specialist.name: skipped_branch for specialist in method.proposers}
        return Selection({ORIGINAL: Branch(original, BranchStatus.ENDS_DIALOGUE), **skipped})

    proposals = await _sample_proposals(context, teacher, method, dialogue, original.action)
    branches: dict[str, Branch] = {}
    ineligible_reasons: dict[str, BranchStatus] = {}
    actions_to_play: dict[str, Action] = {}
    for specialist, proposal in proposals.items():
        if reason := _get_invalid_reason(specialist, proposal, original.action):
            branches[specialist.name] = Branch(proposal, reason)
            continue
        assert proposal.action is not None
        if reason := _get_ineligible_reason(specialist, proposal, original, method, dialogue):
            ineligible_reasons[specialist.name] = reason
        if score_all_branches or not reason:
            actions_to_play[specialist.name] = proposal.action
    if score_all_branches or actions_to_play:
        actions_to_play = {ORIGINAL: original.action} | actions_to_play
    support_before, outcomes = await _play_actions(context, method, dialogue, actions_to_play)

    original_branch = _make_branch(original, outcomes.get(ORIGINAL, _SKIPPED), support_before)
    accepts_any_gain = method.replace_repeats and dialogue.is_repeat(original.action)
    for specialist, proposal in proposals.items():
        if specialist.name in branches:
            continue
        branch = _make_branch(proposal, outcomes.get(specialist.name, _SKIPPED), support_before)
        status = ineligible_reasons.get(specialist.name) or _get_candidate_status(
            specialist, branch, original_branch, accepts_any_gain
        )
        branches[specialist.name] = dataclasses.replace(branch, status=status)
    branches = {ORIGINAL: original_branch} | {specialist.name: branches[specialist.name] for specialist in proposals}
    return _select_best(method, branches, support_before, context.get_seed(dialogue.turn, "tie"))


async def _sample_proposals(
    context: RolloutContext, teacher: Policy, method: Method, dialogue: Dialogue, original: Action
) -> dict[Specialist, ActionSample]:
    context = dataclasses.replace(context, sampling=method.get_proposal_sampling(context.sampling))
    samples = await gather(
        context.sample_action(
            teacher,
            context.make_origin(Purpose.PROPOSE, dialogue.turn, specialist.name),
            context.prompts.build_proposal_prompt(specialist.name, dialogue, original),
            context.get_seed(dialogue.turn, specialist.name),
        )
        for specialist in method.proposers
    )
    return dict(zip(method.proposers, samples, strict=True))


async def _play_actions(
    context: RolloutContext, method: Method, dialogue: Dialogue, actions: dict[str, Action]
) -> tuple[float | None, dict[str, Outcome]]:
    """Equal actions share one set of model calls, which are named after the first of those branches."""
    if not actions:
        return None, {}
    branch_names: dict[Action, str] = {}
    for name, action in actions.items():
        branch_names.setdefault(action, name)
    support_before, outcomes = await evaluate_branches(context, method, dialogue, branch_names)
    return support_before, {name: outcomes[action] for name, action in actions.items()}


def _make_branch(sample: ActionSample, outcome: Outcome, support_before: float | None) -> Branch:
    if outcome.support is None or support_before is None:
        return Branch(sample, outcome.failure or BranchStatus.TOO_LONG, outcome)
    return Branch(sample, BranchStatus.SCORED, outcome, outcome.support - support_before)


def _is_scorable(method: Method, dialogue: Dialogue, action: Action) -> bool:
    return method.score_endings or not dialogue.with_action(action).end_reasons


def _get_invalid_reason(specialist: Specialist, proposal: ActionSample, original: Action) -> BranchStatus | None:
    if proposal.action is None:
        return BranchStatus(str(proposal.failure))
    if specialist.same_type and proposal.action.action_type != original.action_type:
        return BranchStatus.CHANGED_TYPE
    return None


def _get_ineligible_reason(
    specialist: Specialist, proposal: ActionSample, original: ActionSample, method: Method, dialogue: Dialogue
) -> BranchStatus | None:
    """Returns why a valid proposal cannot be the reference, regardless of its gain."""
    assert proposal.action and proposal.cost and original.action and original.cost
    if proposal.action == original.action:
        return BranchStatus.SAME_AS_ORIGINAL
    if not _is_scorable(method, dialogue, proposal.action):
        return BranchStatus.ENDS_DIALOGUE
    if specialist.shorter and proposal.cost >= original.cost:
        return BranchStatus.NOT_SHORTER
    if not method.allow_repeats and dialogue.is_repeat(proposal.action):
        return BranchStatus.REPEAT
    filter_input = Proposal(
        specialist=specialist.name,
        dialogue=dialogue,
        action=proposal.action,
        cost=proposal.cost,
        original=original.action,
        original_cost=original.cost,
    )
    return BranchStatus.VETOED if method.is_vetoed(filter_input) else None


def _get_candidate_status(
    specialist: Specialist, candidate: Branch, original: Branch, accepts_any_gain: bool
) -> BranchStatus:
    if candidate.gain is None:
        return candidate.status
    if original.gain is None:
        return BranchStatus.ORIGINAL_UNSCORED
    if accepts_any_gain:
        return BranchStatus.ELIGIBLE
    if candidate.gain <= 0:
        return BranchStatus.NO_GAIN
    if specialist.better and candidate.gain <= original.gain:
        return BranchStatus.NOT_BETTER
    return BranchStatus.ELIGIBLE


def _select_best(method: Method, branches: dict[str, Branch], support_before: float | None, seed: int) -> Selection:
    ranks = {
        name: _rank_branch(method, name, branch, branches[ORIGINAL])
        for name, branch in branches.items()
        if branch.status == BranchStatus.ELIGIBLE
    }
    if not ranks:
        return Selection(branches, support_before)
    best_names = [name for name, rank in ranks.items() if rank == max(ranks.values())]
    # `random()` is the only method whose output is stable across Python versions.
    selected = best_names[int(random.Random(seed).random() * len(best_names))]
    branches = branches | {selected: dataclasses.replace(branches[selected], status=BranchStatus.SELECTED)}
    return Selection(branches, support_before, selected, tie_seed=seed if len(best_names) > 1 else None)


def _rank_branch(method: Method, name: str, branch: Branch, original: Branch) -> float:
    assert branch.gain is not None and original.gain is not None and branch.sample.cost and original.sample.cost
    candidate = Candidate(
        specialist=name,
        gain=branch.gain,
        cost=branch.sample.cost,
        original_gain=original.gain,
        original_cost=original.sample.cost,
    )
    rank = method.rank_candidate(candidate)
    if math.isnan(rank):
        raise UserError(f"Method.ranking gave nan for {candidate}.")
    return rank
