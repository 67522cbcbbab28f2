"""The inputs and outputs of a gradient computation."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from tact_jax.model.lora import Adapter


@dataclasses.dataclass
class Scores:
    """The student's scores of one action, with one entry for each token."""

    logprobs: list[float] = dataclasses.field(default_factory=list)  # At temperature 1, over the whole vocabulary.
    policy_logprobs: list[float] = dataclasses.field(default_factory=list)  # With temperature and grammar applied.
    # Zero-length vectors unless `Loss.needs_old_distribution`.
    hidden: list[Float[np.ndarray, " hidden"]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Example:
    """One supervised action: the loss covers `token_ids`, given `prompt_ids`."""

    prompt_ids: Sequence[int]
    token_ids: Sequence[int]
    teacher_logprobs: Sequence[float] | None = None  # The reference model's if `Loss.needs_reference_logprobs`.
    teacher_hidden: Float[np.ndarray, "tokens hidden"] | None = None
    grammar_state: int = 0
    dialogue: int = 0  # Examples of one dialogue are packed together, and form one preference pair.
    snapshot: int | None = 0  # The update count when it was sampled. None if the student did not sample it.
    is_rejected: bool = False
    weight: float = 0.0  # Of each token (Eq. 10).
    # By token index, the initial student's policy log-probability. These tokens get `compute_anchor_losses` instead.
    anchor_logprobs: Mapping[int, float] = dataclasses.field(default_factory=dict)
    reference_ids: Sequence[int] = ()  # The tokens of the node's reference, which `Method.imitation_weight` trains on.
    is_imitated: bool = False  # The tokens get cross-entropy instead of the run's loss.
    old_scores: Scores | None = None  # Before this batch's first optimizer step. None: the adapter is unchanged.


@dataclasses.dataclass(frozen=True)
class GradientResult:
    """The summed loss of some examples, its gradient, and the student's scores in the examples' order."""

    loss: float
    gradient: Adapter
    scores: list[Scores]
    tokens_computed: int
