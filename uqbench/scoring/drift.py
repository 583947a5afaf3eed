"""Two-sample tests of a growing site against a fixed reference, with the group (the patient) as the unit.

Each test returns the logarithm of an e-value: a likelihood ratio against "no drift", averaged over sizes of drift. It
depends on the current cases and not on their order. Without drift it is approximately a martingale as the site grows,
so by Ville's inequality the probability that it ever reaches 1 / alpha is at most alpha. A weighted mean of e-values
is an e-value, however they are correlated.

The reference is the same at every call, so its sampling error never averages out. With n site groups and m reference
groups, the difference of their means is nevertheless a Brownian motion on the scale of the information, nm / (n + m),
which is bounded by m. Every e-value is computed on that scale.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

MIN_GROUP_COUNT = 10
"""The fewest groups, on either side, at which the normal approximation has been checked."""

_SHIFTS = 0.5 ** np.arange(7)
"""The alternatives, in standard deviations of a site group's mean. Each is tested in both directions."""
_SHIFT_WEIGHTS = np.array([0.08, 0.7, 0.12, 0.05, 0.025, 0.015, 0.01])
"""Most weight is on the shift of 0.5, which minimises the critical value at about 30 groups."""
_EXPECTED_OVERSHOOT = 0.5826
"""Siegmund's continuity correction: the mean overshoot of a boundary by a Gaussian random walk, in steps."""
_MAX_SKEWNESS = 0.25
_COMPONENT_COUNTS = (2, 4, 8, 16, 32)
_MIN_GROUPS_PER_COMPONENT = 3
_FEATURE_SHIFTS = np.array([1.0, 0.5, 0.25, 0.125])
"""The alternatives for features: the standard deviation of the shift along each component."""
_MAX_LOG_E_VALUE = 600.0


@dataclass(frozen=True)
class ShiftTest:
    """The result of one test. `shift` is site minus reference, in standard deviations; for features it has no sign."""

    shift: float
    log_e_value: float


@dataclass(frozen=True)
class GroupedSamples:
    """The groups of the reference's cases followed by the site's. Every array of values is in that order of cases.

    groups: each case's group index. The first `reference_count` indices are the reference's.
    sizes: each group's number of cases.
    """

    groups: np.ndarray
    sizes: np.ndarray
    reference_count: int

    @classmethod
    def from_groups(cls, reference_groups: np.ndarray, site_groups: np.ndarray) -> "GroupedSamples":
        """Create the samples from each case's group id. Equal ids on different sides are different groups."""
        reference_ids, reference_indices = np.unique(reference_groups, return_inverse=True)
        _, site_indices = np.unique(site_groups, return_inverse=True)
        groups = np.concatenate([reference_indices, site_indices + len(reference_ids)])
        return cls(groups, np.bincount(groups), len(reference_ids))

    @property
    def site_count(self) -> int:
        """The number of the site's groups."""
        return len(self.sizes) - self.reference_count

    @property
    def case_weights(self) -> np.ndarray:
        """Each case's weight. The weights of a group sum to 1."""
        return np.asarray(1 / self.sizes[self.groups])

    def compute_group_means(self, values: np.ndarray) -> np.ndarray:
        """Return each group's mean of `values`."""
        return np.asarray(np.bincount(self.groups, values) / self.sizes)

    def split_sides(self, group_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the reference's part of `group_values`, and the site's."""
        return group_values[: self.reference_count], group_values[self.reference_count :]


def compute_normal_scores(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the standard normal quantile of each value's mid-rank among `values`, which have the `weights`."""
    _, value_indices = np.unique(values, return_inverse=True)
    totals = np.bincount(value_indices, weights)
    scores = ndtri((totals.cumsum() - totals / 2) / totals.sum())
    return np.asarray(scores[value_indices])


def compute_log_e_value(z_score: float, information: float, site_count: int) -> float:
    """Return the log e-value of a difference of means that is `z_score` standard errors from 0.

    information: the variance of one site group's mean, divided by the variance of the difference.
    site_count: the number of site groups. With `information`, it gives the step that one more group makes.
    """
    position = abs(z_score) * math.sqrt(information) + _EXPECTED_OVERSHOOT * information / site_count
    log_ratios = np.logaddexp(_SHIFTS * position, -_SHIFTS * position) - _SHIFTS**2 * information / 2
    return float(np.logaddexp.reduce(log_ratios + np.log(_SHIFT_WEIGHTS / 2)))


def compare_means(samples: GroupedSamples, values: np.ndarray) -> ShiftTest:
    """Test whether a random case of a random group has the same expected value on both sides.

    `values` must have light tails, as indicators and normal scores do. The standard error is estimated under no drift,
    so a drift that widens the site's distribution does not hide itself. If `values` are skewed, as a rare indicator is,
    a few cases on the smaller side would then raise an alarm, so Welch's standard error is used if it is larger.
    """
    if np.ptp(values) == 0:
        return ShiftTest(0.0, 0.0)
    means = samples.compute_group_means(values)
    deviations = values - means.mean()
    case_variance = samples.compute_group_means(deviations**2).sum() / (len(means) - 1)
    skewness = samples.compute_group_means(deviations**3).mean() / case_variance**1.5
    sides = samples.split_sides(means)
    null_variances = _estimate_null_variances(samples, values, case_variance)
    variance = sum(null_variance / len(side) for null_variance, side in zip(null_variances, sides, strict=True))
    site_variance = null_variances[1]
    information = site_variance / variance
    if abs(skewness) > _MAX_SKEWNESS:
        variance = max(variance, sum(side.var(ddof=1) / len(side) for side in sides))
    difference = sides[1].mean() - sides[0].mean()
    log_e_value = compute_log_e_value(difference / math.sqrt(variance), information, samples.site_count)
    return ShiftTest(float(difference / math.sqrt(site_variance)), log_e_value)


def _estimate_null_variances(samples: GroupedSamples, values: np.ndarray, case_variance: float) -> list[float]:
    """Return the variance of a group's mean without drift, for the reference and for the site.

    Single cases then have `case_variance` on both sides. What a side's groups do not have within them lies between
    them, whatever their sizes and correlations. That estimate is noisy if little remains, so it is at least the
    variance of all groups' means.
    """
    means = samples.compute_group_means(values)
    within_variances = samples.compute_group_means((values - means[samples.groups]) ** 2)
    min_variance = max(float(means.var(ddof=1)), case_variance * 1e-12)  # All means can be equal, up to rounding.
    return [max(case_variance - side.mean(), min_variance) for side in samples.split_sides(within_variances)]


def compare_ranks(samples: GroupedSamples, values: np.ndarray) -> ShiftTest:
    """Test whether `values` tend to be higher on one side. Any increasing function of them gives the same result."""
    return compare_means(samples, compute_normal_scores(values, samples.case_weights))


def compare_features(reference: np.ndarray, site: np.ndarray) -> ShiftTest:
    """Test whether the features `[groups, features]` of one case of each group differ between the sides.

    The side is regressed on the normal scores of the leading principal components and of the distance from the
    centre. Those are computed without the sides, so that under no drift the rows are exchangeable. The e-value is the
    regression's Bayes factor under Zellner's g-prior, averaged over numbers of components and sizes of shift. `shift`
    is the Mahalanobis distance between the sides' means, less its bias.
    """
    features = np.concatenate([reference, site], dtype=float)
    if not np.ptp(features, axis=0).any():
        return ShiftTest(0.0, 0.0)
    features -= features.mean(0)
    row_count = len(features)
    max_count = min(_COMPONENT_COUNTS[-1], row_count // _MIN_GROUPS_PER_COMPONENT)
    columns = [np.linalg.norm(features, axis=1), *_project_on_principal_components(features, max_count - 1).T]
    # Rounding restores the ties between equal rows, which a matrix product can break by their positions.
    scores = np.stack([compute_normal_scores((column / np.abs(column).max()).round(9)) for column in columns], 1)
    basis = _orthonormalise_columns(scores - scores.mean(0))

    information = len(reference) * len(site) / row_count
    explained = np.cumsum(basis[len(reference) :].sum(0) ** 2) / information
    counts = np.unique(np.minimum(_COMPONENT_COUNTS, basis.shape[1]))
    unexplained = np.maximum(1 - explained[counts - 1], 1e-12)
    prior_scales = information * _FEATURE_SHIFTS[:, None] ** 2
    log_factors = (
        (row_count - 1 - counts) * np.log1p(prior_scales) - (row_count - 1) * np.log1p(prior_scales * unexplained)
    ) / 2
    log_e_value = np.logaddexp.reduce(log_factors.ravel()) - math.log(log_factors.size)
    squared_distance = ((row_count - counts[-1] - 3) * (1 / unexplained[-1] - 1) - counts[-1]) / information
    return ShiftTest(math.sqrt(max(squared_distance, 0)), float(log_e_value))


def _project_on_principal_components(centred: np.ndarray, max_count: int) -> np.ndarray:
    """Return the rows of `centred` on at most `max_count` leading components, each up to a scale."""
    is_wide = centred.shape[1] > len(centred)
    variances, vectors = np.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
    count = min(max_count, int((variances > 1e-9 * variances[-1]).sum()))
    leading = vectors[:, ::-1][:, :count]
    return np.asarray(leading if is_wide else centred @ leading)


def _orthonormalise_columns(columns: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of `columns`, in their order, without those that depend on earlier ones."""
    is_independent = np.abs(np.linalg.qr(columns, mode="r").diagonal()) > 1e-6
    return np.asarray(np.linalg.qr(columns[:, is_independent]).Q)


def combine_e_values(log_e_values: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the p-value of no drift in any test, and each test's p-value adjusted for the others.

    The adjustment is closed testing: a test's e-value is the lowest weighted mean of any subset that contains it.
    """
    order = np.argsort(log_e_values)
    e_values = np.exp(np.minimum(log_e_values, _MAX_LOG_E_VALUE))[order]
    weights = weights[order]
    adjusted = np.empty(len(order))
    for rank, test_index in enumerate(order):
        subset = [rank, *range(rank)]
        subset_weights = weights[subset]
        adjusted[test_index] = (np.cumsum(subset_weights * e_values[subset]) / subset_weights.cumsum()).min()
    overall = float(np.average(e_values, weights=weights))
    return 1 / max(overall, 1), np.asarray(1 / np.maximum(np.minimum(adjusted, overall), 1))
