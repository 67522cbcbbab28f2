"""Detects, from a run's metrics, that the student has begun to leave, to repeat or to write invalid actions."""

from collections.abc import Sequence

import numpy as np
import scipy  # It imports each submodule on first use.
from jaxtyping import Float

from tact_jax.runs.schema import BatchMetrics, Collapse

BEHAVIOURS = ("leave", "repeat", "invalid")  # Keys of `BatchMetrics.action_counts`.
# Far above the usual 2, because every batch is tested as the start of a rise, and again after each later batch.
_MIN_Z_SCORE = 4.0


def find_collapse(history: Sequence[BatchMetrics], max_rate_increase: float) -> Collapse | None:
    """Returns the behaviour whose rate rose by more than `max_rate_increase` from some batch on, beyond chance.

    A rate is the mean over dialogues of the fraction of A's actions, since one dialogue's actions are not independent.
    """
    batches = [metrics for metrics in history if metrics.get("action_counts", {}).get("total")]
    if len(batches) < 2:
        return None
    counts = {
        key: np.concatenate([metrics["action_counts"][key] for metrics in batches]) for key in ("total", *BEHAVIOURS)
    }
    boundaries = np.cumsum([len(metrics["action_counts"]["total"]) for metrics in batches[:-1]])
    for behaviour in BEHAVIOURS:
        rates_before, rates_after, z_scores = _compare_at_boundaries(counts[behaviour] / counts["total"], boundaries)
        z_scores[rates_after - rates_before <= max_rate_increase] = 0
        index = int(z_scores.argmax())
        if z_scores[index] >= _MIN_Z_SCORE:
            last_good_batch = batches[index]["batch"]
            return Collapse(
                behaviour=behaviour,
                rate_before=float(rates_before[index]),
                rate_after=float(rates_after[index]),
                first_batch=batches[index + 1]["batch"],
                # The step that played that batch, and not the one that its update made.
                last_good_step=history[last_good_batch - 1]["updates"] if last_good_batch else 0,
            )
    return None


def _compare_at_boundaries(
    rates: Float[np.ndarray, " dialogues"], boundaries: np.ndarray
) -> tuple[Float[np.ndarray, " boundaries"], ...]:
    """Returns the mean rate before and after each boundary, and the z score of their difference.

    The score is the root of a quasi-binomial deviance. A normal approximation stops too often when rates are near 0.
    """
    sums_before = rates.cumsum()[boundaries - 1]
    counts = np.stack([boundaries, len(rates) - boundaries])
    means = (np.stack([sums_before, rates.sum() - sums_before]) / counts).clip(0, 1)
    mean = rates.mean()
    if np.ptp(rates) == 0:
        return *means, np.zeros(len(boundaries))
    divergences = scipy.special.rel_entr(means, mean) + scipy.special.rel_entr(1 - means, 1 - mean)
    dispersion = rates.var() / (mean * (1 - mean))
    return *means, np.sqrt(2 * (counts * divergences).sum(axis=0).clip(0) / dispersion)
