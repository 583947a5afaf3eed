"""The paired comparison behind leaderboards' ties, `uqbench compare` and the findings.

A difference varies with the cases, which all entries share, and with the seeds. Each variance is an estimate with its
own degrees of freedom, so tail probabilities are averaged over its quantiles. With one source of variance that is
Student's t. With several, equal quantiles are added, which is slightly conservative.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import scipy

from uqbench.scoring.json_types import TOO_FEW_GROUPS, MetricEstimate
from uqbench.scoring.seed_variance import SeedVariance, Variances
from uqbench.scoring.significance import holm

LEVEL = 0.05
NORMAL_NODES = np.linspace(-6, 6, 61)
NORMAL_WEIGHTS = np.exp(-(NORMAL_NODES**2) / 2)
NORMAL_WEIGHTS /= NORMAL_WEIGHTS.sum()
"""A quadrature rule for the standard normal distribution."""
_ZERO_TOLERANCE = 1e-12
_BISECTION_STEPS = 50
_MAX_DEGREES = 1000


@dataclass(frozen=True)
class Scores:
    """An entry's metric value by seed, and its bootstrap deviations (replicate minus value), averaged over seeds."""

    by_seed: Mapping[int, float]
    deviations: np.ndarray


@dataclass(frozen=True)
class Differences:
    """Pairs of entries: the first minus the second, and the sources of that difference's variance.

    `seed_terms` holds two variances of one seed, each with the seed counts by which it is divided.
    """

    values: np.ndarray
    case_variances: Variances
    seed_terms: Sequence[tuple[Variances, np.ndarray]]

    def take(self, indices: np.ndarray) -> "Differences":
        """Return the pairs at `indices`."""
        seed_terms = [(variances.take(indices), counts[indices]) for variances, counts in self.seed_terms]
        return Differences(self.values[indices], self.case_variances.take(indices), seed_terms)

    def compute_standard_errors(self, *, satterthwaite: bool = False) -> np.ndarray:
        """Return `[pairs, nodes]`: each standard error's quantiles, to be averaged with `NORMAL_WEIGHTS`.

        With `satterthwaite`, the seeds' degrees of freedom are divided by their fraction of the variance. That is half
        way to Satterthwaite's rule, and is less conservative.
        """
        total = _compute_quantiles(self.case_variances)
        degrees_factors = 1.0
        if satterthwaite:
            seed_variance = sum(variances.values / seed_counts for variances, seed_counts in self.seed_terms)
            degrees_factors += np.nan_to_num(self.case_variances.values) / np.maximum(seed_variance, _ZERO_TOLERANCE**2)
        for variances, seed_counts in self.seed_terms:
            degrees = np.minimum(variances.degrees * degrees_factors, _MAX_DEGREES)
            quantiles = _compute_quantiles(Variances(variances.values, degrees))
            seed_variances = quantiles / seed_counts[:, None]
            total += seed_variances
        deviations = np.sqrt(total)
        return np.asarray(np.maximum(deviations, _ZERO_TOLERANCE**2))


@dataclass(frozen=True)
class PairTests:
    """Two-sided tests of the first entry minus the second, for each pair in the order of `itertools.combinations`."""

    values: np.ndarray
    half_widths: np.ndarray
    p: np.ndarray
    p_holm: np.ndarray

    def get_estimate(self, pair_index: int) -> MetricEstimate:
        """Return the difference and its 95% interval, which excludes 0 exactly when p is under 0.05."""
        value = float(self.values[pair_index])
        half_width = float(self.half_widths[pair_index])
        if math.isnan(half_width):
            return {"value": value, "low": None, "high": None, "reason": TOO_FEW_GROUPS}
        return {"value": value, "low": value - half_width, "high": value + half_width}


class Comparison:
    """Entries that were scored on the same resamples of `group_count` groups.

    Entries with identical results, such as two methods with the same probabilities, count once. `distinct_indices` maps
    each entry to its index among the distinct ones, to which all other attributes and arguments refer.
    """

    def __init__(self, entries: Sequence[Scores], group_count: int) -> None:
        index_by_key: dict[object, int] = {}
        keys = map(_make_key, entries)
        self.distinct_indices = np.array([index_by_key.setdefault(key, len(index_by_key)) for key in keys])
        distinct = [entries[index] for index in np.unique(self.distinct_indices, return_index=True)[1].tolist()]
        self.means = np.array([math.fsum(entry.by_seed.values()) / len(entry.by_seed) for entry in distinct])
        self._group_count = group_count
        self._deviations = np.array([entry.deviations for entry in distinct])
        common_deviations = np.nan_to_num(self._deviations, posinf=0, neginf=0).mean(0)
        self.specific_case_variances = np.nan_to_num(_compute_finite_variances(self._deviations - common_deviations))
        self.seeds = SeedVariance([entry.by_seed for entry in distinct], np.median(self.specific_case_variances))

    def subtract(self, first: np.ndarray, second: np.ndarray, *, always_paired: bool) -> Differences:
        """Return the differences between the distinct entries with indices `first` and `second`.

        Entries with the same seeds are paired by seed if their seeds are correlated, or if `always_paired`.
        """
        values = self.means[first] - self.means[second]
        values[abs(values) < _ZERO_TOLERANCE] = 0
        degrees = max(self._group_count - 1, 1)
        bootstrap_variances = _compute_finite_variances(self._deviations[first] - self._deviations[second])
        case_variances = Variances(bootstrap_variances * self._group_count / degrees, np.full(len(values), degrees))
        first_term, second_term = self.seeds.estimate_terms(first, second, always_paired=always_paired)
        seed_terms = [(first_term, self.seeds.seed_counts[first]), (second_term, self.seeds.seed_counts[second])]
        return Differences(values, case_variances, seed_terms)


def compare_pairs(entries: Sequence[Scores], group_count: int) -> PairTests:
    """Test all pairs of `entries`, which are Holm's family. Entries with the same seeds are paired by seed."""
    comparison = Comparison(entries, group_count)
    first_indices, second_indices = np.triu_indices(len(entries), 1)
    first = comparison.distinct_indices[first_indices]
    second = comparison.distinct_indices[second_indices]
    differences = comparison.subtract(first, second, always_paired=True)
    standard_errors = differences.compute_standard_errors()

    def compute_p(magnitudes: np.ndarray) -> np.ndarray:
        return np.asarray(2 * scipy.special.ndtr(-magnitudes[:, None] / standard_errors) @ NORMAL_WEIGHTS)

    # Bisect on the logarithm of the smallest significant difference.
    low = np.log(standard_errors.min(1))
    high = np.log(standard_errors.max(1)) + 1
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        significant_mask = compute_p(np.exp(middle)) < LEVEL
        low = np.where(significant_mask, low, middle)
        high = np.where(significant_mask, middle, high)
    p = compute_p(abs(differences.values))
    defined_mask = np.isfinite(p)
    p[defined_mask & (differences.values == 0)] = 1
    p_holm = p.copy()
    p_holm[defined_mask] = holm(p[defined_mask].tolist())
    half_widths = np.where((first == second) & defined_mask, 0, np.exp(high))
    return PairTests(differences.values, half_widths, p, p_holm)


def compute_t_quantile(degrees: Any, level: Any = LEVEL) -> np.ndarray:
    """Return the two-sided critical value of Student's t with that many `degrees` of freedom."""
    return np.asarray(-scipy.special.stdtrit(degrees, level / 2))


@functools.cache
def compute_bonferroni_widening(interval_count: int) -> float:
    """Return the factor that widens 95% normal intervals so that `interval_count` of them hold at once."""
    normal = NormalDist()  # Every leaderboard needs this, and importing scipy.special takes 0.3 s.
    return normal.inv_cdf(LEVEL / 2 / interval_count) / normal.inv_cdf(LEVEL / 2)


def compute_seed_margin(values: Sequence[float]) -> float:
    """Return half the width of the 95% interval for the mean of the seeds' `values`."""
    count = len(values)
    if count < 2:
        return 0.0
    mean = math.fsum(values) / count
    variance = math.fsum((value - mean) ** 2 for value in values) / (count - 1)
    return _get_cached_t_quantile(count - 1) * math.sqrt(variance / count)


@functools.cache
def _get_cached_t_quantile(degrees: int) -> float:
    return float(compute_t_quantile(degrees))


def _make_key(entry: Scores) -> object:
    """Return a key that is equal for entries with the same results, at the precision of a record."""
    values = frozenset((seed, round(value, 12)) for seed, value in entry.by_seed.items())
    return values, (entry.deviations.astype(np.float32).round(7) + 0.0).tobytes()


def _compute_finite_variances(samples: np.ndarray) -> np.ndarray:
    """Return the variance of each row's finite values, or NaN for a row with fewer than two."""
    finite_mask = np.isfinite(samples)
    finite = np.where(finite_mask, samples, 0)
    counts = finite_mask.sum(1).astype(float)
    counts[counts < 2] = np.nan
    return np.asarray(np.maximum(np.einsum("ij,ij->i", finite, finite) / counts - (finite.sum(1) / counts) ** 2, 0))


def _compute_quantiles(variances: Variances) -> np.ndarray:
    """Return `[variances, nodes]`: the quantiles of each true variance at `NORMAL_NODES`."""
    rounded = np.where(variances.degrees < 20, variances.degrees.round(1), variances.degrees.round())
    degrees, inverse = np.unique(rounded, return_inverse=True)
    factors = np.array([_compute_quantile_factors(value) for value in degrees.tolist()]).reshape(-1, len(NORMAL_NODES))
    return np.asarray(variances.values[:, None] * factors[inverse])


@functools.lru_cache(maxsize=4096)
def _compute_quantile_factors(degrees: float) -> np.ndarray:
    return np.asarray(degrees / scipy.special.chdtri(degrees, scipy.special.ndtr(NORMAL_NODES)))
