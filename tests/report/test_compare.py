import base64
import dataclasses
import json
import re
import statistics

import pandas as pd
import pytest

from tact_jax.dialogue.environment import ChatRules
from tact_jax.dialogue.prompts import Templates
from tact_jax.errors import UserError
from tact_jax.evaluation.config import JudgeConfig
from tact_jax.report.compare import compare
from tact_jax.report.report import report
from tests.support.browser import dump_dom, requires_chromium
from tests.support.servers import make_remote_config

RUBRIC = """
criteria:
  - {name: solved, question: "Was it solved?", type: boolean}
  - {name: tone, question: "How polite was the agent?", type: integer, minimum: 1, maximum: 5}
"""
MARKUP = "<img src=x onerror=alert(1)>"
CASE_COUNT = 12


@dataclasses.dataclass
class SupportDesk:
    """A mock agent, baseline, customer and judge. The mock API counts one token for each character."""

    api: object
    directory: object
    unsolved_cases: tuple = ()  # The agent's.
    unrated_cases: tuple = ()  # The agent's.

    def handle_request(self, request):
        text = json.dumps(request["messages"])
        case = int(re.search(r"[Oo]rder (\d+)", text)[1])
        if request["model"] == "judge":
            is_agent = "certainly" not in text
            if is_agent and case in self.unrated_cases:
                return "No rating."
            is_solved = not (is_agent and case in self.unsolved_cases)
            reason = f"Reason {case} {MARKUP}"
            return json.dumps({"solved": {"reason": reason, "score": is_solved}, "tone": {"reason": "", "score": 4}})
        if request["model"] == "partner":
            return "Thanks. [END]" if case % 3 else "Are you sure?"
        if request["model"] == "verbose" or "at length" in text:
            return "I will certainly look into that, and send it today" + "!" * case
        return "Sent today."

    def compare_agents(self, case_count=CASE_COUNT, **changes):
        self.api.answer = self.handle_request
        (self.directory / "rubric.yaml").write_text(RUBRIC)
        rows = [
            {
                "id": f"case{index:02d}",
                "scenario": f"Order {index} is late.",
                "goal_a": "Help.",
                "goal_b": "Get the parcel.",
                "opening_message": f"Where is order {index}?",
                "tier": "gold" if index < 4 else MARKUP,
                "ticket": f"T{index}",
            }
            for index in range(case_count)
        ]
        templates = Templates(
            view="chat_view", act_system="chat_system", act_user="chat_user", system_prompt="Be brief.\n"
        )
        config = make_remote_config(
            self.api, panel=rows, max_cases=None, rules=ChatRules(max_turns=4), templates=templates
        )
        arguments = {
            "baseline": self.api.make_endpoint(model="verbose"),
            "judge_config": JudgeConfig(
                model=self.api.make_endpoint(model="judge"), rubric=str(self.directory / "rubric.yaml")
            ),
            "margin": 0.4,
            "out": self.directory / "out",
        }
        return compare(config, **arguments | changes)


@pytest.fixture
def desk(api, tmp_path):
    return SupportDesk(api, tmp_path)


def test_comparison_file_matches_a_hand_calculation(desk):
    result = desk.compare_agents()
    record = json.loads((result.directory / "comparison.json").read_text())
    message_counts = [1 if case % 3 else 2 for case in range(CASE_COUNT)]
    differences = [count * (11 - 50 - case) for case, count in enumerate(message_counts)]
    assert record["verdict"] == result.verdict == "pass"
    assert record["metrics"]["tokens"]["agent"] == pytest.approx(11 * statistics.fmean(message_counts))
    assert record["metrics"]["tokens"]["difference"] == pytest.approx(statistics.fmean(differences))
    assert record["metrics"]["tone"]["agent"] == 4
    assert record["metrics"]["leave"]["agent"] == pytest.approx(8 / 12)
    assert (record["agent"]["model"], record["baseline"]["model"], record["judge"]) == ("mock", "verbose", "judge")
    assert [(item["column"], item["value"], item["tokens"]["difference"]) for item in record["slices"]] == [
        ("tier", MARKUP, statistics.fmean(differences[4:])),
        ("tier", "gold", statistics.fmean(differences[:4])),
    ]


def test_rerun_requests_only_the_missing_ratings(desk):
    desk.unrated_cases = (0, 1, 2)
    record = desk.compare_agents().record
    assert record["verdict"] == "inconclusive"
    assert "Rerun the command" in record["reasons"][-1]
    assert "3 of 12 cases lack" in record["notes"][0]
    assert "the rating of case02 failed" in record["notes"][1]
    desk.unrated_cases = ()
    desk.api.requests.clear()
    assert desk.compare_agents().verdict == "pass"
    assert [request["model"] for request in desk.api.requests] == ["judge"] * 3


def test_inconclusive_verdict_names_a_panel_size_that_decides(desk):
    record = desk.compare_agents(case_count=6).record
    assert record["verdict"] == "inconclusive"
    assert f"about {record['required_cases']} cases would decide it, as a pass" in record["reasons"][-1]
    assert desk.compare_agents(case_count=record["required_cases"]).verdict == "pass"


def test_baseline_can_differ_only_in_its_system_prompt(desk):
    (desk.directory / "long.txt").write_text("Answer at length.")
    result = desk.compare_agents(baseline=None, baseline_system_prompt=str(desk.directory / "long.txt"))
    assert result.verdict == "pass"
    assert result.record["baseline"]["name"] == "initial+long"
    assert len(report([result.directory]).comparisons) == 1


def test_numeric_rubric_function_needs_a_score_range(desk):
    judge_config = JudgeConfig(rubric=lambda dialogue: len(dialogue.actions[1].argument) / 10)
    with pytest.raises(UserError, match="Pass --score_range"):
        desk.compare_agents(judge_config=judge_config)
    with pytest.raises(UserError, match="outside --score_range"):
        desk.compare_agents(judge_config=judge_config, score_range=(0, 5))
    assert desk.compare_agents(judge_config=judge_config, score_range=(0, 7)).verdict == "fail"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"margin": 5}, "--margin must be"),
        ({"score_range": (0, 10)}, "Omit --score_range"),
        ({"baseline": None}, "its own baseline"),
        ({"baseline_system_prompt": "absent.txt"}, "absent.txt"),
        ({"judge_config": JudgeConfig(rubric="absent.yaml")}, "absent.yaml"),
    ],
)
def test_invalid_argument_is_rejected_before_any_request(desk, changes, message):
    with pytest.raises(UserError, match=message):
        desk.compare_agents(**changes)
    assert not desk.api.requests


def test_report_slices_by_metadata_and_describes_a_chat(desk):
    desk.unsolved_cases = (0, 5)
    result = report([desk.compare_agents().directory], baseline="verbose")
    figures = pd.read_csv(result.page.with_name("results.csv")).set_index(["agent", "metric", "subset"]).sort_index()
    assert figures.loc["mock", "solved"].value.to_dict() == pytest.approx(
        {"all": 100 * 10 / 12, "tier: gold": 75, f"tier: {MARKUP}": 87.5}
    )
    tables = result.page.with_name("tables.md").read_text()
    assert "Tokens per message" in tables
    assert not re.search("action|speak", tables)
    assert "chat agent" in result.page.read_text()
    assert MARKUP not in result.page.read_text()


@requires_chromium
def test_page_filters_and_shows_both_dialogues_with_reasons(desk):
    desk.unsolved_cases = (3, 5)
    page = desk.compare_agents().directory / "report.html"
    probe = """<script>
    const listCases = () => [...document.getElementById("dialogue-list").options].map((option) => option.text);
    const matches = {};
    for (const flag of ["left", "repeated", "worse"]) {
      document.getElementById(`filter-${flag}`).click();
      matches[flag] = listCases();
      if (flag !== "worse") document.getElementById(`filter-${flag}`).click();
    }
    Object.assign(document.getElementById("slice"), { value: "tier: gold" }).dispatchEvent(new Event("change"));
    matches.worseGold = listCases();
    matches.transcripts = [...document.querySelectorAll(".transcript")].map((section) => section.textContent);
    document.body.dataset.result = btoa(JSON.stringify(matches));
    </script>"""
    # The page's policy would block the probe.
    page.write_text(re.sub(r"<meta http-equiv.*", "", page.read_text()).replace("</body>", f"{probe}</body>"))
    encoded = re.search(r'data-result="(.*?)"', dump_dom(page.as_uri()))[1]
    matches = json.loads(base64.b64decode(encoded))
    assert matches["repeated"] == ["case00", "case03", "case06", "case09"]
    assert matches["left"] == [f"case{case:02d}" for case in range(CASE_COUNT) if case % 3]
    assert matches["worse"] == ["case03", "case05"]
    assert matches["worseGold"] == ["case03"]
    before, after = matches["transcripts"]
    assert re.search(f"^Before: verbose.*certainly.*solvedyesReason 3 {re.escape(MARKUP)}", before, re.DOTALL)
    assert re.search(r"^After: mock.*Sent today\..*solvednoReason 3", after, re.DOTALL)
