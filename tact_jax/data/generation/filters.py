"""Detects generated text that copies the user's files, or that nearly repeats earlier generated text."""

import collections
import re
import unicodedata
from collections.abc import Iterator

from tact_jax.data.generation.source import GenerationSource

TRANSCRIPT_NGRAM_LENGTH = 6
DESCRIPTION_NGRAM_LENGTH = 10
NEAR_DUPLICATE_SIMILARITY = 0.6
_MIN_SENTENCE_WORDS = 4
_MIN_PUBLIC_NAME_COUNT = 3  # A name in this many transcripts is taken to be a product or the company.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese: each character counts as a word.
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
# Email addresses, URLs, and tokens such as order and phone numbers.
_IDENTIFIER = re.compile(r"(?<!\S)\S+@\S+|https?://\S+|(?<![\w-])(?=[\w-]*\d)[\w-]{3,}")
_SENTENCE_BOUNDARY = re.compile(r"[.!?:。！？\n]")
_LABEL = re.compile(r"^.{0,40}?:", re.MULTILINE)
_STOP_WORDS = frozenset(
    """a about an and are as at be been but by can could customer do does for from has have hello help hi how i if in
    is it m me my not of on or please s t that the their they this to was what with would you your""".split()  # noqa: SIM905
)


def split_words(text: str) -> list[str]:
    """Returns the case-folded words, without punctuation."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def redact_identifiers(text: str) -> str:
    """Replaces each email address, URL and token of three or more characters that contains a digit."""
    return _IDENTIFIER.sub("...", text)


class CopyDetector:
    """Matches text that shares a run of words with the source.

    For transcripts, it also matches a whole short sentence, an identifier, or a name that few transcripts contain.
    """

    def __init__(self, source: GenerationSource) -> None:
        ngram_length = TRANSCRIPT_NGRAM_LENGTH if source.transcripts else DESCRIPTION_NGRAM_LENGTH
        self._phrases: set[tuple[str, ...]] = set()
        for text in source.transcripts or [source.description]:
            self._phrases.update(_iter_ngrams(split_words(text), ngram_length))
        for transcript in source.transcripts:
            sentences = map(split_words, _SENTENCE_BOUNDARY.split(transcript))
            self._phrases.update(
                tuple(words) for words in sentences if _MIN_SENTENCE_WORDS <= len(words) < ngram_length
            )
            identifiers = map(split_words, _IDENTIFIER.findall(transcript))
            self._phrases.update(tuple(words[:ngram_length]) for words in identifiers if words)
        self._phrases.update((name,) for name in _find_rare_names(source.transcripts))
        self._lengths = {len(phrase) for phrase in self._phrases}

    def has_copy(self, text: str) -> bool:
        """Returns whether `text` contains a phrase of the source, ignoring letter case and punctuation."""
        words = split_words(text)
        return any(not self._phrases.isdisjoint(_iter_ngrams(words, length)) for length in self._lengths)


class DuplicateIndex:
    """An inverted index of texts, compared by the Jaccard similarity of their content words."""

    def __init__(self) -> None:
        self._word_counts: list[int] = []
        self._text_indices_by_word: dict[str, list[int]] = collections.defaultdict(list)

    def add_text(self, text: str) -> None:
        """Makes `text` a candidate for later calls of `has_near_duplicate`."""
        words = _get_content_words(text)
        for word in words:
            self._text_indices_by_word[word].append(len(self._word_counts))
        self._word_counts.append(len(words))

    def has_near_duplicate(self, text: str) -> bool:
        """Returns whether an added text has a similarity of at least NEAR_DUPLICATE_SIMILARITY to `text`."""
        words = _get_content_words(text)
        shared_counts: collections.Counter[int] = collections.Counter()
        for word in words:
            shared_counts.update(self._text_indices_by_word.get(word, ()))
        return any(
            shared_count / (len(words) + self._word_counts[index] - shared_count) >= NEAR_DUPLICATE_SIMILARITY
            for index, shared_count in shared_counts.items()
        )


def _iter_ngrams(words: list[str], length: int) -> Iterator[tuple[str, ...]]:
    return (tuple(words[start : start + length]) for start in range(len(words) - length + 1))


def _get_content_words(text: str) -> set[str]:
    """Truncation is a crude stemmer, and numbers are dropped so that a changed amount does not make a text new."""
    words = split_words(text)
    return {word.removesuffix("s")[:6] for word in words if word not in _STOP_WORDS and not word.isdigit()} or {""}


def _find_rare_names(transcripts: tuple[str, ...]) -> set[str]:
    """Returns the words that are capitalized inside a sentence or a speaker label, and are never in lower case."""
    transcript_counts: collections.Counter[str] = collections.Counter()
    generic_words = _STOP_WORDS | {"agent"}
    all_words: set[str] = set()
    for transcript in transcripts:
        sentences = [_WORD.findall(sentence) for sentence in _SENTENCE_BOUNDARY.split(transcript)]
        candidates = [word for words in sentences for word in words[1:]]
        candidates += _WORD.findall(" ".join(_LABEL.findall(transcript)))
        transcript_counts.update({word.casefold() for word in candidates if word.istitle() and len(word) > 2})
        all_words.update(_WORD.findall(redact_identifiers(transcript)))
    return {
        word
        for word, count in transcript_counts.items()
        if count < _MIN_PUBLIC_NAME_COUNT and word not in all_words and word not in generic_words
    }
