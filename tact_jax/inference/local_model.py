"""The `LanguageModel` that runs in this process."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from tact_jax.engine.engine import Engine
from tact_jax.engine.request import Request
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.errors import UserError
from tact_jax.language_model import Completion, OutputFormat, Prompt, RequestOrigin, Sampling
from tact_jax.model.weights import Model
from tact_jax.utils import event_loop
from tact_jax.utils.prefixes import get_common_prefix_length


class LocalModel:
    """Implements `LanguageModel` with an engine. Pass `engine` as a backend to `event_loop.run`."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: ChatTokenizer,
        keep_hidden: tuple[str, ...] = (),
        score_temperatures: Mapping[str, float] | None = None,
    ) -> None:
        """Calls for the purposes in `keep_hidden` also return their final hidden states.

        `score_temperatures` maps a purpose to the temperature of the `policy_logprobs` that `score` returns for it.
        The default is 1.
        """
        self.engine = engine
        self.tokenizer = tokenizer
        self._keep_hidden = keep_hidden
        self._score_temperatures = score_temperatures or {}
        self._snapshot = 0

    def update_weights(self, model: Model, snapshot: int) -> None:
        """Switches to the weights of `model`, and clears the prefix cache. Completions then report `snapshot`."""
        self.engine.reset(model)
        self._snapshot = snapshot

    def encode(self, text: str) -> list[int]:
        """See `LanguageModel.encode`."""
        return self.tokenizer.encode(text)

    async def sample(
        self, prompt: Prompt, sampling: Sampling, seed: int, output_format: OutputFormat | None, origin: RequestOrigin
    ) -> Completion:
        """See `LanguageModel.sample`."""
        request = await self._make_request(prompt, output_format, origin)
        return await self._run_request(dataclasses.replace(request, sampling=sampling, seed=seed))

    async def score(
        self, prompt: Prompt, token_ids: Sequence[int], output_format: OutputFormat | None, origin: RequestOrigin
    ) -> Completion:
        """See `LanguageModel.score`."""
        request = await self._make_request(prompt, output_format, origin)
        sampling = Sampling(temperature=self._score_temperatures.get(origin.purpose, 1.0))
        return await self._run_request(dataclasses.replace(request, targets=token_ids, sampling=sampling))

    async def compute_answer_probabilities(
        self, prompt: Prompt, answers: Sequence[str], origin: RequestOrigin
    ) -> Float[np.ndarray, " answers"]:
        """Returns the probability that the completion starts with each answer, given that it starts with one of them.

        A completion counts only for the longest answer that it starts with: "10" is not also "1".
        """
        request = await self._make_request(prompt, None, origin)
        encoded = [self.encode(answer) for answer in answers]
        # The answers' common opening joins the prompt, where the prefix cache computes it once.
        shared_count = get_common_prefix_length(np.array(min(encoded)[:-1]), np.array(max(encoded)[:-1]))
        request = dataclasses.replace(request, prompt=[*request.prompt, *encoded[0][:shared_count]])
        # A request saves one recurrent state: the first where other prompts diverge, and the rest at the end.
        requests = [request] + [dataclasses.replace(request, cacheable_prefix_length=None)] * (len(answers) - 1)
        completions = await event_loop.gather(
            self._run_request(dataclasses.replace(answer_request, targets=ids[shared_count:]))
            for answer_request, ids in zip(requests, encoded, strict=True)
        )
        logprobs = np.array([sum(completion.logprobs) for completion in completions])
        return _normalize_answers(encoded, np.exp(logprobs - logprobs.max()))

    async def _make_request(self, prompt: Prompt, output_format: OutputFormat | None, origin: RequestOrigin) -> Request:
        if not self.engine.model.config.recurrent:
            prompt = Prompt(prompt.messages)  # A KV cache can be split anywhere, so the next prompt is not needed.
        rendered = self.tokenizer.render_prompt(prompt)
        ids, cacheable_prefix_length = await event_loop.run_in_thread(self.tokenizer.encode_rendered, *rendered)
        return Request(
            prompt=ids,
            eos_token_ids=self.tokenizer.eos_token_ids,
            grammar_state=self.engine.grammar.get_initial_state(output_format),
            cacheable_prefix_length=cacheable_prefix_length,
            origin=origin,
            keep_hidden=origin.purpose in self._keep_hidden,
        )

    async def _run_request(self, request: Request) -> Completion:
        output = await self.engine.add_request(request)
        if not all(map(math.isfinite, output.logprobs)):
            raise UserError(
                f"The model gave a non-finite score in a call for {request.origin.purpose!r}. "
                "Its weights are damaged, or training has diverged: lower LEARNING_RATE."
            )
        ended = output.tokens[-1] in request.eos_token_ids
        return Completion(
            prompt_ids=list(request.prompt),
            token_ids=output.tokens,
            logprobs=output.logprobs,
            policy_logprobs=output.policy_logprobs,
            text=self.tokenizer.decode(output.tokens[:-1] if ended else output.tokens),
            ended=ended,
            snapshot=self._snapshot,
            hidden=np.stack(output.hidden) if output.hidden else None,
        )


def _normalize_answers(
    answers: Sequence[list[int]], prefix_probabilities: Float[np.ndarray, " answers"]
) -> Float[np.ndarray, " answers"]:
    """Subtracts each answer's probability from that of the longest other answer that is a prefix of it."""
    indices = {tuple(ids): index for index, ids in enumerate(answers)}
    probabilities = prefix_probabilities.copy()
    for ids, probability in zip(answers, prefix_probabilities, strict=True):
        prefixes = (tuple(ids[:length]) for length in range(len(ids) - 1, 0, -1))
        if parent := next((prefix for prefix in prefixes if prefix in indices), None):
            probabilities[indices[parent]] -= probability
    probabilities = probabilities.clip(0)  # Rounding can leave a small negative value.
    return np.asarray(probabilities / probabilities.sum())
