"""Split conformal prediction sets, with patients as the exchangeable unit (Lee et al. 2023, arXiv:2306.06342)."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from uqbench.nn import Calibrator, Method, Prediction, Promise, get_array_functions
from uqbench_plugins.calibration import ConformalOptions


def compute_nonconformity_scores(probabilities: np.ndarray, score_name: str) -> np.ndarray:
    """Return the nonconformity score of each class for each case, `[cases, classes]`.

    If `score_name` is "lac" (Sadinle et al. 2019), it is 1 minus the class's probability. If it is "aps" (Romano et
    al. 2020), it is the total probability of the more probable classes.
    """
    if score_name == "lac":
        return 1 - probabilities
    higher_mask = probabilities[:, :, None] > probabilities[:, None, :]
    return get_array_functions(probabilities).einsum("nj,njk->nk", probabilities, higher_mask)


def compute_conformal_quantile(calibration_scores: np.ndarray, alpha: float, groups: np.ndarray | None = None) -> float:
    """Return the conformal `1 - alpha` quantile of `calibration_scores`, or infinity if there are too few patients.

    `groups` gives each case's patient; by default each case is a patient. Every patient has weight 1, divided equally
    among its cases. The new patient also has weight 1, at a score of infinity.
    """
    if groups is None:
        groups = np.arange(len(calibration_scores))
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(calibration_scores)
    cumulative_weights = np.cumsum(1 / group_sizes[group_indices][order])
    coverage_mask = cumulative_weights >= (len(group_sizes) + 1) * (1 - alpha) - 1e-9
    if not coverage_mask.any():
        return math.inf
    return float(calibration_scores[order][coverage_mask.argmax()])


def _add_protocol_1_sets(score_name: str, threshold: float | None, prediction: Prediction) -> Prediction:
    """Add the sets of a protocol 1 run, whose stored quantile is `threshold`, or None for infinity.

    In that protocol the APS score includes the probability of the class itself, and a set can be empty.
    """
    probabilities = prediction.probabilities
    xp = get_array_functions(probabilities)
    class_scores = 1 - probabilities
    if score_name == "aps":
        included_mask = probabilities[:, :, None] >= probabilities[:, None, :]
        cumulative = xp.einsum("nj,njk->nk", probabilities, included_mask)
        least_probable_mask = -probabilities == xp.amax(-probabilities, 1)[:, None]
        class_scores = (cumulative + least_probable_mask).clip(max=1.0)
    if threshold is None:
        threshold = math.inf
    return prediction.revised(sets=~xp.greater(class_scores, threshold))


class Conformal(Method):
    """Add prediction sets. A set always contains the most probable class, so none is empty.

    With `by_class`, this is Mondrian conformal prediction (Vovk 2012).
    """

    options: ConformalOptions
    final = True
    exportable = True

    def calibrator(
        self,
        prediction: Prediction,
        labels: np.ndarray,
        groups: np.ndarray | None = None,
        fitted: Mapping[str, float] | None = None,
    ) -> Calibrator:
        options = self.options
        if fitted and fitted.get("protocol") == 1:
            return functools.partial(_add_protocol_1_sets, options.score, fitted["conformal_quantile"])
        label_scores = compute_nonconformity_scores(prediction.probabilities, options.score)[
            np.arange(len(labels)), labels
        ]
        if groups is None:
            groups = np.arange(len(labels))
        if options.by_class:
            masks = [labels == class_index for class_index in range(prediction.probabilities.shape[1])]
        else:
            masks = [labels >= 0]
        thresholds = np.array(
            [
                compute_conformal_quantile(label_scores[mask], options.alpha, groups[mask]) if mask.any() else math.inf
                for mask in masks
            ]
        )
        patient_counts = [len(np.unique(groups[mask])) for mask in masks]
        required_count = math.ceil(1 / options.alpha - 1 - 1e-9)
        guarantee = Promise(
            "coverage",
            round(1 - options.alpha, 12),
            confidence=None,
            made=True,
            patients=min(patient_counts),
            needed=required_count,
            class_patients=patient_counts if options.by_class else (),
        )
        notes = []
        if np.isinf(thresholds).any():
            consequence = ": every set contains every class"
            if options.by_class:
                consequence = " of each class: every set contains each class that has fewer"
            notes.append(
                f"Too few calibration groups for alpha {options.alpha:g}, which needs {required_count}{consequence}."
            )

        def add_sets(new_prediction: Prediction) -> Prediction:
            probabilities = new_prediction.probabilities
            xp = get_array_functions(probabilities)
            most_probable_mask = probabilities == xp.amax(probabilities, 1)[:, None]
            excluded_mask = xp.greater(compute_nonconformity_scores(probabilities, options.score), thresholds)
            sets = ~excluded_mask | most_probable_mask
            diagnostics = {"conformal_quantile": float(thresholds.max())}
            return new_prediction.revised(sets=sets, promise=guarantee, figures=diagnostics, notes=notes)

        return add_sets
