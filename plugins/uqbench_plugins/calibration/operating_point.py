"""A cutoff on the positive class's probability, fitted for a sensitivity, a specificity, or equal rates.

Rates are by case, as in the metrics. The correction for a small sample counts patients.
"""

import math
from dataclasses import dataclass

import numpy as np

from uqbench import UqbenchError
from uqbench.data import Traits
from uqbench.nn import Calibrator, Method, Network, OperatingPoint, Prediction, get_array_functions
from uqbench_plugins.calibration import OperatingPointOptions
from uqbench_plugins.calibration.positive_class import get_positive_index

SCORE_NAME = "cutoff_entropy"
MIN_CLASS_WEIGHT = 1e-12
"""The lower bound of `FittedCutoff.compute_class_weights`, for a cutoff of 0 or 1."""
_DEFAULT_CUTOFF = 0.5
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class FittedCutoff:
    """A function that sets a prediction's `cutoff`, and adds the score `SCORE_NAME`.

    That score is the entropy of the probabilities after multiplying them by `compute_class_weights` and normalising.
    This maps the cutoff to 0.5, so with two classes the score is highest at the cutoff.
    """

    cutoff: float
    operating_point: OperatingPoint
    notes: tuple[str, ...] = ()

    def compute_class_weights(self, class_count: int) -> np.ndarray:
        """Return `1 - cutoff` for the positive class, and `cutoff` for each other class."""
        weights = np.full(class_count, self.cutoff)
        weights[self.operating_point.positive] = 1 - self.cutoff
        return np.asarray(weights.clip(min=MIN_CLASS_WEIGHT))

    def __call__(self, prediction: Prediction) -> Prediction:
        probabilities = prediction.probabilities
        xp = get_array_functions(probabilities)
        weighted = probabilities * xp.asarray(self.compute_class_weights(probabilities.shape[1]))
        score = xp.entr(weighted / weighted.sum(1)[:, None]).sum(1)
        return prediction.with_scores(**{SCORE_NAME: score}).revised(
            cutoff=self.cutoff, operating_point=self.operating_point, notes=self.notes
        )


def _list_candidate_cutoffs(probabilities: np.ndarray) -> np.ndarray:
    """Return a cutoff below, between and above the distinct `probabilities`, in ascending order.

    Midpoints keep rounding, as in an exported model, from changing the decision on a probability that many cases have.
    """
    distinct = np.unique(probabilities)
    midpoints = (np.append(0, distinct) + np.append(distinct, 1)) / 2
    return np.asarray(np.maximum(midpoints, np.append(0, np.nextafter(distinct, 2))))


def _compute_fraction_below(probabilities: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
    """Return the fraction of `probabilities` below each of `cutoffs`."""
    return np.asarray(np.searchsorted(np.sort(probabilities), cutoffs) / len(probabilities))


def compute_required_rate(level: float, groups: np.ndarray) -> float:
    """Return the rate that the validation cases of `groups` need, for a mean rate of `level` on new patients.

    As in conformal prediction, the rate must still be `level` if one more patient fails in every case. That patient has
    the mean size of a case's group, so the number of patients is Kish's effective sample size. The result exceeds 1 if
    there are too few patients.
    """
    group_sizes = np.unique(groups, return_counts=True)[1]
    return float(level * (1 + (group_sizes**2).sum() / len(groups) ** 2) - _TOLERANCE)


def fit_cutoff(
    probabilities: np.ndarray, positive_mask: np.ndarray, groups: np.ndarray, operating_point: OperatingPoint
) -> float:
    """Return the cutoff on `probabilities` for the criterion of `operating_point`.

    For a stated rate, it is the most extreme cutoff that gives `compute_required_rate`, or a rate of 1 if that is
    unattainable. Tied probabilities get the same decision, so they can only raise the rate.

    positive_mask: true for the cases of the positive class. It must have both values.
    groups: each case's patient.
    """
    candidates = _list_candidate_cutoffs(probabilities)
    sensitivity = 1 - _compute_fraction_below(probabilities[positive_mask], candidates)
    specificity = _compute_fraction_below(probabilities[~positive_mask], candidates)
    if operating_point.level is None:
        # Of two candidates with the same gap, this selects the one with the higher rates.
        order = np.lexsort((-sensitivity - specificity, np.abs(sensitivity - specificity).round(9)))
        return float(candidates[order[0]])
    if operating_point.criterion == "sensitivity":
        required_rate = compute_required_rate(operating_point.level, groups[positive_mask])
        return float(candidates[sensitivity >= min(required_rate, 1)][-1])
    required_rate = compute_required_rate(operating_point.level, groups[~positive_mask])
    return float(candidates[specificity >= min(required_rate, 1)][0])


def _describe_patient_deficit(
    positive_mask: np.ndarray, groups: np.ndarray, operating_point: OperatingPoint
) -> tuple[str, ...]:
    """Return a note if there are too few patients for the stated rate to be met on average."""
    level = operating_point.level
    is_sensitivity = operating_point.criterion == "sensitivity"
    if level is None or compute_required_rate(level, groups[positive_mask == is_sensitivity]) <= 1:
        return ()
    return (
        f"Too few validation groups with a {'positive' if is_sensitivity else 'negative'} case for a "
        f"{operating_point.criterion} of {level:g}, which needs {math.ceil(level / (1 - level) - _TOLERANCE)}, or more "
        "if their sizes differ. The rate on new cases may be lower.",
    )


class OperatingPointMethod(Method):
    """Predict the positive class from a fitted cutoff on, and otherwise the most probable other class."""

    options: OperatingPointOptions
    uncertainty = SCORE_NAME
    exportable = True

    def _get_positive_index(self, traits: Traits) -> int:
        return get_positive_index(traits, self.options.positive, "operating-point", "operating-point.positive")

    def _make_operating_point(self, positive_index: int) -> OperatingPoint:
        if self.options.sensitivity:
            return OperatingPoint(positive_index, "sensitivity", self.options.sensitivity)
        if self.options.specificity:
            return OperatingPoint(positive_index, "specificity", self.options.specificity)
        return OperatingPoint(positive_index, "equal")

    def check(self, network: Network, traits: Traits | None = None) -> None:
        if traits and not traits.findings:
            self._get_positive_index(traits)

    def fit_decision_rule(  # type: ignore[override]
        self, prediction: Prediction, labels: np.ndarray, groups: np.ndarray, traits: Traits, finding_count: int = 1
    ) -> Calibrator:
        is_finding = finding_count > 1
        point = self._make_operating_point(1 if is_finding else self._get_positive_index(traits))
        positive_mask = labels == point.positive
        if positive_mask.all() or not positive_mask.any():
            if is_finding:  # One rare finding must not stop the run.
                cutoff = _DEFAULT_CUTOFF if prediction.cutoff is None else float(prediction.cutoff)
                note = f"Where the validation cases are all positive or all negative, the cutoff is {cutoff:.3g}."
                return FittedCutoff(cutoff, point, (note,))
            name = traits.classes[point.positive]
            raise UqbenchError(
                f"operating-point needs validation cases of the class {name!r} and of another class; "
                f"{positive_mask.sum()} of the {len(labels)} that it is fitted on are {name!r}. Add validation cases."
            )
        cutoff = fit_cutoff(prediction.probabilities[:, point.positive], positive_mask, groups, point)
        return FittedCutoff(cutoff, point, _describe_patient_deficit(positive_mask, groups, point))
