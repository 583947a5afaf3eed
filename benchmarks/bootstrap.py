"""Time 2,000 patient-bootstrap replicates of accuracy, kappa, ECE and uncertainty-AUC, on 1,651 cases."""

import numpy as np
from common import print_comparison, time_call
from netcal.metrics import ECE
from sklearn import metrics

from uqbench.scoring import Rows, bootstrap
from uqbench.scoring.base_rows import factorize_groups
from uqbench.scoring.metrics import calibration, classification, ranking

CASE_COUNT = 1651
STATISTICS = [classification.accuracy, classification.kappa, calibration.ece, ranking.uncertainty_auc]


def bootstrap_with_uqbench(probabilities: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the replicates, `[replicates, statistics]`."""
    rows = Rows(probabilities, labels, 1 - probabilities.max(1), groups)
    estimates = bootstrap.estimate_statistics(rows, {statistic.__name__: statistic for statistic in STATISTICS})
    return np.array([estimate.replicates for estimate in estimates.values()]).T


def bootstrap_with_peers(probabilities: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the same replicates, from a loop over scikit-learn and netcal."""
    replicates = []
    for group_weights in next(bootstrap.iter_resample_weights(groups.max() + 1, 2000, 2000)).T.astype(int):
        indices = np.repeat(np.arange(CASE_COUNT), group_weights[groups])
        true_labels = labels[indices]
        predicted_labels = probabilities[indices].argmax(1)
        confidence = probabilities[indices].max(1)
        replicates.append(
            [
                metrics.accuracy_score(true_labels, predicted_labels),
                metrics.cohen_kappa_score(true_labels, predicted_labels),
                ECE(15).measure(confidence, (true_labels == predicted_labels).astype(int)),
                metrics.roc_auc_score(true_labels != predicted_labels, 1 - confidence),
            ]
        )
    return np.array(replicates)


def main() -> None:
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([0.5, 0.5], CASE_COUNT)
    labels = (rng.random(CASE_COUNT) < probabilities[:, 1]).astype(int)
    groups = factorize_groups(rng.integers(830, size=CASE_COUNT))
    seconds, replicates = time_call(lambda: bootstrap_with_uqbench(probabilities, labels, groups), 3)
    peer_seconds, peer_replicates = time_call(lambda: bootstrap_with_peers(probabilities, labels, groups))
    agreement = f"largest gap {abs(replicates - peer_replicates).max():.0e}"
    print_comparison("2,000 bootstrap replicates", "a scikit-learn and netcal loop", seconds, peer_seconds, agreement)


if __name__ == "__main__":
    main()
