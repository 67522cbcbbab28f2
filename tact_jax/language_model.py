"""The interface between the method and a model: sample a completion of messages, or score token ids."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, Protocol, TypedDict

from pydantic import Field, NonNegativeFloat, PositiveInt

from tact_jax.utils.validation import validate_fields


class Message(TypedDict):
    """A chat message. `role` is "system", "user" or "assistant"."""

    role: str
    content: str


@dataclasses.dataclass(frozen=True)
class Prompt:
    """The messages to complete.

    `render_next_prompt` returns the same prompt one exchange later, with arbitrary text in that exchange.
    The prefix that the two share is the part that is worth caching.
    """

    messages: list[Message]
    render_next_prompt: Callable[[], list[Message]] | None = None


@dataclasses.dataclass(frozen=True)
class OutputFormat:
    """A constraint on a completion: one of `openings`, then text that matches `pattern`, then an EOS token.

    An opening is fixed to its canonical tokenization. `schema` is the equivalent JSON schema, for an endpoint.
    """

    openings: tuple[str, ...]
    pattern: str
    schema: dict[str, Any] | None = dataclasses.field(default=None, compare=False)


def make_object_schema(**properties: Any) -> dict[str, Any]:
    """Returns the JSON schema of an object that has exactly these properties."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """Sampling parameters. Temperature is applied first, then top-k, then top-p."""

    temperature: NonNegativeFloat = 1.0  # 0 is greedy decoding.
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: PositiveInt | None = None
    max_tokens: PositiveInt = 512

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def is_truncated(self) -> bool:
        """Whether top-k or top-p filtering is enabled."""
        return self.top_p < 1 or self.top_k is not None


@dataclasses.dataclass(frozen=True)
class RequestOrigin:
    """Identifies a model call. Calls with the same `dialogue` go to the same replica, and so share its cache."""

    purpose: str
    dialogue: int = 0
    turn: int = 0
    branch: str | None = None

    @property
    def id(self) -> str:
        """The call's key in stored records, such as "3/2/goal/before"."""
        return "/".join(str(part) for part in (self.dialogue, self.turn, self.purpose, self.branch) if part is not None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """Sampled or scored tokens. `logprobs` and `policy_logprobs` have one entry for each of `token_ids`."""

    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]  # At temperature 1, over the whole vocabulary.
    policy_logprobs: list[float]  # After the output format, the temperature, top-k and top-p.
    text: str  # Excludes the EOS token.
    ended: bool  # Whether the last id is an EOS token.
    snapshot: int = 0  # The version of the weights.
    token_count: int | None = None  # Set by a chat endpoint, which returns no ids.
    hidden: Any = None  # The final hidden state that predicts each id, if the model is configured to return it.


class ContextLengthError(Exception):
    """The prompt and its completion exceed the model's context length. Prompts are never truncated."""


class EndpointUnavailableError(Exception):
    """An endpoint returned no usable response. Callers must not record this as an action or a score."""


class LanguageModel(Protocol):
    """A local or remote model. Await its methods in a coroutine that `event_loop.run` drives."""

    def encode(self, text: str) -> list[int]:
        """Tokenizes plain text. The result contains no special token."""

    def sample(
        self, prompt: Prompt, sampling: Sampling, seed: int, output_format: OutputFormat | None, origin: RequestOrigin
    ) -> Awaitable[Completion]:
        """Samples a completion. Raises ContextLengthError or EndpointUnavailableError."""

    def score(
        self, prompt: Prompt, token_ids: Sequence[int], output_format: OutputFormat | None, origin: RequestOrigin
    ) -> Awaitable[Completion]:
        """Returns the log-probabilities of `token_ids` as the completion of `prompt`. Raises as `sample` does."""
