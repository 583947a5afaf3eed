"""Label-shift correction by EM (Saerens et al. 2002), on recalibrated probabilities (Alexandari et al. 2020)."""

import numpy as np

from uqbench.data import Traits
from uqbench.nn import Calibrator, Method, Prediction
from uqbench_plugins.adaptation.probabilities import MIN_PROBABILITY
from uqbench_plugins.adaptation.scaling import LogitCorrection, fit_correction

PRIOR_PATIENT_COUNT = 2
"""The weight of the source's class frequencies in the estimate, in patients. It keeps every class possible."""
_MAX_ITERATIONS = 2000
_TOLERANCE = 1e-7


def estimate_class_frequencies(
    probabilities: np.ndarray, source_frequencies: np.ndarray, source_weight: float = 0.0
) -> np.ndarray:
    """Return the class frequencies of the cases with `probabilities`, which are calibrated for `source_frequencies`.

    source_weight: the weight of a Dirichlet prior at `source_frequencies`, relative to that of all the cases. With 0,
        the result is the maximum-likelihood estimate.
    """
    likelihoods = np.ascontiguousarray((np.maximum(probabilities, MIN_PROBABILITY) / source_frequencies).T)
    frequencies = source_frequencies
    for _ in range(_MAX_ITERATIONS):
        previous = frequencies
        posterior_means = previous * (likelihoods @ (1 / (previous @ likelihoods))) / len(probabilities)
        frequencies = (posterior_means + source_weight * source_frequencies) / (1 + source_weight)
        if np.allclose(frequencies, previous, rtol=_TOLERANCE, atol=0):
            break
    return frequencies


class LabelShift(Method):
    """Multiply each class's probability by the ratio of its estimated frequency at the site to that in the reference.

    It assumes that the images of each class are distributed as in the reference. The estimate needs calibrated
    probabilities, so it uses vector scaling on the reference. The returned function applies only the ratios.
    """

    exportable = True

    def fit_site_calibrator(
        self,
        prediction: Prediction,
        reference: Prediction,
        labels: np.ndarray,
        groups: np.ndarray | None = None,
        reference_groups: np.ndarray | None = None,
        traits: Traits | None = None,
    ) -> Calibrator:
        calibrate = fit_correction(reference.probabilities, labels, reference_groups)
        # These are mean probabilities, not label counts, so that a site that equals the reference is unchanged.
        source_frequencies = np.maximum(calibrate(reference).probabilities.mean(0), MIN_PROBABILITY)
        patient_count = prediction.n_cases if groups is None else len(np.unique(groups))
        frequencies = estimate_class_frequencies(
            calibrate(prediction).probabilities, source_frequencies, PRIOR_PATIENT_COUNT / patient_count
        )
        class_names = traits.classes if traits else range(len(frequencies))
        figures = {f"site_frequency_{name}": float(value) for name, value in zip(class_names, frequencies, strict=True)}
        return LogitCorrection(np.ones_like(frequencies), np.log(frequencies / source_frequencies), None, figures)
