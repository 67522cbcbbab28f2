import json
import random
import re

import pytest

from tact_jax.cli.main import main
from tact_jax.errors import UserError
from tact_jax.evaluation.config import JudgeConfig
from tact_jax.evaluation.judge import judge
from tact_jax.evaluation.rating_parser import InvalidRatingError, parse_rating
from tact_jax.evaluation.rubric import RESERVED_NAMES, Criterion, Rubric
from tact_jax.evaluation.rubric_file import load_rubric
from tact_jax.evaluation.store import Evaluation
from tact_jax.report.report import report
from tests.support import servers
from tests.support.evaluations import read_reasons

RUBRIC_YAML = """criteria:
  - name: resolved
    question: Was it resolved?
    type: boolean
  - name: tone
    question: How courteous was {{ a.name }}?
    type: integer
    minimum: -1
    maximum: 12
"""
CRITERIA = (
    Criterion(name="resolved", question="Was it resolved?"),
    Criterion(name="tone", question="How courteous was {{ a.name }}?", type="integer", minimum=-1, maximum=12),
)


@pytest.fixture
def rubric_file(tmp_path):
    path = tmp_path / "support.yaml"
    path.write_text(RUBRIC_YAML)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_read_as_editors_save_it(rubric_file, encoding):
    text = f"---\n# Support.\n{RUBRIC_YAML}".replace("type: boolean", "Type: Boolean  # A comment.")
    rubric_file.write_text(text, encoding=encoding, newline="\r\n")
    assert load_rubric(rubric_file).criteria == CRITERIA


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("criteria:", "criterion:", "line 1: unknown key 'criterion'. Did you mean criteria?"),
        (RUBRIC_YAML, "criteria: []", "line 1: A rubric must have 1 to 32 criteria"),
        (RUBRIC_YAML, "criteria:\n  name: a", "line 2: criteria must be a list"),
        (RUBRIC_YAML, "criteria:\n  - resolved", "line 2: expected 'KEY: VALUE' lines"),
        (RUBRIC_YAML, "# Nothing.", "is empty"),
        (RUBRIC_YAML, "- " * 2000, "nested too deeply"),
        ("    question: Was it resolved?\n", "", "line 2: missing key: question"),
        ("Was it resolved?", "", "line 3: question is empty"),
        ("Was it resolved?", "Did it say: yes?", "line 3: invalid YAML"),
        ("Was it resolved?", "Was order #12 found?", "line 3: YAML drops part of this question"),
        ("Was it resolved?", "!important Was it?", "line 3: YAML drops part of this question"),
        ("Was it resolved?", "Was\x07", "line 3: invalid YAML"),
        ("    type: boolean", "\ttype: boolean", "line 4: invalid YAML"),
        ("boolean", "yes/no", "line 4: type must be boolean or integer"),
        ("boolean", "boolean\n    maximum: 5", "line 2: The criterion 'resolved' is a boolean"),
        ("- name: tone", "  name: tone", "line 5: the key name occurs twice"),
        ("name: tone", "name: resolved", "line 5: an earlier criterion is also named"),
        ("name: tone", "name: tokens", "line 5: The criterion name 'tokens' is reserved"),
        ("name: tone", "name: " + "x" * 65, "line 5: A criterion's name must be"),
        ("minimum: -1", "min: -1", "line 8: unknown key 'min'. Did you mean minimum?"),
        ("minimum: -1", "minimum: 0.5", "line 8: minimum must be an integer"),
        ("    minimum: -1\n", "", "line 5: The criterion 'tone' needs an integer minimum and maximum"),
        ("maximum: 12", "maximum: -1", "line 5: The maximum of 'tone' must exceed its minimum"),
        ("maximum: 12", "maximum: 100", "line 5: The maximum of 'tone' must exceed its minimum by 1 to 100"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_error_names_cause_and_line(rubric_file, old, new, expected):
    rubric_file.write_text(RUBRIC_YAML.replace(old, new))
    with pytest.raises(UserError, match=rf"support\.yaml.*{re.escape(expected)}"):
        load_rubric(rubric_file)


def test_corrupted_yaml_raises_only_user_error(rubric_file):
    rng = random.Random(0)
    error_count = 0
    for _ in range(200):
        start = rng.randrange(len(RUBRIC_YAML))
        insertion = rng.choice(["", *"{}[]\"',:#&*!|>-?\n\t"])
        rubric_file.write_text(RUBRIC_YAML[:start] + insertion + RUBRIC_YAML[start + rng.randrange(5) :])
        try:
            load_rubric(rubric_file)
        except UserError as error:
            assert "support.yaml, line" in str(error)
            error_count += 1
    assert error_count > 100


@pytest.mark.parametrize(
    ("resolved", "tone", "expected"),
    [
        (True, 12, (1, 12)),
        ("No", "-1", (0, -1)),
        ({"reason": "", "score": False}, ["Because.", 3.0], (0, 3)),
        (1, 0, (1, 0)),
        *((value, 3, None) for value in (2, 0.5, "maybe", None, [], {})),
        *((True, value, None) for value in (13, 2.5, True, "yes")),
    ],
)
def test_answer_needs_each_criterion_on_its_scale(resolved, tone, expected):
    text = json.dumps({"tone": tone, "resolved": resolved})
    try:
        scores = tuple(parse_rating(text, CRITERIA, Rubric(criteria=CRITERIA).answer_layout, ()).scores.values())
    except InvalidRatingError:
        scores = None
    assert scores == expected


def test_endpoint_rates_under_yaml_rubric_and_means_are_printed(api, played, rubric_file, capsys):
    def make_answer(request):
        count = len(api.requests)
        return json.dumps({"resolved": {"reason": f"Reason {count}.", "score": count != 2}, "tone": 2 * count})

    api.answer = make_answer
    command = ["judge", str(played.path), f"--judge=mock@{api.url}", "--gin_bindings=Endpoint.concurrency=1"]
    assert main([*command, f"--rubric={rubric_file}"]) == 0
    assert re.search(r"Resolved % +Tone.*\n.*\n.* 66\.6?7 +4\.00 ", capsys.readouterr().out)
    prompt = api.requests[0]["messages"][0]["content"]
    assert "(an integer from -1 to 12): How courteous was {{ a.name }}?" in prompt

    renamed_file = rubric_file.rename(rubric_file.with_name("renamed.yaml"))
    assert main([*command, f"--rubric={renamed_file}"]) == 0
    assert len(api.requests) == 3
    (key,) = played.read_judges()
    assert Evaluation(played.path).get_rubric(key).criteria == CRITERIA
    assert list(read_reasons(played, key).values()) == [{"resolved": f"Reason {count}."} for count in (1, 2, 3)]

    renamed_file.write_text(RUBRIC_YAML.replace("Was it", "Was it fully"))
    assert main([*command, f"--rubric={renamed_file}"]) == 0
    assert len(played.read_judges()) == 2


def test_sotopia_reasons_are_read_from_stored_answers(api, played):
    api.answer = lambda request: servers.make_rating(7)
    (key,) = judge([played], [JudgeConfig(model=f"mock@{api.url}")])
    assert [reasons["goal"] for reasons in read_reasons(played, key).values()] == ["Because."] * 3
    assert judge([played], [JudgeConfig(model=f"mock@{api.url}", rubric="sotopia")]) == [key]
    assert not any("reasons" in line for line in played.read_ratings(key))


def test_function_rates_without_a_model_until_its_file_changes(played, tmp_path):
    path = tmp_path / "checks.py"
    source = 'def rate(dialogue):\n    return {"ok": {"score": True, "reason": "Fine."}, "length": dialogue.turn / 8}\n'
    for divisor, expected in (("8", 0.5), ("8", 0.5), ("2", 2)):
        path.write_text(source.replace("8", divisor))
        (key,) = judge([played], [JudgeConfig(rubric=f"{path}:rate")])
        assert list(played.read_scores(key).values()) == [{"ok": 1, "length": expected}] * 3
        assert len(played.read_ratings(key)) == 3
    assert list(read_reasons(played, key).values()) == [{"ok": "Fine."}] * 3
    row = report([played.path]).comparisons[0].rows[0]
    assert row.means["ok"].value == 100
    assert row.means.keys() - {"ok", "length"} <= RESERVED_NAMES


def test_closures_over_different_values_are_different_judges(played):
    def make_function(threshold):
        return lambda dialogue: dialogue.turn > threshold

    keys = judge([played], [JudgeConfig(rubric=make_function(threshold)) for threshold in (1, 9)])
    assert [list(played.read_scores(key).values()) for key in keys] == [[{"lambda": 1}] * 3, [{"lambda": 0}] * 3]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return 1 / 0", r"checks\.py, line 2: ZeroDivisionError"),
        ("return (", r"Cannot import the rubric: .*checks\.py.*SyntaxError"),
        ("return None", "returned None for 'rate'"),
        ("return {'ok': float('nan')}", "returned nan for 'ok'"),
        ("return {str(hash(dialogue.scenario.id) % 10**9): 1}", "returned the criteria"),
    ],
)
def test_function_error_names_its_cause(played, tmp_path, body, expected):
    (tmp_path / "checks.py").write_text(f"def rate(dialogue):\n    {body}\n")
    with pytest.raises(UserError, match=expected):
        judge([played], [JudgeConfig(rubric=f"{tmp_path}/checks.py:rate")])
