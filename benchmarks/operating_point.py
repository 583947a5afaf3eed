"""Check by simulation that `operating-point` meets a stated rate on average, and print the table of docs/methods.md.

    python benchmarks/operating_point.py [TRIALS]

Scores are normal with variance 1, and a mean of 0 for negative and `SEPARATION` for positive cases. So the rate of a
fitted cutoff on new patients is known exactly.
"""

import sys

import numpy as np
from scipy.special import expit, logit, ndtr

from uqbench.nn import OperatingPoint
from uqbench_plugins.calibration.operating_point import fit_cutoff

SEPARATION = 1.8
LEVEL = 0.9
PATIENT_COUNTS = (10, 20, 50, 200)
"""The numbers of positive validation patients. There are four times as many negative ones."""
SCENARIOS = {"One case each": (1, 0.0), "1 to 8 cases, correlation 0.5": (8, 0.5), "1 to 8 identical cases": (8, 1.0)}
"""The maximum number of cases of a patient, and the correlation of their scores."""


def simulate_sensitivities(patient_count: int, max_size: int, correlation: float, trial_count: int) -> np.ndarray:
    """Return `[trials, 2]`: the sensitivity on new patients of the fitted cutoff, and of the empirical quantile."""
    rng = np.random.default_rng(patient_count)
    cutoffs = []
    for _ in range(trial_count):
        groups = np.arange(5 * patient_count).repeat(rng.integers(1, max_size + 1, 5 * patient_count))
        positive_mask = groups < patient_count
        noise = np.sqrt(correlation) * rng.normal(size=5 * patient_count)[groups]
        noise += np.sqrt(1 - correlation) * rng.normal(size=len(groups))
        probabilities = expit(noise + SEPARATION * positive_mask)
        fitted_cutoff = fit_cutoff(probabilities, positive_mask, groups, OperatingPoint(1, "sensitivity", LEVEL))
        empirical_cutoff = -np.quantile(-probabilities[positive_mask], LEVEL, method="inverted_cdf")
        cutoffs.append([fitted_cutoff, empirical_cutoff])
    return np.asarray(ndtr(SEPARATION - logit(cutoffs)))


def main() -> None:
    trial_count = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    print("| Positive patients |", " | ".join(map(str, PATIENT_COUNTS)), "|")
    print("| --- " * (len(PATIENT_COUNTS) + 1) + "|")
    for title, (max_size, correlation) in SCENARIOS.items():
        trials = [simulate_sensitivities(count, max_size, correlation, trial_count) for count in PATIENT_COUNTS]
        cells = [f"{rates[:, 0].mean():.3f} ± {rates[:, 0].std():.3f} ({rates[:, 1].mean():.3f})" for rates in trials]
        print(f"| {title} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
