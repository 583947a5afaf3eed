"""Counts a network's parameters and floating-point operations."""

import copy
from typing import TypedDict

import torch
from torch import Tensor

from uqbench.nn.convolution import use_small_map_convolutions
from uqbench.nn.network import Network


class NetworkCosts(TypedDict):
    """`flops` are those of one pass over one image, where a multiply-add counts as two. The keys are stored."""

    parameters: int
    trainable_parameters: int
    flops: int


def count_network_costs(network: Network, head_inputs: Tensor | None = None) -> NetworkCosts:
    """Return the costs of `network`. With `head_inputs`, one case's features, count only the head's operations."""
    from torch.utils.flop_counter import FlopCounterMode

    network = copy.deepcopy(network)
    use_small_map_convolutions(network, False)
    with FlopCounterMode(display=False) as counter:
        if head_inputs is None:
            network(torch.zeros(network.task.geometry.get_batch_shape(1)).to(network.mean.device))
        else:
            network.head(head_inputs)
    return {
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "trainable_parameters": sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad),
        "flops": counter.get_total_flops(),
    }
