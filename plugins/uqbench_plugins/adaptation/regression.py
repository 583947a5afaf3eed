"""Bayesian softmax regression that corrects log-probabilities, under a prior that is a mixture of Gaussians.

The logit of class k is `exp(log_scale[k]) * log_probability[k] + bias[k] + weights[k] @ covariates`. The parameters are
a matrix whose row k is `(log_scale[k], bias[k], *weights[k])`, so a matrix of zeros changes no prediction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack
from scipy.special import softmax

_DRAW_COUNT = 64
_MAX_PREDICTIVE_CASES = 300
_MAX_ITERATIONS = 50
_MAX_HALVINGS = 20
_MAX_LOG_SCALE_STEP = 1.5
_TOLERANCE = 1e-5
"""Newton's method stops after a step that is expected to lower the loss of each effective case by less than this."""
_NEGLIGIBLE_LOG_ODDS = 30.0
"""A component is not optimised if its approximate log posterior probability is this far below the highest."""


@dataclass(frozen=True)
class PriorComponent:
    """A zero-mean Gaussian prior, by its standard deviations, and its `probability` in the mixture.

    temperature: of the log scale that all classes share.
    class_scale: of each class's difference from that log scale.
    bias: of each class's bias.
    weight: of each covariate's weight.
    """

    probability: float
    temperature: float
    class_scale: float
    bias: float
    weight: float = 1e-3

    def make_precision(self, class_count: int, column_count: int) -> tuple[np.ndarray, float]:
        """Return the precision matrix of the flattened parameters, and its log determinant."""
        variances = np.full((class_count, column_count), self.weight**2, dtype=float)
        variances[:, :2] = self.class_scale**2, self.bias**2
        precision = np.diag(1 / variances.ravel())
        ratio = (self.temperature / self.class_scale) ** 2
        precision[::column_count, ::column_count] -= ratio / (1 + class_count * ratio) / self.class_scale**2
        return precision, float(-np.log(variances).sum() - np.log1p(class_count * ratio))


_ADJUSTMENT_PRIOR = PriorComponent(1.0, temperature=3.0, class_scale=1e-3, bias=3.0)


def _compute_logits(parameters: np.ndarray, log_probabilities: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    """Return the logits `[..., classes, cases]` under `parameters`, which are `[..., classes, columns]`."""
    scaled = np.exp(parameters[..., :1]) * log_probabilities.T
    return np.asarray(scaled + parameters[..., 1:2] + parameters[..., 2:] @ covariates.T)


@dataclass(frozen=True)
class Posterior:
    """A mixture of Gaussians over the parameter matrix.

    probabilities: `[components]`.
    modes: `[components, classes, columns]`.
    factors: the upper Cholesky factor of each component's precision matrix.
    """

    probabilities: np.ndarray
    modes: np.ndarray
    factors: Sequence[np.ndarray]

    def predict(self, log_probabilities: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        """Return the posterior predictive probabilities `[cases, classes]`, from constant antithetic draws."""
        noise = np.random.default_rng(0).normal(size=(self.modes[0].size, _DRAW_COUNT // 2))
        noise /= np.sqrt((noise**2).mean(1, keepdims=True))
        predictive = np.zeros(log_probabilities.shape)
        for probability, mode, factor in zip(self.probabilities, self.modes, self.factors, strict=True):
            if probability > 1e-6:
                offsets = lapack.dtrtrs(factor, noise)[0].T.reshape(-1, *mode.shape)
                logits = _compute_logits(mode + np.concatenate([offsets, -offsets]), log_probabilities, covariates)
                predictive += probability * softmax(logits, axis=1).mean(0).T
        return np.asarray(predictive / predictive.sum(1, keepdims=True))


@dataclass(frozen=True)
class _Expansion:
    """The negative log-likelihood at the flattened `parameters`, its gradient, and a positive semidefinite Hessian."""

    parameters: np.ndarray
    loss: float
    gradient: np.ndarray
    hessian: np.ndarray

    def compute_objective(self, precision: np.ndarray) -> float:
        return self.loss + float(self.parameters @ precision @ self.parameters) / 2


class Likelihood:
    """The weighted likelihood of some cases.

    log_probabilities: `[cases, classes]`.
    targets: each case's label as probabilities, `[cases, classes]`.
    case_weights: `[cases]`. Their sum is the effective number of independent cases.
    covariates: `[cases, covariates]`. It may have no columns.
    """

    def __init__(
        self,
        log_probabilities: np.ndarray,
        targets: np.ndarray,
        case_weights: np.ndarray,
        covariates: np.ndarray,
    ) -> None:
        # Cases are on the last axis, along which NumPy is fastest.
        self._log_probabilities = np.ascontiguousarray(log_probabilities.T)
        self._weighted_targets = np.ascontiguousarray(targets.T) * case_weights
        self._case_weights = case_weights
        self._root_weights = np.sqrt(case_weights)
        self._design = np.vstack([np.ones_like(case_weights), covariates.T])
        self.shape = (len(self._log_probabilities), 1 + len(self._design))
        self.effective_count = float(case_weights.sum())

    def expand(self, parameters: np.ndarray) -> _Expansion:
        """Return the quadratic expansion at the flattened `parameters`."""
        matrix = parameters.reshape(self.shape)
        scaled = np.exp(matrix[:, :1]) * self._log_probabilities
        logits = scaled + matrix[:, 1:] @ self._design
        logits -= logits.max(0)
        probabilities = np.exp(logits)
        totals = probabilities.sum(0)
        probabilities /= totals
        loss = self._case_weights @ np.log(totals) - np.vdot(self._weighted_targets, logits)
        residuals = probabilities * self._case_weights - self._weighted_targets
        gradient = np.column_stack([np.einsum("kn,kn->k", residuals, scaled), residuals @ self._design.T])

        column_count = self.shape[1]
        roots = np.sqrt(probabilities)
        jacobian = np.empty((*self.shape, len(totals)))
        jacobian[:, 0] = scaled
        jacobian[:, 1:] = self._design
        jacobian *= (roots * self._root_weights)[:, None]
        blocks = [class_jacobian @ class_jacobian.T for class_jacobian in jacobian]
        jacobian *= roots[:, None]
        flat_jacobian = jacobian.reshape(len(parameters), -1)
        hessian = -(flat_jacobian @ flat_jacobian.T)
        for class_index, block in enumerate(blocks):
            block[0, 0] += max(gradient[class_index, 0], 0)  # The curvature of exp, where it keeps the loss convex.
            rows = slice(class_index * column_count, (class_index + 1) * column_count)
            hessian[rows, rows] += block
        return _Expansion(parameters, float(loss), gradient.ravel(), hessian)


def _compute_newton_step(expansion: _Expansion, precision: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
    """Return the step, the expected decrease of the objective, and the upper Cholesky factor of its Hessian."""
    gradient = expansion.gradient + precision @ expansion.parameters
    factor, step, _ = lapack.dposv(expansion.hessian + precision, -gradient)
    return step, float(-(gradient @ step) / 2), factor


def _search_line(likelihood: Likelihood, start: _Expansion, step: np.ndarray, precision: np.ndarray) -> _Expansion:
    """Return the expansion at the largest halving of `step` that lowers the objective, or `start` if none does."""
    step = step / max(1, np.abs(step[:: likelihood.shape[1]]).max() / _MAX_LOG_SCALE_STEP)
    objective = start.compute_objective(precision)
    for halving_count in range(_MAX_HALVINGS):
        candidate = likelihood.expand(start.parameters + step / 2**halving_count)
        if candidate.compute_objective(precision) < objective:
            return candidate
    return start


def fit_posterior(likelihood: Likelihood, prior: Sequence[PriorComponent]) -> Posterior:
    """Return Laplace's approximation of the posterior under each component of `prior`.

    List the widest component first: each search starts from the best of the earlier optima.
    """
    expansions = [likelihood.expand(np.zeros(likelihood.shape).ravel())]
    modes = []
    factors = []
    log_masses: list[float] = []
    for component in prior:
        precision, prior_log_determinant = component.make_precision(*likelihood.shape)
        log_constant = np.log(component.probability) + prior_log_determinant / 2
        objectives = [expansion.compute_objective(precision) for expansion in expansions]
        expansion = expansions[int(np.argmin(objectives))]
        for _ in range(_MAX_ITERATIONS):
            step, decrease, factor = _compute_newton_step(expansion, precision)
            mode = expansion.parameters + step
            log_mass = (
                log_constant - expansion.compute_objective(precision) + decrease - np.log(factor.diagonal()).sum()
            )
            is_negligible = log_mass + decrease < max(log_masses, default=-np.inf) - _NEGLIGIBLE_LOG_ODDS
            if is_negligible or decrease < _TOLERANCE * likelihood.effective_count:
                break
            previous = expansion
            expansion = _search_line(likelihood, previous, step, precision)
            mode = expansion.parameters
            if expansion is previous:
                break
        expansions.append(expansion)
        modes.append(mode.reshape(likelihood.shape))
        factors.append(factor)
        log_masses.append(log_mass)
    return Posterior(softmax(log_masses), np.array(modes), factors)


def fit_parameters(
    log_probabilities: np.ndarray,
    targets: np.ndarray,
    case_weights: np.ndarray,
    covariates: np.ndarray,
    prior: Sequence[PriorComponent],
) -> np.ndarray:
    """Return the posterior mean, with the temperature and biases that minimise the posterior expected NLL.

    The posterior mean alone is overconfident with few cases. The other arguments are as in `Likelihood`.
    """
    posterior = fit_posterior(Likelihood(log_probabilities, targets, case_weights, covariates), prior)
    parameters = np.tensordot(posterior.probabilities, posterior.modes, 1)
    sample = slice(None, None, math.ceil(len(targets) / _MAX_PREDICTIVE_CASES))
    sample_weights = case_weights[sample] * case_weights.sum() / case_weights[sample].sum()
    logits = _compute_logits(parameters, log_probabilities[sample], covariates[sample]).T
    predictive = posterior.predict(log_probabilities[sample], covariates[sample])
    likelihood = Likelihood(logits, predictive, sample_weights, covariates[sample, :0])
    (adjustment,) = fit_posterior(likelihood, [_ADJUSTMENT_PRIOR]).modes
    parameters[:, 1:] *= np.exp(adjustment[:, :1])
    parameters[:, :2] += adjustment
    return parameters
