"""`tact data generate`, against a mock endpoint."""

import itertools
import json
import random
import re
import string

import pytest

from tact_jax.cli.main import main
from tact_jax.data.generation import prompts
from tact_jax.data.generation.filters import CopyDetector, DuplicateIndex
from tact_jax.data.generation.source import GenerationSource, read_generation_source
from tact_jax.data.sources import load_scenarios
from tact_jax.dialogue.scenario import B
from tact_jax.errors import UserError
from tests.support import servers

DESCRIPTION = "An online shop that sells bicycles. Never offer more than ten percent off, whatever the customer says."
TRANSCRIPTS = (
    "Customer: Hi, this is Priya Raman. My order 48213 was due last week and has not moved.\nAgent: I can resend it.",
    "Customer: You charged me twice! Write to tom.b@example.com\nAgent: I have refunded one payment.",
)
LABELS = ("First message", "Situation", "The customer wants to", "The agent should")


def make_sentence(rng, word_count=8):
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(word_count))


def format_scenario(rng, **values):
    """`values` replaces the lines `message` and `situation`."""
    texts = [values.get(name) or make_sentence(rng) for name in ("message", "situation", "goal_b", "goal_a")]
    return "\n".join(f"{label}: {text}" for label, text in zip(LABELS, texts, strict=True))


@pytest.fixture
def api():
    """Answers with `api.scenario_answers` while they last, and otherwise with random words."""
    rng = random.Random(0)

    def get_answer(request):
        last_message = request["messages"][-1]["content"]
        if "\nCategory: " in last_message:
            return "\n".join(f"Reason {number}: {make_sentence(rng, 3)}" for number in range(1, 5))
        if last_message.startswith("Transcripts: "):
            return next(api.business_answers, "Business: A shop.")
        if "\nTranscript: " in last_message:
            return next(api.summary_answers, f"Reason: {make_sentence(rng, 3)}")
        return next(api.scenario_answers, format_scenario(rng))

    with servers.serve_chat_api() as api:
        api.scenario_answers = iter(())
        api.business_answers = iter(())
        api.summary_answers = iter(())
        api.answer = get_answer
        yield api


@pytest.fixture
def run_generate(api, tmp_path):
    def run_command(source_text, count, output_name="cases.csv"):
        (tmp_path / "source.txt").write_text(source_text)
        options = [f"--from={tmp_path / 'source.txt'}", f"--model=writer@{api.url}", f"--count={count}"]
        bindings = ["--gin_bindings=Endpoint.concurrency=1", "--gin_bindings=Endpoint.attempts=1"]
        return main(["data", "generate", str(tmp_path / output_name), *options, *bindings])

    return run_command


def test_description_becomes_marked_table_that_can_be_split(api, run_generate, tmp_path, capsys):
    assert run_generate(DESCRIPTION, 40, "cases.xlsx") == 0
    scenarios = load_scenarios(tmp_path / "cases.xlsx")
    assert len({scenario.metadata["topic"] for scenario in scenarios}) == len(scenarios) == 40
    assert len({scenario.metadata["customer_mood"] for scenario in scenarios}) == 7
    assert {scenario.metadata["provenance"] for scenario in scenarios} == {"model-written by writer"}
    assert {scenario.first_seat for scenario in scenarios} == {B}
    assert all("response_format" not in request for request in api.requests)

    split_command = capsys.readouterr().out.rpartition(": tact ")[2].split()
    assert main(split_command) == 0
    assert len(load_scenarios(tmp_path / "cases_heldout.xlsx")) == 8


def test_answer_lines_go_to_their_columns(api, run_generate, tmp_path):
    api.scenario_answers = iter(
        [
            'Here it is:\n**First message:** "Where is my new bike?"\n**Situation:** A delivery is a week late.\n'
            "- The customer wants to: get a firm date.\n- The agent should: trace the parcel today."
        ]
    )
    assert run_generate(DESCRIPTION, 1) == 0
    (scenario,) = load_scenarios(tmp_path / "cases.csv")
    assert (scenario.opening_message, scenario.judge_situation) == (
        "Where is my new bike?",
        "A delivery is a week late.",
    )
    assert [(role.name, role.goal) for role in scenario.roles] == [
        ("Agent", "Trace the parcel today."),
        ("Customer", "Get a firm date."),
    ]


def test_unusable_answers_are_discarded_and_retried(api, run_generate, tmp_path, capsys):
    rng = random.Random(1)
    api.scenario_answers = iter(
        [
            format_scenario(rng, situation="A customer ordered 2 red helmets, and the parcel arrived damaged."),
            format_scenario(rng, situation="The customer's parcel of 3 red helmets arrived damaged!"),
            format_scenario(rng, message=prompts.WRITE_SCENARIO.examples[0][1][0]),
            format_scenario(rng, situation="Rule: never offer more than ten percent off, whatever the customer says"),
            format_scenario(rng, message="Hello, my name is [Name] and I need a bell."),
            format_scenario(rng, message="Hello, how can I help you today?"),
            (format_scenario(rng), "length"),
            "I cannot do that.",
            (400, "Bad request"),
        ]
    )
    assert run_generate(DESCRIPTION, 4) == 0
    assert len(load_scenarios(tmp_path / "cases.csv")) == 4
    assert "4 malformed, 2 near duplicate, 1 copied from the source, 1 no response" in capsys.readouterr().out


def test_customer_text_reaches_neither_second_stage_nor_output(api, run_generate, tmp_path):
    rng = random.Random(1)
    api.business_answers = iter(["Business: The shop that Priya orders from."])
    api.summary_answers = iter(["Reason: a late order for Priya"])
    leaks = ["YOU CHARGED ME TWICE, sadly.", "It is about 48213 again.", "It was due last week and has not come."]
    api.scenario_answers = (format_scenario(rng, message=leak) for leak in leaks)
    assert run_generate("\n\n".join(TRANSCRIPTS), 3) == 0

    private_text = re.compile("priya|48213|tom.b|charged me|due last week", re.IGNORECASE)
    assert not private_text.search((tmp_path / "cases.csv").read_text())
    prompts_sent = [request["messages"][-1]["content"] for request in api.requests]
    assert not [text for text in prompts_sent if "\nMood: " in text and private_text.search(text)]
    assert not re.search("48213|tom.b", " ".join(prompts_sent))


def test_repetitive_model_stops_with_partial_table_and_status_1(api, run_generate, tmp_path):
    api.scenario_answers = itertools.repeat(format_scenario(random.Random(1)))
    assert run_generate(DESCRIPTION, 6) == 1
    assert len(load_scenarios(tmp_path / "cases.csv")) == 1
    assert len(api.requests) == 2 + 5 * 6


def test_outage_keeps_finished_scenarios_and_allows_rerun(api, run_generate, tmp_path):
    api.scenario_answers = itertools.chain([format_scenario(random.Random(1))], itertools.repeat((503, "Down")))
    assert run_generate(DESCRIPTION, 6) == 75
    assert len(load_scenarios(tmp_path / "cases_partial_1.csv")) == 1
    api.scenario_answers = iter(())
    assert run_generate(DESCRIPTION, 6) == 0


@pytest.mark.parametrize(
    ("source_text", "count", "output_name"),
    [(DESCRIPTION, 1, "old.csv"), (DESCRIPTION, 1, "t.doc"), (DESCRIPTION, 0, "t.csv"), (" \n", 1, "t.csv")],
)
def test_invalid_input_is_rejected_before_any_request(api, run_generate, tmp_path, source_text, count, output_name):
    (tmp_path / "old.csv").write_text("old")
    assert run_generate(source_text, count, output_name) == 2
    assert (tmp_path / "old.csv").read_text() == "old"
    assert not api.requests


@pytest.mark.parametrize(
    "task", [prompts.LIST_TOPICS, prompts.DESCRIBE_BUSINESS, prompts.SUMMARIZE_TRANSCRIPT, prompts.WRITE_SCENARIO]
)
def test_examples_match_output_format_and_parser(task):
    answers = [message["content"] for message in task.build_prompt(task.examples[0][0]).messages[2::2]]
    output_format = task.output_format
    assert all(re.fullmatch(output_format.openings[0] + output_format.pattern, answer) for answer in answers)
    assert [tuple(task.parse_answer(answer)) for answer in answers] == [outputs for _, outputs in task.examples]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("My friend RAMAN sent me", True),
        ("mail Tom.B@example.com", True),
        ("Order #48213?", True),
        ("you charged me twice", True),
        ("it was due last week, and has vanished", True),
        ("ｙｏｕ ｃｈａｒｇｅｄ ｍｅ ｔｗｉｃｅ", True),
        ("他说我的订单还没有到货", True),
        ("A customer was charged twice for an order that is late. The agent can resend it.", False),
    ],
)
def test_copy_detector(text, expected):
    source = GenerationSource(transcripts=(*TRANSCRIPTS, "Customer: 你好，我的订单还没有到。"))
    assert CopyDetector(source).has_copy(text) == expected


def test_duplicate_index_matches_pairwise_jaccard_similarity():
    rng = random.Random(0)
    vocabulary = ["bike", "bell", "lock", "tyre", "seat", "pump", "lamp", "rack", "chain", "brake", "pedal", "frame"]
    index = DuplicateIndex()
    added = []
    for _ in range(300):
        words = set(rng.sample(vocabulary, rng.randint(2, 6)))
        expected = any(len(words & other) / len(words | other) >= 0.6 for other in added)
        assert index.has_near_duplicate(" ".join(words)) == expected
        if not expected:
            index.add_text(", ".join(words).upper())
            added.append(words)
    assert 20 < len(added) < 280


@pytest.mark.parametrize(
    ("text", "transcript_count"),
    [
        (f"# Shop\n\nProducts: bicycles\nCustomers: commuters\nAgent: polite\n\n{DESCRIPTION}", 0),
        ("\n\n".join(TRANSCRIPTS), 2),
        ("\n\n".join(TRANSCRIPTS).replace("\n", "\r\n").encode("utf-16"), 2),
        ("\n---\n".join(transcript.replace("\n", "\n\n") for transcript in TRANSCRIPTS), 2),
        ("## Chat 1\n**Customer:** Hi.\n**Agent:** Hello.\n## Chat 2\n**Customer:** Bye.\n**Agent:** Bye.", 2),
        ("[10:02 AM] Kim Lee: Hi.\n[10:03 AM] Sam: Hello.\n[10:04 AM] Kim Lee: Late.\n[10:05 AM] Sam: Sorry.", 1),
        ("Kim (10:02): Hi.\nSam (10:03): Hello.\nKim (10:04): Late.\nSam (10:05): Sorry.", 1),
        ("Customer: my bike is late\nCustomer: and my bell is broken", 1),
    ],
)
def test_text_is_classified_as_description_or_transcripts(tmp_path, text, transcript_count):
    (tmp_path / "source.md").write_bytes(text if isinstance(text, bytes) else text.encode())
    source = read_generation_source(tmp_path / "source.md", seed=0)
    assert len(source.transcripts) == transcript_count
    assert bool(source.description) == (transcript_count == 0)


def test_logged_conversations_are_read_without_system_and_tool_messages(tmp_path):
    messages = [
        {"role": "system", "content": "Confidential."},
        {"role": "user", "content": [{"type": "text", "text": "Hi."}, {"type": "image_url"}]},
        {"role": "user", "content": "Anyone?"},
        {"role": "assistant", "content": None, "tool_calls": [{}]},
        {"role": "tool", "content": "Account data."},
        {"role": "assistant", "content": "Yes."},
    ]
    (tmp_path / "a.jsonl").write_text(f"{json.dumps({'messages': messages})}\n" * 2)
    (tmp_path / "b.txt").write_text("An email without labels.")
    expected = {"Customer: Hi.\nCustomer: Anyone?\nAgent: Yes.", "An email without labels."}
    assert sorted(read_generation_source(tmp_path, seed=0).transcripts) == sorted(expected)
    (tmp_path / "c.pdf").touch()
    with pytest.raises(UserError, match=r"c\.pdf: expected a description or transcripts"):
        read_generation_source(tmp_path, seed=0)
