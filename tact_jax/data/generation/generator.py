"""Generates scenarios in two stages: short topics from the user's source, then one scenario for each topic.

The second stage never sees a transcript: only the topics and a description of the business, which are both filtered.
"""

import collections
import enum
import itertools
import math
import re
from collections.abc import Callable, Sequence

from tact_jax.data.generation import prompts
from tact_jax.data.generation.filters import CopyDetector, DuplicateIndex, redact_identifiers, split_words
from tact_jax.data.generation.source import GenerationSource
from tact_jax.data.sources import load_scenarios
from tact_jax.dialogue.scenario import Scenario
from tact_jax.errors import UserError
from tact_jax.language_model import ContextLengthError, EndpointUnavailableError, LanguageModel, RequestOrigin, Sampling
from tact_jax.utils import event_loop
from tact_jax.utils.escaping import escape_control_characters
from tact_jax.utils.seeds import derive_seed, shuffle_deterministically

MAX_COUNT = 5_000
MAX_ATTEMPTS_PER_SCENARIO = 5
_MIN_ATTEMPTS = 20
_EXCERPT_COUNT = 8
_EXCERPT_CHARACTERS = 400
_MAX_TOPICS = 400
_MAX_TOPIC_ROUNDS = 3
_MAX_CONCURRENCY = 64
_MAX_TOPIC_CHARACTERS = 150
_MAX_FIELD_CHARACTERS = 600
_MIN_FIELD_WORDS = 3
_PLACEHOLDER = re.compile(r"\[[^\]]*\]|\{[^}]*\}|<[^>]*>|\ufffd")
_AGENT_PHRASE = re.compile(
    r"(can|may) (i|we) (help|assist)|help you|assist you|thank you for (contacting|reaching|calling|choosing)"
    r"|sorry to hear|(i|we) apologi[sz]e",
    re.IGNORECASE,
)


class Rejection(enum.StrEnum):
    """Why a topic or a scenario was discarded."""

    MALFORMED = "malformed"
    COPY = "copied from the source"
    DUPLICATE = "near duplicate"
    UNAVAILABLE = "no response"


class ScenarioGenerator:
    """Collects scenarios in `scenarios`, where they remain available if generation is interrupted.

    Set `constrain_output` for a local model. `model_name` goes into each scenario's `provenance` metadata.
    """

    def __init__(
        self, source: GenerationSource, model: LanguageModel, *, model_name: str, constrain_output: bool, seed: int
    ) -> None:
        self.scenarios: list[Scenario] = []
        self.rejection_counts: collections.Counter[Rejection] = collections.Counter()
        self._source = source
        self._model = model
        self._model_name = model_name
        self._constrain_output = constrain_output
        self._seed = seed
        self._call_indices = itertools.count()
        self._copy_detector = CopyDetector(source)
        self._situations = DuplicateIndex()
        self._opening_messages = DuplicateIndex()
        for _, (opening_message, situation, *_) in prompts.WRITE_SCENARIO.examples:
            self._situations.add_text(situation)
            self._opening_messages.add_text(opening_message)

    async def generate_scenarios(self, count: int, progress: Callable[[int, int], None]) -> None:
        """Stops at `count` scenarios, or after MAX_ATTEMPTS_PER_SCENARIO attempts for each."""
        progress(0, count)
        business = self._source.description or await self._describe_business()
        topics = await self._generate_topics(business, min(count, _MAX_TOPICS)) if business else []
        if not topics:
            return
        attempt_indices = iter(range(max(MAX_ATTEMPTS_PER_SCENARIO * count, _MIN_ATTEMPTS)))

        async def retry_until_accepted() -> None:
            for index in attempt_indices:
                pass_index, topic_index = divmod(index, len(topics))
                mood = prompts.CUSTOMER_MOODS[(topic_index + pass_index) % len(prompts.CUSTOMER_MOODS)]
                if await self._try_scenario(business, topics[topic_index], mood):
                    progress(len(self.scenarios), count)
                    return

        await event_loop.gather((retry_until_accepted() for _ in range(count)), limit=_MAX_CONCURRENCY)

    async def _describe_business(self) -> str:
        """Returns a description written from the start of several transcripts, or "" if every attempt is rejected."""
        excerpts = [text[:_EXCERPT_CHARACTERS] for text in self._source.transcripts[:_EXCERPT_COUNT]]
        inputs = ["\n" + "\n\n".join(map(redact_identifiers, excerpts))]
        for _ in range(MAX_ATTEMPTS_PER_SCENARIO):
            answer = await self._sample_answer(prompts.DESCRIBE_BUSINESS, inputs)
            if answer and not self._reject_copy(answer):
                return answer[0]
        return ""

    async def _generate_topics(self, business: str, count: int) -> list[str]:
        """Returns distinct topics, in a seeded order. There are fewer than `count` if the model repeats itself."""
        if self._source.transcripts:
            task = prompts.SUMMARIZE_TRANSCRIPT
            contexts = [f"\n{redact_identifiers(transcript)}" for transcript in self._source.transcripts]
        else:
            task = prompts.LIST_TOPICS
            contexts = list(prompts.TOPIC_CATEGORIES)
        context_cycle = itertools.cycle(contexts)
        topics: list[str] = []
        index = DuplicateIndex()
        for example_topic in itertools.chain.from_iterable(outputs for _, outputs in task.examples):
            index.add_text(example_topic)
        for _ in range(_MAX_TOPIC_ROUNDS):
            if len(topics) >= count:
                break
            call_count = math.ceil((count - len(topics)) / len(task.output_labels))
            if self._source.transcripts:
                call_count = min(call_count, len(contexts))
            calls = (self._sample_answer(task, [business, next(context_cycle)]) for _ in range(call_count))
            for topic in itertools.chain.from_iterable(await event_loop.gather(calls, limit=_MAX_CONCURRENCY)):
                is_usable = _is_valid_text(topic, 1, _MAX_TOPIC_CHARACTERS) and not self._reject_copy([topic])
                if is_usable and not index.has_near_duplicate(topic):
                    index.add_text(topic)
                    topics.append(topic)
        return shuffle_deterministically(topics, self._seed, "topics")

    async def _try_scenario(self, business: str, topic: str, mood: str) -> bool:
        """Samples one scenario. Returns whether it passed the filters and was added."""
        answer = await self._sample_answer(prompts.WRITE_SCENARIO, [business, topic, mood])
        if not answer or self._reject_copy(answer):
            return False
        opening_message, situation, customer_goal, agent_goal = answer
        has_valid_fields = all(_is_valid_text(text, _MIN_FIELD_WORDS, _MAX_FIELD_CHARACTERS) for text in answer)
        if not has_valid_fields or len(set(answer)) < len(answer) or _AGENT_PHRASE.search(opening_message):
            self.rejection_counts[Rejection.MALFORMED] += 1
            return False
        if self._situations.has_near_duplicate(situation) or self._opening_messages.has_near_duplicate(opening_message):
            self.rejection_counts[Rejection.DUPLICATE] += 1
            return False
        self._situations.add_text(situation)
        self._opening_messages.add_text(opening_message)
        row = {
            "id": f"generated-{self._seed}-{len(self.scenarios) + 1}",
            "scenario": situation,
            "name_a": "Agent",
            "name_b": "Customer",
            "goal_a": _capitalize_first_letter(agent_goal),
            "goal_b": _capitalize_first_letter(customer_goal),
            "background_b": f"The customer is {mood}.",
            "opening_message": opening_message,
            "topic": topic,
            "customer_mood": mood,
            "provenance": f"model-written by {self._model_name}",
        }
        self.scenarios += load_scenarios([row])
        return True

    def _reject_copy(self, texts: Sequence[str]) -> bool:
        """Returns whether any of `texts` copies the source, and counts the rejection."""
        is_copy = any(map(self._copy_detector.has_copy, texts))
        if is_copy:
            self.rejection_counts[Rejection.COPY] += 1
        return is_copy

    async def _sample_answer(self, task: prompts.Task, inputs: Sequence[str]) -> list[str]:
        """Returns the value of each output label, or [] after counting a rejection."""
        call_index = next(self._call_indices)
        try:
            completion = await self._model.sample(
                task.build_prompt(inputs),
                Sampling(temperature=task.temperature, top_p=0.9, max_tokens=task.max_tokens),
                derive_seed(self._seed, "generate", call_index),
                task.output_format if self._constrain_output else None,
                RequestOrigin("generate", dialogue=call_index),
            )
        except ContextLengthError as error:
            raise UserError(f"The source does not fit the model's context. Shorten it. {error}") from None
        except EndpointUnavailableError:
            self.rejection_counts[Rejection.UNAVAILABLE] += 1
            return []
        answer = task.parse_answer(completion.text) if completion.ended else None
        if answer is None:
            self.rejection_counts[Rejection.MALFORMED] += 1
        return answer or []


def _capitalize_first_letter(text: str) -> str:
    return text[:1].upper() + text[1:]


def _is_valid_text(text: str, min_words: int, max_characters: int) -> bool:
    has_valid_length = len(text) <= max_characters and len(split_words(text)) >= min_words
    return has_valid_length and not _PLACEHOLDER.search(text) and escape_control_characters(text) == text
