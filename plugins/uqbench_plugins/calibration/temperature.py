"""Temperature scaling (Guo et al. 2017, arXiv:1706.04599), with a heavy-tailed prior on log T."""

from collections.abc import Mapping

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import softmax

from uqbench.nn import Calibrator, Method, Prediction, get_array_functions

TEMPERATURE_BOUNDS = (0.05, 1000.0)
PRIOR_SCALE = 0.1
"""The scale of the Cauchy prior on log T. Its peak keeps a calibrated model near T=1, and its tails allow large T."""
_KNOT_COUNT = 60
_GRID_SIZE = 10_000


def fit_temperature(probabilities: np.ndarray, labels: np.ndarray, patient_count: int | None = None) -> float:
    """Return the temperature within `TEMPERATURE_BOUNDS` that minimises the posterior expected NLL.

    The likelihood is weighted as that of `patient_count` independent cases. By default all cases are independent.
    """
    logits = _compute_log_probabilities(probabilities)
    logits -= logits.max(1, keepdims=True)
    if not logits.any():
        return 1.0
    min_log_temperature, max_log_temperature = np.log(TEMPERATURE_BOUNDS)
    knots = np.linspace(min_log_temperature, max_log_temperature, _KNOT_COUNT)
    grid = np.linspace(knots[0], knots[-1], _GRID_SIZE)
    moments = [_compute_moments(logits, temperature) for temperature in np.exp(knots)]
    log_normalisers, mean_logits = CubicSpline(knots, moments)(grid).T
    log_likelihoods = logits[np.arange(len(labels)), labels].mean() / np.exp(grid) - log_normalisers
    log_prior = -np.log1p((grid / PRIOR_SCALE) ** 2)
    posterior = softmax((patient_count or len(labels)) * log_likelihoods + log_prior)
    # The expected NLL is minimal where the mean logit, which decreases with T, equals its posterior mean.
    return float(np.exp(np.interp(-(posterior @ mean_logits), np.maximum.accumulate(-mean_logits), grid)))


def _compute_moments(logits: np.ndarray, temperature: float) -> tuple[float, float]:
    """Return the means over the cases of the softmax's log normaliser, and of the logit's expectation under it."""
    weights = np.exp(logits / temperature)
    totals = np.einsum("nk->n", weights)
    return float(np.log(totals).mean()), float((np.einsum("nk,nk->n", weights, logits) / totals).mean())


def _compute_log_probabilities(probabilities: np.ndarray) -> np.ndarray:
    xp = get_array_functions(probabilities)
    return xp.log(xp.maximum(probabilities, 1e-300))


class Temperature(Method):
    """Divide the log of the mean probability by a fitted temperature, which changes no predicted class."""

    exportable = True

    def calibrator(
        self,
        prediction: Prediction,
        labels: np.ndarray,
        groups: np.ndarray | None = None,
        fitted: Mapping[str, float] | None = None,
    ) -> Calibrator:
        patient_count = None if groups is None else len(np.unique(groups))
        stored_temperature = fitted.get("temperature") if fitted else None
        temperature = stored_temperature or fit_temperature(prediction.probabilities, labels, patient_count)

        def calibrate(new_prediction: Prediction) -> Prediction:
            xp = get_array_functions(new_prediction.probabilities)
            logits = _compute_log_probabilities(new_prediction.probabilities) / xp.asarray(temperature)
            return new_prediction.revised(calibrated=xp.softmax(logits), figures={"temperature": temperature})

        return calibrate
