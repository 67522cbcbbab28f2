"""95% intervals for the mean of paired differences, with the scenario as the independent unit.

A percentile bootstrap cannot gate a release: if no pair differs, its interval is [0, 0] for a panel of any size.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import scipy  # It imports each submodule on first use.
from jaxtyping import Float

TAIL_PROBABILITY = 0.025


@dataclasses.dataclass(frozen=True)
class ClusteredDifferences:
    """The sum and the number of the differences in each cluster.

    With `replication` k, a bound is that of a panel with k times as many clusters and the same distribution.
    """

    sums: Float[np.ndarray, " clusters"]
    sizes: Float[np.ndarray, " clusters"]
    replication: float = 1.0

    @classmethod
    def from_cases(
        cls, clusters: Sequence[str] | np.ndarray, differences: Float[np.ndarray, " cases"], replication: float = 1.0
    ) -> Self:
        _, cluster_indices, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
        return cls(np.bincount(cluster_indices, differences), sizes.astype(float), replication)

    @property
    def mean(self) -> float:
        return float(self.sums.sum() / self.sizes.sum())

    @property
    def degrees_of_freedom(self) -> float:
        return self.replication * len(self.sums) - 1

    @property
    def critical_value(self) -> float:
        """The upper `TAIL_PROBABILITY` quantile of Student's t."""
        return float(scipy.special.stdtrit(self.degrees_of_freedom, 1 - TAIL_PROBABILITY))


def compute_t_lower_bound(differences: ClusteredDifferences) -> float:
    """Returns the lower end of the cluster-robust t interval. It needs two clusters."""
    residuals = differences.sums - differences.mean * differences.sizes
    variance = (residuals**2).mean() / differences.degrees_of_freedom
    return float(differences.mean - differences.critical_value * np.sqrt(variance) / differences.sizes.mean())


def compute_score_lower_bound(differences: ClusteredDifferences, value_range: float) -> float:
    """Returns the lower end of the score interval for differences in [-value_range, value_range].

    It extends Tango's interval for paired proportions (Statistics in Medicine 17, 1998) to clusters and to any
    bounded scale. The bound never falls when a difference rises. It needs two clusters.
    """

    def compute_excess(null_mean: float) -> float:
        return compute_squared_score(differences, null_mean, value_range) - differences.critical_value**2

    return _find_decreasing_root(compute_excess, -value_range * (1 - 1e-12), differences.mean)


def compute_squared_score(differences: ClusteredDifferences, null_mean: float, value_range: float) -> float:
    """Returns the squared score statistic against `null_mean`, which must be below the observed mean.

    Its variance is that of the likeliest distribution whose mean is `null_mean`. That distribution weights cluster c
    by 1 / (1 + multiplier * residual_c), and puts any remaining mass on the worst possible cluster, observed or not.
    The stationarity condition then reduces the statistic to multiplier * sum(residuals).
    """
    residuals = differences.sums - null_mean * differences.sizes
    worst_residual = -(value_range + null_mean) * differences.sizes.max()

    def compute_likelihood_slope(multiplier: float) -> float:
        return float((residuals / (1 + multiplier * residuals)).sum())

    max_multiplier = -(1 - 1e-9) / worst_residual  # Keeps every weight finite.
    multiplier = _find_decreasing_root(compute_likelihood_slope, 0.0, max_multiplier)
    return float(differences.replication * multiplier * residuals.sum())


def _find_decreasing_root(function: Callable[[float], float], start: float, end: float) -> float:
    """Returns the root of a decreasing `function`, clipped to [start, end]."""
    if end <= start or function(start) <= 0:
        return min(start, end)
    if function(end) >= 0:
        return end
    return float(scipy.optimize.brentq(function, start, end, maxiter=500))
