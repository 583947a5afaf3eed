"""Compute a metric's 95% interval from its resamples. `benchmarks/simulate.py` checks the coverage."""

from collections.abc import Sequence

import numpy as np
import scipy

from uqbench.scoring.differences import compute_t_quantile

# These three constants were set by simulation.
PSEUDO_GROUP_WEIGHT = 0.08
"""The number of real groups that all pseudo-groups together are equivalent to."""
PSEUDO_GROUP_SCALE = 0.75
"""The fraction of a pseudo-group's influence that counts."""
SKEW_SHORTENING_FACTOR = 0.5
"""The fraction of the skew correction that applies where it shortens a margin."""

LOWER_BOUND_QUANTILE = 0.96
"""The quantile for a calibration error's lower bound. Noise inflates the error, so the upper bound seldom fails."""
_BISECTION_STEPS = 12
_NOISE_INFLATION_GROUP_COUNT = 5
"""The number of groups at which `compute_error_lower_bound` doubles the resampling noise."""


def compute_upper_margin(
    deviations: np.ndarray, influences: np.ndarray, group_count: int, shortening_factor: float = SKEW_SHORTENING_FACTOR
) -> float:
    """Return the distance from a value to its interval's upper bound. Negate both arrays for the lower bound.

    It is a score interval, like Wilson's: the variance is a linear function of the true value, whose slope is the
    third cumulant over the second.

    deviations: the replicates minus the value.
    influences: the change in the value from adding each pseudo-group. They set the slope if resamples hardly vary.
    shortening_factor: multiplies a negative slope.
    """
    bias = deviations.mean()
    centred = deviations - bias
    variance = np.mean(centred**2) * group_count / (group_count - 1)
    increases = np.maximum(influences, 0)
    decreases = np.minimum(influences, 0)
    second_cumulant = variance + PSEUDO_GROUP_WEIGHT * np.mean(increases**2)
    third_cumulant = np.mean(centred**3) + PSEUDO_GROUP_WEIGHT * PSEUDO_GROUP_SCALE * np.mean(increases**3)
    slope = third_cumulant / second_cumulant if second_cumulant > 1e-28 else 0.0
    t = compute_t_quantile(group_count - 1)
    shift = t**2 / 2 * max(slope, shortening_factor * slope)
    variance += np.sqrt(np.mean(increases**2) * np.mean(decreases**2))
    return float(shift + np.sqrt(t**2 * variance + shift**2) + max(-bias, 0))


def compute_error_lower_bound(gaps: np.ndarray, noise: np.ndarray, group_count: int, quantile: float) -> float:
    """Return the lower bound for the sum of absolute `gaps` `[bins, 1]`, which `noise` `[bins, resamples]` inflates.

    The gaps are scaled down until that `quantile` of their sum with noise equals the observed sum. Resamples of few
    groups understate the noise, so it is scaled up: by a sixth for 30 groups.
    """
    noise = noise * (1 + _NOISE_INFLATION_GROUP_COUNT / group_count)
    observed_error = np.abs(gaps).sum()
    low_scale = 0.0
    high_scale = 1.0
    for _ in range(_BISECTION_STEPS):
        scale = (low_scale + high_scale) / 2
        if np.quantile(np.abs(scale * gaps + noise).sum(0), quantile) >= observed_error:
            high_scale = scale
        else:
            low_scale = scale
    return float(low_scale * observed_error)


def compute_mean_error_lower_bound(lows: Sequence[float], simultaneous_lows: Sequence[float]) -> float:
    """Return the lower bound for the mean of several calibration errors, from their individual lower bounds.

    It is the greater of two bounds. One sets the largest `lows` to 0, as many as may be too high by chance, which suits
    similar errors. The other is the mean of `simultaneous_lows`, which hold jointly, and suits one large error.
    """
    count = len(lows)
    failure_count_cdf = scipy.special.bdtr(np.arange(count + 1), count, 1 - LOWER_BOUND_QUANTILE)
    max_failure_count = int(np.searchsorted(failure_count_cdf, LOWER_BOUND_QUANTILE))
    trimmed_mean = np.sort(np.maximum(lows, 0))[: count - max_failure_count].sum() / count
    return float(max(trimmed_mean, np.maximum(simultaneous_lows, 0).mean()))
