"""A float64 NumPy decoder with no cache, chunks or batching. test_parity compares it with transformers."""

import functools

import numpy as np
import safetensors.numpy
from scipy.special import expit, log_softmax, softmax

from benchmarks.tiny_models import TOKENIZER_SIZE
from tact_jax.model.config import LINEAR_ATTENTION, read_config


def compute_log_distributions(directory, tokens, adapter=None, scale=2.0):
    """Returns the log-probabilities of the next token after each of `tokens`, with `adapter` merged at `scale`."""
    config, tensors = _read_checkpoint(directory)
    tensors = _merge_adapter(tensors, adapter or {}, scale)
    hidden = tensors["embed_tokens"][tokens]
    for index, layer_type in enumerate(config.layer_types):
        prefix = f"layers.{index}."
        layer = {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}
        apply_attention = functools.partial(_apply_full_attention, uses_rope=index not in config.no_rope_layers)
        if layer_type == LINEAR_ATTENTION:
            apply_attention = _apply_delta_net
        hidden = hidden + apply_attention(config, layer, _apply_norm(config, hidden, layer["input_layernorm"]))
        inputs = _apply_norm(config, hidden, layer["post_attention_layernorm"])
        activations = _apply_silu(inputs @ layer["mlp.gate_proj"].T) * (inputs @ layer["mlp.up_proj"].T)
        hidden = hidden + activations @ layer["mlp.down_proj"].T
    lm_head = tensors.get("lm_head", tensors["embed_tokens"])
    return log_softmax(_apply_norm(config, hidden, tensors["norm"]) @ lm_head.T, axis=1)


def compute_logprobs(directory, prompt, targets, **options):
    """Returns the log-probability of each of `targets` after `prompt`."""
    rows = compute_log_distributions(directory, [*prompt, *targets[:-1]], **options)[len(prompt) - 1 :]
    return rows[np.arange(len(targets)), targets]


def compute_policy_distributions(directory, prompt, targets, adapter=None, temperature=1.0):
    """Returns a tiny model's log-distribution before each of `targets`, over the tokens that have text."""
    rows = compute_log_distributions(directory, [*prompt, *targets[:-1]], adapter)[len(prompt) - 1 :]
    return log_softmax(rows[:, :TOKENIZER_SIZE] / temperature, axis=1)


def compute_policy_logprobs(directory, prompt, targets, adapter=None, temperature=1.0):
    """Returns the entry of each of `targets` in `compute_policy_distributions`."""
    return compute_policy_distributions(directory, prompt, targets, adapter, temperature)[range(len(targets)), targets]


@functools.cache
def _read_checkpoint(directory):
    tensors = {}
    for file in directory.glob("*.safetensors"):
        for key, array in safetensors.numpy.load_file(file).items():
            name = key.removeprefix("model.").removeprefix("language_model.").removesuffix(".weight")
            tensors[name] = array.astype(float)
    return read_config(directory), tensors


def _merge_adapter(tensors, adapter, scale):
    merged = dict(tensors)
    for key, factors in adapter.items():
        names = sorted((name for name in tensors if name.endswith(f".{key}")), key=lambda name: int(name.split(".")[1]))
        for name, a, b in zip(names, np.asarray(factors["a"], float), np.asarray(factors["b"], float), strict=True):
            merged[name] = tensors[name] + scale * b @ a
    return merged


def _apply_silu(inputs):
    return inputs * expit(inputs)


def _normalize_rms(config, inputs):
    return inputs / np.sqrt((inputs * inputs).mean(-1, keepdims=True) + config.rms_norm_eps)


def _apply_norm(config, inputs, weight):
    return _normalize_rms(config, inputs) * (weight + config.norm_offset)


def _apply_rotary_embedding(config, heads):
    half = config.rotary_dim // 2
    frequencies = config.rope_theta ** -(np.arange(half) / half)
    if config.rope_scaling:  # With the factors of the tiny Llama.
        cycle_counts = config.rope_scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
        smooth_factor = np.clip((cycle_counts - 1) / 3, 0, 1)
        frequencies = smooth_factor * frequencies + (1 - smooth_factor) * frequencies / 8
    angles = np.arange(len(heads))[:, None, None] * frequencies
    rotated = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * np.exp(1j * angles)
    return np.concatenate([rotated.real, rotated.imag, heads[..., 2 * half :]], axis=-1)


def _apply_full_attention(config, layer, inputs, uses_rope):
    token_count = len(inputs)
    head_dim = config.head_dim
    group_size = config.num_attention_heads // config.num_key_value_heads
    queries, keys, values = (
        inputs @ layer[f"self_attn.{name}_proj"].T + layer.get(f"self_attn.{name}_proj.bias", 0) for name in "qkv"
    )
    queries, gate = np.split(queries.reshape(token_count, config.num_attention_heads, -1), [head_dim], axis=-1)
    keys = np.repeat(keys.reshape(token_count, -1, head_dim), group_size, axis=1)
    values = np.repeat(values.reshape(token_count, -1, head_dim), group_size, axis=1)
    if config.qk_norm:
        queries = _apply_norm(config, queries, layer["self_attn.q_norm"])
        keys = _apply_norm(config, keys, layer["self_attn.k_norm"])
    if uses_rope:
        queries = _apply_rotary_embedding(config, queries)
        keys = _apply_rotary_embedding(config, keys)
    distances = np.subtract.outer(np.arange(token_count), np.arange(token_count))
    mask = (distances >= 0) & (distances < (config.sliding_window or token_count))
    scores = queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0) / np.sqrt(head_dim)
    weights = softmax(np.where(mask, scores, -np.inf), axis=-1)
    outputs = (weights @ values.transpose(1, 0, 2)).transpose(1, 0, 2)
    if config.attention_gate:
        outputs = outputs * expit(gate)
    return outputs.reshape(token_count, -1) @ layer["self_attn.o_proj"].T


def _apply_delta_net(config, layer, inputs):
    layer = {name.removeprefix("linear_attn."): array for name, array in layer.items()}
    token_count = len(inputs)
    head_count = config.linear_num_value_heads
    key_head_dim = config.linear_key_head_dim
    key_dim = config.linear_num_key_heads * key_head_dim

    def normalize_heads(flat_heads):
        group_size = head_count // config.linear_num_key_heads
        heads = np.repeat(flat_heads.reshape(token_count, -1, key_head_dim), group_size, axis=1)
        return heads / np.sqrt((heads * heads).sum(-1, keepdims=True) + 1e-6)

    mixed_qkv = np.pad(inputs @ layer["in_proj_qkv"].T, ((3, 0), (0, 0)))
    convolved = sum(mixed_qkv[offset : offset + token_count] * layer["conv1d"][:, 0, offset] for offset in range(4))
    queries, keys, values = np.split(_apply_silu(convolved), [key_dim, 2 * key_dim], axis=1)
    queries = normalize_heads(queries)
    keys = normalize_heads(keys)
    values = values.reshape(token_count, head_count, -1)
    betas = expit(inputs @ layer["in_proj_b"].T)
    decays = np.exp(-np.exp(layer["A_log"]) * np.logaddexp(0, inputs @ layer["in_proj_a"].T + layer["dt_bias"]))
    state = np.zeros((head_count, key_head_dim, config.linear_value_head_dim))
    outputs = []
    for query, key, value, beta, decay in zip(queries, keys, values, betas, decays, strict=True):
        state = state * decay[:, None, None]
        delta = beta[:, None] * (value - np.einsum("hkv,hk->hv", state, key))
        state = state + key[:, :, None] * delta[:, None]
        outputs.append(np.einsum("hkv,hk->hv", state, query) / np.sqrt(key_head_dim))
    normalized = (_normalize_rms(config, np.array(outputs)) * layer["norm"]).reshape(token_count, -1)
    return (normalized * _apply_silu(inputs @ layer["in_proj_z"].T)) @ layer["out_proj"].T
