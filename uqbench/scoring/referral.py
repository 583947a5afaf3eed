"""Metrics of the uncertainty confusion matrix, which crosses referred or not with correct or not."""

from typing import Any

import numpy as np

from uqbench.scoring.base_rows import ratio
from uqbench.scoring.rows import Rows
from uqbench.task.prediction import entropy

REFERRED_FRACTION = 0.2
"""The maximum fraction of validation cases that the fitted threshold refers."""
FIXED_THRESHOLDS = (0.3, 0.5)
"""Thresholds on `compute_scaled_entropy`, which need no validation cases."""
METRIC_NAMES = (
    "referred",
    "retained_accuracy",
    "uncertainty_accuracy",
    "uncertainty_sensitivity",
    "uncertainty_specificity",
    "uncertainty_precision",
)


def fit_threshold(validation_uncertainty: np.ndarray) -> Any:
    """Return the uncertainty that at most `REFERRED_FRACTION` of the validation cases exceed.

    validation_uncertainty: `[cases]`; or `[cases, findings]`, for which a list of thresholds is returned.
    """
    return np.quantile(validation_uncertainty, 1 - REFERRED_FRACTION, axis=0, method="inverted_cdf").tolist()


def compute_scaled_entropy(rows: Rows) -> np.ndarray:
    """Return each row's entropy divided by its maximum, the logarithm of the number of classes."""
    return np.asarray(entropy(rows.probabilities) / np.log(rows.classes))


def compute_metrics(
    rows: Rows, weights: np.ndarray, cache_key: object, referred_mask: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each of `METRIC_NAMES` in each resample. `cache_key` identifies `referred_mask` in the cache of `rows`."""
    counts = rows.tally(("referral", cache_key), weights, lambda: (2 * referred_mask + rows.right, 1, 4))
    false_certain, true_certain, true_uncertain, false_uncertain = counts
    total = counts.sum(0)
    return {
        "referred": (true_uncertain + false_uncertain) / total,
        "retained_accuracy": ratio(true_certain, true_certain + false_certain),
        "uncertainty_accuracy": (true_certain + true_uncertain) / total,
        "uncertainty_sensitivity": ratio(true_uncertain, true_uncertain + false_certain),
        "uncertainty_specificity": ratio(true_certain, true_certain + false_uncertain),
        "uncertainty_precision": ratio(true_uncertain, true_uncertain + false_uncertain),
    }
