"""Losses and input mixing that reduce a network's overconfidence."""

import torch
from torch import Tensor
from torch.nn import functional as F

from uqbench.nn import Method, Step, label_shares
from uqbench_plugins.training import FocalOptions, MixupOptions, SmoothingOptions


class Focal(Method):
    """The focal loss (Lin et al. 2017), for calibration (Mukhoti et al. 2020), with one gamma and no class weights."""

    options: FocalOptions

    def loss(self, logits: Tensor, labels: Tensor, progress: float) -> Tensor:
        cross_entropy = super().loss(logits, labels, progress)
        error_probabilities = (-torch.expm1(-cross_entropy)).clamp(min=1e-12)
        return error_probabilities**self.options.gamma * cross_entropy


class LabelSmoothing(Method):
    """Label smoothing (Szegedy et al. 2016)."""

    options: SmoothingOptions

    def loss(self, logits: Tensor, labels: Tensor, progress: float) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=self.options.epsilon)


class Mixup(Method):
    """Mixup (Zhang et al. 2018), with one mixing weight for each batch."""

    options: MixupOptions

    def training_step(self, step: Step) -> None:
        weight = float(torch.distributions.Beta(self.options.alpha, self.options.alpha).sample())
        soft_labels = label_shares(step.labels, step.network.task)
        # The batch is in random order, so mixing each case with its neighbour pairs the cases at random.
        mixed_images = step.images.lerp(step.images.roll(1, 0), weight)
        mixed_labels = soft_labels.lerp(soft_labels.roll(1, 0), weight)
        step.backward(mixed_images, mixed_labels)
        step.update()
