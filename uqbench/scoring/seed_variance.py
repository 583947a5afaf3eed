"""Estimate how much the difference of two entries varies between seeds, from all the entries of a leaderboard.

Two or three seeds give a variance one or two degrees of freedom, with which a test rejects almost nothing. Variances
are therefore pooled where they are compatible, and moderated where they are not. The constants were set by
simulation; `benchmarks/simulate.py` checks the level and the power that result.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

PAIRING_LEVEL = 0.02
"""Entries with the same seeds count as correlated if the F test of a common seed effect rejects at this level."""
HOMOGENEITY_LEVEL = 0.01
"""Variances are moderated, and not pooled, if Bartlett's test rejects at this level."""
OUTLIER_LEVEL = 0.1
"""An entry keeps its own variance if an F test finds it above the others' at this level over its degrees of freedom."""
OUTLIER_PRIOR_DEGREES = 2
"""The degrees of freedom that such an entry's variance gains."""
_GAMMA_SHAPES = np.geomspace(0.05, 50, 200)
_DEGREES = np.geomspace(0.5, 1e4, 400)
_GRID_SIZE = 200


@dataclass(frozen=True)
class Variances:
    """Variance estimates and their degrees of freedom, as arrays of one shape."""

    values: np.ndarray
    degrees: np.ndarray

    def take(self, indices: np.ndarray) -> "Variances":
        """Return the variances at `indices`."""
        return Variances(self.values[indices], self.degrees[indices])


class _VariancePrior:
    """The distribution of the true variances behind `sample`, which is worth `independent_count` independent ones.

    `resolution` is a variance too small to matter. It keeps a sample variance of 0 from deciding the fit.
    """

    def __init__(self, sample: Variances, independent_count: float, resolution: float) -> None:
        self.resolution = resolution
        self.degrees = float(sample.degrees.mean() * independent_count)
        self.mean = float(np.average(sample.values, weights=sample.degrees))
        self.shape = self._fit_shape(sample, independent_count) if independent_count >= 2 else math.inf

    def _fit_shape(self, sample: Variances, independent_count: float) -> float:
        """Return the shape of a gamma distribution of the true variances, or infinity if they may all be equal."""
        log_ratios = np.log((self.mean + self.resolution) / (sample.values + self.resolution))
        spread = np.average(log_ratios, weights=sample.degrees)
        sampling_spread = np.average(_compute_log_bias(sample.degrees / 2), weights=sample.degrees)
        expected_spread = sampling_spread - _compute_log_bias(self.degrees / 2)
        bartlett_statistic = (independent_count - 1) * spread / expected_spread
        if scipy.special.chdtrc(independent_count - 1, max(bartlett_statistic, 0)) >= HOMOGENEITY_LEVEL:
            return math.inf
        return float(np.interp(expected_spread - spread, -_compute_log_bias(_GAMMA_SHAPES), _GAMMA_SHAPES))

    def estimate_variances(self, sample: Variances, outlier_mask: np.ndarray) -> Variances:
        """Return an estimate for each variance of `sample`. One with no degrees of freedom gets the pooled variance."""
        values = np.full(len(sample.values), self.mean)
        degrees = np.full(len(sample.values), self.degrees)
        if math.isfinite(self.shape):
            observed_mask = sample.degrees > 0
            posterior = self._compute_posterior(sample.take(observed_mask))
            values[observed_mask] = posterior.values
            degrees[observed_mask] = posterior.degrees
        return Variances(
            np.where(outlier_mask, np.maximum(sample.values, values), values),
            np.where(outlier_mask, np.minimum(sample.degrees + OUTLIER_PRIOR_DEGREES, degrees), degrees),
        )

    def _compute_posterior(self, sample: Variances) -> Variances:
        """Return the scaled inverse chi-squared distributions with the posteriors' moments of the log variance."""
        observed = sample.values[:, None] + self.resolution
        grid = np.linspace(np.log(self.resolution) - 3, np.log(self.mean + observed.max()) + 6, _GRID_SIZE)
        log_prior = self.shape * (grid - np.exp(grid) / (self.mean + self.resolution))
        log_likelihood = -sample.degrees[:, None] / 2 * (grid + observed / np.exp(grid))
        posterior = scipy.special.softmax(log_prior + log_likelihood, axis=1)
        log_mean = posterior @ grid
        log_variance = posterior @ grid**2 - log_mean**2 + scipy.special.polygamma(1, self.degrees / 2)
        degrees = np.interp(-log_variance, -scipy.special.polygamma(1, _DEGREES / 2), _DEGREES)
        degrees = np.maximum(degrees, sample.degrees)
        return Variances(np.exp(log_mean - _compute_log_bias(degrees / 2)), degrees)


def _compute_log_bias(shape: np.ndarray | float) -> np.ndarray:
    """Return log E[x] - E[log x] for a gamma distribution of that `shape`."""
    return np.asarray(np.log(shape) - scipy.special.digamma(shape))


def _find_outliers(sample: Variances, others: Variances, resolution: float) -> np.ndarray:
    """Return a mask of the variances in `sample` that are significantly above their counterparts in `others`."""
    ratios = sample.values / (np.maximum(others.values, 0) + resolution)
    return np.asarray(scipy.special.fdtrc(sample.degrees, others.degrees, ratios) < OUTLIER_LEVEL / sample.degrees)


class _SeedBlock:
    """Two or more entries with the same seeds. `values` is `[entries, seeds]`."""

    def __init__(self, values: np.ndarray, resolution: float) -> None:
        self.entry_count, seed_count = values.shape
        self.degrees = seed_count - 1
        self.resolution = resolution
        self.centred = values - values.mean(1, keepdims=True)
        seed_effects = self.centred.mean(0)
        self.residual_variances = np.var(self.centred - seed_effects, axis=1, ddof=1)
        error_variance = self.residual_variances.sum() / (self.entry_count - 1)
        statistic = self.entry_count * np.var(seed_effects, ddof=1) / (error_variance + resolution * 1e-6)
        self.is_correlated = (
            scipy.special.fdtrc(self.degrees, self.degrees * (self.entry_count - 1), statistic) < PAIRING_LEVEL
        )
        correlation = max(statistic - 1, 0) / (statistic + self.entry_count - 1)
        self.independent_count = self.entry_count / (1 + (self.entry_count - 1) * correlation**2)

    def find_outliers(self) -> np.ndarray:
        """Return a mask of the entries that vary more than the others around the common seed effect."""
        count = self.entry_count
        if count < 3:
            return np.zeros(count, bool)
        degrees = np.full(count, self.degrees)
        variances = self.residual_variances * count / (count - 1)
        others = Variances((self.residual_variances.sum() - variances) / (count - 2), degrees * (count - 2))
        return _find_outliers(Variances(variances, degrees), others, self.resolution)

    def estimate_pairs(self, first: np.ndarray, second: np.ndarray) -> Variances:
        """Return the variance of the paired difference of the entries with indices `first` and `second`."""
        all_pairs = self._compute_sample_variances(*np.triu_indices(self.entry_count, 1))
        prior = _VariancePrior(all_pairs, self.entry_count - 1, self.resolution)
        outlier_mask = self.find_outliers()
        return prior.estimate_variances(
            self._compute_sample_variances(first, second), outlier_mask[first] | outlier_mask[second]
        )

    def _compute_sample_variances(self, first: np.ndarray, second: np.ndarray) -> Variances:
        squares = np.square(self.centred[first] - self.centred[second]).sum(1)
        return Variances(squares / self.degrees, np.full(len(first), float(self.degrees)))


class SeedVariance:
    """The seed variance of distinct entries, each given as its value by seed.

    `case_variance` is a typical variance from the cases, beside which a much smaller seed variance does not matter.

    seed_counts: how many seeds each entry has.
    by_entry: each entry's variance. An entry with one seed gets the pooled one, or 0 if no entry has two.
    outlier_mask: the entries that vary significantly more than the others.
    """

    def __init__(self, entries: Sequence[Mapping[int, float]], case_variance: float) -> None:
        self.seed_counts = np.array([len(entry) for entry in entries])
        values = [np.array([entry[seed] for seed in sorted(entry)]) for entry in entries]
        degrees = self.seed_counts - 1.0
        sample = Variances(np.array([np.square(row - row.mean()).sum() for row in values]) / degrees.clip(1), degrees)
        self.by_entry = Variances(np.zeros(len(entries)), np.ones(len(entries)))
        self.outlier_mask = np.zeros(len(entries), bool)
        self._blocks: list[tuple[np.ndarray, _SeedBlock]] = []
        if not sample.values.any():
            return
        resolution = case_variance / 100 + sample.values.mean() * 1e-9

        indices_by_seeds = collections.defaultdict(list)
        for index in np.flatnonzero(degrees).tolist():
            indices_by_seeds[frozenset(entries[index])].append(index)
        self._blocks = [
            (np.array(indices), _SeedBlock(np.array([values[index] for index in indices]), resolution))
            for indices in indices_by_seeds.values()
            if len(indices) > 1
        ]

        self._estimate_entries(sample, resolution)
        for block_indices, block in self._blocks:
            if block.is_correlated:
                self.outlier_mask[block_indices] = block.find_outliers()

    def _estimate_entries(self, sample: Variances, resolution: float) -> None:
        """Set `by_entry` and `outlier_mask` from unpaired variances. Correlated entries reduce the prior's weight."""
        replicated_mask = sample.degrees > 0
        replicated = sample.take(replicated_mask)
        redundant_count = sum(
            block.entry_count - block.independent_count for _, block in self._blocks if block.is_correlated
        )
        prior = _VariancePrior(replicated, len(replicated.values) - redundant_count, resolution)
        if len(replicated.values) > 1:
            squares = replicated.values * replicated.degrees
            other_degrees = replicated.degrees.sum() - replicated.degrees
            others = Variances((squares.sum() - squares) / other_degrees, other_degrees)
            self.outlier_mask[replicated_mask] = _find_outliers(replicated, others, resolution)
        self.by_entry = prior.estimate_variances(sample, self.outlier_mask)

    def estimate_terms(
        self, first: np.ndarray, second: np.ndarray, *, always_paired: bool
    ) -> tuple[Variances, Variances]:
        """Return two variances of one seed for each pair of entries with indices `first` and `second`.

        The variance of the pair's difference in means is the sum of each over that entry's seed count. If the two are
        paired by seed, the first is the variance of their difference and the second is 0. Entries with the same
        seeds are paired if they are correlated, or if `always_paired`.
        """
        first_term = self.by_entry.take(first)
        second_term = self.by_entry.take(second)
        for indices, block in self._blocks:
            paired_mask = np.isin(first, indices) & np.isin(second, indices)
            if paired_mask.any() and (always_paired or block.is_correlated):
                paired = block.estimate_pairs(*np.searchsorted(indices, [first[paired_mask], second[paired_mask]]))
                first_term.values[paired_mask] = paired.values
                first_term.degrees[paired_mask] = paired.degrees
                second_term.values[paired_mask] = 0
        return first_term, second_term
