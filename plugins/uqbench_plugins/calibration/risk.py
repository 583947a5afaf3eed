"""Referral rules with a guarantee, from exact binomial tests on one case of each patient.

The guarantee therefore applies to a random case of a new patient from the same source, however correlated a
patient's cases are. The significance level is divided equally among several findings (Bonferroni).
"""

import functools
import math

import numpy as np
from scipy.special import bdtr

from uqbench.data import Traits
from uqbench.nn import Calibrator, Method, Network, Prediction, Promise, get_array_functions
from uqbench_plugins.calibration import RiskOptions
from uqbench_plugins.calibration.positive_class import get_positive_index

_SAMPLE_SIZE_FACTORS = 1.25 ** np.arange(1, 30)
"""The multiples of the number of patients that are tried, in order, to estimate how many a guarantee needs."""
MAX_START_COUNT = 4
"""The maximum number of starting points of fixed-sequence testing."""


def count_min_required_patients(rate: float, significance: float) -> int:
    """Return the number of patients needed to show a failure rate below `rate`, if none of them fails."""
    return math.ceil(math.log(significance) / math.log1p(-rate) - 1e-9)


def sample_one_case_per_group(groups: np.ndarray) -> np.ndarray:
    """Return the index of one random case of each group. The choice is independent of the predictions."""
    order = np.random.default_rng(0).permutation(len(groups))
    _, first_positions = np.unique(groups[order], return_index=True)
    return np.asarray(order[first_positions])


def count_allowed_failures(trial_counts: np.ndarray, rate: float, significance: float) -> np.ndarray:
    """Return, for each of `trial_counts`, the maximum failure count that still shows a failure rate below `rate`.

    The result is -1 where even zero failures would not be significant.
    """
    low = np.full(len(trial_counts), -1)
    high = trial_counts.copy()
    while (high - low > 1).any():
        middle = (low + high + 1) // 2
        significant_mask = bdtr(middle, trial_counts, rate) <= significance
        low = np.where(significant_mask, middle, low)
        high = np.where(significant_mask, high, middle)
    return low


def find_error_threshold(
    uncertainty: np.ndarray, error_mask: np.ndarray, max_error_rate: float, significance: float
) -> float | None:
    """Return the highest uncertainty up to which the error rate is shown to be at most `max_error_rate`.

    The result is infinity if no case needs referral, and None if no threshold passes its test.

    This is learn-then-test (Angelopoulos et al. 2021). Thresholds are tested in ascending order until one fails, from
    several starting points that divide `significance` among them. Only the thresholds at which one more error becomes
    allowed are tested. Neither the thresholds nor the starting points depend on the labels.
    """
    case_count = len(error_mask)
    thresholds, threshold_indices = np.unique(uncertainty, return_inverse=True)
    retained_counts = np.bincount(threshold_indices).cumsum()
    error_counts = np.bincount(threshold_indices, error_mask).cumsum()
    start_count = min(MAX_START_COUNT, max(1, case_count // count_min_required_patients(max_error_rate, significance)))
    allowed_counts = count_allowed_failures(retained_counts, max_error_rate, significance / start_count)
    increase_mask = np.diff(allowed_counts, prepend=-1) > 0
    tested_indices = np.flatnonzero(increase_mask | ((retained_counts == case_count) & (allowed_counts >= 0)))
    if not len(tested_indices):
        return None
    passed_mask = error_counts[tested_indices] <= allowed_counts[tested_indices]
    best_index = -1
    for start in np.linspace(0, len(tested_indices) - 1, start_count + 1)[:-1].round().astype(int):
        passed_count = int(np.logical_and.accumulate(passed_mask[start:]).sum())
        if passed_count:
            best_index = max(best_index, int(tested_indices[start + passed_count - 1]))
    if best_index < 0:
        return None
    if best_index == len(thresholds) - 1:
        return math.inf
    return float(thresholds[best_index])


def extrapolate_required_patients(
    uncertainty: np.ndarray, error_mask: np.ndarray, max_error_rate: float, significance: float
) -> int | None:
    """Estimate how many patients with this distribution of errors would support a guarantee of `max_error_rate`.

    Return None if even the least uncertain cases have too high an error rate.
    """
    min_count = count_min_required_patients(max_error_rate, significance)
    case_count = len(error_mask)
    if case_count < min_count:
        return min_count
    retained_counts = np.arange(1, case_count + 1)
    error_rates = error_mask[np.argsort(uncertainty, kind="stable")].cumsum() / retained_counts
    min_retained_count = max(10, case_count / 10)  # The error rate of fewer cases is too noisy to extrapolate.
    usable_mask = (error_rates < max_error_rate) & (retained_counts >= min_retained_count)
    for factor in _SAMPLE_SIZE_FACTORS:
        scaled_counts = (factor * retained_counts[usable_mask]).astype(int)
        allowed_counts = count_allowed_failures(scaled_counts, max_error_rate, significance / MAX_START_COUNT)
        if (np.ceil(error_rates[usable_mask] * scaled_counts) <= allowed_counts).any():
            return math.ceil(factor * case_count)
    return None


def find_sensitivity_threshold(probabilities: np.ndarray, sensitivity: float, significance: float) -> float | None:
    """Return the highest probability threshold that is shown to have `sensitivity` (Tong et al. 2018), or None.

    `probabilities` holds the predicted probability of the positive class for one case of each positive patient.
    """
    (allowed_count,) = count_allowed_failures(np.array([len(probabilities)]), 1 - sensitivity, significance)
    if allowed_count < 0:
        return None
    return float(np.sort(probabilities)[allowed_count])


class RiskControl(Method):
    """Refer cases to guarantee an error rate or a sensitivity.

    If the validation patients support no guarantee, every case is referred.
    """

    options: RiskOptions
    final = True
    exportable = True

    def __init__(self, options: RiskOptions) -> None:
        super().__init__(options)
        # A threshold for sensitivity reads only the probabilities, so it can use every validation patient. Stored runs
        # that predate `simultaneous` used half of them, and refitting must reproduce their thresholds.
        self.reads_decisions = not (options.sensitivity and options.simultaneous)

    def _get_positive_index(self, traits: Traits) -> int:
        return get_positive_index(traits, self.options.positive, "risk-control.sensitivity", "risk-control.positive")

    def check(self, network: Network, traits: Traits | None = None) -> None:
        if self.options.sensitivity and traits and not traits.findings:
            self._get_positive_index(traits)

    def calibrator(  # type: ignore[override]
        self,
        prediction: Prediction,
        labels: np.ndarray,
        groups: np.ndarray,
        uncertainty: str,
        traits: Traits,
        finding_count: int = 1,
    ) -> Calibrator:
        options = self.options
        simultaneous = options.simultaneous and finding_count > 1
        significance = 1 - options.confidence
        if simultaneous:
            significance /= finding_count
        make_guarantee = functools.partial(Promise, confidence=options.confidence, simultaneous=simultaneous)
        required_count: int | None
        if options.sensitivity:
            positive_index = self._get_positive_index(traits)
            positive_mask = labels == positive_index
            indices = sample_one_case_per_group(groups[positive_mask])
            probabilities = prediction.probabilities[positive_mask, positive_index][indices]
            threshold = find_sensitivity_threshold(probabilities, options.sensitivity, significance)
            required_count = count_min_required_patients(1 - options.sensitivity, significance)
            guarantee = make_guarantee(
                "sensitivity",
                options.sensitivity,
                made=threshold is not None,
                patients=len(indices),
                needed=required_count,
                positive=positive_index,
            )
        else:
            assert options.error
            indices = sample_one_case_per_group(groups)
            error_mask = prediction.predicted[indices] != labels[indices]
            scores = prediction.score(uncertainty)[indices]
            threshold = find_error_threshold(scores, error_mask, options.error, significance)
            if threshold is None:
                required_count = extrapolate_required_patients(scores, error_mask, options.error, significance)
            else:
                required_count = count_min_required_patients(options.error, significance)
            guarantee = make_guarantee(
                "error", options.error, made=threshold is not None, patients=len(indices), needed=required_count
            )
        return functools.partial(_add_referrals, guarantee, threshold, uncertainty)


def _add_referrals(guarantee: Promise, threshold: float | None, score_name: str, prediction: Prediction) -> Prediction:
    """Mark the cases of `prediction` that the rule refers: all of them if `threshold` is None.

    For an error guarantee, `threshold` applies to the score `score_name`. For a sensitivity guarantee, it applies to
    the probability of the positive class, among the cases that are not predicted positive.
    """
    probabilities = prediction.probabilities
    xp = get_array_functions(probabilities)
    if threshold is None:
        return prediction.revised(referred=xp.greater(probabilities[:, 0], -1), promise=guarantee)
    if guarantee.positive is None:
        referred_mask = xp.greater(prediction.score(score_name), threshold)
    else:
        at_risk_mask = ~xp.greater(-probabilities[:, guarantee.positive], -threshold)
        referred_mask = at_risk_mask & (prediction.predicted != guarantee.positive)
    return prediction.revised(referred=referred_mask, promise=guarantee, figures={"threshold": threshold})
