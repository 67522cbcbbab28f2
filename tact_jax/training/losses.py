"""The losses: Eq. 6 to 9, their forms over several tokens, cross-entropy and SDPO."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tact_jax.method.settings import Method
from tact_jax.model.decoder import Distribution, compute_kl
from tact_jax.model.lora import Adapter
from tact_jax.training.examples import Example, GradientResult

_RATIO_CLIP = 0.2
_DUAL_CLIP = 3.0
_LOG_RATIO_LIMIT = 20.0
_ANCHOR_WEIGHT = 2.0
_ANCHOR_EPSILON = 0.01  # Changes in probabilities far below this are ignored.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predictions:
    """Log-probabilities at the supervised positions, with the loss temperature and the grammar applied.

    `*_logprobs` are those of the action's tokens. A distribution is -inf at the tokens that the grammar forbids.
    `old_*` are the student's before the batch's first optimizer step; use them under `jax.lax.stop_gradient`.
    """

    logprobs: Float[Array, " rows"]
    old_logprobs: Float[Array, " rows"]
    teacher_logprobs: Float[Array, " rows"]  # Zero if the data source has no teacher scores.
    distribution: Distribution
    teacher_distribution: Distribution | None  # None unless `Loss.needs_teacher_distribution`.
    old_distribution: Distribution | None  # None unless `Loss.needs_old_distribution`.


@dataclasses.dataclass(frozen=True)
class Loss:
    """Base class of the losses. A subclass is a frozen dataclass whose fields are hashable JSON values."""

    needs_teacher_distribution: ClassVar[bool] = False
    needs_old_distribution: ClassVar[bool] = False
    needs_reference_logprobs: ClassVar[bool] = False  # The initial student then takes the teacher's role.

    def compute_token_losses(self, predictions: Predictions) -> Float[Array, " rows"]:
        """Returns a finite loss for each row, also for padding. Runs under `jax.jit`, before the weights of Eq. 10."""
        raise NotImplementedError

    def compute_gradient(
        self, loss_and_gradient: Callable[..., GradientResult], adapter: Adapter, examples: Sequence[Example]
    ) -> GradientResult:
        """Differentiates one minibatch. Override it for a loss that is not a weighted sum over tokens."""
        return loss_and_gradient(adapter, examples)


@dataclasses.dataclass(frozen=True)
class SampledLoss(Loss):
    """TACT's loss (Eq. 6 to 9): a clipped policy gradient of the reverse KL, at the sampled tokens."""

    def compute_token_losses(self, predictions: Predictions) -> Float[Array, " rows"]:
        return compute_clipped_losses(predictions.logprobs, predictions.old_logprobs, predictions.teacher_logprobs)


@dataclasses.dataclass(frozen=True)
class TopKLoss(Loss):
    """Student Top-16: the clipped losses of the old student's `k` likeliest tokens, weighted by their probability."""

    k: int = 16
    needs_teacher_distribution = True
    needs_old_distribution = True

    def compute_token_losses(self, predictions: Predictions) -> Float[Array, " rows"]:
        old, teacher = predictions.old_distribution, predictions.teacher_distribution
        assert old is not None
        assert teacher is not None
        top_logprobs, token_ids = jax.lax.top_k(jax.lax.stop_gradient(old), min(self.k, old.shape[1]))
        is_allowed = jnp.isfinite(top_logprobs)
        logprobs = (
            jnp.where(is_allowed, jnp.take_along_axis(distribution, token_ids, axis=1), 0.0)
            for distribution in (predictions.distribution, old, teacher)
        )
        # A positive weight on the advantage scales Eq. 8 and 9 linearly, so it can be applied after them.
        return (jax.nn.softmax(top_logprobs) * compute_clipped_losses(*logprobs)).sum(axis=1)


@dataclasses.dataclass(frozen=True)
class ExactKLLoss(Loss):
    """The reverse KL from student to teacher over the whole vocabulary."""

    needs_teacher_distribution = True

    def compute_token_losses(self, predictions: Predictions) -> Float[Array, " rows"]:
        assert predictions.teacher_distribution is not None
        return compute_kl(predictions.distribution, predictions.teacher_distribution)


@dataclasses.dataclass(frozen=True)
class ForwardKLLoss(Loss):
    """The forward KL, from teacher to student, over the whole vocabulary.

    Its minimum is the teacher's distribution averaged over references, which the student cannot see. The exact reverse
    KL to a teacher that copies its reference collapses onto the student's mode instead.
    """

    needs_teacher_distribution = True

    def compute_token_losses(self, predictions: Predictions) -> Float[Array, " rows"]:
        assert predictions.teacher_distribution is not None
        return compute_kl(predictions.teacher_distribution, predictions.distribution)


@dataclasses.dataclass(frozen=True)
class CrossEntropyLoss(Loss):
    """The negative log-likelihood of the action."""

    def compute_token_losses(self, predictions: Predictions) -> Float[Array, " rows"]:
        return -predictions.logprobs


@dataclasses.dataclass(frozen=True)
class PreferenceLoss(CrossEntropyLoss):
    """SDPO. Its gradient is that of cross-entropy, with one signed weight for each side of a pair."""

    beta: float = 0.1
    needs_reference_logprobs = True

    def compute_gradient(
        self, loss_and_gradient: Callable[..., GradientResult], adapter: Adapter, examples: Sequence[Example]
    ) -> GradientResult:
        # A token's weight depends on its whole pair, which may span several packs, so a forward pass comes first.
        forward = loss_and_gradient(adapter, examples, backward=False)
        pair_indices = np.unique([example.dialogue for example in examples], return_inverse=True)[1]
        signs = np.array([-1.0 if example.is_rejected else 1.0 for example in examples])
        log_ratios = [
            sum(scores.policy_logprobs) - sum(example.teacher_logprobs or ())
            for example, scores in zip(examples, forward.scores, strict=True)
        ]
        margins = np.bincount(pair_indices, signs * log_ratios)
        pair_losses = np.logaddexp(0.0, -self.beta * margins)
        pair_weights = self.beta * -np.expm1(-pair_losses) / len(margins)  # -d(mean loss) / d(margin)
        weighted_examples = [
            dataclasses.replace(example, weight=weight)
            for example, weight in zip(examples, signs * pair_weights[pair_indices], strict=True)
        ]
        result = loss_and_gradient(adapter, weighted_examples)
        tokens_computed = result.tokens_computed + forward.tokens_computed
        return dataclasses.replace(result, loss=float(pair_losses.mean()), tokens_computed=tokens_computed)


# The names that `Method.loss` accepts in place of a `Loss`.
NAMED_LOSSES: dict[str, Callable[[Method], Loss]] = {
    "sampled": lambda method: SampledLoss(),
    "top_k": lambda method: TopKLoss(method.top_k),
    "exact_kl": lambda method: ExactKLLoss(),
    "forward_kl": lambda method: ForwardKLLoss(),
}


def compute_clipped_losses(
    logprobs: Float[Array, "*tokens"], old_logprobs: Float[Array, "*tokens"], teacher_logprobs: Float[Array, "*tokens"]
) -> Float[Array, "*tokens"]:
    """Eq. 6 to 9: PPO's dual-clipped loss, with `teacher_logprobs - old_logprobs` as the advantage."""
    old_logprobs = jax.lax.stop_gradient(old_logprobs)
    advantage = teacher_logprobs - old_logprobs
    ratio = jnp.exp(jnp.clip(logprobs - old_logprobs, -_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT))
    clipped = jnp.maximum(-advantage * ratio, -advantage * jnp.clip(ratio, 1 - _RATIO_CLIP, 1 + _RATIO_CLIP))
    return jnp.where(advantage < 0, jnp.minimum(clipped, -_DUAL_CLIP * advantage), clipped)


def compute_anchor_losses(
    logprobs: Float[Array, "*tokens"], anchor_logprobs: Float[Array, "*tokens"]
) -> Float[Array, "*tokens"]:
    """Penalizes the squared log ratio between the current and the anchored probability of all other tokens.

    The gradient of a KL would be about as small as that probability, and so lost among the other tokens' gradients.
    """
    current, anchored = (jnp.log(_ANCHOR_EPSILON - jnp.expm1(values)) for values in (logprobs, anchor_logprobs))
    return _ANCHOR_WEIGHT * (current - anchored) ** 2
