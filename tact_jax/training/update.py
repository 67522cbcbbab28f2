"""One batch's update: minibatches weighted by Eq. 10, their gradients, clipping and AdamW."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence
from typing import Annotated, Self

import flax.struct
import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from tact_jax.model.lora import Adapter
from tact_jax.model.sharding import get_replicated_sharding, put_on_devices
from tact_jax.training.examples import Example, GradientResult, Scores
from tact_jax.training.gradient import LossAndGradient
from tact_jax.training.weighting import assign_loss_groups, compute_token_weights
from tact_jax.utils.validation import validate_fields

_Fraction = Annotated[float, Field(ge=0, lt=1)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateConfig:
    """The optimizer, and how a batch is divided into optimizer steps."""

    learning_rate: NonNegativeFloat = 1e-5
    weight_decay: NonNegativeFloat = 0.01
    beta1: _Fraction = 0.9
    beta2: _Fraction = 0.999
    eps: Annotated[float, Field(ge=1e-30)] = 1e-8  # Smaller values underflow in float32.
    max_grad_norm: PositiveFloat = 1.0
    epochs: PositiveInt = 1
    minibatches: PositiveInt = 1
    actions_per_step: PositiveInt | None = None  # If set, it determines the number of minibatches.
    group_tokens: PositiveInt = 32_768  # The size of the groups of Eq. 10.
    cosine_passes: PositiveInt | None = None  # If set, the rate decays to zero over these passes, and the run ends.
    warmup: _Fraction = 0.0  # The fraction of those passes in which the rate rises linearly.

    def __post_init__(self) -> None:
        validate_fields(self)

    def get_learning_rate_scale(self, batch_index: int, batches_per_pass: int) -> float:
        """Returns the schedule's factor on `learning_rate`."""
        # optax's schedules compute in float32 and round differently, which would change the weights of a resumed run.
        if self.cosine_passes is None:
            return 1.0
        total_steps = self.cosine_passes * batches_per_pass
        warmup_steps = math.ceil(self.warmup * total_steps)
        if batch_index < warmup_steps:
            return (batch_index + 1) / warmup_steps
        return 0.5 * (1 + math.cos(math.pi * (batch_index - warmup_steps) / (total_steps - warmup_steps)))

    def build_optimizer(self) -> optax.GradientTransformation:
        """Returns AdamW at the peak learning rate, after clipping by the global norm."""
        adamw = optax.adamw(self.learning_rate, self.beta1, self.beta2, self.eps, weight_decay=self.weight_decay)
        return optax.chain(optax.clip_by_global_norm(self.max_grad_norm), adamw)


@flax.struct.dataclass
class TrainState:
    """The adapter and the optimizer's state, replicated, after `updates` batches that changed them."""

    adapter: Adapter
    opt_state: optax.OptState
    updates: int = flax.struct.field(pytree_node=False, default=0)

    @classmethod
    def from_adapter(cls, config: UpdateConfig, mesh: Mesh, adapter: Adapter) -> Self:
        """Returns the state before the first update."""
        shapes = jax.eval_shape(config.build_optimizer().init, adapter)
        zeros = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), shapes)
        return cls(adapter, put_on_devices(zeros, get_replicated_sharding(mesh)))


@dataclasses.dataclass(frozen=True)
class UpdateReport:
    """The outcome of one batch's update. The default is that of a batch without examples."""

    loss: float | None = None  # The mean over the optimizer steps taken; None if there were none.
    grad_norm: float | None = None  # Before clipping.
    skipped_steps: int = 0  # Their loss or gradient was not finite.
    groups: list[int] = dataclasses.field(default_factory=list)  # Each example's group of Eq. 10.
    old_scores: list[Scores] = dataclasses.field(default_factory=list)  # Each example's log p_b of Eq. 6.
    tokens_computed: int = 0
    snapshot: int = 0  # The update count of the adapter that gave `old_scores`.


def update_adapter(
    config: UpdateConfig,
    loss_and_gradient: LossAndGradient,
    state: TrainState,
    examples: Sequence[Example],
    learning_rate_scale: float = 1.0,
    imitation_weight: float = 0.0,
) -> tuple[TrainState, UpdateReport]:
    """Takes one optimizer step for each minibatch and epoch, and skips those that are not finite.

    Raises ValueError if an example was sampled from another snapshot than `state`.
    """
    for example in examples:
        if example.snapshot not in (None, state.updates):
            raise ValueError(f"An example from snapshot {example.snapshot} cannot update snapshot {state.updates}.")
    minibatches, groups = _split_minibatches(config, examples)

    def compute_gradient(adapter: Adapter, minibatch: list[Example]) -> GradientResult:
        imitations = _build_imitation_examples(minibatch, imitation_weight) if imitation_weight else []
        return loss_and_gradient.loss.compute_gradient(loss_and_gradient, adapter, minibatch + imitations)

    # The first minibatch's gradient is taken at the batch's snapshot, so its forward pass also gives its old scores.
    result = compute_gradient(state.adapter, minibatches[0])
    old_scores = result.scores[: len(minibatches[0])]
    tokens_computed = 0
    if remaining_examples := [example for minibatch in minibatches[1:] for example in minibatch]:
        forward = loss_and_gradient(state.adapter, remaining_examples, backward=False)
        old_scores += forward.scores
        tokens_computed += forward.tokens_computed
    scores_iterator = iter(old_scores)
    minibatches = [
        [dataclasses.replace(example, old_scores=next(scores_iterator)) for example in minibatch]
        for minibatch in minibatches
    ]

    adapter, opt_state = state.adapter, state.opt_state
    losses = []
    grad_norms = []
    for step, minibatch in enumerate(minibatches * config.epochs):
        if step > 0:
            result = compute_gradient(adapter, minibatch)
        tokens_computed += result.tokens_computed
        new_adapter, new_opt_state, grad_norm = _apply_gradient(
            config, loss_and_gradient.model.mesh, adapter, opt_state, result.gradient, learning_rate_scale
        )
        if math.isfinite(grad_norm) and math.isfinite(result.loss):
            adapter, opt_state = new_adapter, new_opt_state
            losses.append(result.loss)
            grad_norms.append(float(grad_norm))
    report = UpdateReport(
        loss=statistics.fmean(losses) if losses else None,
        grad_norm=statistics.fmean(grad_norms) if grad_norms else None,
        skipped_steps=len(minibatches) * config.epochs - len(losses),
        groups=groups,
        old_scores=old_scores,
        tokens_computed=tokens_computed,
        snapshot=state.updates,
    )
    return TrainState(adapter, opt_state, state.updates + 1 if losses else state.updates), report


def _split_minibatches(config: UpdateConfig, examples: Sequence[Example]) -> tuple[list[list[Example]], list[int]]:
    """Returns minibatches with the weights of Eq. 10, and each example's group, numbered across the batch."""
    count = math.ceil(len(examples) / config.actions_per_step) if config.actions_per_step else config.minibatches
    minibatches = []
    groups: list[int] = []
    for indices in np.array_split(np.arange(len(examples)), min(count, len(examples))):
        minibatch = [examples[index] for index in indices.tolist()]
        sequence_lengths = [len(example.prompt_ids) + len(example.token_ids) for example in minibatch]
        local_groups = assign_loss_groups(sequence_lengths, config.group_tokens)
        weights = compute_token_weights(local_groups, [len(example.token_ids) for example in minibatch])
        minibatches.append(
            [dataclasses.replace(example, weight=weight) for example, weight in zip(minibatch, weights, strict=True)]
        )
        first_group = max(groups, default=-1) + 1
        groups += [first_group + group for group in local_groups]
    return minibatches, groups


def _build_imitation_examples(minibatch: Sequence[Example], weight: float) -> list[Example]:
    """Returns examples whose loss is `weight` times the mean cross-entropy over the tokens of all references."""
    token_count = sum(len(example.reference_ids) for example in minibatch)
    return [
        Example(
            prompt_ids=example.prompt_ids,
            token_ids=example.reference_ids,
            grammar_state=example.grammar_state,
            dialogue=example.dialogue,
            snapshot=None,
            weight=weight / token_count,
            is_imitated=True,
        )
        for example in minibatch
        if example.reference_ids
    ]


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="gradient")
def _apply_gradient(
    config: UpdateConfig,
    mesh: Mesh,
    adapter: Adapter,
    opt_state: optax.OptState,
    gradient: Adapter,
    learning_rate_scale: float,
) -> tuple[Adapter, optax.OptState, Float[Array, ""]]:
    updates, opt_state = config.build_optimizer().update(gradient, opt_state, adapter)
    new_adapter = optax.apply_updates(adapter, optax.tree.scale(learning_rate_scale, updates))
    outputs = (new_adapter, opt_state, optax.tree.norm(gradient))
    return jax.lax.with_sharding_constraint(outputs, get_replicated_sharding(mesh))
