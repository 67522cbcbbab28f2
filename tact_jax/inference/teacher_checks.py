"""Checks that a server can act as the teacher: its model, its tokens, and its support for scoring."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from tact_jax.engine.chat_template import PROBE_MESSAGES
from tact_jax.engine.tokenizer import ChatTokenizer
from tact_jax.errors import RetryableError, UserError
from tact_jax.inference import completions_api
from tact_jax.inference.completions_api import DetokenizeResponse, ModelCard, ModelList, TokenizeResponse, parse_body
from tact_jax.inference.endpoint_client import EndpointClient, RequestError
from tact_jax.language_model import Message, Prompt, Sampling
from tact_jax.utils import event_loop

_IDS_PER_REQUEST = 4096
# Exercises the rules that split text: spaces, digits, contractions, JSON and several scripts.
_MIXED_TEXT_MESSAGE: Message = {
    "role": "user",
    "content": 'I\'d like  2 refunds: $1234.50!\n\n\t{"argument": "naïve café, Привет, 你好 🙂"}',
}
_SERVER_ADVICE = "A teacher must be served by vLLM or `tact serve`."


class TeacherChecker:
    """Each `check_*` method raises UserError with the reason, or RetryableError if the server is unavailable."""

    def __init__(self, client: EndpointClient, tokenizer: ChatTokenizer) -> None:
        self._client = client
        self._tokenizer = tokenizer
        self._model_name = client.endpoint.model
        self.subject = f"The teacher {client.endpoint.model} at {client.endpoint.host}"

    async def fetch_model_card(self) -> ModelCard:
        """Returns the server's card for the endpoint's model."""
        cards = (
            await self._run_check("list its models", "/models", None, functools.partial(parse_body, ModelList))
        ).data
        for card in cards:
            if card.id == self._model_name:
                return card
        names = ", ".join(repr(self._client.redact_api_key(card.id)[:100]) for card in cards[:10])
        raise UserError(f"{self.subject} is not among that server's models: {names or 'it lists none'}.")

    async def check_tokens(self) -> None:
        """Checks that every token id has the student's text, and that a rendered prompt has the student's ids."""
        token_ids = sorted(self._tokenizer.vocabulary.values())
        batches = [list(batch) for batch in itertools.batched(token_ids, _IDS_PER_REQUEST, strict=False)]
        text, _ = self._tokenizer.render_prompt(Prompt([*PROBE_MESSAGES[:1], _MIXED_TEXT_MESSAGE]))
        expected_ids, _ = self._tokenizer.encode_rendered(text, None)
        body = {"model": self._model_name, "prompt": text, "add_special_tokens": False}
        parse = functools.partial(parse_body, TokenizeResponse)
        actual_ids = (await self._run_check("tokenize text", "/../tokenize", body, parse)).tokens
        for index, (expected_id, actual_id) in enumerate(itertools.zip_longest(expected_ids, actual_ids)):
            if expected_id != actual_id:
                raise self._make_token_error(
                    f"token {index} of a test prompt has id {expected_id} for the student and {actual_id} on the server"
                )
        await event_loop.gather(map(self._check_token_texts, batches), self._client.endpoint.concurrency)

    async def _check_token_texts(self, token_ids: list[int]) -> None:
        body = {"model": self._model_name, "tokens": token_ids}
        parse = functools.partial(parse_body, DetokenizeResponse)
        actual = (await self._run_check("detokenize the student's token ids", "/../detokenize", body, parse)).prompt
        expected = self._tokenizer.decode(token_ids)
        # transformers may remove spaces before punctuation (clean_up_tokenization_spaces).
        if actual.replace(" ", "") == expected.replace(" ", ""):
            return
        if len(token_ids) > 1:  # Bisects, to name the first id that differs.
            middle = len(token_ids) // 2
            await self._check_token_texts(token_ids[:middle])
            await self._check_token_texts(token_ids[middle:])
            raise self._make_token_error(f"ids {token_ids[0]} to {token_ids[-1]} decode to different text")
        actual = self._client.redact_api_key(actual)[:100]
        raise self._make_token_error(f"id {token_ids[0]} is {expected!r} for the student and {actual!r} on the server")

    async def check_completions(self, card: ModelCard) -> None:
        """Checks that the server scores token ids, and returns the ids that it samples."""
        prompt_ids, _ = self._tokenizer.encode_prompt(Prompt(PROBE_MESSAGES))
        token_ids = self._tokenizer.encode("Hello, how can I help?")
        request = completions_api.build_score_request(
            card, prompt_ids, token_ids, temperature=1.0, output_format=None, cacheable_prefix_length=None
        )
        parse = functools.partial(completions_api.parse_score_response, request, len(token_ids))
        await self._run_check("score tokens with prompt_logprobs", "/completions", request, parse)
        request = completions_api.build_sample_request(
            card,
            prompt_ids,
            sampling=Sampling(max_tokens=1),
            seed=0,
            stop_token_ids=sorted(self._tokenizer.eos_token_ids),
            output_format=None,
            cacheable_prefix_length=None,
        )
        parse = functools.partial(completions_api.parse_sample_response, request)
        await self._run_check("sample with return_token_ids", "/completions", request, parse)

    async def _run_check[T](self, action: str, path: str, body: dict[str, Any] | None, parse: Callable[[str], T]) -> T:
        async def send_request() -> T:
            response = await self._client.send_json(path, body)
            if response.status_code in (404, 405, 501):  # The route is missing, so retrying cannot help.
                raise RequestError(f"status {response.status_code}: {response.text}", is_transient=False)
            self._client.raise_for_status(response)
            return parse(response.text)

        try:
            return await self._client.request_with_retries(send_request)
        except RequestError as error:
            if error.is_transient:
                raise RetryableError(f"{self.subject} is unavailable: {error}") from None
            raise UserError(f"{self.subject} cannot {action}: it returned {error}. {_SERVER_ADVICE}") from None

    def _make_token_error(self, difference: str) -> UserError:
        return UserError(
            f"{self.subject} must use the student's tokens, but {difference}. Choose two models of one family."
        )
