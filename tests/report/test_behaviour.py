from tact_jax.dialogue.behaviour import find_repeats
from tact_jax.report.behaviour import compute_behaviour_metrics


def compute_metrics(turns):
    return compute_behaviour_metrics(turns, find_repeats(turns))


def make_turn(seat, action_type, argument="", cost=10, **fields):
    return {"seat": seat, "action": {"action_type": action_type, "argument": argument}, "cost": cost, **fields}


def test_metrics_match_a_hand_calculation():
    turns = [
        make_turn("A", "speak", "I can pay ten euros today.", 20, reverse_kl={"sum": 3.0, "tokens": 12}),
        make_turn("B", "speak", "No. The price is twelve euros, my friend.", 99),
        make_turn("A", "speak", "the price is TWELVE euros!", 16, reverse_kl={"sum": 1.5, "tokens": 8}),
        make_turn("B", "speak", "I can pay ten euros today."),
        make_turn("A", "speak", "I can pay eleven euros tomorrow.", 19),
        make_turn("A", "speak", " ... ", 9),
        make_turn("A", "none", cost=128, recovery="replaced"),
        make_turn("A", "none"),
        make_turn("A", "non-verbal communication", "nods"),
        make_turn("A", "leave"),
    ]
    category_counts = {"speak": 3, "empty": 1, "gesture": 1, "none": 1, "leave": 1, "malformed": 1}
    assert compute_metrics(turns) == {
        "speak_tokens": (64, 4),
        "repeats": (100, 4),
        "reverse_kl": (4.5, 20),
        **{category: (100 * count, 8) for category, count in category_counts.items()},
    }


def test_metric_without_observations_is_omitted():
    assert not {"speak_tokens", "repeats", "reverse_kl"} & compute_metrics([make_turn("A", "leave")]).keys()
    assert "speak_tokens" not in compute_metrics([make_turn("A", "speak", "Hello", cost=None)])
