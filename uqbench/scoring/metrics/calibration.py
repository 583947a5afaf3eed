"""Calibration errors, proper scoring rules, and the distance from known true probabilities."""

import numpy as np

from uqbench.scoring.rows import Rows

BIN_COUNT = 15
_MIN_SIMULATION_DRAWS = 10
_MAX_SIMULATED_OUTCOMES = 20_000_000


def assign_confidence_bins(confidence: np.ndarray) -> np.ndarray:
    """Return each value's equal-width bin. Bins are closed on the right, so a value on an edge is in the lower one."""
    return np.searchsorted(np.arange(1, BIN_COUNT) / BIN_COUNT, confidence, side="left")


def ece_gaps(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return `[bins, resamples]`: each bin's sum of outcomes minus forecasts, divided by the number of all rows."""
    forecasts, outcomes = rows.forecast
    gaps = rows.tally("ece", weights, lambda: (assign_confidence_bins(forecasts), outcomes - forecasts, BIN_COUNT))
    return np.asarray(gaps / rows.count(weights))


def ece(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the top-label expected calibration error (Naeini et al. 2015), in the 15 bins of Guo et al. 2017."""
    return np.asarray(np.abs(ece_gaps(rows, weights)).sum(0))


def simulate_ece_floor(rows: Rows, draw_count: int = 200) -> float:
    """Return the mean ECE over `draw_count` draws of outcomes for which the forecasts are perfectly calibrated."""
    subproblems = rows.list_subproblems().values()
    return float(np.mean([_simulate_ece(subproblem_rows, draw_count) for subproblem_rows in subproblems]))


def _simulate_ece(rows: Rows, draw_count: int) -> float:
    rng = np.random.default_rng(0)
    forecasts = np.sort(rows.forecast[0])
    row_count = len(forecasts)
    bin_indices = assign_confidence_bins(forecasts)
    draw_count = max(_MIN_SIMULATION_DRAWS, min(draw_count, _MAX_SIMULATED_OUTCOMES // row_count))
    total_gaps = []
    for _ in range(draw_count):
        outcomes = rng.random(row_count) < forecasts
        total_gaps.append(np.abs(np.bincount(bin_indices, outcomes - forecasts)).sum())
    return float(np.mean(total_gaps) / row_count)


def _compute_adaptive_gaps(rows: Rows, weights: np.ndarray, binning_weights: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the signed gaps `[bins, resamples]` under `weights`, in bins of equal count under `binning_weights`."""
    forecasts, outcomes = rows.forecast
    levels, level_count = rows.once("confidence level", lambda: rows.levels(forecasts))
    cumulative_counts = rows.tally("levels", binning_weights, lambda: (levels, 1, level_count)).cumsum(0)
    cumulative_gaps = rows.tally("level gaps", weights, lambda: (levels, outcomes - forecasts, level_count)).cumsum(0)
    # A bin ends at the first level whose cumulative count reaches its quota, rounded up.
    edges = [
        np.searchsorted(counts, -(-np.arange(1, bin_count + 1) * counts[-1] // bin_count))
        for counts in cumulative_counts.T
    ]
    gaps = np.diff(np.take_along_axis(cumulative_gaps, np.transpose(edges), 0), axis=0, prepend=0)
    return np.asarray(gaps / rows.count(weights))


def adaptive_ece_gaps(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the gaps of `adaptive_ece` in the bins of the original sample, so that they correspond in resamples."""
    return _compute_adaptive_gaps(rows, weights, rows.unit_weights(), BIN_COUNT)


def adaptive_ece(rows: Rows, weights: np.ndarray, bin_count: int = BIN_COUNT) -> np.ndarray:
    """Return the ECE in bins of equal count."""
    return np.asarray(np.abs(_compute_adaptive_gaps(rows, weights, weights, bin_count)).sum(0))


def _compute_residuals(rows: Rows) -> np.ndarray:
    return np.asarray(rows.probabilities - np.eye(rows.classes)[rows.labels])


def nll(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the mean negative log-likelihood, with probabilities clipped at `rows.probability_floor` or 1e-12."""

    def compute_losses() -> np.ndarray:
        floor = max(rows.probability_floor, 1e-12)
        label_probabilities = rows.probabilities[np.arange(len(rows.labels)), rows.labels]
        clipped = np.maximum(label_probabilities, floor)
        return 0.0 - np.log(clipped)

    return rows.mean("nll", weights, compute_losses)


def brier(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the Brier score, summed over the classes, from 0 to 2."""
    return rows.mean("brier", weights, lambda: np.square(_compute_residuals(rows)).sum(1))


def mad(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the mean absolute difference between the probabilities and the one-hot labels."""
    return rows.mean("mad", weights, lambda: np.abs(_compute_residuals(rows)).mean(1))


def rmse(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the root mean square difference between the probabilities and the one-hot labels."""
    return np.sqrt(brier(rows, weights) / rows.classes)


def best_accuracy(rows: Rows, weights: np.ndarray) -> np.ndarray | None:
    """Return the accuracy of the true probabilities, or None if they are unknown."""
    if (truth := rows.truth) is None:
        return None
    return rows.mean("best accuracy", weights, lambda: truth.argmax(1) == rows.labels)


def truth_distance(rows: Rows, weights: np.ndarray) -> np.ndarray | None:
    """Return the mean total variation distance from the true probabilities, or None if they are unknown."""
    if (truth := rows.truth) is None:
        return None
    return rows.mean("truth distance", weights, lambda: np.abs(rows.probabilities - truth).sum(1) / 2)
