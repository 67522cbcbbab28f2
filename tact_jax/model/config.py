"""A model's architecture, read from its config.json."""

import dataclasses
import json
import textwrap
from pathlib import Path
from typing import Any

from tact_jax.errors import UserError

FULL_ATTENTION = "full_attention"
LINEAR_ATTENTION = "linear_attention"
MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3", "qwen2", "llama", "mistral", "smollm3")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama3Scaling:
    """The parameters of `rope_type = "llama3"`, under transformers' names."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The decoder's architecture, mostly under transformers' names. Hashable, so it can be a static argument."""

    layer_types: tuple[str, ...]
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rotary_dim: int
    rope_theta: float
    rope_scaling: Llama3Scaling | None = None
    no_rope_layers: tuple[int, ...] = ()  # The indices of the layers without a rotary embedding (SmolLM3).
    rms_norm_eps: float
    max_position_embeddings: int
    tie_word_embeddings: bool
    sliding_window: int | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    attention_gate: bool = False
    norm_offset: float = 0.0  # Qwen3.5 scales by 1 + w.
    linear_num_key_heads: int = 0
    linear_num_value_heads: int = 0
    linear_key_head_dim: int = 0
    linear_value_head_dim: int = 0
    conv_kernel_size: int = 0
    num_kv_head_replicas: int = 1  # Set with the mesh: each KV head is repeated until every device has one.

    @property
    def recurrent(self) -> bool:
        return LINEAR_ATTENTION in self.layer_types

    @property
    def num_cached_kv_heads(self) -> int:
        return self.num_key_value_heads * self.num_kv_head_replicas

    @property
    def recurrent_state_shape(self) -> tuple[int, int, int]:
        return self.linear_num_value_heads, self.linear_key_head_dim, self.linear_value_head_dim

    @property
    def conv_dim_per_key_head(self) -> int:
        """The convolution's channels for one key head: its query, its key and the value heads that share it."""
        group_size = self.linear_num_value_heads // self.linear_num_key_heads
        return 2 * self.linear_key_head_dim + group_size * self.linear_value_head_dim


def read_json_object(path: Path) -> dict[str, Any]:
    """Reads one of a model's JSON files. An absent file gives an empty dict."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is damaged: it is not a JSON object.")
    return content


def read_config(directory: Path) -> ModelConfig:
    """Reads `directory/config.json`. Raises a UserError that names any feature that the decoder lacks."""
    import transformers

    path = directory / "config.json"
    if not path.is_file():
        raise UserError(f"Cannot read the model's config: {path} does not exist.")
    raw_config = read_json_object(path)
    model_type = raw_config.get("model_type")
    if model_type not in MODEL_TYPES:
        raise UserError(f"{path}: model_type {model_type!r} is not supported. Use one of {', '.join(MODEL_TYPES)}.")
    if any(part.get("quantization_config") for part in (raw_config, raw_config.get("text_config") or {})):
        raise UserError(f"{path} has a quantization_config. Quantized weights are not supported: use the bf16 model.")
    try:
        # transformers fills in each family's defaults and the legacy names of the RoPE settings.
        full_config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    except Exception as error:  # Its validators raise many types.
        raise UserError(f"{path} is not a valid config: {textwrap.shorten(str(error), 300)}") from error
    text_config = full_config.get_text_config().to_dict()
    _reject_unsupported_features(path, {**text_config, "transformers_weights": raw_config.get("transformers_weights")})

    is_hybrid = model_type.startswith("qwen3_5")
    rope = text_config["rope_parameters"]
    head_dim = text_config.get("head_dim") or text_config["hidden_size"] // text_config["num_attention_heads"]
    scaling = None
    if rope.get("rope_type") == "llama3":
        scaling = Llama3Scaling(**{field.name: rope[field.name] for field in dataclasses.fields(Llama3Scaling)})
    rope_flags = text_config["no_rope_layers"] if model_type == "smollm3" else ()  # Despite the name, 1 applies RoPE.
    return ModelConfig(
        layer_types=tuple(text_config["layer_types"])
        if is_hybrid
        else (FULL_ATTENTION,) * text_config["num_hidden_layers"],
        vocab_size=text_config["vocab_size"],
        hidden_size=text_config["hidden_size"],
        intermediate_size=text_config["intermediate_size"],
        num_attention_heads=text_config["num_attention_heads"],
        num_key_value_heads=text_config["num_key_value_heads"],
        head_dim=head_dim,
        rotary_dim=int(head_dim * rope.get("partial_rotary_factor", 1.0)) if is_hybrid else head_dim,
        rope_theta=rope["rope_theta"],
        rope_scaling=scaling,
        no_rope_layers=tuple(index for index, uses_rope in enumerate(rope_flags) if not uses_rope),
        rms_norm_eps=text_config["rms_norm_eps"],
        max_position_embeddings=text_config["max_position_embeddings"],
        tie_word_embeddings=full_config.tie_word_embeddings,
        sliding_window=text_config["sliding_window"] if model_type == "mistral" else None,
        qkv_bias=model_type == "qwen2",
        qk_norm=is_hybrid or model_type == "qwen3",
        attention_gate=is_hybrid,
        norm_offset=float(is_hybrid),
        linear_num_key_heads=text_config.get("linear_num_key_heads", 0),
        linear_num_value_heads=text_config.get("linear_num_value_heads", 0),
        linear_key_head_dim=text_config.get("linear_key_head_dim", 0),
        linear_value_head_dim=text_config.get("linear_value_head_dim", 0),
        conv_kernel_size=text_config.get("linear_conv_kernel_dim", 0),
    )


def _reject_unsupported_features(path: Path, text_config: dict[str, Any]) -> None:
    rope = text_config["rope_parameters"]
    unsupported = {
        name: text_config[name]
        for name in ("transformers_weights", "attention_bias", "mlp_bias", "use_sliding_window")
        if text_config.get(name)
    }
    if text_config.get("is_causal") is False:
        unsupported["is_causal"] = "false"
    if text_config["hidden_act"] != "silu":
        unsupported["hidden_act"] = text_config["hidden_act"]
    if rope.get("rope_type", "default") not in ("default", "llama3"):
        unsupported["rope_type"] = rope["rope_type"]
    if text_config["model_type"].startswith("qwen3_5"):
        if not text_config.get("attn_output_gate", True):
            unsupported["attn_output_gate"] = "false"
    elif rope.get("partial_rotary_factor") not in (None, 1.0):
        unsupported["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if layer_types := set(text_config.get("layer_types") or ()) - {FULL_ATTENTION, LINEAR_ATTENTION}:
        unsupported["layer_types"] = sorted(layer_types)
    if unsupported:
        name, value = next(iter(unsupported.items()))
        raise UserError(f"{path}: {name} = {textwrap.shorten(str(value), 100)} is not supported.")
