"""The architectures of the pinned Qwen3.5 models, so that a run can be planned with no download."""

import functools

from tact_jax.model.config import FULL_ATTENTION, LINEAR_ATTENTION, ModelConfig

_LAYER_PATTERN = (LINEAR_ATTENTION, LINEAR_ATTENTION, LINEAR_ATTENTION, FULL_ATTENTION)
_make_qwen3_5_config = functools.partial(
    ModelConfig,
    vocab_size=248_320,
    head_dim=256,
    rotary_dim=64,
    rope_theta=1e7,
    rms_norm_eps=1e-6,
    max_position_embeddings=262_144,
    qk_norm=True,
    attention_gate=True,
    norm_offset=1.0,
    linear_num_key_heads=16,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    conv_kernel_size=4,
)

MODEL_PRESETS = {
    "Qwen/Qwen3.5-0.8B@2fc06364715b967f1860aea9cf38778875588b17": _make_qwen3_5_config(
        layer_types=_LAYER_PATTERN * 6,
        hidden_size=1024,
        intermediate_size=3584,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "Qwen/Qwen3.5-4B@851bf6e806efd8d0a36b00ddf55e13ccb7b8cd0a": _make_qwen3_5_config(
        layer_types=_LAYER_PATTERN * 8,
        hidden_size=2560,
        intermediate_size=9216,
        num_attention_heads=16,
        num_key_value_heads=4,
        linear_num_value_heads=32,
        tie_word_embeddings=True,
    ),
    "Qwen/Qwen3.5-27B@fc05daec18b0a78c049392ed2e771dde82bdf654": _make_qwen3_5_config(
        layer_types=_LAYER_PATTERN * 16,
        hidden_size=5120,
        intermediate_size=17408,
        num_attention_heads=24,
        num_key_value_heads=4,
        linear_num_value_heads=48,
        tie_word_embeddings=False,
    ),
}
