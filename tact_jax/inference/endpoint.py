"""The settings of a model behind an OpenAI-compatible API."""

import dataclasses
import os
import re
import urllib.parse
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, StrictBool

from tact_jax.errors import UserError
from tact_jax.utils.hashing import hash_text
from tact_jax.utils.validation import validate_fields

_LONG_PATH_SEGMENT = re.compile(r"[^/]{16,}")
_MODEL_AT_URL = re.compile(r"(?:([^@]*)@)?(https?://.*)", re.DOTALL)
_BASE_URL = re.compile(
    r"https?://(\[[\da-fA-F:.]+\]|([\w-]{1,63}\.)*[\w-]{1,63}\.?)(:(?P<port>[0-9]{1,5}))?(/[^@?#\s\x00-\x1f]*)?"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Endpoint:
    """A remote model and the request policy for it. It holds the name of the API key's variable, never the key."""

    base_url: str
    model: str = ""
    api_key_env: str | None = None  # The name of the environment variable that holds the key. None: no key is sent.
    temperature: NonNegativeFloat | None = None  # If set, the only temperature that is sent.
    response_format: Literal["json_object", "json_schema"] | None = "json_object"
    max_tokens_parameter: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    # Added to the token limit of a model that counts hidden reasoning against it.
    max_reasoning_tokens: NonNegativeInt = 25_000
    # Sends top_p, top_k, min_p and repetition_penalty even at their neutral values. vLLM fills omitted ones from the
    # model's generation_config.json, and llama.cpp from its own defaults.
    override_server_sampling: StrictBool = True
    extra_body: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    concurrency: PositiveInt = 8
    attempts: PositiveInt = 5  # For one request, after transient failures.
    first_wait: NonNegativeFloat = 2.0  # Seconds. It doubles with each attempt.
    timeout: NonNegativeFloat = 300.0  # Seconds for one attempt, up to the last byte of the response.

    def __post_init__(self) -> None:
        validate_fields(self)
        # These messages omit the value, which may be an API key in the wrong field.
        url_match = _BASE_URL.fullmatch(str(self.base_url))
        if not url_match or int(url_match["port"] or 0) >= 2**16:
            raise UserError("Endpoint.base_url must be http(s)://HOST[:PORT][/PATH], with no password or query.")
        if not isinstance(self.extra_body, dict):
            raise UserError('Endpoint.extra_body must be a dict, such as {"seed": 0}.')
        if self.api_key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(self.api_key_env)):
            raise UserError("Endpoint.api_key_env must be an environment variable's name in capitals, not the key.")
        if not self.model:
            raise UserError(f"Name the model at {self.host}: write MODEL@PRESET or MODEL@URL, or bind Endpoint.model.")

    @property
    def host(self) -> str:
        return urllib.parse.urlsplit(self.base_url).netloc

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that decide the responses, as an evaluation stores them."""
        url = urllib.parse.urlsplit(self.base_url)
        path = self.redact_path(url.path.rstrip("/"))
        return self.version_1_identity | {
            "base_url": f"{url.scheme}://{url.netloc.lower()}{path}",
            "response_format": self.response_format,
            "override_server_sampling": self.override_server_sampling,
        }

    @property
    def version_1_identity(self) -> dict[str, Any]:
        return {"model": self.model, "temperature": self.temperature, "extra_body": self.extra_body}

    def redact_path(self, text: str) -> str:
        """Replaces each long segment of the URL's path by its hash, since gateways put credentials there."""
        for segment in _LONG_PATH_SEGMENT.findall(urllib.parse.urlsplit(self.base_url).path):
            text = text.replace(segment, f"sha256-{hash_text(segment)[:16]}")
        return text

    def read_api_key(self) -> str | None:
        """Returns None if `api_key_env` is None. Raises UserError if that variable holds no valid key."""
        if self.api_key_env is None:
            return None
        key = os.environ.get(self.api_key_env, "").strip()
        if not re.fullmatch(r"[!-~]+", key):
            raise UserError(f"Set the environment variable {self.api_key_env} to your key for {self.host}.")
        return key


def split_model_at_url(name: str) -> tuple[str | None, str] | None:
    """Returns the model and the base URL of `MODEL@URL` or of a bare URL, and None for any other name."""
    match = _MODEL_AT_URL.fullmatch(name)
    return (match[1], match[2]) if match else None


def parse_model_name(name: str | Endpoint) -> str | Endpoint:
    """Converts `MODEL@URL` to an Endpoint with default settings. Returns any other value unchanged."""
    if isinstance(name, str) and (parts := split_model_at_url(name)):
        return Endpoint(model=parts[0] or "", base_url=parts[1])
    return name
