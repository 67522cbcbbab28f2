import numpy as np
import pandas as pd
import pytest
import scipy.stats

from tact_jax.report.bootstrap import Bootstrap, Estimate

CLUSTERS = [f"s{index:02d}" for index in range(40)]


def make_clustered_cases(seed):
    rng = np.random.default_rng(seed)
    effects = rng.normal(0, 2, len(CLUSTERS))
    return [
        (cluster, round(effects[index] + rng.normal()))
        for index, cluster in enumerate(CLUSTERS)
        for _ in range(1 + index % 5)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_mean_interval_matches_scipy_cluster_bootstrap(seed):
    cases = make_clustered_cases(seed)
    (estimate,) = Bootstrap(CLUSTERS, seed).estimate_means([cases])
    totals = pd.DataFrame(cases, columns=["cluster", "value"]).groupby("cluster").value.agg(["sum", "count"])
    expected = scipy.stats.bootstrap(
        (totals["sum"], totals["count"]),
        lambda sums, counts, axis: sums.sum(axis) / counts.sum(axis),
        paired=True,
        method="percentile",
        n_resamples=50_000,
        random_state=99,
    )
    assert estimate.value == pytest.approx(np.mean([value for _, value in cases]))
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.04)


def test_paired_ratio_interval_matches_scipy():
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 9, (2, 40))
    totals = counts * (rng.normal(40, 10, 40) + rng.normal([[-8], [0]], 3, (2, 40)))
    series, baseline = (list(zip(CLUSTERS, totals[agent], counts[agent], strict=True)) for agent in (0, 1))
    (estimate,) = Bootstrap(CLUSTERS, 0).estimate_ratios([series], baselines=[baseline])

    def compute_difference(agent_totals, baseline_totals, agent_counts, baseline_counts, axis=-1):
        return agent_totals.sum(axis) / agent_counts.sum(axis) - baseline_totals.sum(axis) / baseline_counts.sum(axis)

    expected = scipy.stats.bootstrap((*totals, *counts), compute_difference, paired=True, method="percentile", rng=1)
    assert estimate.value == pytest.approx(compute_difference(*totals, *counts))
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.15)


def test_spearman_matches_scipy_on_the_same_resamples(monkeypatch):
    monkeypatch.setattr("tact_jax.report.bootstrap.RESAMPLE_COUNT", 200)
    cases = [
        (cluster, x, x + noise)
        for (cluster, x), (_, noise) in zip(make_clustered_cases(0), make_clustered_cases(1), strict=True)
    ]
    estimate = Bootstrap(CLUSTERS, 7).estimate_spearman(cases)

    def compute_correlation(cluster_indices):
        points = [case[1:] for index in cluster_indices for case in cases if case[0] == CLUSTERS[index]]
        return scipy.stats.spearmanr(points).statistic

    resamples = np.random.default_rng(7).integers(40, size=(200, 40))
    interval = np.percentile(list(map(compute_correlation, resamples)), [2.5, 97.5])
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((compute_correlation(range(40)), *interval))


def test_insufficient_data_gives_no_interval():
    assert Bootstrap("ab", 0).estimate_means([[], [("a", 1), ("a", 3)]]) == [Estimate(None), Estimate(2, cases=2)]
    assert Bootstrap("ab", 0).estimate_spearman([("a", 1, 1), ("b", 2, 1)]).value is None


def test_pooled_interval_without_scenario_variation_is_the_t_interval_over_seeds():
    seed_means = [3.0, 5.5, 4.0]
    series = [[(cluster, mean, 1) for cluster in CLUSTERS] for mean in seed_means]
    (estimate,) = Bootstrap(CLUSTERS, 0).estimate_pooled_ratios([series])
    expected = scipy.stats.ttest_1samp(seed_means, 0).confidence_interval()
    assert estimate.value == pytest.approx(np.mean(seed_means))
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), abs=0.2)


@pytest.mark.parametrize(("seed_deviation", "scenario_deviation"), [(1, 0.5), (0.3, 2), (0, 1)])
def test_pooled_interval_covers_the_mean_over_seeds_and_scenarios(seed_deviation, scenario_deviation):
    rng = np.random.default_rng(0)
    trial_count = 200
    values = (
        rng.normal(0, seed_deviation, (trial_count, 3, 1))
        + rng.normal(0, scenario_deviation, (trial_count, 1, len(CLUSTERS)))
        + rng.normal(0, 1, (trial_count, 3, len(CLUSTERS)))
    )
    series = [[[(*case, 1) for case in zip(CLUSTERS, row, strict=True)] for row in trial] for trial in values]
    estimates = Bootstrap(CLUSTERS, 0).estimate_pooled_ratios(series)
    assert np.mean([estimate.low < 0 < estimate.high for estimate in estimates]) >= 0.92
