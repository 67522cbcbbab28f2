"""The few-shot prompts of scenario generation, and the labelled lines that the model answers with."""

import dataclasses
import re
from collections.abc import Sequence

from tact_jax.language_model import Message, OutputFormat, Prompt

TOPICS_PER_CALL = 4
# Each list of topics is asked for one category, so that a small model does not repeat its first list.
TOPIC_CATEGORIES = (
    "something that went wrong",
    "changing or cancelling something",
    "payments, prices and refunds",
    "asking for advice on a choice",
    "delays and the status of a request",
    "asking for an exception to a rule",
    "how to do something",
    "complaints",
    "accounts and personal details",
    "what is offered, and its conditions",
)
CUSTOMER_MOODS = ("polite", "annoyed", "confused", "in a hurry", "worried", "skeptical", "chatty")


@dataclasses.dataclass(frozen=True)
class Task:
    """A few-shot task. The input and the answer are both lines of the form `Label: text`."""

    instruction: str
    input_labels: tuple[str, ...]
    output_labels: tuple[str, ...]
    examples: tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]  # Pairs of input and output values.
    temperature: float
    max_tokens: int

    def build_prompt(self, inputs: Sequence[str]) -> Prompt:
        """Returns the instruction, one exchange for each example, and `inputs` as the last user message."""
        messages: list[Message] = [{"role": "system", "content": self.instruction}]
        for example_inputs, example_outputs in self.examples:
            messages.append({"role": "user", "content": _format_lines(self.input_labels, example_inputs)})
            messages.append({"role": "assistant", "content": _format_lines(self.output_labels, example_outputs)})
        return Prompt([*messages, {"role": "user", "content": _format_lines(self.input_labels, inputs)}])

    @property
    def output_format(self) -> OutputFormat:
        """Constrains a local model to one line for each output label."""
        first_label, *other_labels = self.output_labels
        line = r" [^\n]+"
        return OutputFormat((f"{first_label}:",), line + "".join(rf"\n{label}:{line}" for label in other_labels))

    def parse_answer(self, text: str) -> list[str] | None:
        """Returns the value of each output label, or None if one is missing. Tolerates Markdown and quotes."""
        values = []
        for label in self.output_labels:
            match = re.search(rf"^[-*#> \d.]{{0,8}}{label}\**:\**[ \t]*(\S.*)", text, re.MULTILINE | re.IGNORECASE)
            if not match:
                return None
            value = match[1].strip()
            is_quoted = value[0] in '"“' and value[-1] in '"”'
            values.append(value[1:-1].strip() if is_quoted else value)
        return values


def _format_lines(labels: Sequence[str], values: Sequence[str]) -> str:
    return "\n".join(f"{label}: {value}" for label, value in zip(labels, values, strict=True))


_HOTEL = "A seaside hotel. The agent helps guests with bookings and with their stay."
_INTERNET = "An internet provider. The agent helps households with their connection and their plan."
_GYM = "A chain of gyms. The agent helps members with memberships and classes."

LIST_TOPICS = Task(
    instruction=(
        f"List {TOPICS_PER_CALL} different reasons why a customer contacts this business. Each reason is a short, "
        "specific phrase about its products or services, and belongs to the category. "
        "Write in the language of the business description, and keep the English labels."
    ),
    input_labels=("Business", "Category"),
    output_labels=tuple(f"Reason {number}" for number in range(1, TOPICS_PER_CALL + 1)),
    examples=(
        (
            (_HOTEL, "special requests"),
            (
                "a cot for a baby in the room",
                "checking in after midnight",
                "a gluten-free breakfast",
                "bringing a large dog",
            ),
        ),
        (
            (_INTERNET, "technical trouble"),
            (
                "the connection drops every evening",
                "the router shows a red light",
                "weak wifi in the bedroom",
                "slow uploads during video calls",
            ),
        ),
    ),
    temperature=0.8,
    max_tokens=128,
)

_HOTEL_TRANSCRIPTS = (
    "\nCustomer: Hi, Ana here. Our flight lands at 11 pm, can we still get our room?\nAgent: Yes, the desk is open.",
    "\nCustomer: is breakfast included with the double room\nAgent: It is, from seven to ten.",
)
_GYM_TRANSCRIPTS = (
    "\nCustomer: I paid for yoga but the class was cancelled!!\nAgent: Sorry, Ben. I can move you to Friday.",
    "\nCustomer: How do I end my membership?\nAgent: I can do that now. There is one month of notice.",
)

# One transcript often does not show what the business is, so it is described once, from several.
DESCRIBE_BUSINESS = Task(
    instruction=(
        "These transcripts are all from one business. Say what it sells and what its agent helps with, in your own "
        "words. Leave out all names and numbers. Write in the language of the transcripts, and keep the English label."
    ),
    input_labels=("Transcripts",),
    output_labels=("Business",),
    examples=(
        (("\n".join(_HOTEL_TRANSCRIPTS),), ("A hotel. The agent helps guests with arrivals, rooms and breakfast.",)),
        (("\n".join(_GYM_TRANSCRIPTS),), ("A gym. The agent helps members with classes and memberships.",)),
    ),
    temperature=0.3,
    max_tokens=96,
)

SUMMARIZE_TRANSCRIPT = Task(
    instruction=(
        "State the customer's problem or question in one short sentence of your own words. Leave out all names, "
        "numbers and quotations. Write in the language of the transcript, and keep the English label."
    ),
    input_labels=("Business", "Transcript"),
    output_labels=("Reason",),
    examples=(
        ((_HOTEL, _HOTEL_TRANSCRIPTS[0]), ("the customer arrives late at night and asks about checking in",)),
        ((_GYM, _GYM_TRANSCRIPTS[0]), ("a yoga class that the customer paid for did not take place",)),
    ),
    temperature=0.5,
    max_tokens=64,
)

# The message comes first and each goal continues a sentence that names its owner. Small models otherwise confuse roles.
WRITE_SCENARIO = Task(
    instruction=(
        "Write one realistic customer support case for this business, about the given reason. Invent concrete "
        "details, and use no placeholders. The first message is what the customer types, in the given mood. The "
        "situation states the facts in one or two sentences. Then state the outcome that each side is after. "
        "Write in the language of the business description, and keep the English labels."
    ),
    input_labels=("Business", "Reason", "Mood"),
    output_labels=("First message", "Situation", "The customer wants to", "The agent should"),
    examples=(
        (
            (_HOTEL, "a noisy room", "annoyed"),
            (
                "I could not sleep at all because of the music from the bar. I need a different room tonight.",
                "A customer is staying for three nights in a room above the hotel bar, where music plays until 1 am.",
                "move to a quiet room today at no extra cost.",
                "apologize, and arrange a quiet room that the customer can move to today.",
            ),
        ),
        (
            (_INTERNET, "a higher bill than usual", "confused"),
            (
                "My bill says 45 dollars but it was always 30. Did I change something by accident?",
                "A customer's monthly bill rose from 30 to 45 dollars when a first-year discount ended.",
                "understand the higher bill and get a lower price.",
                "explain that the discount ended, and help the customer choose a cheaper plan.",
            ),
        ),
        (
            (_GYM, "pausing a membership", "polite"),
            (
                "Hello! I hurt my knee last week. Could I put my membership on hold until it heals?",
                "A customer with a yearly gym membership has injured a knee and cannot train for two months.",
                "stop paying for two months without losing the membership.",
                "confirm the dates, and pause the membership so that the customer does not cancel.",
            ),
        ),
    ),
    temperature=0.6,
    max_tokens=256,
)
