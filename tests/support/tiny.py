"""Tiny models, and configurations for them. Tests that share these shapes share their compiled programs."""

import jax.numpy as jnp
import numpy as np

from benchmarks.tiny_models import ENGINE, FAMILIES, HARDWARE, TOKENIZER_SIZE, TinyModels
from tact_jax.dialogue.environment import Rules
from tact_jax.evaluation.config import EvalConfig
from tact_jax.language_model import Sampling
from tact_jax.model.checkpoint import Checkpoint
from tact_jax.model.config import read_config
from tact_jax.model.lora import LoraConfig
from tact_jax.model.sharding import MeshConfig
from tact_jax.training.config import TrainConfig
from tact_jax.training.update import UpdateConfig

__all__ = ["ENGINE", "FAMILIES", "HARDWARE", "TOKENIZER_SIZE", "Models", "load_model", "make_token_ids"]


def make_token_ids(count, seed):
    return np.random.default_rng(seed).integers(3, 1200, count).tolist()


def load_model(directory, data=1, tensor=1, dtype="float32", int8=False):
    mesh = MeshConfig(data=data, tensor=tensor).build_mesh()
    return Checkpoint.from_name(str(directory)).load_model(read_config(directory), mesh, jnp.dtype(dtype), int8)


class Models(TinyModels):
    """The `models` fixture."""

    def make_train_config(self, **changes):
        """Matches the configuration of `write_gin_file`."""
        settings = {
            "student": str(self.make_action_model(0)),
            "teacher": str(self.make_action_model(1)),
            "dialogues_per_batch": 3,
            "rules": Rules(max_turns=4),
            "sampling": Sampling(max_tokens=64),
            "lora": LoraConfig(rank=4, alpha=8),
            "update": UpdateConfig(learning_rate=1e-3),
            "mesh": MeshConfig(data=1, tensor=1),
            "engine": ENGINE,
        }
        return TrainConfig(**settings | changes)

    def make_eval_config(self, **changes):
        settings = {"agent": str(self.make_action_model(0)), "sampling": Sampling(max_tokens=64), "hardware": HARDWARE}
        return EvalConfig(**settings | changes)
