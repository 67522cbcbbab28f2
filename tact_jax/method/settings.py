"""The settings that distinguish the paper's methods: data source, specialists, ranking rule and loss."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveInt, StrictBool

from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.environment import Dialogue
from tact_jax.dialogue.prompts import TEACHER_INSTRUCTION
from tact_jax.dialogue.records import ORIGINAL
from tact_jax.dialogue.scenario import A, Scenario
from tact_jax.errors import UserError
from tact_jax.language_model import Sampling
from tact_jax.utils.validation import validate_fields

# Branch names.
EXPRESSION = "expression"
STRATEGY = "strategy"
# These already name a branch, a template or a seed.
_RESERVED_NAMES = (ORIGINAL, "before", "act", "goal", "reply", "tie")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Specialist:
    """The teacher under one instruction. Its proposal is eligible if the gain is positive and the flags hold."""

    name: str
    instruction: str | None = None  # The template of its system message. None: `Templates.NAME_system`.
    same_type: StrictBool = False  # The proposal must keep the original's action type.
    shorter: StrictBool = False  # It must cost fewer tokens than the original.
    better: StrictBool = False  # Its gain must exceed the original's.

    def __post_init__(self) -> None:
        validate_fields(self)
        if not (isinstance(self.name, str) and self.name.isidentifier()) or self.name in _RESERVED_NAMES:
            raise UserError(
                f"Specialist.name must be one word other than {', '.join(_RESERVED_NAMES)}, not {self.name!r}."
            )
        if self.instruction is None and self.name not in (EXPRESSION, STRATEGY):
            raise UserError(
                f"The specialist {self.name} needs Specialist.instruction, the template of its system message."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Proposal:
    """A valid proposal that has not been played: the argument of a filter. An action's text is its `argument`."""

    specialist: str
    dialogue: Dialogue  # Before the action.
    action: Action
    cost: int
    original: Action
    original_cost: int


@dataclasses.dataclass(frozen=True)
class Candidate:
    """An eligible proposal: the argument of a ranking rule."""

    specialist: str
    gain: float  # I_k (Eq. 3).
    cost: int
    original_gain: float
    original_cost: int


SPECIALISTS = {
    EXPRESSION: Specialist(name=EXPRESSION, same_type=True, shorter=True),
    STRATEGY: Specialist(name=STRATEGY, better=True),
}
# The candidate with the largest value is selected. A tie is broken by a seeded draw.
RANKINGS: dict[str, Callable[[Candidate], float]] = {
    "gain_per_token": lambda candidate: candidate.gain / candidate.cost,  # Eq. 5.
    "gain": lambda candidate: candidate.gain,
    "shortest": lambda candidate: -candidate.cost,
    "random": lambda candidate: 0.0,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """A training method. The defaults are TACT. `TrainConfig` resolves and validates `source` and `loss`."""

    source: Any = "student"  # The name of a data source, or a DataSource.
    specialists: tuple[Specialist | str, ...] = (EXPRESSION, STRATEGY)  # If empty, every action of A is admitted.
    proposal_temperature: NonNegativeFloat | None = None  # None: Sampling.temperature.
    ranking: str | Callable[[Candidate], float] = "gain_per_token"
    score_raw_goal: StrictBool = False  # Score a SOTOPIA goal with its markup tags.
    show_reference: StrictBool = True
    instruct_teacher: StrictBool = False
    loss: Any = "sampled"  # `sampled` (Eq. 6), `top_k`, `exact_kl`, `forward_kl`, or a Loss.
    top_k: PositiveInt = 16
    preference_beta: Annotated[float, Field(ge=1e-9)] = 0.1
    # The remaining fields are not in the paper, whose behaviour is that of `allow_repeats` and `train_action_type`.
    allow_repeats: StrictBool = False  # A proposal that repeats an earlier turn can be the reference.
    train_action_type: StrictBool = False  # Even where the reference has the same type. See `Node.trains_action_type`.
    replace_repeats: StrictBool = False  # If the original repeats an earlier turn, a proposal's gain is not tested.
    imitation_weight: NonNegativeFloat = 0.0  # Of the cross-entropy on the references, which is added to the loss.
    filters: Any = ()  # Functions of a Proposal. One that returns False vetoes it.
    replies: PositiveInt = 1  # A gain is the mean over this many partner replies.
    exchanges: PositiveInt = 1  # The number of exchanges that a branch plays before it is scored.
    score_endings: StrictBool = False  # Score an action that ends the dialogue, with no reply.

    def __post_init__(self) -> None:
        validate_fields(self)
        if not callable(self.ranking) and self.ranking not in tuple(RANKINGS):
            raise UserError(
                f"Method.ranking must be one of {', '.join(map(repr, RANKINGS))} or a function, not {self.ranking!r}."
            )
        if not isinstance(self.specialists, tuple | list) or not all(
            isinstance(entry, Specialist) or entry in tuple(SPECIALISTS) for entry in self.specialists
        ):
            raise UserError(
                f"Method.specialists must list {EXPRESSION!r}, {STRATEGY!r} or Specialists, not {self.specialists!r}."
            )
        if not isinstance(self.filters, tuple | list) or not all(map(callable, self.filters)):
            raise UserError(f"Method.filters must list functions, such as [@my_filter], not {self.filters!r}.")
        object.__setattr__(self, "filters", tuple(self.filters))
        object.__setattr__(self, "specialists", tuple(self.proposers))
        names = [specialist.name for specialist in self.proposers]
        if len(set(names)) < len(names):
            raise UserError(f"Method.specialists has two of the same name: {', '.join(names)}.")

    @property
    def proposers(self) -> list[Specialist]:
        """`specialists`, with names resolved. Only `collect_student_nodes` calls them."""
        return [SPECIALISTS[entry] if isinstance(entry, str) else entry for entry in self.specialists]

    @property
    def instruction(self) -> str | None:
        """The template that is appended to the scoring teacher's system message."""
        return TEACHER_INSTRUCTION if self.instruct_teacher else None

    @property
    def templates(self) -> dict[str, str]:
        """The system message templates of the specialists that define one, keyed by use."""
        return {
            f"{specialist.name}_system": specialist.instruction
            for specialist in self.proposers
            if specialist.instruction
        }

    def get_proposal_sampling(self, action_sampling: Sampling) -> Sampling:
        if self.proposal_temperature is None:
            return action_sampling
        return dataclasses.replace(action_sampling, temperature=self.proposal_temperature)

    def get_scored_goal(self, scenario: Scenario) -> str:
        """Returns the text whose log-probability is the goal support. Only SOTOPIA's records have a raw goal."""
        role = scenario.roles[A]
        return str(role.profile.get("raw_goal", role.goal)) if self.score_raw_goal else role.goal

    def is_vetoed(self, proposal: Proposal) -> bool:
        """Raises UserError if a filter returns no bool: a forgotten `return` would veto every proposal."""
        for function in self.filters:
            is_allowed = function(proposal)
            if is_allowed not in (True, False):
                name = getattr(function, "__name__", function)
                raise UserError(f"The filter {name} must return True or False, not {is_allowed!r}.")
            if not is_allowed:
                return True
        return False

    def rank_candidate(self, candidate: Candidate) -> float:
        ranking = self.ranking if callable(self.ranking) else RANKINGS[self.ranking]
        return float(ranking(candidate))
