"""Makes random weights produce a realistic batch: each call runs on the engine, and then its output is replaced."""

import dataclasses
import random
from collections.abc import Sequence

from benchmarks.synthetic import read_corpus
from tact_jax.dialogue.actions import Action
from tact_jax.engine.request import Request
from tact_jax.inference.local_model import LocalModel
from tact_jax.language_model import Completion, OutputFormat, Prompt, RequestOrigin, Sampling
from tact_jax.training.trainer import Trainer
from tact_jax.utils.seeds import derive_seed

MEAN_LENGTH = 40
MAX_LENGTH_DEVIATION = 15
# With random goal supports, about 44% of nodes are admitted if proposals are this many tokens longer.
_PROPOSAL_EXTRA_TOKENS = 3


class ScriptedModel(LocalModel):
    """Shares the engine of `model`. It samples valid actions of seeded lengths, and returns random goal supports."""

    def __init__(self, model: LocalModel) -> None:
        vars(self).update(vars(model))
        words = sorted({word for line in read_corpus() for word in line.split() if word.isascii() and word.isalpha()})
        self._word_ids = [ids[0] for word in words if len(ids := self.encode(f" {word}")) == 1]
        self._opening = self.encode(Action("speak").as_json().removesuffix('"}'))
        self._closing = self.encode('"}')

    async def sample(
        self, prompt: Prompt, sampling: Sampling, seed: int, output_format: OutputFormat | None, origin: RequestOrigin
    ) -> Completion:
        rng = random.Random(derive_seed(seed, *(message["content"] for message in prompt.messages)))
        length = MEAN_LENGTH + rng.randint(-MAX_LENGTH_DEVIATION, MAX_LENGTH_DEVIATION)
        if origin.purpose == "propose":
            length += _PROPOSAL_EXTRA_TOKENS
        request: Request = dataclasses.replace(
            await self._make_request(prompt, None, origin),
            sampling=Sampling(max_tokens=length),
            seed=seed,
            eos_token_ids=frozenset(),
        )
        sampled = await self._run_request(request)
        words = rng.choices(self._word_ids, k=length - len(self._opening) - len(self._closing) - 1)
        ids = [*self._opening, *words, *self._closing]
        eos_token_id = min(self.tokenizer.eos_token_ids)
        return dataclasses.replace(sampled, token_ids=[*ids, eos_token_id], text=self.tokenizer.decode(ids), ended=True)

    async def score(
        self, prompt: Prompt, token_ids: Sequence[int], output_format: OutputFormat | None, origin: RequestOrigin
    ) -> Completion:
        scored = await super().score(prompt, token_ids, output_format, origin)
        if origin.purpose != "goal":
            return scored
        support = -random.Random(derive_seed(*scored.prompt_ids)).random()
        return dataclasses.replace(scored, logprobs=[support] * len(token_ids))


def install_scripted_models(trainer: Trainer) -> None:
    """Wraps the student and the teacher of `trainer` in ScriptedModel."""
    assert isinstance(trainer.teacher, LocalModel)
    trainer.student = ScriptedModel(trainer.student)
    trainer.teacher = ScriptedModel(trainer.teacher)
