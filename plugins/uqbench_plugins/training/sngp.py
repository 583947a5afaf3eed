"""The spectral-normalised neural Gaussian process (Liu et al. 2020), with one covariance for all classes."""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqbench.nn import Fold, Images, Method, Network, Prediction, Sampler, held_out_loss
from uqbench_plugins.training import SngpOptions

MEAN_FIELD_FACTORS = (math.pi / 8, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
"""Candidate mean-field factors. One is selected on the stopping cases, where the paper uses validation cases."""


class RandomFeatures(nn.Module):
    """Random Fourier features (Rahimi and Recht 2007) of inputs that are centred and normalised to length 1.

    Their inner products approximate an RBF kernel.
    """

    directions: Tensor
    phases: Tensor

    def __init__(self, input_count: int, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("directions", torch.randn(feature_count, input_count) / math.sqrt(input_count))
        self.register_buffer("phases", 2 * math.pi * torch.rand(feature_count))

    def forward(self, x: Tensor) -> Tensor:
        angles = F.linear(F.layer_norm(x, x.shape[-1:]), self.directions, self.phases)
        return angles.cos() * math.sqrt(2 / len(self.phases))


def clip_spectral_norm(max_norm: float, layer: nn.Module, inputs: object) -> None:
    """Rescale the weight of `layer` if its spectral norm exceeds `max_norm`.

    This is a forward pre-hook. Each training pass refines the estimate of the norm by one step of power iteration.
    """
    if not (layer.training and torch.is_grad_enabled()):
        return
    weight = layer.get_parameter("weight").data
    left_vector = layer.get_buffer("singular_vector")
    matrix = weight.movedim(1, -1).flatten(1)
    with torch.autocast(weight.device.type, enabled=False):
        scaled_left_vector = matrix @ F.normalize(left_vector @ matrix, dim=0)
        left_vector.copy_(F.normalize(scaled_left_vector, dim=0))
        weight.mul_((max_norm / scaled_left_vector.norm()).clamp(max=1))


class Sngp(Method):
    """Bound the spectral norms of the body, and replace the last layer by a Gaussian process on random features."""

    options: SngpOptions
    by_finding = True
    exportable = True

    def adapt(self, network: Network) -> None:
        with torch.no_grad():
            body_features = network.eval().features(torch.zeros(network.task.geometry.get_batch_shape(2)))
            input_count = network.head[:-1](body_features).shape[1]
        for layer in network.weighted_layers():
            if layer.weight.requires_grad:
                layer.register_buffer("singular_vector", F.normalize(torch.randn(len(layer.weight)), dim=0))
                layer.register_forward_pre_hook(functools.partial(clip_spectral_norm, self.options.bound))
        network.dense = [index for index in network.dense if index < len(network.head) - 1]
        network.head[-1] = RandomFeatures(input_count, self.options.features)
        network.head.append(_ScaledLinear(self.options.features, network.task.classes))

    def sampler(self, fold: Fold) -> Sampler:
        posterior = fold.keep("posterior", lambda: self._fit_posterior(fold))
        factor = float(posterior["factor"])

        def sample(images: Images) -> Prediction:
            logits, variances = _compute_logits_and_variances(fold, images, posterior["whitening"])
            adjusted_logits = _apply_mean_field(logits, variances, factor)
            return Prediction.from_logits(adjusted_logits, gp_variance=variances[:, 0])

        return sample

    def _fit_posterior(self, fold: Fold) -> dict[str, Tensor]:
        """Return a square root of the posterior covariance ("whitening"), and the selected mean-field factor."""
        head = fold.network.head
        features = head[:-1](fold.features(fold.train.images))
        confidences = head[-1](features).softmax(1).amax(1, keepdim=True)
        weighted_features = (features * (confidences * (1 - confidences)).sqrt()).cpu().double()
        identity = torch.eye(weighted_features.shape[1], dtype=weighted_features.dtype)
        precision = self.options.ridge * identity + weighted_features.T @ weighted_features
        whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(precision), identity, upper=False).T.float()
        logits, variances = _compute_logits_and_variances(fold, fold.stop.images, whitening)
        best_factor = min(
            MEAN_FIELD_FACTORS,
            key=lambda factor: held_out_loss(_apply_mean_field(logits, variances, factor), fold.stop.labels),
        )
        fold.report(mean_field_factor=best_factor)
        return {"whitening": whitening, "factor": torch.tensor(best_factor)}


def _compute_logits_and_variances(fold: Fold, images: Images, whitening: Tensor) -> tuple[Tensor, Tensor]:
    """Return the posterior mean logits `[cases, classes]`, and their shared variance `[cases, 1]`."""
    head = fold.network.head
    features = head[:-1](fold.features(images))
    return head[-1](features), (features @ whitening.to(features)).square().sum(1, keepdim=True)


def _apply_mean_field(logits: Tensor, variances: Tensor, factor: float) -> Tensor:
    """Return logits whose softmax approximates the expected softmax under a Gaussian with `variances`."""
    return logits / (1 + factor * variances).sqrt()


class _ScaledLinear(nn.Module):
    """A linear layer with a fixed input gain, so that its weights can stay small.

    The weights of a Gaussian process are of order 1, which a short training would not reach.
    """

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(feature_count, class_count)
        self.gain = math.sqrt(feature_count) / 4

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.linear(self.gain * x)
        return logits
