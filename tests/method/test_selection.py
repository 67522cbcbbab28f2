"""Algorithm 2 on a fake model with scripted actions, costs and gains."""

import dataclasses
import random

import pytest

from tact_jax.data.sources import load_scenarios
from tact_jax.dialogue.actions import Action
from tact_jax.dialogue.context import Policy, RolloutContext
from tact_jax.dialogue.environment import Dialogue, Rules
from tact_jax.dialogue.prompts import Prompts
from tact_jax.dialogue.rollout import play_dialogue
from tact_jax.errors import UserError
from tact_jax.language_model import Completion, ContextLengthError, Sampling
from tact_jax.method.collect import collect_demonstration_nodes, collect_student_nodes
from tact_jax.method.funnel import compute_funnel, count_choices
from tact_jax.method.selection import select_reference
from tact_jax.method.settings import Method
from tact_jax.utils import event_loop

SCENARIO = load_scenarios("builtin")[0]
SUPPORT_BEFORE = -3.0


@dataclasses.dataclass(frozen=True)
class ScriptedAction:
    text: str
    cost: int
    gain: float = 0.0
    action_type: str = "speak"
    reply: str = Action("speak", "Hm.").as_json()
    ended: bool = True


ORIGINAL = ScriptedAction("<original>", 20, 0.5)
# Both are eligible. The strategy proposal has the larger gain, also per token.
ELIGIBLE_PROPOSALS = ScriptedAction("<e>", 15, 0.25), ScriptedAction("<s>", 40, 1.0)


class FakeLanguageModel:
    def __init__(self, original, expression, strategy, too_long=None):
        """`too_long` is (purpose, whether the prompt has a scripted action) of the scoring calls that do not fit."""
        self.actions = {"act": original, "expression": expression, "strategy": strategy}
        self.too_long = too_long
        self.temperatures = set()
        self.scored_prompts = []

    def encode(self, text):
        return [1, 2]

    def _find_action(self, prompt):
        return next((action for action in self.actions.values() if action.text in prompt.messages[-1]["content"]), None)

    async def sample(self, prompt, sampling, seed, output_format, origin):
        self.temperatures.add((origin.purpose, sampling.temperature))
        if origin.purpose == "propose":
            action = self.actions["expression" if "shorten" in prompt.messages[0]["content"] else "strategy"]
        elif previous_action := self._find_action(prompt):
            return make_completion([9], previous_action.reply)
        else:
            action = self.actions["act"]
        return make_completion([7] * action.cost, Action(action.action_type, action.text).as_json(), action.ended)

    async def score(self, prompt, token_ids, output_format, origin):
        self.scored_prompts.append(prompt)
        action = self._find_action(prompt)
        if self.too_long == (origin.purpose, bool(action)):
            raise ContextLengthError
        mean = SUPPORT_BEFORE + (action.gain if action else 0)
        return make_completion(token_ids, logprobs=[mean - 1, mean + 1] if origin.purpose == "goal" else None)


def make_completion(token_ids, text="", ended=True, logprobs=None):
    logprobs = logprobs or [0.0] * len(token_ids)
    return Completion(
        prompt_ids=[1], token_ids=token_ids, logprobs=logprobs, policy_logprobs=logprobs, text=text, ended=ended
    )


def make_context(model, max_turns=2, **changes):
    settings = {"prompts": Prompts(), "rules": Rules(max_turns=max_turns), "sampling": Sampling(), "seed": 0}
    return RolloutContext(seats=(Policy("student", model),) * 2, **settings | changes)


def collect_nodes(context, method, score_all_branches=True):
    teacher = Policy("teacher", context.seats[0].model)
    return event_loop.run(collect_student_nodes(context, teacher, method, SCENARIO, score_all_branches), [])[1]


def collect_first_node(
    expression, strategy, original=ORIGINAL, score_all=True, seed=0, too_long=None, max_turns=2, **method_fields
):
    """Returns the record of the first node, and all model calls."""
    calls = []
    model = FakeLanguageModel(original, expression, strategy, too_long)
    context = make_context(model, max_turns, seed=seed, record_call=calls.append)
    nodes = collect_nodes(context, Method(**method_fields), score_all)
    return nodes[0].to_record() if nodes else None, calls


def get_statuses(node):
    return [node["branches"][name]["status"] for name in ("expression", "strategy")]


def get_reply_seeds(calls):
    return [call.seed for call in calls if call.origin.purpose == "reply"]


@pytest.mark.parametrize(
    ("expression", "strategy", "expected"),
    [
        (("<e>", 10, 0.25), ("<s>", 40, 0.75), ["selected", "eligible"]),  # 0.025 against 0.019 per token.
        (("<e>", 10, 0.25), ("<s>", 25, 0.75), ["eligible", "selected"]),
        (("<e>", 20, 2.0), ("<s>", 5, 0.5), ["not_shorter", "not_better"]),
        (("<e>", 10, 0.0), ("<s>", 5, -1.0), ["no_gain", "no_gain"]),
        (("<e>", 10, 1.0, "action"), ("<s>", 30, 1.0, "action"), ["changed_type", "selected"]),
        (("<original>", 10), ("<s>", 5, 1.0, "leave"), ["same_as_original", "ends_dialogue"]),
        (("<e>", 10, 1.0, "speak", "", False), ("<s>", 5, 1.0, "dance"), ["cut_off", "invalid"]),
        (
            ("<e>", 10, 1.0, "speak", "?"),
            ("<s>", 30, 1.0, "speak", Action("leave").as_json()),
            ["reply_invalid", "selected"],
        ),
    ],
)
def test_eligibility_and_selection(expression, strategy, expected):
    node, _ = collect_first_node(ScriptedAction(*expression), ScriptedAction(*strategy))
    assert get_statuses(node) == expected
    assert node["admitted"] == ("selected" in expected)


def test_gain_is_difference_of_mean_logprobs():
    node, _ = collect_first_node(ScriptedAction("<e>", 10, 0.25), ScriptedAction("<s>", 40, 0.75))
    gains = [(branch["gain"], branch["gain_over_original"]) for branch in node["branches"].values()]
    assert node["support_before"] == SUPPORT_BEFORE
    assert gains == [(0.5, 0), (0.25, -0.25), (0.75, 0.25)]
    assert compute_funnel([node])["strategy"] == {"proposed": 1, "scorable": 1, "eligible": 1, "selected": 0}


def test_strategy_needs_positive_gain_even_if_above_original():
    original = dataclasses.replace(ORIGINAL, gain=-1.0)
    node, _ = collect_first_node(ScriptedAction("<e>", 30), ScriptedAction("<s>", 5, -0.25), original)
    assert node["branches"]["strategy"]["status"] == "no_gain"


@pytest.mark.parametrize(
    "options",
    [
        {"original": dataclasses.replace(ORIGINAL, reply="?")},
        {"original": dataclasses.replace(ORIGINAL, action_type="leave")},
        {"too_long": ("goal", False)},
    ],
)
def test_no_reference_without_original_gain(options):
    node, _ = collect_first_node(*ELIGIBLE_PROPOSALS, **options)
    assert node["branches"]["original"]["gain"] is None
    assert node["selected"] is None


def test_node_is_not_admitted_if_reference_prompt_is_too_long():
    node, _ = collect_first_node(*ELIGIBLE_PROPOSALS, too_long=("teacher", True))
    assert node["selected"] == "strategy"
    assert node["status"] == "too_long"
    assert not node["admitted"]


def test_invalid_action_ends_dialogue_without_node():
    node, calls = collect_first_node(*ELIGIBLE_PROPOSALS, dataclasses.replace(ORIGINAL, action_type="dance"))
    assert node is None
    assert len(calls) == 1


def test_equal_proposals_share_branch_and_keep_separate_costs():
    node, calls = collect_first_node(ScriptedAction("<same>", 12, 1.0), ScriptedAction("<same>", 11, 1.0))
    assert get_statuses(node) == ["eligible", "selected"]
    assert len(get_reply_seeds(calls)) == 2


def test_branches_share_one_fresh_partner_seed():
    _, calls = collect_first_node(ScriptedAction("<e>", 10), ScriptedAction("<s>", 5))
    seeds = get_reply_seeds(calls)
    assert seeds == [seeds[0]] * 3
    assert seeds[0] not in [call.seed for call in calls if call.origin.purpose != "reply"]


def test_tie_is_broken_by_recorded_seed():
    proposals = ScriptedAction("<e>", 10, 0.5), ScriptedAction("<s>", 20, 1.0)
    nodes = [collect_first_node(*proposals, seed=seed)[0] for seed in range(12)]
    assert all(node["tie_seed"] is not None for node in nodes)
    assert {node["selected"] for node in nodes} == {"expression", "strategy"}
    assert nodes == [collect_first_node(*proposals, seed=seed)[0] for seed in range(12)]


def test_skipping_branches_never_changes_selection():
    generator = random.Random(0)
    skipped_call_count = 0
    selections = set()

    def sample_action(gains, *texts):
        text = generator.choice(texts)
        action_type = generator.choice(["speak"] * 5 + ["leave", "action"])
        return ScriptedAction(text, generator.choice([10, 20, 30]), gains[text], action_type)

    for _ in range(100):
        gains = {text: generator.choice([-1.0, 0.0, 0.5, 1.0]) for text in ("<e>", "<s>", "<o>")}
        actions = [
            sample_action(gains, "<e>", "<e>", "<o>"),
            sample_action(gains, "<s>", "<s>", "<e>", "<o>"),
            sample_action(gains, "<o>"),
        ]
        expected, all_calls = collect_first_node(*actions)
        node, calls = collect_first_node(*actions, score_all=False)
        assert node["selected"] == expected["selected"]
        assert not any(branch["skipped"] for branch in expected["branches"].values())
        if len(calls) < len(all_calls):
            assert any(branch["skipped"] for branch in node["branches"].values())
        skipped_call_count += len(all_calls) - len(calls)
        selections.add(expected["selected"])
    assert skipped_call_count > 100
    assert selections == {None, "expression", "strategy"}


@pytest.mark.parametrize(
    ("method_fields", "expected"),
    [
        ({}, "strategy"),
        ({"ranking": "shortest"}, "expression"),
        ({"specialists": ("expression",)}, "expression"),
        ({"ranking": lambda candidate: candidate.original_gain - candidate.gain}, "expression"),
    ],
)
def test_ranking_rule_decides_selection(method_fields, expected):
    assert collect_first_node(*ELIGIBLE_PROPOSALS, **method_fields)[0]["selected"] == expected


def test_gain_ranking_ignores_cost():
    proposals = ScriptedAction("<e>", 10, 0.25), ScriptedAction("<s>", 40, 0.75)
    node, _ = collect_first_node(*proposals)
    assert node["selected"] == "expression"
    assert collect_first_node(*proposals, ranking="gain")[0]["selected"] == "strategy"
    assert count_choices([node], failed_actions=2) == {
        "none eligible": 2,
        "one eligible": 0,
        "several eligible": 1,
        "IG-only differs": 1,
        "shortest differs": 0,
    }


@pytest.mark.parametrize(("strategy_gain", "expected"), [(0.75, {"expression", "strategy"}), (0.5, {"expression"})])
def test_random_ranking_selects_only_eligible_proposals(strategy_gain, expected):
    proposals = ScriptedAction("<e>", 10, 0.25), ScriptedAction("<s>", 40, strategy_gain)
    nodes = [collect_first_node(*proposals, seed=seed, ranking="random")[0] for seed in range(12)]
    assert {node["selected"] for node in nodes} == expected


@pytest.mark.parametrize(
    ("method_fields", "has_reference", "has_instruction"),
    [
        ({}, True, False),
        ({"show_reference": False}, False, False),
        ({"specialists": ()}, False, False),
        ({"specialists": (), "instruct_teacher": True}, False, True),
    ],
)
def test_teacher_prompt_follows_method(method_fields, has_reference, has_instruction):
    model = FakeLanguageModel(ORIGINAL, *ELIGIBLE_PROPOSALS)
    (node,) = collect_nodes(make_context(model), Method(**method_fields))
    system, user = (message["content"] for message in model.scored_prompts[-1].messages)
    student_messages = Prompts().build_action_prompt(Dialogue(SCENARIO)).messages
    student_system, student_user = (message["content"] for message in student_messages)
    assert node.admitted
    assert (("propose", 1.0) in model.temperatures) == ("specialists" not in method_fields)
    assert (user != student_user) == has_reference
    assert system.startswith(student_system + "\n\n") if has_instruction else system == student_system


@pytest.mark.parametrize(("reply", "expected"), [(ORIGINAL.reply, "admitted"), ("?", "incomplete")])
def test_demonstrations_require_complete_dialogue(reply, expected):
    model = FakeLanguageModel(dataclasses.replace(ORIGINAL, reply=reply), *ELIGIBLE_PROPOSALS)
    _, nodes = event_loop.run(collect_demonstration_nodes(make_context(model), SCENARIO), [])
    assert [node.status for node in nodes] == [expected]


def test_gain_averages_replies_with_shared_seeds(monkeypatch):
    async def score_by_rollout_index(self, prompt, token_ids, output_format, origin):
        rollout_index = int((origin.branch or "").partition(".")[2] or 0)
        logprob = 0.0 if origin.branch == "before" else 1.0 + rollout_index**2
        return make_completion(token_ids, logprobs=[logprob] * len(token_ids))

    monkeypatch.setattr(FakeLanguageModel, "score", score_by_rollout_index)
    node, calls = collect_first_node(*ELIGIBLE_PROPOSALS, replies=3)
    assert node["branches"]["expression"]["gain"] == pytest.approx((1 + 2 + 5) / 3)
    assert len(get_reply_seeds(calls)) == 9
    assert len(set(get_reply_seeds(calls))) == 3


@pytest.mark.parametrize(("max_turns", "expected_turn_count"), [(8, 3), (3, 2)])
def test_lookahead_plays_exchanges_until_dialogue_ends(max_turns, expected_turn_count):
    node, _ = collect_first_node(*ELIGIBLE_PROPOSALS, max_turns=max_turns, exchanges=2)
    assert [len(rollout["turns"]) for rollout in node["branches"]["strategy"]["rollouts"]] == [expected_turn_count]


@pytest.mark.parametrize("score_all", [True, False])
def test_score_endings_scores_leave_without_reply(score_all):
    leave = ScriptedAction("left the conversation", 5, 1.0, "leave")
    node, calls = collect_first_node(ScriptedAction("<e>", 30), leave, score_all=score_all, score_endings=True)
    assert node["selected"] == "strategy"
    assert node["branches"]["strategy"]["gain"] == 1.0
    assert node["branches"]["strategy"]["reply"] is None
    assert not any(call.origin.id.endswith("reply/strategy") for call in calls)


@pytest.mark.parametrize(("proposal_temperature", "expected"), [(None, 0.7), (0.0, 0.0)])
def test_proposal_temperature_applies_only_to_proposals(proposal_temperature, expected):
    model = FakeLanguageModel(ORIGINAL, *ELIGIBLE_PROPOSALS)
    context = make_context(model, sampling=Sampling(temperature=0.7))
    collect_nodes(context, Method(proposal_temperature=proposal_temperature))
    assert model.temperatures == {("act", 0.7), ("reply", 0.7), ("propose", expected)}


def select_after_turns(model, method, earlier_turns):
    """Returns the branches of the node that follows the two `earlier_turns`."""
    context = make_context(model, max_turns=4)
    dialogue = Dialogue(SCENARIO, context.rules, earlier_turns)

    async def select():
        original = await context.sample_turn(dialogue, context.make_origin("act", 2), 0)
        return await select_reference(context, Policy("teacher", model), method, dialogue, original, False)

    return event_loop.run(select(), []).branches


@pytest.mark.parametrize(("allow_repeats", "expected"), [(False, "repeat"), (True, "selected")])
def test_proposal_that_repeats_an_earlier_turn_is_no_reference(allow_repeats, expected):
    earlier_turns = (Action("speak", "Good morning."), Action("speak", "Could you lower the rent, please?"))
    model = FakeLanguageModel(ORIGINAL, ScriptedAction("could you LOWER the rent", 5, 1.0), ScriptedAction("<s>", 9))
    branches = select_after_turns(model, Method(allow_repeats=allow_repeats), earlier_turns)
    assert branches["expression"].status == expected


@pytest.mark.parametrize(
    ("replace_repeats", "earlier_text", "strategy_text", "expected"),
    [
        (True, "ORIGINAL", "<s>", ["selected", "eligible"]),
        (True, "ORIGINAL", "(original)", ["selected", "repeat"]),
        (True, "Hello", "<s>", ["no_gain", "no_gain"]),
        (False, "ORIGINAL", "<s>", ["no_gain", "no_gain"]),
    ],
)
def test_repeated_original_is_replaced_regardless_of_gain(replace_repeats, earlier_text, strategy_text, expected):
    model = FakeLanguageModel(ORIGINAL, ScriptedAction("<e>", 5, -0.1), ScriptedAction(strategy_text, 9, -0.5))
    earlier_turns = (Action("speak", earlier_text), Action("speak", "Good morning."))
    branches = select_after_turns(model, Method(replace_repeats=replace_repeats), earlier_turns)
    assert [branches[name].status for name in ("expression", "strategy")] == expected


def test_filter_sees_the_texts_and_its_veto_saves_the_reply():
    seen = []

    def reject_strategy(proposal):
        seen.append((proposal.action.argument, proposal.cost, proposal.original.argument, proposal.dialogue.turn))
        return proposal.action.argument != "<s>"

    node, calls = collect_first_node(*ELIGIBLE_PROPOSALS, score_all=False, filters=[reject_strategy])
    assert seen == [("<e>", 15, "<original>", 0), ("<s>", 40, "<original>", 0)]
    assert get_statuses(node) == ["selected", "vetoed"]
    assert len(get_reply_seeds(calls)) == 2


def test_filter_without_a_return_value_is_an_error():
    with pytest.raises(UserError, match="must return True or False, not None"):
        collect_first_node(*ELIGIBLE_PROPOSALS, filters=[lambda proposal: None])


@pytest.mark.parametrize(
    ("reference_type", "method_fields", "expected"),
    [("speak", {}, False), ("action", {}, True), ("speak", {"train_action_type": True}, True)],
)
def test_action_type_is_trained_only_if_the_reference_changes_it(reference_type, method_fields, expected):
    model = FakeLanguageModel(ORIGINAL, ScriptedAction("<e>", 15), ScriptedAction("<s>", 40, 1.0, reference_type))
    method = Method(**method_fields)
    (node,) = collect_nodes(make_context(model), method)
    assert node.trains_action_type(method) == expected


@pytest.mark.parametrize(
    ("action_types", "expected_end_reasons"), [(("speak", "leave"), ["max_turns", "leave"]), (("speak",), ["invalid"])]
)
def test_each_seat_has_its_own_action_types(action_types, expected_end_reasons):
    model = FakeLanguageModel(dataclasses.replace(ORIGINAL, reply=Action("leave").as_json()), *ELIGIBLE_PROPOSALS)
    rules = Rules(max_turns=2, action_types=("speak", "action"), partner_action_types=action_types)
    context = make_context(model, rules=rules)
    trajectory = event_loop.run(play_dialogue(context, Dialogue.start(SCENARIO, rules)), [])
    assert trajectory.end_reasons == expected_end_reasons
    for turn, expected_types in enumerate(("speak, action", ", ".join(action_types))):
        prompt = context.prompts.build_action_prompt(trajectory.dialogue.truncate_to(turn))
        assert f"The action types are {expected_types}." in prompt.messages[0]["content"]
