"""The Bayesian head: its log posterior and gradient in closed form, for a batch of chains."""

import functools
import math
from dataclasses import dataclass

import torch
from scipy.linalg import helmert
from torch import Tensor

from uqbench.nn import linear_hessian, softmax_curvature

MAX_DENSE_PRECISION_WEIGHTS = 1500


@dataclass(frozen=True)
class Head:
    """The shape and forward pass of an MLP with one tanh layer, or of a linear model if `hidden_count` is 0.

    Its inputs end in a column of ones. Its outputs are the `class_count - 1` contrasts that a softmax can
    distinguish. A chain's weights are one vector: those of the hidden layer, then those of the output layer.
    Intermediate tensors have the cases on the last axis, which is faster for such narrow matrices.
    """

    input_count: int
    hidden_count: int
    class_count: int

    @property
    def hidden_weight_count(self) -> int:
        """The number of weights in the hidden layer."""
        return self.hidden_count * self.input_count

    @property
    def output_fan_in(self) -> int:
        """The number of inputs of the output layer, including the constant for its bias."""
        return self.hidden_count + 1 if self.hidden_count else self.input_count

    @property
    def weight_count(self) -> int:
        return self.hidden_weight_count + (self.class_count - 1) * self.output_fan_in

    @functools.cached_property
    def contrasts(self) -> Tensor:
        """Orthonormal columns `[classes, classes - 1]` that each sum to 0."""
        return torch.from_numpy(helmert(self.class_count).T.copy()).float()

    def forward(self, weights: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Evaluate the head with `weights`, `[chains, weights]`, on `inputs`, `[cases, inputs]`.

        Return the hidden activations `[chains, hidden units, cases]` (for a linear head, the transposed inputs), the
        output layer's weights `[chains, classes, output_fan_in]`, and the logits `[chains, classes, cases]`.
        """
        chain_count = len(weights)
        contrast_weights = weights[:, self.hidden_weight_count :].view(chain_count, self.class_count - 1, -1)
        output_weights = self.contrasts.to(weights) @ contrast_weights
        if not self.hidden_count:
            logits = (output_weights.flatten(0, 1) @ inputs.T).view(chain_count, self.class_count, -1)
            return inputs.T, output_weights, logits
        hidden_weights = weights[:, : self.hidden_weight_count].reshape(-1, self.input_count)
        activations = (hidden_weights @ inputs.T).view(chain_count, self.hidden_count, -1)
        activations = activations.mul_(2).sigmoid_().mul_(2).sub_(1)  # This equals tanh, and is several times faster.
        logits = torch.baddbmm(output_weights[:, :, -1:], output_weights[:, :, :-1], activations)
        return activations, output_weights, logits

    def compute_logits(self, weights: Tensor, inputs: Tensor) -> Tensor:
        """Return the logits `[chains, cases, classes]`, for the same arguments as `forward`."""
        _, _, logits = self.forward(weights, inputs)
        return logits.mT

    def compute_prior_stds(self, prior_scales: Tensor) -> Tensor:
        """Return the standard deviations `[chains, weights]` of the Gaussian prior.

        `prior_scales`, `[chains]`, is approximately the prior standard deviation of a logit.
        """
        chain_count = len(prior_scales)
        stds = torch.ones(chain_count, self.weight_count, device=prior_scales.device)
        output_stds = stds[:, self.hidden_weight_count :].view(chain_count, self.class_count - 1, -1)
        output_stds[:, :, :-1] = prior_scales[:, None, None] / math.sqrt(max(1, self.hidden_count))
        output_stds[:, :, -1] = 2.0  # A wide prior lets the bias match the class frequencies.
        return stds


class Posterior:
    """The posterior of the weights of `head`, as a `TargetDensity`.

    inputs: the training cases' features `[cases, inputs]`, ending in a column of ones.
    labels: their class indices.
    prior_scales: the scale of the prior of each chain, `[chains]`.
    """

    def __init__(self, head: Head, inputs: Tensor, labels: Tensor, prior_scales: Tensor) -> None:
        self.head = head
        self.inputs = inputs
        self.one_hot_labels = torch.nn.functional.one_hot(labels, head.class_count).T.contiguous().to(inputs)
        self.contrasts = head.contrasts.to(inputs)
        self.prior_precision = head.compute_prior_stds(prior_scales).to(inputs) ** -2

    def compute_log_density(self, weights: Tensor) -> Tensor:
        """Return each chain's unnormalised log posterior."""
        _, _, logits = self.head.forward(weights, self.inputs)
        log_likelihood = (logits.log_softmax(1) * self.one_hot_labels).sum((1, 2))
        return log_likelihood - 0.5 * (weights.square() * self.prior_precision).sum(1)

    def compute_gradient(self, weights: Tensor) -> Tensor:
        """Return the gradient of each chain's log posterior, `[chains, weights]`."""
        chain_count = len(weights)
        activations, output_weights, logits = self.head.forward(weights, self.inputs)
        residuals = self.one_hot_labels - logits.softmax(1)
        contrast_residuals = self.contrasts.T @ residuals
        if self.head.hidden_count:
            bias_gradient = contrast_residuals.sum(2, keepdim=True)
            output_gradient = torch.cat([contrast_residuals @ activations.mT, bias_gradient], dim=2)
            hidden_residuals = torch.ops.aten.tanh_backward(output_weights[:, :, :-1].mT @ residuals, activations)
            hidden_gradient = (hidden_residuals.flatten(0, 1) @ self.inputs).view(chain_count, -1)
            likelihood_gradient = torch.cat([hidden_gradient, output_gradient.flatten(1)], dim=1)
        else:
            likelihood_gradient = (contrast_residuals.flatten(0, 1) @ self.inputs).view(chain_count, -1)
        return likelihood_gradient.addcmul_(weights, self.prior_precision, value=-1)

    def estimate_precision(self, weights: Tensor) -> Tensor:
        """Return each chain's Gauss-Newton matrix: `[chains, weights, weights]`, or its diagonal.

        The matrix is dense only for a linear head with at most `MAX_DENSE_PRECISION_WEIGHTS` weights.
        """
        hidden_count = self.head.hidden_count
        activations, output_weights, logits = self.head.forward(weights, self.inputs)
        logit_hessians = softmax_curvature(logits.softmax(1).mT, self.contrasts.T)
        if not hidden_count and self.head.weight_count <= MAX_DENSE_PRECISION_WEIGHTS:
            return linear_hessian(self.inputs, logit_hessians) + torch.diag_embed(self.prior_precision)
        logit_curvatures = logit_hessians.diagonal(dim1=2, dim2=3).mT
        if not hidden_count:
            return (logit_curvatures @ self.inputs.square()).flatten(1) + self.prior_precision
        # Hidden units can permute as a chain moves, so each is given the mean curvature of all.
        contrast_weights = self.contrasts.T @ output_weights[:, :, :-1]
        unit_curvatures = torch.einsum("cah,cnab,cbh->chn", contrast_weights, logit_hessians, contrast_weights)
        unit_curvatures = unit_curvatures * (1 - activations.square()).square()
        hidden_diagonal = (unit_curvatures.mean(1) @ self.inputs.square()).repeat(1, hidden_count)
        output_diagonal = logit_curvatures @ activations.square().mean(1)[:, :, None]
        bias_diagonal = logit_curvatures.sum(2, keepdim=True)
        output_diagonal = torch.cat([output_diagonal.expand(len(weights), -1, hidden_count), bias_diagonal], dim=2)
        return torch.cat([hidden_diagonal, output_diagonal.flatten(1)], dim=1) + self.prior_precision
