"""Unsupervised prediction alignment (Roschewitz et al. 2023, doi:10.1038/s41467-023-42396-y)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from uqbench import UqbenchError
from uqbench.nn import Calibrator, Method, Prediction, get_array_functions
from uqbench_plugins.adaptation.probabilities import compute_log_odds

MAX_KNOT_COUNT = 256
MIN_CASES_PER_KNOT = 5
"""A knot is the mean of at least this many cases, so it discloses no case's value."""
_KNOT_DECIMALS = 4
_MIN_SLOPE = 1e-4
"""Keeps the curve strictly increasing where the reference has ties."""


@dataclass(frozen=True, eq=False)
class QuantileCurve:
    """A piecewise linear map of log-odds through strictly increasing knots. Beyond them its slope is 1."""

    inputs: np.ndarray
    outputs: np.ndarray

    def __call__(self, log_odds: np.ndarray) -> np.ndarray:
        return log_odds + get_array_functions(log_odds).interp(log_odds, self.inputs, self.outputs - self.inputs)


@dataclass(frozen=True, eq=False)
class Alignment:
    """Maps each class's log-odds against the other classes through its curve, and renormalises the probabilities.

    curves: one for each class; or with two classes, only that of the second.
    figures: the aggregate values that it adds to a prediction.
    """

    curves: tuple[QuantileCurve, ...]
    figures: Mapping[str, float]

    def __call__(self, prediction: Prediction) -> Prediction:
        columns = _list_log_odds(prediction.probabilities)
        xp = get_array_functions(prediction.probabilities)
        log_odds = xp.stack([curve(column) for curve, column in zip(self.curves, columns, strict=True)], 1)
        calibrated = (
            xp.expit(log_odds * xp.asarray([-1, 1])) if len(self.curves) == 1 else xp.softmax(xp.log_expit(log_odds))
        )
        return prediction.revised(calibrated=calibrated, figures=self.figures)


def _list_log_odds(probabilities: np.ndarray) -> list[np.ndarray]:
    class_count = probabilities.shape[1]
    return [compute_log_odds(probabilities, index) for index in ([1] if class_count == 2 else range(class_count))]


def _average_between_quantiles(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the mean of the quantile function of `values` between each two consecutive `levels`."""
    integrals = np.concatenate([[0], np.sort(values).cumsum()]) / len(values)
    return np.asarray(np.diff(np.interp(levels, np.linspace(0, 1, len(integrals)), integrals)) / np.diff(levels))


def fit_quantile_curve(site_values: np.ndarray, reference_values: np.ndarray) -> QuantileCurve:
    """Return the curve that maps the quantiles of `site_values` onto those of `reference_values`."""
    block_count = min(len(site_values), len(reference_values)) // MIN_CASES_PER_KNOT
    # Cosine spacing puts more knots in the tails, where the operating point of a rare class is.
    levels = (1 - np.cos(np.linspace(0, np.pi, MAX_KNOT_COUNT + 1))) / 2
    levels = np.unique(np.round(levels * block_count)) / block_count
    site_means = _average_between_quantiles(site_values, levels).round(_KNOT_DECIMALS)
    inputs, knot_indices = np.unique(site_means, return_inverse=True)
    widths = np.diff(levels)
    reference_sums = np.bincount(knot_indices, widths * _average_between_quantiles(reference_values, levels))
    outputs = reference_sums / np.bincount(knot_indices, widths)
    return QuantileCurve(inputs, np.maximum.accumulate(outputs - _MIN_SLOPE * inputs) + _MIN_SLOPE * inputs)


class Align(Method):
    """Give the site's probabilities the distribution of the reference's, which assumes equal class frequencies.

    With two classes the order of the cases, and so the AUROC, is unchanged. With more, each class is aligned against
    the others, and renormalisation then makes both the match and the order approximate.
    """

    exportable = True

    def fit_site_calibrator(self, prediction: Prediction, reference: Prediction, labels: np.ndarray) -> Calibrator:
        if min(prediction.n_cases, reference.n_cases) < MIN_CASES_PER_KNOT:
            raise UqbenchError(
                f"align needs at least {MIN_CASES_PER_KNOT} cases of the site and {MIN_CASES_PER_KNOT} validation "
                f"cases; got {prediction.n_cases} and {reference.n_cases}."
            )
        site_columns = _list_log_odds(prediction.probabilities)
        curves = tuple(map(fit_quantile_curve, site_columns, _list_log_odds(reference.probabilities)))
        changes = [np.abs(curve(column) - column).mean() for curve, column in zip(curves, site_columns, strict=True)]
        return Alignment(curves, {"mean_log_odds_change": float(np.mean(changes))})
