"""Searches a dialogue's recorded prompts for text that is private to the other seat."""

import json
from collections.abc import Callable, Iterator, Sequence

from tact_jax.dialogue.environment import REFERENCE_TAG, Dialogue, Rules
from tact_jax.dialogue.prompts import Prompts
from tact_jax.dialogue.records import CallRecord, Purpose
from tact_jax.dialogue.scenario import A, B, Scenario

_MIN_LENGTH = 16  # A shorter text, such as "none", can occur by chance.

type Decoder = Callable[[Sequence[int]], str]


def find_leaks(
    scenario: Scenario,
    calls: Sequence[CallRecord],
    decode: Decoder,
    shows_reference: bool,
    prompts: Prompts | None = None,
    partner_decode: Decoder | None = None,
    rules: Rules = Rules(),
) -> Iterator[tuple[int, str]]:
    """Yields (turn, description) for each prompt with the other seat's private text or a misplaced reference.

    With the run's `prompts` and `rules`, the private text includes the system prompts, and a reference is found by
    its template.
    `partner_decode` decodes the calls of a frozen partner that has another tokenizer.
    """

    def decode_call(call: CallRecord) -> tuple[str, str]:
        if "messages" in call:
            return "\n".join(message["content"] for message in call["messages"]), call["text"]
        decode_ids = partner_decode if partner_decode and call["model"] == "partner" else decode
        return decode_ids(call["prompt_ids"]), decode_ids(call["token_ids"]) if call["seed"] is not None else ""

    decoded_calls = [decode_call(call) for call in calls]
    # Text that was spoken or generated, or that is also in the seat's role, is not a leak.
    public_text = " ".join([scenario.opening_message, *(generated_text for _, generated_text in decoded_calls)])
    known_texts = [public_text + json.dumps(vars(role), ensure_ascii=False) for role in scenario.roles]
    private_texts = [_get_private_texts(Dialogue(scenario, rules), seat, prompts) for seat in (A, B)]
    reference_marker = prompts.get_reference_marker(Dialogue(scenario, rules)) if prompts else REFERENCE_TAG
    for call, (prompt_text, _) in zip(calls, decoded_calls, strict=True):
        seat = _get_seat(call, scenario)
        forbidden_texts = dict(private_texts[1 - seat])
        if not (call["purpose"] == Purpose.TEACHER and shows_reference):
            forbidden_texts["a reference"] = reference_marker
        for description, text in forbidden_texts.items():
            if _contains_text(prompt_text, text) and not _contains_text(known_texts[seat], text):
                yield call["turn"], f"{description} is in the prompt of the call {call['id']}"


def _get_private_texts(dialogue: Dialogue, seat: int, prompts: Prompts | None) -> dict[str, str]:
    role = dialogue.scenario.roles[seat]
    texts = {f"{role.name}'s {field}": getattr(role, field) for field in ("goal", "secret", "background")}
    if prompts:
        texts[f"{role.name}'s system prompt"] = prompts.render_system_prompt(dialogue, seat)
    return texts


def _contains_text(container: str, text: str) -> bool:
    """Also matches `text` escaped as JSON once or twice, since a prompt may quote another prompt."""
    escaped_once = json.dumps(text, ensure_ascii=False)[1:-1]
    escaped_twice = json.dumps(escaped_once, ensure_ascii=False)[1:-1]
    return len(text) >= _MIN_LENGTH and any(form in container for form in (text, escaped_once, escaped_twice))


def _get_seat(call: CallRecord, scenario: Scenario) -> int:
    """Returns the seat whose view the call's prompt holds."""
    if call["purpose"] == Purpose.ACT:
        return (scenario.first_seat + call["turn"]) % 2
    if call["purpose"] == Purpose.REPLY:
        turn_offset = int((call["branch"] or "").partition("+")[2] or 0)  # `NAME+1` is A's turn after the reply.
        return A if turn_offset % 2 else B
    return A
