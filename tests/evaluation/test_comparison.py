"""The statistics of `tact compare`. Run with `-m slow -s` to print the full simulation."""

import itertools

import numpy as np
import pytest
import scipy.optimize
import scipy.stats

from tact_jax.errors import UserError
from tact_jax.evaluation.comparison import Decision, Difference, PairedValues, compute_decision, resolve_margin
from tact_jax.report.bootstrap import Bootstrap

BOOLEAN = (0, 1)
MAX_FALSE_PASS_RATE = 0.05


def make_pairs(agent, baseline, limits=BOOLEAN, clusters=None):
    clusters = np.arange(len(agent)) if clusters is None else np.asarray(clusters)
    return PairedValues(
        clusters=clusters, agent=np.array(agent, float), baseline=np.array(baseline, float), limits=limits
    )


def make_boolean_pairs(case_count, win_count=0, loss_count=0):
    tie_count = case_count - win_count - loss_count
    agent = [1] * win_count + [0] * loss_count + [1] * tie_count
    baseline = [0] * win_count + [1] * loss_count + [1] * tie_count
    return make_pairs(agent, baseline)


def make_token_pairs(case_count, change):
    return make_pairs(100 + change + np.resize([-5, 5], case_count), np.full(case_count, 100), limits=None)


def is_passed(scores, margin):
    """The verdict for an agent that certainly uses fewer tokens."""
    decision = Decision(score=scores.estimate_difference(), tokens=Difference(low=-2, high=-1), margin=margin)
    return decision.verdict == "pass"


@pytest.mark.parametrize(("case_count", "wins", "losses"), [(20, 0, 0), (40, 3, 0), (44, 0, 1), (200, 25, 12)])
def test_boolean_interval_matches_tangos_closed_form(case_count, wins, losses):
    def compute_statistic(null):
        linear = -wins - losses + (2 * case_count - wins + losses) * null
        constant = -losses * null * (1 - null)
        loss_rate = (np.sqrt(linear**2 - 8 * case_count * constant) - linear) / (4 * case_count)
        return (wins - losses - case_count * null) / np.sqrt(case_count * (2 * loss_rate + null * (1 - null)))

    critical_value = scipy.stats.t.ppf(0.975, case_count - 1)
    mean = (wins - losses) / case_count
    low = scipy.optimize.brentq(lambda null: compute_statistic(null) - critical_value, -0.999, mean - 1e-6)
    high = scipy.optimize.brentq(lambda null: compute_statistic(null) + critical_value, mean + 1e-6, 0.999)
    result = make_boolean_pairs(case_count, wins, losses).estimate_difference()
    assert (result.difference, result.low, result.high) == pytest.approx((mean, low, high), abs=1e-6)


def test_token_interval_matches_a_t_test_of_the_cluster_means():
    rng = np.random.default_rng(0)
    agent, baseline = rng.normal(100, 20, (2, 12, 3)) + rng.normal(0, 30, (2, 12, 1))
    result = make_pairs(agent.ravel(), baseline.ravel(), None, np.repeat(range(12), 3)).estimate_difference()
    expected = scipy.stats.ttest_rel(agent.mean(axis=1), baseline.mean(axis=1)).confidence_interval()
    assert (result.low, result.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("margin", [0.02, 0.05, 0.1])
@pytest.mark.parametrize("case_count", [20, 40, 80, pytest.param(200, marks=pytest.mark.slow)])
def test_exact_false_pass_rate_of_a_boolean_criterion(case_count, margin):
    # For each count of wins, the largest count of losses that passes. More losses never pass.
    max_losses = []
    losses = -1
    for wins in range(case_count + 1):
        losses = min(losses, case_count - wins)
        while wins + losses < case_count and is_passed(make_boolean_pairs(case_count, wins, losses + 1), margin):
            losses += 1
        max_losses.append(losses)
    win_counts = np.arange(case_count + 1)[:, None]
    win_rates = np.linspace(0, (1 - margin) / 2, 200, endpoint=False)
    win_probabilities = scipy.stats.binom.pmf(win_counts, case_count, win_rates)
    loss_rates = (win_rates + margin) / (1 - win_rates)  # Among the cases that are not wins.
    pass_probabilities = scipy.stats.binom.cdf(np.array(max_losses)[:, None], case_count - win_counts, loss_rates)
    worst_rate = (win_probabilities * pass_probabilities).sum(axis=0).max()
    print(f"{case_count} cases, margin {margin}: {worst_rate:.1%}")
    assert 0.015 < worst_rate <= MAX_FALSE_PASS_RATE


class PanelSimulator:
    """Draws panels on which the agent's expected score is exactly `loss` below the baseline's.

    With probability `correlation`, a case copies its scenario's random number, which leaves its distribution unchanged.
    """

    def __init__(self, case_count, max_cluster_size, correlation, seed):
        self.rng = np.random.default_rng(seed)
        sizes = self.rng.integers(1, max_cluster_size + 1, case_count)
        self.clusters = np.repeat(np.arange(case_count), sizes)[:case_count]
        self.correlation = correlation

    def draw_uniform(self):
        shared, independent, selector = self.rng.random((3, len(self.clusters)))
        return np.where(selector < self.correlation, shared[self.clusters], independent)

    def draw_binomial(self, maximum, probability):
        return np.searchsorted(scipy.stats.binom.cdf(range(maximum), maximum, probability), self.draw_uniform())

    def draw_rare_losses(self, maximum, loss):
        """Almost every pair is tied at the maximum. The agent occasionally scores 0."""
        baseline = maximum * (self.draw_uniform() < 0.98)
        return baseline * (self.draw_uniform() >= loss / (0.98 * maximum)), baseline

    def draw_high_success(self, maximum, loss):
        return self.draw_binomial(maximum, 0.95 - loss / maximum), self.draw_binomial(maximum, 0.95)

    def draw_even_success(self, maximum, loss):
        return self.draw_binomial(maximum, 0.55 - loss / maximum), self.draw_binomial(maximum, 0.55)

    def draw_masked_losses(self, maximum, loss):
        """The agent is usually a little better, and occasionally scores 0."""
        agent = self.draw_binomial(maximum, 0.93) * (self.draw_uniform() < (0.9 - loss / maximum) / 0.93)
        return agent, self.draw_binomial(maximum, 0.9)

    def draw_pairs(self, distribution, maximum, loss):
        return make_pairs(*getattr(self, f"draw_{distribution}")(maximum, loss), (0, maximum), self.clusters)


DISTRIBUTIONS = ["rare_losses", "high_success", "even_success", "masked_losses"]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_simulated_agent_is_worse_by_exactly_the_loss(distribution):
    pairs = PanelSimulator(400_000, 3, 0.5, seed=0).draw_pairs(distribution, 4, 0.2)
    assert (pairs.agent - pairs.baseline).mean() == pytest.approx(-0.2, abs=0.01)


def simulate_pass_rate(distribution, maximum, case_count, clustering, margin, loss, trial_count):
    simulator = PanelSimulator(case_count, *clustering, seed=case_count + maximum)
    panels = (simulator.draw_pairs(distribution, maximum, loss * maximum) for _ in range(trial_count))
    return np.mean([is_passed(pairs, margin * maximum) for pairs in panels])


@pytest.mark.parametrize(
    ("distribution", "maximum", "case_count", "clustering"),
    [
        ("rare_losses", 1, 20, (1, 0)),
        ("rare_losses", 10, 200, (5, 1)),
        ("high_success", 1, 200, (3, 0.5)),
        ("even_success", 4, 40, (5, 0.9)),
        ("masked_losses", 10, 80, (3, 0.5)),
    ],
)
def test_agent_worse_by_the_margin_rarely_passes(distribution, maximum, case_count, clustering):
    assert simulate_pass_rate(distribution, maximum, case_count, clustering, 0.05, 0.05, 400) <= MAX_FALSE_PASS_RATE


@pytest.mark.slow
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_agent_worse_by_the_margin_rarely_passes_in_any_setting(distribution):
    settings = itertools.product([1, 4, 10], [20, 40, 80, 200], [(1, 0), (3, 0.5), (10, 1)], [0.05, 0.1])
    rates = {setting: simulate_pass_rate(distribution, *setting, setting[-1], 1000) for setting in settings}
    worst_setting = max(rates, key=rates.get)
    print(f"{distribution}: at most {rates[worst_setting]:.2%} in {len(rates)} settings, at {worst_setting}")
    assert rates[worst_setting] <= MAX_FALSE_PASS_RATE


def test_percentile_bootstrap_would_pass_a_panel_of_ties():
    # An agent that loses 5% of all cases ties 20 of them with probability 0.95 ** 20 = 36%.
    clusters = list(map(str, range(20)))
    (bootstrap,) = Bootstrap(clusters, 0).estimate_means([[(cluster, 0.0) for cluster in clusters]])
    assert bootstrap.low > -0.05
    assert not is_passed(make_boolean_pairs(20), 0.05)


def test_equal_agent_usually_passes_on_a_large_panel():
    assert simulate_pass_rate("high_success", 1, 200, (1, 0), margin=0.1, loss=0, trial_count=100) > 0.9


@pytest.mark.parametrize("maximum", [1, 10])
def test_missing_ratings_never_narrow_the_interval(maximum):
    simulator = PanelSimulator(30, 4, 0.5, seed=maximum)
    for distribution in DISTRIBUTIONS * 25:
        pairs = simulator.draw_pairs(distribution, maximum, 0.05 * maximum)
        complete = pairs.estimate_difference()
        for values in (pairs.agent, pairs.baseline):
            values[simulator.rng.random(30) < 0.05] = np.nan
        incomplete = pairs.estimate_difference()
        assert incomplete.low <= complete.low + 1e-9
        assert incomplete.high >= complete.high - 1e-9


def test_unrated_failures_do_not_let_an_agent_pass():
    scores = make_boolean_pairs(200, loss_count=30)
    scores.agent[scores.agent == 0] = np.nan
    decision = compute_decision(scores, make_token_pairs(200, -50), 0.05)
    assert decision.verdict == "inconclusive"
    assert decision.score.pairs == 170
    assert decision.required_cases == 200


@pytest.mark.parametrize(
    ("case_count", "loss_count", "token_change", "expected"),
    [
        (100, 0, -10, "pass"),
        (100, 0, 10, "fail"),
        (100, 20, -10, "fail"),
        (20, 0, 10, "fail"),
        (100, 0, 0, "inconclusive"),
        (100, 3, -10, "inconclusive"),
        (1, 0, -10, "inconclusive"),
    ],
)
def test_verdict_combines_both_conditions(case_count, loss_count, token_change, expected):
    scores = make_boolean_pairs(case_count, loss_count=loss_count)
    assert compute_decision(scores, make_token_pairs(case_count, token_change), 0.05).verdict == expected


def test_required_cases_decide_when_the_results_repeat():
    def compute_replicated_decision(copy_count):
        scores = make_boolean_pairs(20 * copy_count, copy_count, copy_count)
        return compute_decision(scores, make_token_pairs(20 * copy_count, -10), 0.05)

    copy_count = -(-compute_replicated_decision(1).required_cases // 20)
    assert compute_replicated_decision(copy_count).verdict == "pass"
    assert compute_replicated_decision(copy_count - 2).verdict == "inconclusive"


def test_no_panel_size_decides_equal_token_counts():
    assert compute_decision(make_boolean_pairs(20), make_token_pairs(20, 0), 0.05).required_cases is None


@pytest.mark.parametrize("margin", [-0.1, 1, 5, float("nan")])
def test_margin_outside_the_scale_is_rejected(margin):
    with pytest.raises(UserError, match=r"use 0\.05"):
        resolve_margin(margin, BOOLEAN)
