"""Prepares a pretrained DenseNet for int8 quantisation without changing its outputs."""

from typing import Any

import torch
from torch import nn


@torch.no_grad()
def equalise_channel_scales(features: Any) -> None:
    """Scale the channels of each dense block in `features` to unit variance, and compensate in the next batch norms.

    A block's channels have one int8 scale. Their pretrained ranges differ widely, so the small ones would be
    rounded to zero and the error amplified by batch norm.
    """
    input_layer = features.norm0
    for block_number in range(1, 5):
        layers = list(features.get_submodule(f"denseblock{block_number}").children())
        transition = getattr(features, f"transition{block_number}", None)
        output_norm = features.norm5 if transition is None else transition.norm
        channel_stds = (output_norm.running_var + output_norm.eps).sqrt()
        producers = [input_layer, *(layer.conv2 for layer in layers)]
        channel_counts = [len(producer.weight) for producer in producers]
        for producer, stds in zip(producers, channel_stds.split(channel_counts), strict=True):
            producer.weight /= stds.view(-1, *[1] * (producer.weight.ndim - 1))
            if isinstance(producer, nn.BatchNorm2d):
                producer.bias.div_(stds)
        for norm in (*(layer.norm1 for layer in layers), output_norm):
            stds = channel_stds[: norm.num_features]
            norm.running_mean /= stds
            norm.running_var.copy_((norm.running_var + norm.eps) / stds**2 - norm.eps)
        if transition is not None:
            input_layer = transition.conv
