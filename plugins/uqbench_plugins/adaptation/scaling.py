"""Vector scaling (Guo et al. 2017), and its extension by a linear correction on the features."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from uqbench import UqbenchError
from uqbench.nn import Calibrator, Method, Prediction, get_array_functions
from uqbench_plugins.adaptation.evidence import compute_case_weights
from uqbench_plugins.adaptation.probabilities import compute_log_probabilities
from uqbench_plugins.adaptation.regression import PriorComponent, fit_parameters

SCALING_PRIOR = (
    PriorComponent(0.03, temperature=1.5, class_scale=0.5, bias=2.0),
    PriorComponent(0.31, temperature=1.0, class_scale=0.1, bias=0.7),
    PriorComponent(0.06, temperature=0.1, class_scale=0.05, bias=1.0),
    PriorComponent(0.60, temperature=0.05, class_scale=0.02, bias=0.05),
)
"""A heavy-tailed mixture: the site differs greatly, moderately, only in its class frequencies, or hardly at all.

benchmarks/adaptation_priors.py compares it with other priors.
"""
HEAD_PRIOR = (
    PriorComponent(0.02, temperature=1.5, class_scale=0.1, bias=1.0, weight=2.5),
    PriorComponent(0.26, temperature=1.0, class_scale=0.1, bias=0.7, weight=1.0),
    replace(SCALING_PRIOR[0], probability=0.02),
    replace(SCALING_PRIOR[1], probability=0.06),
    replace(SCALING_PRIOR[2], probability=0.04),
    replace(SCALING_PRIOR[3], probability=0.60),
)
"""Adds two ridge penalties. The other components leave the features unused."""
COMPONENT_COUNT_BOUNDS = (32, 128)
"""The weights are on this many principal components of the features: one for every 4 effective cases, within these."""
VARIANCE_FLOOR = 0.5
"""The fraction of the mean variance that is added to each feature's, since a few patients may not vary in a feature."""
_MAX_WEIGHT_COUNT = 512
_MAX_BASIS_CASES = 2000


@dataclass(frozen=True, eq=False)
class LogitCorrection:
    """Computes `softmax(scales * compute_log_probabilities(probabilities) + biases + features @ weights.T)`.

    scales, biases: `[classes]`. The scales are positive.
    weights: `[classes, features]`, for the features as the body returns them; or None, if they are not read.
    figures: the aggregate values that it adds to a prediction.
    """

    scales: np.ndarray
    biases: np.ndarray
    weights: np.ndarray | None
    figures: Mapping[str, float]

    def __call__(self, prediction: Prediction) -> Prediction:
        xp = get_array_functions(prediction.probabilities)
        logits = xp.asarray(self.scales) * compute_log_probabilities(prediction.probabilities) + xp.asarray(self.biases)
        if self.weights is not None:
            # Unlike a matrix product, einsum rounds each case's sum independently of the number of cases.
            logits = logits + xp.einsum("nf,kf->nk", _get_features(prediction), self.weights)
        return prediction.revised(calibrated=xp.softmax(logits), figures=self.figures)


def _get_features(prediction: Prediction) -> np.ndarray:
    if prediction.features is None:
        raise UqbenchError(
            "refit-head needs the network's features, and this prediction has only outputs. Use vector-scaling."
        )
    return prediction.features


def _fit_projection(features: np.ndarray, component_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of `features`, and the map `[features, components]` to their principal components.

    The features are standardised to a total variance of 1, so a prior on the weights suits any number of features.
    """
    sample = features[:: math.ceil(len(features) / _MAX_BASIS_CASES)].astype(float)
    mean = sample.mean(0)
    sample -= mean
    variances = np.einsum("nf,nf->f", sample, sample) / len(sample)
    if not variances.any():
        return mean, np.zeros((len(mean), 0))
    padded_variances = variances + VARIANCE_FLOOR * variances.mean()
    deviations = np.sqrt(padded_variances * (variances / padded_variances).sum())
    sample /= deviations
    is_wide = len(sample) < len(mean)
    eigenvalues, vectors = np.linalg.eigh(sample @ sample.T if is_wide else sample.T @ sample)
    indices = np.flatnonzero(eigenvalues > 1e-9 * eigenvalues[-1])[-component_count:]
    axes = sample.T @ vectors[:, indices] / np.sqrt(eigenvalues[indices]) if is_wide else vectors[:, indices]
    return mean, axes / deviations[:, None]


def fit_correction(
    probabilities: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray | None,
    prior: Sequence[PriorComponent] = SCALING_PRIOR,
    features: np.ndarray | None = None,
) -> LogitCorrection:
    """Return the correction of `probabilities` `[cases, classes]` that is fitted to their `labels`.

    labels: class indices. A class may be absent.
    groups: integers that are equal for one patient's cases, or None if all cases are independent.
    prior: the mixture, with its widest component first.
    features: `[cases, features]`, to add a linear correction on them.
    """
    class_count = probabilities.shape[1]
    if not len(labels):
        return LogitCorrection(np.ones(class_count), np.zeros(class_count), None, {})
    targets = np.eye(class_count)[labels]
    case_weights = compute_case_weights(targets - probabilities, groups)
    covariates = np.empty((len(labels), 0))
    if features is not None:
        component_count = int(np.clip(case_weights.sum() / 4, *COMPONENT_COUNT_BOUNDS))
        mean, projection = _fit_projection(features, min(component_count, math.ceil(_MAX_WEIGHT_COUNT / class_count)))
        covariates = features @ projection - mean @ projection
    parameters = fit_parameters(compute_log_probabilities(probabilities), targets, case_weights, covariates, prior)
    figures = {"temperature": float(np.exp(-parameters[:, 0].mean())), "effective_cases": float(case_weights.sum())}
    correction = LogitCorrection(np.exp(parameters[:, 0]), parameters[:, 1], None, figures)
    if features is None:
        return correction
    weights = parameters[:, 2:] @ projection.T
    figures = figures | {"feature_logit_deviation": float((covariates @ parameters[:, 2:].T).std())}
    return replace(correction, biases=correction.biases - weights @ mean, weights=weights, figures=figures)


class VectorScaling(Method):
    """Scale and shift the log of each class's mean probability. The predicted class may change."""

    exportable = True

    def calibrator(self, prediction: Prediction, labels: np.ndarray, groups: np.ndarray | None = None) -> Calibrator:
        return fit_correction(prediction.probabilities, labels, groups, SCALING_PRIOR)


class RefitHead(Method):
    """Add a linear function of the features to vector scaling. The marginal likelihood weights its ridge penalties."""

    reads_features = True
    exportable = True

    def calibrator(self, prediction: Prediction, labels: np.ndarray, groups: np.ndarray | None = None) -> Calibrator:
        return fit_correction(prediction.probabilities, labels, groups, HEAD_PRIOR, _get_features(prediction))
