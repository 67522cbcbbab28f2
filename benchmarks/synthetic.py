"""Random checkpoints and tokenizers in the published layouts, made without torch or a download."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from jax.sharding import Mesh
from jaxtyping import Array

from tact_jax.data import sources
from tact_jax.dialogue.templating import BUILTIN_TEMPLATES
from tact_jax.model.config import FULL_ATTENTION, LINEAR_ATTENTION, ModelConfig, read_config
from tact_jax.model.weights import Model, build_model, get_checkpoint_specs

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is defined and not enable_thinking %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)
# A fixed list, so that adding a template to the package changes no synthetic tokenizer.
_CORPUS_TEMPLATES = (
    "view",
    "act_system",
    "act_user",
    "expression_system",
    "strategy_system",
    "specialist_user",
    "goal_system",
    "goal_user",
    "concise",
    "teacher_instruction",
)
# Layers, hidden size, intermediate size, attention heads, KV heads, linear key heads and linear value heads.
QWEN35_SIZES = {
    "100M": (12, 640, 1792, 4, 2, 4, 8),
    "300M": (16, 1024, 3072, 8, 2, 8, 16),
    "0.8B": (24, 1024, 3584, 8, 2, 16, 16),
    "4B": (32, 2560, 9216, 16, 4, 16, 32),
    "27B": (64, 5120, 17408, 24, 4, 16, 48),
    "tiny": (4, 64, 96, 4, 2, 2, 4),
}


def make_qwen35_config(size: str, vocab_size: int) -> dict[str, Any]:
    """Returns the content of config.json. `size` is a key of QWEN35_SIZES."""
    layer_count, hidden_size, intermediate_size, heads, kv_heads, key_heads, value_heads = QWEN35_SIZES[size]
    head_dim, key_head_dim, value_head_dim = (32, 16, 8) if size == "tiny" else (256, 128, 128)
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
    text = {
        "model_type": "qwen3_5_text",
        "vocab_size": vocab_size,
        "num_hidden_layers": layer_count,
        "layer_types": [FULL_ATTENTION if index % 4 == 3 else LINEAR_ATTENTION for index in range(layer_count)],
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_head_dim,
        "linear_value_head_dim": value_head_dim,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": rope | {"mrope_section": [2, 1, 1] if size == "tiny" else [11, 11, 10]},
        "max_position_embeddings": 262144,
        "tie_word_embeddings": size != "27B",
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": hidden_size}
    return {"model_type": "qwen3_5", "tie_word_embeddings": size != "27B", "text_config": text, "vision_config": vision}


def write_config(directory: Path, settings: dict[str, Any]) -> ModelConfig:
    """Writes `settings` to `directory/config.json`, and returns the parsed config."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(settings))
    return read_config(directory)


def _get_distribution(name: str, shape: tuple[int, ...], config: ModelConfig) -> tuple[float, float]:
    """Returns a mean and standard deviation that keep activations of order 1. No norm weight keeps its default."""
    if name.endswith("norm.weight"):
        offset = 0.0 if "linear_attn" in name else config.norm_offset
        return 1 - offset, 0.2
    if name.endswith(("A_log", "dt_bias")):
        return -1.0, 1.0
    return 0.0, shape[-1] ** -0.5


def make_random_tensors(config: ModelConfig, seed: int) -> dict[str, np.ndarray]:
    """Returns float32 tensors by checkpoint name."""
    rng = np.random.default_rng(seed)
    tensors = {}
    for name, spec in get_checkpoint_specs(config).items():
        mean, std = _get_distribution(name, spec.shape, config)
        tensors[name] = rng.standard_normal(spec.shape, np.float32) * std + mean
    return tensors


def write_weights(directory: Path, config: ModelConfig, tensors: dict[str, np.ndarray]) -> None:
    """Writes two shards and an index. A Qwen3.5 also gets tensors that a text loader must skip."""
    prefix = "model.language_model." if config.recurrent else "model."
    stored = {name if name == "lm_head.weight" else prefix + name: array for name, array in tensors.items()}
    if config.recurrent:
        stored |= {name: np.ones(3, np.float32) for name in ("mtp.layers.0.input_layernorm.weight", "mtp.norm.weight")}
    files = {name: f"model.safetensors-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(stored)}
    for file in set(files.values()):
        shard = {name: array for name, array in stored.items() if files[name] == file}
        safetensors.numpy.save_file(shard, directory / file, metadata={"format": "pt"})
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def make_random_model(config: ModelConfig, mesh: Mesh, dtype: jnp.dtype, int8: bool = False) -> Model:
    """Generates the weights on the device, for models that are too large to write to disk."""
    keys = iter(jax.random.split(jax.random.key(0), 2 * len(get_checkpoint_specs(config))))

    def make_array(name: str, rows: range, struct: jax.ShapeDtypeStruct) -> Array:
        mean, std = _get_distribution(name, struct.shape, config)
        return jax.device_put(jax.random.normal(next(keys), struct.shape, struct.dtype) * std + mean, struct.sharding)

    return build_model(config, mesh, dtype, make_array, int8)


def read_corpus() -> list[str]:
    """Returns the lines of the built-in scenarios and templates."""
    files = [
        *(Path(sources.__file__).parent / "builtin" / name for name in ("heldout.jsonl", "train.jsonl")),
        *(BUILTIN_TEMPLATES[name] for name in _CORPUS_TEMPLATES),
    ]
    action = '{"action_type": "speak", "argument": "Yes."}'
    return [line for file in files for line in file.read_text(encoding="utf-8").splitlines()] + [action] * 100


def write_tokenizer(directory: Path, size: int) -> None:
    """Writes a byte-level BPE that is trained on `read_corpus()`, and padded to exactly `size` tokens."""
    backend = tokenizers.ByteLevelBPETokenizer()
    special_tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    backend.train_from_iterator(
        read_corpus(), vocab_size=size - 2, min_frequency=1, special_tokens=special_tokens, show_progress=False
    )
    spec = json.loads(backend.to_str())
    vocabulary = spec["model"]["vocab"]
    vocabulary |= {f"Ġfiller{index}": index for index in range(len(vocabulary), size - 2)}
    padded = tokenizers.Tokenizer.from_str(json.dumps(spec))
    padded.add_tokens(["<think>", "</think>"])
    padded.save(str(directory / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    (directory / "chat_template.jinja").write_text(CHAT_TEMPLATE)
