"""Reads the input of scenario generation: a description of the agent, or transcripts of its conversations."""

import collections
import dataclasses
import re
from pathlib import Path

from tact_jax.data.conversations import read_messages
from tact_jax.data.formats import JSON_SUFFIXES
from tact_jax.data.records import read_records
from tact_jax.errors import UserError
from tact_jax.utils.seeds import shuffle_deterministically
from tact_jax.utils.text_files import read_text

MAX_DESCRIPTION_CHARACTERS = 12_000
MAX_TRANSCRIPTS = 1_000
MAX_TRANSCRIPT_CHARACTERS = 2_000
_TEXT_SUFFIXES = (".txt", ".md", ".text", ".log", "")
# Such as "Customer: ", "[10:02] Kim Lee: " or "**Agent (10:02):** ".
_SPEAKER_LABEL = re.compile(
    r"^[-*>\d \t:/.,()\[\]]{0,40}(?:[AP]M[\])]? )?([^\W\d][\w .'-]{0,30}?)(?: ?[(\[].{1,30}[)\]])?\**:\**\s",
    re.MULTILINE,
)
_CUSTOMER_LABELS = {"customer", "user", "client", "caller", "visitor", "human"}
_AGENT_LABELS = {"agent", "assistant", "support", "bot", "operator"}
_TRANSCRIPT_SEPARATOR = re.compile(r"^(?:[-=*_]{3,}|#+ ).*$", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class GenerationSource:
    """Exactly one field is non-empty. These texts are all that the model sees of the user's files."""

    description: str = ""
    transcripts: tuple[str, ...] = ()


def read_generation_source(path: Path, seed: int) -> GenerationSource:
    """Reads a file, or a directory of transcripts. Text with speaker labels is read as transcripts.

    Returns a seeded sample of MAX_TRANSCRIPTS distinct transcripts, each truncated to MAX_TRANSCRIPT_CHARACTERS.
    """
    if path.is_dir():
        files = (file for file in sorted(path.iterdir()) if file.is_file() and not file.name.startswith((".", "~$")))
        transcripts = [transcript for file in files for transcript in _read_transcripts(file)]
    elif path.suffix.lower() in _TEXT_SUFFIXES and not _is_transcript(text := read_text(path).strip()):
        if not 0 < len(text) <= MAX_DESCRIPTION_CHARACTERS:
            raise UserError(
                f"{path} has {len(text):,} characters, and a description needs 1 to {MAX_DESCRIPTION_CHARACTERS:,}. "
                "Describe the business, its customers and the agent's job in a few sentences."
            )
        return GenerationSource(description=text)
    else:
        transcripts = _read_transcripts(path)
    distinct = dict.fromkeys(text.strip()[:MAX_TRANSCRIPT_CHARACTERS] for text in transcripts if text.strip())
    if not distinct:
        raise UserError(f"{path} contains no transcript.")
    sample = shuffle_deterministically(distinct, seed, "transcripts")[:MAX_TRANSCRIPTS]
    return GenerationSource(transcripts=tuple(sample))


def _is_transcript(text: str) -> bool:
    """Returns whether labelled lines name a customer twice, a customer and an agent, or any two speakers twice."""
    counts = collections.Counter(label.lower() for label in _SPEAKER_LABEL.findall(text))
    customer_count = sum(counts[label] for label in _CUSTOMER_LABELS)
    has_agent = not _AGENT_LABELS.isdisjoint(counts)
    return customer_count > 1 or (customer_count > 0 and has_agent) or sum(count > 1 for count in counts.values()) > 1


def _read_transcripts(path: Path) -> list[str]:
    """System messages are omitted: they can be confidential, and a scenario is visible to both seats."""
    if path.suffix.lower() in JSON_SUFFIXES:
        labels = {"user": "Customer", "assistant": "Agent"}
        return [
            "\n".join(f"{labels[turn['role']]}: {turn['content']}" for turn in messages if turn["role"] in labels)
            for messages in map(read_messages, read_records(path))
        ]
    if path.suffix.lower() not in _TEXT_SUFFIXES:
        raise UserError(
            f"{path}: expected a description or transcripts in a .txt or .md file, "
            "or conversations in a .json or .jsonl file."
        )
    text = read_text(path)
    sections = [section for section in _TRANSCRIPT_SEPARATOR.split(text) if _SPEAKER_LABEL.search(section)] or [text]
    return [chunk for section in sections for chunk in _split_at_blank_lines(section)]


def _split_at_blank_lines(text: str) -> list[str]:
    """Splits where blank lines separate whole conversations. If they separate turns, only splits a long text."""
    chunks = [""]
    for paragraph in re.split(r"\n\s*\n", text):
        is_conversation = len(_SPEAKER_LABEL.findall(paragraph)) > 1
        if is_conversation or len(chunks[-1]) + len(paragraph) > MAX_TRANSCRIPT_CHARACTERS:
            chunks.append("")
        chunks[-1] += f"{paragraph}\n"
    return chunks
