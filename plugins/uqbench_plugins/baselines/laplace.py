"""A Laplace approximation on the last layer (Kristiadi et al. 2020), full or Kronecker (Ritter et al. 2018)."""

import math

import numpy as np
import torch
from scipy.linalg import helmert
from torch import Tensor, nn

from uqbench import UqbenchError
from uqbench.nn import Fold, Images, Method, Prediction, Sampler, held_out_loss, linear_hessian, softmax_curvature
from uqbench_plugins.baselines import LaplaceOptions

MAX_AUTO_FULL_HESSIAN_WEIGHTS = 1100
MAX_FULL_HESSIAN_WEIGHTS = 10_000
RELATIVE_PRECISIONS = np.logspace(-3, 3, 13)
"""Candidate prior precisions, as multiples of the mean squared norm of the last layer's inputs."""


class Curvature:
    """The eigendecomposition of the likelihood's Hessian in the last layer, reusable for any prior precision.

    A softmax is invariant to a constant added to all logits, so only the `classes - 1` contrasts are sampled.

    inputs: the last layer's inputs for the training cases, `[cases, inputs]`.
    weights: the posterior mode, `[classes, inputs]`.
    full: whether to use the full Hessian instead of its Kronecker factorisation.
    """

    def __init__(self, inputs: Tensor, weights: Tensor, *, full: bool) -> None:
        self.contrasts = torch.from_numpy(helmert(len(weights))).to(inputs)
        self.noise_shape = (len(self.contrasts), inputs.shape[1])
        logit_hessians = softmax_curvature((inputs @ weights.T).softmax(1), self.contrasts)
        if full:
            eigenvalues, self.right_eigenvectors = torch.linalg.eigh(linear_hessian(inputs, logit_hessians))
            self.left_eigenvectors = torch.ones(1, 1).to(inputs)
        else:
            # Each case is weighted by its curvature, since a case that is fitted with certainty constrains nothing.
            case_weights = logit_hessians.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-12)
            left_eigenvalues, self.left_eigenvectors = torch.linalg.eigh(logit_hessians.sum(0) / case_weights.sum())
            weighted_inputs = inputs * case_weights.sqrt()[:, None]
            _, singular_values, singular_vectors = torch.linalg.svd(weighted_inputs, full_matrices=False)
            eigenvalues = left_eigenvalues[:, None] * singular_values.square()
            self.right_eigenvectors = singular_vectors.T
        self.eigenvalues = eigenvalues.clamp(min=0).reshape(len(self.left_eigenvectors), -1)

    def compute_weight_offsets(self, noise: Tensor, precision: float) -> Tensor:
        """Map standard normal `noise`, `[samples, *noise_shape]`, to posterior samples minus the mode.

        `precision` is that of the prior. The result has the shape `[samples, classes, inputs]`.
        """
        left = self.left_eigenvectors
        right = self.right_eigenvectors
        noise_matrices = noise.reshape(len(noise), len(left), -1)
        prior_std = precision**-0.5
        std_corrections = (self.eigenvalues + precision).rsqrt() - prior_std
        offsets = noise_matrices * prior_std + left @ ((left.T @ noise_matrices @ right) * std_corrections) @ right.T
        return self.contrasts.T @ offsets.reshape(noise.shape)


def fit_softmax_regression(inputs: Tensor, labels: Tensor, class_count: int, precision: float) -> Tensor:
    """Return the MAP weights `[classes, inputs]` of a softmax regression with a Gaussian prior of `precision`."""
    weights = torch.zeros(class_count, inputs.shape[1], dtype=inputs.dtype, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss_and_gradient() -> Tensor:
        optimizer.zero_grad()
        cross_entropy = nn.functional.cross_entropy(inputs @ weights.T, labels)
        loss = cross_entropy + precision / (2 * len(inputs)) * weights.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss_and_gradient)
    return weights.detach()


class Laplace(Method):
    """Sample the last layer's weights from a Gaussian centred on their mode."""

    options: LaplaceOptions
    by_finding = True
    exportable = True

    def sampler(self, fold: Fold) -> Sampler:
        state = fold.keep("laplace", lambda: {"draws": self._sample_weights(fold).float()})
        weight_samples = state["draws"].double()
        return lambda images: Prediction.from_logits(_compute_last_layer_inputs(fold, images) @ weight_samples.mT)

    def _sample_weights(self, fold: Fold) -> Tensor:
        """Fit the posterior, and return samples `[samples, classes, inputs]` under the best candidate precision."""
        train_inputs = _compute_last_layer_inputs(fold, fold.train.images)
        stop_inputs = _compute_last_layer_inputs(fold, fold.stop.images)
        if self.options.precision:
            precisions = [self.options.precision]
        else:
            precisions = (float(train_inputs.square().sum(1).mean()) * RELATIVE_PRECISIONS).tolist()
        mode = _get_or_fit_mode(fold, train_inputs, stop_inputs, precisions)
        weight_count = (len(mode) - 1) * train_inputs.shape[1]
        curvature = Curvature(train_inputs, mode, full=self._should_use_full_hessian(weight_count))
        # Antithetic pairs centre the samples exactly on the mode.
        pair_count = math.ceil(self.options.samples / 2)
        noise = torch.from_numpy(fold.rng("laplace").standard_normal((pair_count, *curvature.noise_shape)))
        noise = torch.cat([noise, -noise])[: self.options.samples]

        def compute_samples(precision: float) -> Tensor:
            return mode + curvature.compute_weight_offsets(noise, precision)

        stop_labels = fold.stop.labels.cpu()
        losses = [held_out_loss(stop_inputs @ compute_samples(precision).mT, stop_labels) for precision in precisions]
        best_precision = precisions[int(np.argmin(losses))]
        fold.report(precision=best_precision, stop_nll=min(losses))
        return compute_samples(best_precision)

    def _should_use_full_hessian(self, weight_count: int) -> bool:
        if self.options.hessian == "auto":
            return weight_count <= MAX_AUTO_FULL_HESSIAN_WEIGHTS
        if self.options.hessian == "full" and weight_count > MAX_FULL_HESSIAN_WEIGHTS:
            raise UqbenchError(
                f"laplace.hessian=full is limited to {MAX_FULL_HESSIAN_WEIGHTS:,} weights, "
                f"but the last layer has {weight_count:,}. Set laplace.hessian=kron."
            )
        return self.options.hessian == "full"


def _get_or_fit_mode(fold: Fold, train_inputs: Tensor, stop_inputs: Tensor, precisions: list[float]) -> Tensor:
    """Return the last layer's weights `[classes, inputs]`, with the bias as the last column.

    If that layer is not linear with a bias, fit a softmax regression for each of `precisions`, and return the one
    with the lowest loss on the stopping cases.
    """
    last_layer = fold.network.head[-1]
    if isinstance(last_layer, nn.Linear) and last_layer.bias is not None:
        return torch.cat([last_layer.weight, last_layer.bias[:, None]], dim=1).cpu().double()
    fold.note("The model's last layer is not linear, so Laplace fitted a linear one in its place.")
    train_labels = fold.train.labels.cpu()
    stop_labels = fold.stop.labels.cpu()
    modes = [
        fit_softmax_regression(train_inputs, train_labels, fold.task.classes, precision) for precision in precisions
    ]
    return min(modes, key=lambda weights: held_out_loss(stop_inputs @ weights.T, stop_labels))


def _compute_last_layer_inputs(fold: Fold, images: Images) -> Tensor:
    """Return the last layer's inputs with a column of ones appended, in double precision on the CPU."""
    inputs = fold.network.head[:-1](fold.features(images)).cpu().double()
    return nn.functional.pad(inputs, (0, 1), value=1.0)
