"""Weights that count the correlated cases of one patient as fewer independent cases."""

import numpy as np

PRIOR_CORRELATION = 0.5
PRIOR_PATIENT_COUNT = 2
"""The weight of `PRIOR_CORRELATION`, in patients who have several cases."""
BALANCING_PATIENT_COUNT = 50
"""With far fewer patients than this, the weights minimise the variance. With far more, all cases have equal weights."""


def estimate_correlation(residuals: np.ndarray, patient_indices: np.ndarray) -> float:
    """Return the correlation, from 0 to 1, between the `residuals` `[cases, classes]` of one patient's cases."""
    case_counts = np.bincount(patient_indices)
    repeated_mask = case_counts > 1
    squares = np.bincount(patient_indices, np.einsum("nk,nk->n", residuals, residuals))[repeated_mask]
    squared_sums = sum(np.bincount(patient_indices, column)[repeated_mask] ** 2 for column in residuals.T)
    case_counts = case_counts[repeated_mask]
    variance = (squares / case_counts).sum()
    if not variance:
        return PRIOR_CORRELATION
    covariance = ((squared_sums - squares) / (case_counts * (case_counts - 1))).sum()
    estimate = np.clip(covariance / variance, 0, 1)
    return float(np.average([estimate, PRIOR_CORRELATION], weights=[len(case_counts), PRIOR_PATIENT_COUNT]))


def compute_case_weights(residuals: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return a weight for each case. Their sum is the effective number of independent cases (Kish 1965).

    residuals: `[cases, classes]`, whose correlation within patients discounts the cases.
    groups: integers that are equal for one patient's cases, or None if all cases are independent.
    """
    if groups is None:
        return np.ones(len(residuals))
    _, patient_indices, case_counts = np.unique(groups, return_inverse=True, return_counts=True)
    design_effects = 1 + (case_counts - 1) * estimate_correlation(residuals, patient_indices)
    # Unequal weights lower the variance, but bias the class frequencies if a patient's label affects the case count.
    weights = design_effects ** -(BALANCING_PATIENT_COUNT / (BALANCING_PATIENT_COUNT + len(case_counts)))
    weights *= (weights @ case_counts) / (weights**2 @ (case_counts * design_effects))
    return np.asarray(weights[patient_indices])
