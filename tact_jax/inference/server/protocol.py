"""The request bodies of the OpenAI API, with vLLM's extensions. A parameter that is not implemented is rejected."""

from typing import Annotated, Any, Literal, Self

import pydantic
import pydantic_core
from pydantic import Field, NonNegativeInt, PositiveInt

from tact_jax.engine.top_logprobs import MAX_TOP_LOGPROBS
from tact_jax.inference.server.errors import ApiError

# Parameters that are accepted only with a value at which they have no effect.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "annotations": ([],),
    "best_of": (1,),
    "chat_template_kwargs": ({"enable_thinking": False}, {}),
    "frequency_penalty": (0,),
    "include_obfuscation": (False,),
    "include_stop_str_in_output": (False,),
    "logit_bias": ({},),
    "min_p": (0,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "presence_penalty": (0,),
    "reasoning_effort": ("none",),
    "repetition_penalty": (1,),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "tool_calls": ([],),
    "tool_choice": ("none",),
    "tools": ([],),
}
_MAX_FORMAT_LENGTH = 2**16

type TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
type StopString = Annotated[str, Field(min_length=1, max_length=1024)]
type Pattern = Annotated[str, Field(max_length=_MAX_FORMAT_LENGTH)]
# Without `fail_fast`, a long list of the wrong type would produce one error for each item.
type TokenIds = Annotated[list[int], Field(fail_fast=True)]
type Texts = Annotated[list[str], Field(fail_fast=True)]


class Body(pydantic.BaseModel):
    """A JSON object in which null means the default, and an unknown key is an error."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @classmethod
    def parse_body(cls, body: bytes) -> Self:
        """Raises ApiError, which names the parameter, if `body` is invalid."""
        try:
            return cls.model_validate(pydantic_core.from_json(body))
        except pydantic.ValidationError as validation_error:
            # Of a union's alternatives, the one with the longest location matched best.
            error = max(validation_error.errors(include_input=False), key=lambda error: len(error["loc"]))
            path = [
                str(part)[:100]
                for part in error["loc"]
                if "[" not in str(part) and part not in ("str", "constrained-str")
            ]
            param = ".".join(path) or None
            if error["type"] == "extra_forbidden":
                raise ApiError(f"Unsupported parameter: {param}.", param=param, code="unsupported_parameter") from None
            raise ApiError(f"Invalid {param or 'request body'}: {error['msg']}.", param=param) from None
        except ValueError as json_error:
            raise ApiError(f"The request body is not valid JSON: {json_error}.") from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _remove_defaults(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        for name, neutral_values in _NEUTRAL_VALUES.items():
            if name in fields and fields.pop(name) not in neutral_values:
                supported = pydantic_core.to_json(neutral_values[0]).decode()
                raise ApiError(
                    f"Unsupported value: {name} can only be {supported}.", param=name, code="unsupported_value"
                )
        return fields


class TextPart(Body):
    """A part of a message's content."""

    type: Literal["text"]
    text: str


class ChatMessage(Body):
    """One message of a chat."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _require_text_parts(cls, content: Any) -> Any:
        for part in content if isinstance(content, list) else ():
            if not isinstance(part, dict) or part.get("type") != "text":
                message = 'Unsupported value: each content part must be an object with "type": "text".'
                raise ApiError(message, param="messages", code="unsupported_value")
        return content


type Messages = Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]


class StreamOptions(Body):
    """`include_usage` adds a last chunk with the token counts."""

    include_usage: bool = False


class JsonSchemaFormat(Body):
    """The schema is enforced whether or not `strict` is set."""

    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = True


class ResponseFormat(Body):
    """OpenAI's output constraint."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(Body):
    """vLLM's output constraint. Exactly one field must be set."""

    regex: Pattern | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="json")
    choice: Annotated[Texts, Field(min_length=1)] | None = None


class OutputFormatBody(Body):
    """An `OutputFormat`."""

    openings: Annotated[list[Pattern], Field(max_length=64)]
    pattern: Pattern


class TeacherOptions(Body):
    """The `tact` field of a completion request, with which a training run gets the results of a local teacher."""

    revision: str  # The request fails unless the server has these weights.
    output_format: OutputFormatBody | None = None
    score_start: PositiveInt | None = None  # Scores the prompt from this index, and generates nothing.
    history_end: NonNegativeInt | None = None  # `Request.cacheable_prefix_length`.


class ModelRequest(Body):
    """A request that may name the served model."""

    model: str | None = None


class GenerationRequest(ModelRequest):
    """The parameters that chat and text completions share."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # 0 and -1 disable it.
    seed: int | None = None
    n: PositiveInt = 1
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=1024)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    # By OpenAI's definition, these do not affect the response.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] | None = None

    @property
    def top_logprob_count(self) -> int | None:
        """The number of alternatives to return for each token, or None to return no log-probabilities."""
        raise NotImplementedError


class ChatCompletionRequest(GenerationRequest):
    """The body of POST /v1/chat/completions."""

    messages: Messages
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @property
    def top_logprob_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @pydantic.model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs requires logprobs: true.", param="top_logprobs")
        return self


class CompletionRequest(GenerationRequest):
    """The body of POST /v1/completions."""

    prompt: str | TokenIds | Texts | Annotated[list[TokenIds], Field(fail_fast=True)]
    max_tokens: NonNegativeInt = 16
    echo: bool = False
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    add_special_tokens: bool = True
    tact: TeacherOptions | None = None

    @property
    def top_logprob_count(self) -> int | None:
        return self.logprobs

    @pydantic.model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ApiError("max_tokens must be at least 1, unless echo is true.", param="max_tokens")
        if self.stream and (self.prompt_logprobs is not None or self.tact):
            raise ApiError("stream cannot be combined with prompt_logprobs or tact.", param="stream")
        if self.echo and self.tact:
            raise ApiError("echo cannot be combined with tact.", param="echo")
        return self


class TokenizeRequest(ModelRequest):
    """The body of POST /tokenize. It has either `prompt` or `messages`."""

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True  # For `prompt`. A chat template adds its own.


class DetokenizeRequest(ModelRequest):
    """The body of POST /detokenize."""

    tokens: TokenIds
