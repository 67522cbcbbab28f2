"""A model's config and tokenizer, loaded and validated before its weights are read."""

import dataclasses
import math

from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.errors import UserError
from tact_jax.model import peft
from tact_jax.model.checkpoint import Checkpoint
from tact_jax.model.config import ModelConfig, read_config
from tact_jax.model.weights import get_checkpoint_specs


@dataclasses.dataclass(frozen=True)
class PretrainedModel:
    """A base model's files. It holds no weights: `checkpoint.load_model` reads them."""

    checkpoint: Checkpoint
    config: ModelConfig
    tokenizer: ChatTokenizer

    @classmethod
    def from_name(cls, name: str) -> PretrainedModel:
        """`name` is a directory or a Hugging Face model id. Raises UserError if the model is unusable."""
        checkpoint = Checkpoint.from_name(name)
        if (checkpoint.directory / peft.CONFIG).exists():
            raise UserError(
                f"{name} has {peft.CONFIG}, so it is a PEFT adapter and not a whole model. Name its base model here. "
                "To continue training the adapter, also set TrainConfig.start_from."
            )
        config = read_config(checkpoint.directory)
        tokenizer = ChatTokenizer(checkpoint.directory)
        if tokenizer.size > config.vocab_size:
            raise UserError(
                f"Model {name!r} has {config.vocab_size} embeddings for a tokenizer of {tokenizer.size} tokens."
            )
        return cls(checkpoint, config, tokenizer)

    def require_same_tokens(self, teacher: PretrainedModel) -> None:
        """Raises UserError unless `teacher` encodes every prompt as this model does."""
        if difference := self.tokenizer.describe_difference(teacher.tokenizer):
            raise UserError(
                f"The student {self.checkpoint.name!r} and the teacher {teacher.checkpoint.name!r} must read the same "
                f"tokens, but {difference}. Choose two models of one family."
            )

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(spec.shape) for spec in get_checkpoint_specs(self.config).values())
