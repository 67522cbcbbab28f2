"""The loss at the supervised positions, and its gradient with respect to their hidden states."""

import functools
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from tact_jax.engine.grammar import FORBIDDEN, Grammar
from tact_jax.model import decoder
from tact_jax.model.config import ModelConfig
from tact_jax.model.sharding import get_data_sharding
from tact_jax.model.weights import LMHeadParams, Model
from tact_jax.training.examples import Example
from tact_jax.training.losses import Loss, Predictions, compute_anchor_losses


@flax.struct.dataclass
class LossInputs:
    """One chunk of supervised positions."""

    hidden_indices: Int[Array, " rows"]  # Into the pack's hidden states.
    token_ids: Int[Array, " rows"]
    grammar_states: Int[Array, " rows"]
    weights: Float[Array, " rows"]
    teacher_logprobs: Float[Array, " rows"]
    teacher_hidden: Float[Array, "rows teacher_hidden"]
    has_old_scores: Bool[Array, " rows"]
    old_logprobs: Float[Array, " rows"]
    old_hidden: Float[Array, "rows hidden"]
    is_anchored: Bool[Array, " rows"]
    anchor_logprobs: Float[Array, " rows"]
    is_imitated: Bool[Array, " rows"]


class LossRow(NamedTuple):
    """The fields of `LossInputs` for one position, on the host."""

    hidden_index: int
    token_id: int
    grammar_state: int
    weight: float
    teacher_logprob: float
    teacher_hidden: Float[np.ndarray, " teacher_hidden"]
    has_old_scores: bool
    old_logprob: float
    old_hidden: Float[np.ndarray, " hidden"]
    is_anchored: bool
    anchor_logprob: float
    is_imitated: bool


_COLUMN_DTYPES = (*[np.int32] * 3, *[np.float32] * 3, np.bool_, np.float32, np.float32, np.bool_, np.float32, np.bool_)


class ChunkedLossHead:
    """Projects hidden states to logits `row_count` positions at a time, and applies the loss.

    The teacher's and the old student's distributions are passed as hidden states and projected in the same chunks.
    """

    def __init__(
        self, loss: Loss, temperature: float, student: Model, teacher: Model | None, grammar: Grammar, row_count: int
    ) -> None:
        self.row_count = row_count
        self._loss = loss
        self._temperature = temperature
        self._grammar = grammar
        teacher = teacher if loss.needs_teacher_distribution else None
        self._models = (student, teacher or student)
        self._padding_row = LossRow(
            hidden_index=0,
            token_id=grammar.padding_token_id,
            grammar_state=0,
            weight=0.0,
            teacher_logprob=0.0,
            teacher_hidden=np.zeros(teacher.config.hidden_size if teacher else 0),
            has_old_scores=False,
            old_logprob=0.0,
            old_hidden=np.zeros(student.config.hidden_size if loss.needs_old_distribution else 0),
            is_anchored=False,
            anchor_logprob=0.0,
            is_imitated=False,
        )

    def build_rows(self, example: Example, path: Int[np.ndarray, " tokens"]) -> list[LossRow]:
        """Returns one row for each token of the action. `path` holds the example's indices in its pack."""
        token_count = len(example.token_ids)
        old_scores = example.old_scores
        padding = self._padding_row
        columns = (
            path[-token_count:].tolist(),
            example.token_ids,
            self._grammar.list_states(example.grammar_state, example.token_ids),
            [example.weight] * token_count,
            example.teacher_logprobs or [0.0] * token_count,
            [padding.teacher_hidden] * token_count if example.teacher_hidden is None else example.teacher_hidden,
            [old_scores is not None] * token_count,
            old_scores.policy_logprobs if old_scores else [0.0] * token_count,
            old_scores.hidden if old_scores else [padding.old_hidden] * token_count,
            [index in example.anchor_logprobs for index in range(token_count)],
            [example.anchor_logprobs.get(index, 0.0) for index in range(token_count)],
            [example.is_imitated] * token_count,
        )
        return [LossRow(*values) for values in zip(*columns, strict=True)]

    def stack_rows(self, rows: list[LossRow]) -> LossInputs:
        """Returns host arrays, padded to `row_count` with rows of weight 0."""
        padded_rows = rows + [self._padding_row] * (self.row_count - len(rows))
        columns = zip(*padded_rows, strict=True)
        return LossInputs(*(np.array(column, dtype) for column, dtype in zip(columns, _COLUMN_DTYPES, strict=True)))

    def compute_gradient(
        self, hidden: decoder.Hidden, inputs: LossInputs
    ) -> tuple[decoder.Hidden, Float[Array, "rows 3"]]:
        """Returns the gradient and, for each row, its weighted loss and its raw and policy log-probabilities."""
        mesh = self._models[0].mesh
        configs = tuple(model.config for model in self._models)
        lm_heads = tuple(model.weights.lm_head_params for model in self._models)
        table = self._grammar.get_device_table(mesh)
        return _compute_hidden_gradient(self._loss, self._temperature, configs, mesh, lm_heads, table, hidden, inputs)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _compute_hidden_gradient(
    loss: Loss,
    temperature: float,
    configs: tuple[ModelConfig, ...],
    mesh: Mesh,
    lm_heads: tuple[LMHeadParams, ...],
    grammar_table: Int[Array, "states width"],
    hidden: decoder.Hidden,
    inputs: LossInputs,
) -> tuple[decoder.Hidden, Float[Array, "rows 3"]]:
    compute_student_logits = functools.partial(decoder.compute_logits, configs[0], lm_heads[0])
    compute_teacher_logits = functools.partial(decoder.compute_logits, configs[1], lm_heads[1])
    is_allowed = grammar_table[inputs.grammar_states] != FORBIDDEN

    def compute_distribution(logits: Float[Array, "rows vocab"]) -> decoder.Distribution:
        return decoder.compute_masked_logprobs(logits / temperature, is_allowed)

    def compute_loss(hidden: decoder.Hidden) -> tuple[Array, Array]:
        logits = compute_student_logits(hidden)
        logprobs = decoder.gather_logprobs(decoder.apply_token_mask(logits / temperature, is_allowed), inputs.token_ids)
        distribution = compute_distribution(logits)  # Dead code elimination removes it if the loss ignores it.
        teacher_distribution = old_distribution = None
        if loss.needs_teacher_distribution:
            teacher_logits = compute_teacher_logits(inputs.teacher_hidden.astype(hidden.dtype))
            teacher_distribution = compute_distribution(teacher_logits)
        if loss.needs_old_distribution:
            old_hidden = jnp.where(inputs.has_old_scores[:, None], inputs.old_hidden.astype(hidden.dtype), hidden)
            old_distribution = compute_distribution(compute_student_logits(old_hidden))
        predictions = Predictions(
            logprobs=logprobs,
            old_logprobs=jnp.where(inputs.has_old_scores, inputs.old_logprobs, logprobs),
            teacher_logprobs=inputs.teacher_logprobs,
            distribution=distribution,
            teacher_distribution=teacher_distribution,
            old_distribution=old_distribution,
        )
        anchor_losses = compute_anchor_losses(logprobs, inputs.anchor_logprobs)
        losses = jnp.where(inputs.is_anchored, anchor_losses, loss.compute_token_losses(predictions))
        losses = jnp.where(inputs.is_imitated, -logprobs, losses) * inputs.weights
        return losses.sum(), jnp.stack([losses, decoder.gather_logprobs(logits, inputs.token_ids), logprobs], axis=1)

    return jax.lax.with_sharding_constraint(jax.grad(compute_loss, has_aux=True)(hidden), get_data_sharding(mesh))
