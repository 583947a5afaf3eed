"""Losses and Hessians for methods that fit a head on a network's features."""

import math

import torch
from torch import Tensor


def held_out_loss(logits: Tensor, labels: Tensor) -> float:
    """Return the negative log-likelihood of the mean probability over the samples.

    Labels are smoothed by Laplace's rule of succession. A small set with no error would otherwise always
    favour the most confident setting.

    logits: `[samples, cases, classes]`, or `[cases, classes]`.
    labels: the class index of each case.
    """
    log_probabilities = logits.reshape(-1, *logits.shape[-2:]).log_softmax(2)
    log_mean = log_probabilities.logsumexp(0) - math.log(len(log_probabilities))
    class_count = logits.shape[-1]
    smoothing = class_count / (len(labels) + class_count)
    return float(torch.nn.functional.cross_entropy(log_mean, labels, label_smoothing=smoothing))


def softmax_curvature(probabilities: Tensor, contrasts: Tensor) -> Tensor:
    """Return each case's Hessian of the cross-entropy in contrasts of its logits, `[..., cases, contrasts, contrasts]`.

    probabilities: the softmax of the logits, `[..., cases, classes]`.
    contrasts: the linear combinations of the logits, `[contrasts, classes]`.
    """
    logit_hessian = torch.diag_embed(probabilities) - probabilities[..., None] * probabilities[..., None, :]
    return contrasts @ logit_hessian @ contrasts.T


def linear_hessian(inputs: Tensor, curvature: Tensor) -> Tensor:
    """Return the Hessian of the loss in a linear layer's weights, with one block for each pair of contrasts.

    inputs: the layer's inputs, `[cases, features]`.
    curvature: the result of `softmax_curvature`.
    """
    contrast_indices = range(curvature.shape[-1])
    block_rows = []
    for row in contrast_indices:
        blocks = [(inputs.T * curvature[..., None, :, row, column]) @ inputs for column in contrast_indices]
        block_rows.append(torch.cat(blocks, -1))
    return torch.cat(block_rows, -2)
