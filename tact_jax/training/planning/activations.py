"""Estimates of the peak activation memory on one chip."""

from tact_jax.engine.settings import Buckets
from tact_jax.model.config import FULL_ATTENTION, LINEAR_ATTENTION, ModelConfig
from tact_jax.model.sharding import TENSOR
from tact_jax.model.weights import Model, get_layer_specs
from tact_jax.training.losses import Loss

FLOAT32_BYTES = 4
_ATTENTION_MASK_BYTES = 12  # For each pair of query and key, in a fused kernel.


def estimate_update_bytes(model: Model, loss: Loss, token_count: int, save_matmuls: bool) -> int:
    """Counts what the forward pass saves, plus the larger of one rematerialized layer and one chunk of logits."""
    config = model.config
    itemsize = model.dtype.itemsize
    shard_count = model.mesh.shape[TENSOR]
    saved_bytes_per_token = len(config.layer_types) * config.hidden_size * itemsize
    if save_matmuls:
        saved_bytes_per_token += itemsize * sum(
            _count_projection_outputs(config, layer_type) / shard_count + 2 * config.hidden_size
            for layer_type in config.layer_types
        )
    layer_bytes = token_count * _estimate_layer_bytes_per_token(model)
    if FULL_ATTENTION in config.layer_types:
        # Without a fused kernel: scores, weights and their gradient, for an eighth of the queries at a time.
        score_bytes = 3 * FLOAT32_BYTES * config.num_attention_heads / 8 / shard_count
        layer_bytes += token_count**2 * max(score_bytes, _ATTENTION_MASK_BYTES)
    logits_copies = 10 if loss.needs_teacher_distribution else 4
    logits_bytes = model.profile.loss_rows * config.vocab_size * FLOAT32_BYTES * logits_copies / shard_count
    return int(token_count * saved_bytes_per_token + max(layer_bytes, logits_bytes))


def estimate_engine_step_bytes(model: Model, max_rows: int | None) -> int:
    """Counts one layer of the engine's largest step, three copies of its recurrent states and four of its logits."""
    config = model.config
    buckets = Buckets(config, model.profile, max_rows)
    row_count = buckets.row_counts[-1]
    layer_bytes = _estimate_layer_bytes_per_token(model) * buckets.token_counts[-1]
    state_size = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    state_bytes = 3 * FLOAT32_BYTES * row_count * state_size / model.mesh.shape[TENSOR]
    logits_bytes = 4 * FLOAT32_BYTES * row_count * config.vocab_size
    return int(layer_bytes + state_bytes + logits_bytes)


def _count_projection_outputs(config: ModelConfig, layer_type: str) -> int:
    return sum(spec.shape[0] for spec in get_layer_specs(config, layer_type) if spec.is_matrix)


def _estimate_layer_bytes_per_token(model: Model) -> float:
    """For the largest layer: its projections' outputs twice, the delta rule's temporaries, and four hidden states."""
    config = model.config
    itemsize = model.dtype.itemsize
    delta_rule_bytes = 10 * FLOAT32_BYTES * config.linear_num_value_heads * config.linear_value_head_dim
    sharded_bytes = max(
        2 * itemsize * _count_projection_outputs(config, layer_type)
        + (delta_rule_bytes if layer_type == LINEAR_ATTENTION else 0)
        for layer_type in set(config.layer_types)
    )
    return sharded_bytes / int(model.mesh.shape[TENSOR]) + 4 * itemsize * config.hidden_size
