"""Metrics of clinical prediction models: NPV, calibration slope and intercept, and net benefit."""

import functools
from collections.abc import Callable

import numpy as np
import scipy

from uqbench.scoring.base_rows import ratio
from uqbench.scoring.metrics.classification import average_over_classes, compute_confusion_matrix
from uqbench.scoring.rows import Rows

DECISION_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.5)
_GRID_SIZE = 96
_MIN_PROBABILITY = 1e-8
_MAX_NEWTON_STEPS = 30
_NEWTON_TOLERANCE = 1e-5
_MAX_INTERCEPT_STEP = 1.5


def npv(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the negative predictive value, averaged over `rows.reported`."""
    matrix = compute_confusion_matrix(rows, weights)
    predicted_negatives = matrix.sum((0, 1)) - matrix.sum(0)
    false_negatives = matrix.sum(1) - np.einsum("kkr->kr", matrix)
    return average_over_classes(ratio(predicted_negatives - false_negatives, predicted_negatives)[rows.reported])


def _compute_logits_and_outcomes(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-odds of a class and whether it is the label: the positive one of two, or the most probable."""
    if rows.classes == 2:
        probabilities = rows.probabilities[:, rows.positive]
        outcomes = rows.labels == rows.positive
    else:
        probabilities, outcomes = rows.forecast
    floor = max(rows.probability_floor, _MIN_PROBABILITY)
    return scipy.special.logit(probabilities.clip(floor, 1 - floor)), outcomes


def _discretise_logits(rows: Rows, weights: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes `[nodes, 1]` that represent `logits`, and the fraction of rows `[nodes, resamples]` at each.

    For many resamples, each row's weight is divided between the two nearest nodes of a grid. Otherwise the nodes are
    the logits, so the value on the original sample is exact.
    """
    if weights.shape[1] <= 2 or len(logits) <= _GRID_SIZE:
        return logits[:, None], weights[rows.groups] / rows.count(weights)
    nodes = np.linspace(logits.min(), logits.max() + 1e-9, _GRID_SIZE)[:, None]
    node_spacing = nodes[1] - nodes[0]
    lower_indices, offsets = rows.once("grid", lambda: np.divmod((logits - logits.min()) / node_spacing, 1))
    counts = rows.tally("below", weights, lambda: (lower_indices.astype(int), 1 - offsets, _GRID_SIZE))
    counts += rows.tally("above", weights, lambda: (lower_indices.astype(int) + 1, offsets, _GRID_SIZE))
    return nodes, counts / rows.count(weights)


def _compute_newton_step(
    gradient: np.ndarray, hessian: np.ndarray, *, fit_slope: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps of the intercept and the slope in each resample, or NaN where the Hessian is singular.

    gradient: of the log-likelihood, `[2, resamples]`.
    hessian: the three distinct elements of its negative Hessian, `[3, resamples]`.
    """
    g0, g1 = gradient
    h00, h01, h11 = hessian
    if not fit_slope:
        return ratio(g0, h00).clip(-_MAX_INTERCEPT_STEP, _MAX_INTERCEPT_STEP), 0 * g0
    determinant = h00 * h11 - h01**2
    determinant = np.where(determinant > 1e-12 * h00 * h11, determinant, 0)
    return ratio(h11 * g0 - h01 * g1, determinant), ratio(h00 * g1 - h01 * g0, determinant)


def _fit_recalibration(rows: Rows, weights: np.ndarray, *, fit_slope: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the intercept and slope of Cox's (1958) logistic regression of outcomes on log-odds, in each resample.

    Newton's method runs on all resamples at once; those that do not converge get NaN. Unless `fit_slope`, the slope
    is fixed at 1.
    """
    logits, outcomes = rows.once("log-odds", lambda: _compute_logits_and_outcomes(rows))
    event_rates = rows.mean("events", weights, lambda: outcomes * 1)
    event_moments = rows.mean("event logits", weights, lambda: outcomes * logits)
    observed_moments = np.array([event_rates, event_moments])
    nodes, node_weights = _discretise_logits(rows, weights, logits)
    node_powers = np.hstack([np.ones_like(nodes), nodes, nodes**2]).T

    resample_count = weights.shape[1]
    intercepts = np.zeros(resample_count)
    slopes = np.full(resample_count, 0.0 if fit_slope else 1.0)
    step_sizes = np.full(resample_count, np.inf)
    active_indices = np.arange(resample_count)
    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = scipy.special.expit(intercepts[active_indices] + slopes[active_indices] * nodes)
        expected_events = node_weights[:, active_indices] * probabilities
        gradient = observed_moments[:, active_indices] - node_powers[:2] @ expected_events
        hessian = node_powers @ (expected_events * (1 - probabilities))
        intercept_steps, slope_steps = _compute_newton_step(gradient, hessian, fit_slope=fit_slope)
        intercepts[active_indices] += intercept_steps
        slopes[active_indices] += slope_steps
        step_sizes[active_indices] = abs(intercept_steps) + abs(slope_steps)
        active_indices = active_indices[step_sizes[active_indices] > _NEWTON_TOLERANCE]
        if not len(active_indices):
            break
    converged_mask = step_sizes <= _NEWTON_TOLERANCE
    return np.where(converged_mask, intercepts, np.nan), np.where(converged_mask, slopes, np.nan)


def calibration_slope(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the slope of the logistic regression of outcomes on log-odds."""
    return _fit_recalibration(rows, weights, fit_slope=True)[1]


def calibration_intercept(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return calibration-in-the-large (Van Calster et al. 2016): that regression's intercept, with a slope of 1."""
    return _fit_recalibration(rows, weights, fit_slope=False)[0]


def net_benefit(
    rows: Rows, weights: np.ndarray, threshold: float = 0.2, *, treat_all: bool = False
) -> np.ndarray | None:
    """Return the net benefit (Vickers and Elkin 2006), or None if there is no positive class.

    threshold: the probability of the positive class from which a case is treated.

    If `treat_all`, every case is treated, whatever its probability.
    """
    if len(rows.reported) != 1:
        return None

    def compute_benefits() -> np.ndarray:
        treated_mask = treat_all | (rows.probabilities[:, rows.positive] >= threshold)
        return np.asarray(treated_mask * np.where(rows.labels == rows.positive, 1, -threshold / (1 - threshold)))

    return rows.mean((threshold, treat_all), weights, compute_benefits)


def make_decision_curve_statistics() -> dict[str, Callable[[Rows, np.ndarray], np.ndarray | None]]:
    """Return `net_benefit` at each of `DECISION_THRESHOLDS`, by the threshold as text."""
    return {f"{threshold:g}": functools.partial(net_benefit, threshold=threshold) for threshold in DECISION_THRESHOLDS}
