"""Chat templates and token ids. Text from users and models is never encoded as a special token."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers
from jaxtyping import Int

from tact_jax.engine.chat_template import DEFAULT_DATE, PROBE_MESSAGES, ChatTemplate
from tact_jax.errors import UserError
from tact_jax.language_model import Message, Prompt
from tact_jax.model.config import read_json_object
from tact_jax.utils.prefixes import get_common_prefix_length

# A Unicode noncharacter. Inserted in a special token's text, it prevents the tokenizer and the chat template from
# matching that token. The normalizer then removes it, so the original text is encoded as ordinary tokens.
_ESCAPE_CHARACTER = "\ufdd0"
_COMMON_EOS_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|end_of_text|>")
# SmolLM3's template obeys these in a system message, and removes them from it.
_TEMPLATE_COMMANDS = ("/think", "/no_think", "/system_override")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class ChatTokenizer:
    """A model's tokenizer and chat template. Special tokens in a prompt come only from the template."""

    def __init__(self, directory: Path, model_directory: Path | None = None) -> None:
        """config.json selects the tokenizer's class. For an adapter, which has none, pass its base model's directory.

        Raises UserError if the tokenizer or its chat template is missing or unusable.
        """
        import transformers

        try:
            config = model_directory and transformers.AutoConfig.from_pretrained(model_directory)
            self._hf_tokenizer = transformers.AutoTokenizer.from_pretrained(
                directory, config=config, trust_remote_code=False
            )
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise UserError(f"Cannot load a tokenizer from {directory}: {error}") from error
        if not self._hf_tokenizer.chat_template:
            raise UserError(f"{directory} has no chat template. Use an instruction-tuned model.")
        self.class_name = type(self._hf_tokenizer).__name__
        self.template = ChatTemplate.from_tokenizer(self._hf_tokenizer)
        self._spec = json.loads(self._hf_tokenizer.backend_tokenizer.to_str())
        added_tokens = self._spec["added_tokens"]
        special_tokens = [token for token in added_tokens if token["special"] or token["content"][0] in "<["]
        self._special_token_ids = {token["id"] for token in special_tokens}
        special_texts = [token["content"] for token in special_tokens]
        special_texts += [command for command in _TEMPLATE_COMMANDS if f'"{command}"' in self.template.source]
        self._special_token_start = re.compile(
            "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in special_texts)
        )
        for token in special_tokens:
            token["normalized"] = False
        remove_escapes = {"type": "Replace", "pattern": {"String": _ESCAPE_CHARACTER}, "content": ""}
        normalizer = {"type": "Sequence", "normalizers": [remove_escapes, *filter(None, [self._spec["normalizer"]])]}
        self._backend = tokenizers.Tokenizer.from_str(
            json.dumps({**self._spec, "normalizer": normalizer, "truncation": None, "padding": None})
        )
        self.vocabulary: dict[str, int] = self._backend.get_vocab()
        self.size = max(self.vocabulary.values()) + 1
        if len(self.vocabulary) <= len(added_tokens):
            raise UserError(f"{directory} has no tokenizer vocabulary. It needs tokenizer.json or tokenizer.model.")
        self.eos_token_ids = self._find_eos_token_ids(directory)

    def _find_eos_token_ids(self, directory: Path) -> frozenset[int]:
        # No single file lists them all: Qwen3.5-4B's config.json omits the end-of-turn token.
        candidates = [self._hf_tokenizer.eos_token_id, *(self.vocabulary.get(name) for name in _COMMON_EOS_TOKENS)]
        for path in (directory / "config.json", directory / "generation_config.json"):
            settings = read_json_object(path)
            configured_ids = settings.get("text_config", settings).get("eos_token_id")
            candidates += configured_ids if isinstance(configured_ids, list) else [configured_ids]
        return frozenset(self._special_token_ids.intersection(candidates))

    @functools.cached_property
    def end_of_turn_token_id(self) -> int:
        """The EOS token that the chat template writes after an assistant message."""
        text = self._render_messages(
            [*PROBE_MESSAGES, {"role": "assistant", "content": "Farewell"}, PROBE_MESSAGES[-1]]
        )
        suffix = self._backend.encode(text.partition("Farewell")[2], add_special_tokens=False).ids
        return int(next((token for token in suffix if token in self.eos_token_ids), self._hf_tokenizer.eos_token_id))

    def _escape_special_tokens(self, text: str) -> str:
        return self._special_token_start.sub(rf"\g<0>{_ESCAPE_CHARACTER}", text)

    def _render_messages(self, messages: list[Message]) -> str:
        return self.template.render(
            [
                {"role": message["role"], "content": self._escape_special_tokens(message["content"])}
                for message in messages
            ]
        )

    def encode(self, text: str) -> list[int]:
        """Tokenizes plain text. The result contains no special token."""
        ids: list[int] = self._backend.encode(self._escape_special_tokens(text), add_special_tokens=False).ids
        return ids

    def encode_raw(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Tokenizes text in which special tokens are spelled out. `add_special_tokens` adds any BOS token."""
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def encode_prompt(self, prompt: Prompt) -> tuple[list[int], int | None]:
        """Returns the token ids, and how many of them the next prompt shares (None if that prompt is unknown)."""
        return self.encode_rendered(*self.render_prompt(prompt))

    def render_prompt(self, prompt: Prompt) -> tuple[str, int | None]:
        """Returns the text, and how many characters the next prompt shares (None if that prompt is unknown)."""
        text = self._render_messages(prompt.messages)
        if prompt.render_next_prompt is None:
            return text, None
        next_text = self._render_messages(prompt.render_next_prompt())
        return text, get_common_prefix_length(_to_code_points(text), _to_code_points(next_text))

    def encode_rendered(self, text: str, shared_length: int | None) -> tuple[list[int], int | None]:
        """Tokenizes the result of `render_prompt`. It releases the GIL, so it can run on another thread."""
        ids = self.encode_raw(text)
        if shared_length is None:
            return ids, None
        shared_count = self._count_tokens_before_suffix(ids, text[shared_length:])
        if shared_count is None:
            (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
            shared_count = bisect.bisect_right([end for _, end in encoding.offsets], shared_length)
        # The last shared token may merge with the text that follows it in the next prompt.
        return ids, max(shared_count - 1, 0)

    def _count_tokens_before_suffix(self, ids: list[int], suffix: str) -> int | None:
        """Avoids computing offsets, which is slow. Returns None unless the last tokens spell `suffix` exactly."""
        if not self._has_exact_offsets:
            return None
        remaining_byte_count = len(suffix.encode())
        count = len(ids)
        while remaining_byte_count > 0 and count:
            count -= 1
            # A byte-level token has one character for each byte. An added token may not, so the result is verified.
            remaining_byte_count -= len(self._backend.id_to_token(ids[count]) or "")
        covers_suffix = self.decode(ids[count:]).endswith(suffix)
        has_extra_token = self.decode(ids[count + 1 :]).endswith(suffix)
        return count if covers_suffix and not has_extra_token else None

    @functools.cached_property
    def _has_exact_offsets(self) -> bool:
        """Whether each token's offsets cover exactly its bytes: no space is inserted or trimmed."""
        inserts_spaces = '"add_prefix_space": true' in json.dumps(self._spec["pre_tokenizer"])
        trims_spaces = '"trim_offsets": true' in json.dumps(self._spec["post_processor"])
        return "ByteLevel" in json.dumps(self._spec["decoder"]) and not inserts_spaces and not trims_spaces

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Returns the text of `ids`."""
        return str(self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def decode_incrementally(self, ids: Sequence[int]) -> list[str]:
        """Returns the text that each id adds. It is empty for an id that ends inside a UTF-8 character."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        return [stream.step(self._backend, token) or "" for token in ids]

    def get_token_ids_by_bytes(self) -> dict[bytes, list[int]]:
        """Maps each token's bytes to the ids that decode to them. Added tokens are excluded."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        is_byte_level = "ByteLevel" in json.dumps(self._spec["decoder"])
        byte_by_symbol = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
        added_token_ids = {token["id"] for token in self._spec["added_tokens"]}
        ids_by_bytes: dict[bytes, list[int]] = {}
        for piece, token in self.vocabulary.items():
            if token in added_token_ids:
                continue
            if is_byte_level:
                token_bytes = bytes(byte_by_symbol[symbol] for symbol in piece)
            elif match := _BYTE_TOKEN.fullmatch(piece):
                token_bytes = bytes.fromhex(match[1])
            else:
                token_bytes = piece.replace("▁", " ").encode()
            ids_by_bytes.setdefault(token_bytes, []).append(token)
        return ids_by_bytes

    @functools.cached_property
    def bytes_by_token_id(self) -> dict[int, bytes]:
        """The bytes that each token decodes to, including added tokens."""
        added_tokens = {token["id"]: token["content"].encode() for token in self._spec["added_tokens"]}
        ids_by_bytes = self.get_token_ids_by_bytes()
        return {token: token_bytes for token_bytes, ids in ids_by_bytes.items() for token in ids} | added_tokens

    @property
    def fingerprint(self) -> str:
        """A hash of the vocabulary, the tokenization rules and the rendered chat template."""
        return self._compute_fingerprint(self.template)

    def match_fingerprint(self, fingerprint: str) -> bool:
        """Returns whether a run with this `fingerprint` used this tokenizer, and if so switches to its template."""
        for template in itertools.chain([self.template], self.template.iter_version_1_templates()):
            if self._compute_fingerprint(template) == fingerprint:
                self.template = template
                return True
        return False

    def _compute_fingerprint(self, template: ChatTemplate) -> str:
        digest = self._vocabulary_hash.copy()
        digest.update(f", {json.dumps(template.render(PROBE_MESSAGES))}]".encode())
        return digest.hexdigest()

    @functools.cached_property
    def _vocabulary_hash(self) -> hashlib._Hash:
        """The hash state after all but the last item of the JSON list that `fingerprint` hashes."""
        tokenization_rules = [self._spec[part] for part in ("normalizer", "pre_tokenizer")]
        content = [sorted(self.vocabulary.items()), self._spec["model"].get("merges"), tokenization_rules]
        return hashlib.sha256(json.dumps(content, sort_keys=True).removesuffix("]").encode())

    def describe_difference(self, other: ChatTokenizer) -> str | None:
        """Returns the reason why `other` may encode a prompt differently, or None if it cannot."""
        if self.vocabulary != other.vocabulary:
            differing_entries = self.vocabulary.items() ^ other.vocabulary.items()
            piece = min(differing_entries, key=lambda item: (item[1], item[0]))[0]
            token_id = self.vocabulary.get(piece)
            other_id = other.vocabulary.get(piece)
            return f"token {piece!r} has id {token_id} in one and {other_id} in the other"
        rendered, other_rendered = (
            dataclasses.replace(tokenizer.template, date=DEFAULT_DATE).render(PROBE_MESSAGES)
            for tokenizer in (self, other)
        )
        if rendered != other_rendered:
            return f"their chat templates differ: {rendered!r} against {other_rendered!r}"
        if self._vocabulary_hash.digest() != other._vocabulary_hash.digest():
            return "they split text by different rules"
        return None


def _to_code_points(text: str) -> Int[np.ndarray, " characters"]:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)
