"""Baresnet (Cifci 2023): a ResNet, two fully connected blocks, and Gaussian naive Bayes."""

import math

import torch
from torch import Tensor, nn

from uqbench.nn import Dropout, Network, Task, timm_body
from uqbench_plugins.baresnet import BaresnetOptions


class NaiveBayes(nn.Module):
    """Class priors, and a mean and variance for each class and feature, learnt through the cross-entropy.

    The log-likelihood is scaled by 1/sqrt(feature_count), since correlated features make the plain product
    overconfident. It is relative to a standard normal, which changes no probability and keeps the logits near 0.
    """

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.log_prior = nn.Parameter(torch.zeros(class_count))
        self.mean = nn.Parameter(0.5 * torch.randn(class_count, feature_count))
        self.log_variance = nn.Parameter(torch.zeros(class_count, feature_count))

    def forward(self, x: Tensor) -> Tensor:
        # The square is expanded to avoid allocating a [cases, classes, features] tensor.
        precision = torch.exp(-self.log_variance)
        constant = (self.mean.square() * precision + self.log_variance).sum(1)
        log_likelihood = x @ (self.mean * precision).T - 0.5 * (x.square() @ (precision - 1).T + constant)
        return self.log_prior.log_softmax(0) + log_likelihood / math.sqrt(x.shape[-1])


def build_network(options: BaresnetOptions, task: Task) -> Network:
    """Build Baresnet for `task`."""
    body, feature_count, stages = timm_body(f"resnet{options.depth}.{options.tag}", options, task)
    first_block = (Dropout(options.dropout), nn.Linear(feature_count, 256), nn.ReLU())
    second_block = (Dropout(options.dropout), nn.Linear(256, 64), nn.ReLU())
    head = nn.Sequential(*first_block, *second_block, NaiveBayes(64, task.classes))
    # DropWeak applies only to the first block's weights; the second has plain dropout.
    return Network(task, body, head, stages, dense=[1])
