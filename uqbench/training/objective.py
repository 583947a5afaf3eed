"""The training loss of each target: a method's or the default, with any class weights and soft labels."""

import functools
from typing import ClassVar

import torch
from torch import Tensor

from uqbench.nn.images import Labelled
from uqbench.nn.method import Method, label_shares
from uqbench.nn.network import Network
from uqbench.targets.base import Target
from uqbench.targets.classification import ClassificationTarget
from uqbench.targets.multilabel import MultilabelTarget
from uqbench.util.callbacks import call_with_supported_kwargs, get_extra_parameter_names


class Objective:
    """Computes the mean of each of `metric_names`, and leaves it on the device so that a step never waits for it.

    The loss is that of `method`, or else of `target`. `labels` are those of all training cases, and `balanced` is
    `train.class_weights`. Register a subclass with `get_objective_class` to change anything else for a target.
    """

    metric_names: ClassVar[tuple[str, ...]] = ("loss",)

    def __init__(self, network: Network, target: Target, method: Method | None, labels: Tensor, balanced: bool) -> None:
        self.network = network
        self.loss = method.loss if method else lambda outputs, labels, progress: target.compute_loss(outputs, labels)
        self.needs_features = "features" in get_extra_parameter_names(self.loss, 3)

    @staticmethod
    def initialise_head(network: Network, labels: Tensor) -> None:
        """Adjust the head of a new `network` to the training `labels`."""

    def sample_hard_labels(self, labels: Tensor) -> Tensor:
        """Return a batch's `labels` in the form that a transform takes."""
        return labels

    def evaluate_batch(self, images: Tensor, labels: Tensor, progress: float) -> tuple[Tensor, Tensor | float]:
        """Run a training pass, and return its metrics and the model's own penalty."""
        head_inputs: list[Tensor] = []
        with self.network.head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
            outputs, penalty = self.network.logits_and_penalty(images)
        features = None
        if self.needs_features:
            features = head_inputs[0] if head_inputs else self.network.features(images)
        return self._compute_metrics(outputs, features, labels, progress), penalty

    @torch.no_grad()
    def evaluate_cases(self, cases: Labelled) -> Tensor:
        """Return the metrics of held-out `cases`, in evaluation mode."""
        network = self.network.eval()
        features = cases.images.map(network.features) if self.needs_features else None
        outputs = cases.images.map(network) if features is None else network.head(features)
        return self._compute_metrics(outputs, features, cases.labels, 1.0)

    def _compute_losses(self, outputs: Tensor, features: Tensor | None, labels: Tensor, progress: float) -> Tensor:
        return call_with_supported_kwargs(self.loss, outputs, labels, progress, features=features, network=self.network)

    def _compute_metrics(self, outputs: Tensor, features: Tensor | None, labels: Tensor, progress: float) -> Tensor:
        return self._compute_losses(outputs, features, labels, progress).mean()[None]


class ClassificationObjective(Objective):
    """Calls the loss with class indices only, also for soft labels and for several findings."""

    metric_names = ("loss", "accuracy")

    def __init__(self, network: Network, target: Target, method: Method | None, labels: Tensor, balanced: bool) -> None:
        super().__init__(network, target, method, labels, balanced)
        class_counts = label_shares(labels, network.task).sum(0)
        weights = class_counts.sum(-1, keepdim=True) / (class_counts.shape[-1] * class_counts.clamp(min=1))
        self.class_weights = weights if balanced else torch.ones_like(weights)

    def sample_hard_labels(self, labels: Tensor) -> Tensor:
        """Sample a class from each soft label, which keeps the expected loss."""
        return labels.multinomial(1)[:, 0] if labels.is_floating_point() else labels

    def _compute_metrics(self, outputs: Tensor, features: Tensor | None, labels: Tensor, progress: float) -> Tensor:
        if labels.ndim == 1:
            losses = self._compute_losses(outputs, features, labels, progress)
            accuracy = (outputs.argmax(1) == labels).float().mean()
            return torch.stack([(losses * self.class_weights[labels]).mean(), accuracy])
        # Each finding of a case is a row, whose weight is 0 if it is unknown. Each row is repeated for each class.
        probabilities = label_shares(labels, self.network.task)
        class_count = probabilities.shape[-1]
        labelled_count = probabilities.sum().clamp(min=1e-6)
        logits = outputs.reshape(-1, class_count)
        class_indices = torch.arange(class_count, device=labels.device).repeat(len(logits))
        if features is not None:
            features = features.repeat_interleave(probabilities[0].numel(), 0)
        losses = self._compute_losses(logits.repeat_interleave(class_count, 0), features, class_indices, progress)
        total_loss = (losses.view_as(probabilities) * probabilities * self.class_weights).sum()
        correct_count = probabilities.reshape(-1, class_count).gather(1, logits.argmax(1, keepdim=True)).sum()
        return torch.stack([total_loss, correct_count]) / labelled_count


class MultilabelObjective(ClassificationObjective):
    @staticmethod
    @torch.no_grad()
    def initialise_head(network: Network, labels: Tensor) -> None:
        """Start at each finding's prevalence, which a short training would be spent on learning (Lin et al. 2017)."""
        last_layer = network.head[-1]
        if isinstance(last_layer, torch.nn.Linear) and last_layer.bias is not None:
            log_counts = (label_shares(labels, network.task).sum(0) + 1).log()
            last_layer.bias.copy_((log_counts - log_counts.mean(1, keepdim=True)).flatten())


@functools.singledispatch
def get_objective_class(target: Target) -> type[Objective]:
    return Objective


get_objective_class.register(ClassificationTarget, lambda target: ClassificationObjective)
get_objective_class.register(MultilabelTarget, lambda target: MultilabelObjective)
