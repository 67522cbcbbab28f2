"""The cluster bootstrap of Eq. 13: it resamples whole scenarios, and every case keeps equal weight."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

RESAMPLE_COUNT = 10_000
_MAX_BLOCK_ELEMENTS = 2**22  # Resamples are processed in blocks, so that memory does not grow with the panel.

type RatioSeries = Sequence[tuple[str, float, int]]  # The cluster, numerator and denominator of each case.
type SeedSeries = Sequence[RatioSeries]  # One series for each training seed of a method.


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A point estimate over `cases` cases, and its 95% interval. Fewer than two clusters give no interval."""

    value: float | None
    low: float | None = None
    high: float | None = None
    cases: int = 0


class Bootstrap:
    """Percentile intervals. Equal `clusters` and `seed` give equal resamples, which pairs two agents' estimates."""

    def __init__(self, clusters: Iterable[str], seed: int) -> None:
        self._cluster_indices = {cluster: index for index, cluster in enumerate(sorted(set(clusters)))}
        self._seed = seed

    def estimate_means(self, series: Sequence[Sequence[tuple[str, float]]]) -> list[Estimate]:
        """Returns the mean of each series of (cluster, value) pairs."""
        return self.estimate_ratios([[(cluster, value, 1) for cluster, value in cases] for cases in series])

    def estimate_ratios(
        self, series: Sequence[RatioSeries], baselines: Sequence[RatioSeries] | None = None
    ) -> list[Estimate]:
        """Returns sum(numerators) / sum(denominators) of each series, minus that of its baseline if given."""
        pooled_baselines = None if baselines is None else [[cases] for cases in baselines]
        return self.estimate_pooled_ratios([[cases] for cases in series], pooled_baselines)

    def estimate_pooled_ratios(
        self, series: Sequence[SeedSeries], baselines: Sequence[SeedSeries] | None = None
    ) -> list[Estimate]:
        """As `estimate_ratios`, for the mean over seeds. An estimate's `cases` is the count of its fullest seed.

        Resampling a few seeds would understate their variation. So each resample of the clusters adds the standard
        error over the seeds, times a draw from Student's t.
        """
        ratios = self._resample_seed_means(series, stream=0)
        if baselines is not None:
            ratios = np.subtract(ratios, self._resample_seed_means(baselines, stream=1))
        return [_summarize_resamples(values, max(seeds, key=len)) for values, seeds in zip(ratios, series, strict=True)]

    def _resample_seed_means(self, series: Sequence[SeedSeries], stream: int) -> Float[np.ndarray, "series resamples"]:
        ratios = iter(self._resample_ratios(list(itertools.chain(*series))).T)
        means = np.empty((len(series), 1 + RESAMPLE_COUNT if self._cluster_indices else 1))
        for index, seeds in enumerate(series):
            seed_ratios = np.array([next(ratios) for _ in seeds])
            if any(seeds):  # A seed with no case has no ratio.
                seed_ratios = seed_ratios[[bool(cases) for cases in seeds]]
            means[index] = seed_ratios.mean(axis=0)
            if (seed_count := len(seed_ratios)) > 1 and any(seeds):
                draws = np.random.default_rng([self._seed, stream]).standard_t(seed_count - 1, RESAMPLE_COUNT)
                means[index, 1:] += draws * seed_ratios[:, 0].std(ddof=1) / np.sqrt(seed_count)
        return means

    def estimate_spearman(self, cases: Sequence[tuple[str, float, float]]) -> Estimate:
        """Returns Spearman's rank correlation of (cluster, x, y) triples."""
        if not cases:
            return Estimate(None)
        cluster_indices = [self._cluster_indices[cluster] for cluster, *_ in cases]
        x, y = np.array([values for _, *values in cases]).T
        correlations = [
            _compute_rank_correlation(weights[:, cluster_indices], x, y) for weights in self._draw_weights(len(cases))
        ]
        return _summarize_resamples(np.concatenate(correlations), cases)

    def _resample_ratios(self, series: Sequence[RatioSeries]) -> Float[np.ndarray, "resamples series"]:
        cluster_count = len(self._cluster_indices)
        numerators = np.zeros((cluster_count, len(series)))
        denominators = np.zeros_like(numerators)
        for column, cases in enumerate(series):
            cluster_indices = np.array([self._cluster_indices[case[0]] for case in cases], int)
            numerators[:, column] = np.bincount(cluster_indices, [case[1] for case in cases], cluster_count)
            denominators[:, column] = np.bincount(cluster_indices, [case[2] for case in cases], cluster_count)
        with np.errstate(invalid="ignore"):
            return np.concatenate(
                [(weights @ numerators) / (weights @ denominators) for weights in self._draw_weights(cluster_count)]
            )

    def _draw_weights(self, row_length: int) -> Iterator[Float[np.ndarray, "resamples clusters"]]:
        """Yields blocks of each cluster's draw counts. The first block is one row of ones: the original sample."""
        cluster_count = len(self._cluster_indices)
        yield np.ones((1, cluster_count))
        if not cluster_count:
            return
        rng = np.random.default_rng(self._seed)
        block_size = max(_MAX_BLOCK_ELEMENTS // max(row_length, cluster_count), 1)
        for start in range(0, RESAMPLE_COUNT, block_size):
            row_count = min(block_size, RESAMPLE_COUNT - start)
            draws = rng.integers(cluster_count, size=(row_count, cluster_count))
            flat_indices = (draws + cluster_count * np.arange(row_count)[:, None]).ravel()
            yield np.bincount(flat_indices, minlength=draws.size).reshape(draws.shape).astype(float)


def _summarize_resamples(values: Float[np.ndarray, " resamples"], cases: Sequence[tuple[object, ...]]) -> Estimate:
    """`values[0]` is the statistic of the original sample."""
    if not np.isfinite(values[0]):
        return Estimate(None, cases=len(cases))
    if len({case[0] for case in cases}) < 2:
        return Estimate(float(values[0]), cases=len(cases))
    low, high = np.nanpercentile(values[1:], [2.5, 97.5])  # A resample that contains none of `cases` is NaN.
    return Estimate(float(values[0]), float(low), float(high), len(cases))


def _compute_rank_correlation(
    weights: Float[np.ndarray, "resamples cases"], x: Float[np.ndarray, " cases"], y: Float[np.ndarray, " cases"]
) -> Float[np.ndarray, " resamples"]:
    x_ranks = _compute_centered_ranks(weights, x)
    y_ranks = _compute_centered_ranks(weights, y)
    covariance = (weights * x_ranks * y_ranks).sum(axis=1)
    variance_product = (weights * x_ranks**2).sum(axis=1) * (weights * y_ranks**2).sum(axis=1)
    with np.errstate(invalid="ignore"):
        return np.asarray(covariance / np.sqrt(variance_product))


def _compute_centered_ranks(
    weights: Float[np.ndarray, "resamples cases"], values: Float[np.ndarray, " cases"]
) -> Float[np.ndarray, "resamples cases"]:
    """Returns 2 * (rank - mean rank) within each resample. Ties get their average rank."""
    order = np.argsort(values)
    cumulative_weights = np.pad(weights[:, order].cumsum(axis=1), ((0, 0), (1, 0)))
    weight_below = cumulative_weights[:, np.searchsorted(values[order], values, "left")]
    weight_at_or_below = cumulative_weights[:, np.searchsorted(values[order], values, "right")]
    return np.asarray(weight_below + weight_at_or_below - cumulative_weights[:, -1:])
