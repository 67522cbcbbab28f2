"""Tiny checkpoints of every model family, and a pair that writes valid actions without a grammar."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece

from benchmarks import synthetic
from tact_jax.engine.settings import EngineConfig
from tact_jax.evaluation.config import Hardware
from tact_jax.model.config import ModelConfig
from tact_jax.model.sharding import MeshConfig

VOCAB_SIZE = 1280
TOKENIZER_SIZE = 1250
ENGINE = EngineConfig(cache_gib=0.02, max_rows=16)
HARDWARE = Hardware(max_context=8192, mesh=MeshConfig(data=1, tensor=1), engine=ENGINE)
_GIN_BINDINGS = """
MAX_TURNS = 4
DIALOGUES_PER_BATCH = 3
LEARNING_RATE = 1e-3
Sampling.max_tokens = 64
LoraConfig.rank = 4
LoraConfig.alpha = 8
Stopping.default_updates = 1
MeshConfig.data = 1
MeshConfig.tensor = 1
EngineConfig.cache_gib = 0.02
EngineConfig.max_rows = 16
Hardware.max_context = 8192
EvalConfig.max_cases = 2
"""
_DENSE: dict[str, Any] = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_5": synthetic.make_qwen35_config("tiny", VOCAB_SIZE),
    "qwen3": _DENSE | {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True, "rope_theta": 1e6},
    "qwen2": _DENSE | {"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": False},
    "llama": _DENSE | {"model_type": "llama", "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 64}},
    "mistral": _DENSE | {"model_type": "mistral", "sliding_window": 50},
    "smollm3": _DENSE | {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": None},
}
# Single tokens that the tokenizer never produces, so that tokenizing an action's text again would change its ids.
_OPENING_TOKEN = '{"action_type":Ġ"speak",ĠĠ"argument":"'
_CLOSING_TOKENS = ('"Ġ}', '"ĠĠ}')


class TinyModels:
    """Writes checkpoints into subdirectories of `root`. Each `make_*` method returns the directory."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def make_random_model(self, family: str) -> Path:
        """A model of `family`, a key of FAMILIES, with random weights."""
        directory = self.root / family
        if not directory.exists():
            config = synthetic.write_config(directory, FAMILIES[family])
            synthetic.write_weights(directory, config, synthetic.make_random_tensors(config, 0))
            synthetic.write_tokenizer(directory, TOKENIZER_SIZE)
        return directory

    def make_action_model(self, seed: int, family: str = "qwen3_5", repetition: float | None = None) -> Path:
        """A model that opens a JSON action, writes a few context-dependent words, closes it and emits EOS.

        With `repetition`, a dimension that an adapter can change favours one word: not at 0, and strongly at 1.
        """
        directory = self.root / f"action{seed}-{family}{'' if repetition is None else repetition}"
        if directory.exists():
            return directory
        config = synthetic.write_config(directory, FAMILIES[family] | {"tie_word_embeddings": False})
        action_tokens = (_OPENING_TOKEN, *_CLOSING_TOKENS)
        synthetic.write_tokenizer(directory, TOKENIZER_SIZE - len(action_tokens))
        spec = json.loads((directory / "tokenizer.json").read_text())
        vocabulary = spec["model"]["vocab"]
        for token in action_tokens:
            vocabulary[token] = len(vocabulary)
        for added_token in spec["added_tokens"][-2:]:
            added_token["id"] += len(action_tokens)
        (directory / "tokenizer.json").write_text(json.dumps(spec))
        synthetic.write_weights(directory, config, _make_action_tensors(config, seed, vocabulary, repetition))
        return directory

    def make_sentencepiece_model(self, seed: int) -> Path:
        """A random Mistral whose only tokenizer file is tokenizer.model. A bias toward `"` terminates its strings."""
        directory = self.root / f"sentencepiece{seed}"
        config = synthetic.write_config(directory, FAMILIES["mistral"] | {"sliding_window": None})
        model_proto = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(synthetic.read_corpus()),
            model_writer=model_proto,
            vocab_size=TOKENIZER_SIZE,
            model_type="bpe",
            byte_fallback=True,
            normalization_rule_name="identity",
            num_threads=1,
            minloglevel=2,
        )
        (directory / "tokenizer.model").write_bytes(model_proto.getvalue())
        template = "{{ bos_token }}[INST] {{ messages | map(attribute='content') | join('\n\n') }}[/INST]"
        settings = {
            "tokenizer_class": "LlamaTokenizer",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": template,
        }
        (directory / "tokenizer_config.json").write_text(json.dumps(settings))
        tensors = synthetic.make_random_tensors(config, seed)
        _reserve_dimensions(tensors, 1)
        quote_id = sentencepiece.SentencePieceProcessor(model_proto=model_proto.getvalue())['"']
        tensors["embed_tokens.weight"][:, 0] = 4
        tensors["lm_head.weight"][quote_id, 0] = 2
        synthetic.write_weights(directory, config, tensors)
        return directory

    def write_gin_file(self) -> Path:
        """Writes a configuration for two action models. Commands that use it share their compiled programs."""
        path = self.root / "tiny.gin"
        student = str(self.make_action_model(0))
        teacher = str(self.make_action_model(1))
        path.write_text(f"TrainConfig.student = {student!r}\nTrainConfig.teacher = {teacher!r}\n{_GIN_BINDINGS}")
        return path


def _reserve_dimensions(tensors: dict[str, np.ndarray], dimension_count: int, start: int = 0) -> None:
    """Zeroes every weight that writes these dimensions of the residual stream, and the LM head's that read them."""
    dimensions = slice(start, start + dimension_count)
    for name, array in tensors.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            array[dimensions] = 0
    tensors["embed_tokens.weight"][:, dimensions] = 0
    tensors["lm_head.weight"][:, dimensions] = 0


def _make_action_tensors(
    config: ModelConfig, seed: int, vocabulary: dict[str, int], repetition: float | None
) -> dict[str, np.ndarray]:
    """Three reserved dimensions hold a state machine: before the action, inside its argument, and after it."""
    opening_ids = [vocabulary[_OPENING_TOKEN]]
    closing_ids = [vocabulary[token] for token in _CLOSING_TOKENS]
    long_words = (token for token in vocabulary if token[0] == "Ġ" and token[1:].isalpha() and len(token) > 5)
    word_ids = sorted(vocabulary[token] for token in long_words)[:10]
    before, inside, after = range(3)
    tensors = synthetic.make_random_tensors(config, seed)
    _reserve_dimensions(tensors, 3)
    tensors["norm.weight"][:3] = 1 - config.norm_offset
    embedding = tensors["embed_tokens.weight"]
    embedding[:, before] = 4
    embedding[opening_ids + word_ids + closing_ids, before] = 0
    embedding[opening_ids + word_ids, inside] = 4
    embedding[closing_ids, after] = 4
    lm_head = tensors["lm_head.weight"]
    lm_head[opening_ids, before] = 12
    lm_head[word_ids + closing_ids, inside] = 12
    lm_head[vocabulary["<|im_end|>"], after] = 12
    lm_head[:, 3:] *= 0.5
    if repetition is not None:
        _reserve_dimensions(tensors, 1, start=3)
        embedding[:, 3] = 0.3 * repetition
        lm_head[word_ids[0], 3] = 64
        lm_head[closing_ids, 3] = 40
    return tensors
