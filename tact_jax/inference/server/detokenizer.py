"""Converts a completion's tokens to text as they arrive."""

from collections.abc import Sequence

from tact_jax.engine.tokenizer import ChatTokenizer

_CONTEXT_TOKENS = 5


class IncrementalDetokenizer:
    """Returns only text that is final: no partial UTF-8 character, and nothing that may start a stop string."""

    def __init__(
        self,
        tokenizer: ChatTokenizer,
        stop_strings: Sequence[str] = (),
        skip_special_tokens: bool = True,
        prompt_ids: Sequence[int] = (),
    ) -> None:
        """The text continues `prompt_ids`. Without them, SentencePiece drops the first token's leading space."""
        self.matched_stop_string: str | None = None
        self.decoded_length = 0  # In characters, including the text that is withheld.
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._skip_special_tokens = skip_special_tokens
        # A token's text can depend on the tokens before it, so the window starts with tokens that were decoded.
        self._window = list(prompt_ids[-_CONTEXT_TOKENS:])
        self._context_length = len(self._window)
        self._withheld_text = ""

    def add_token(self, token: int) -> str:
        """Returns the text that became final. After a stop string matches, call nothing else."""
        self._window.append(token)
        return self._release_text(is_last=False)

    def flush_text(self) -> str:
        """Returns the remaining text, after the last token."""
        return self._release_text(is_last=True)

    def _release_text(self, is_last: bool) -> str:
        text = self._withheld_text + self._decode_window(is_last)
        matches = [(index + len(stop), index, stop) for stop in self._stop_strings if (index := text.find(stop)) >= 0]
        if matches:
            _, index, self.matched_stop_string = min(matches)
            return text[:index]
        withheld_length = 0 if is_last else max(map(len, self._stop_strings), default=1) - 1
        released_length = max(len(text) - withheld_length, 0)
        self._withheld_text = text[released_length:]
        return text[:released_length]

    def _decode_window(self, is_last: bool) -> str:
        context_text = self._tokenizer.decode(self._window[: self._context_length], self._skip_special_tokens)
        new_text = self._tokenizer.decode(self._window, self._skip_special_tokens)[len(context_text) :]
        if not new_text or (new_text.endswith("\ufffd") and not is_last):
            return ""
        self._window = self._window[self._context_length :]
        self._context_length = len(self._window)
        self.decoded_length += len(new_text)
        return new_text
