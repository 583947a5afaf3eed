"""The MCMC paper's feature extractor."""

import itertools

from torch import nn

from uqbench import HeadOptions
from uqbench.nn import Network, Stage, Task, default_head

STAGE_CHANNELS = (32, 64, 128, 256)


def build_network(options: HeadOptions, task: Task) -> Network:
    """Build four blocks of convolution, max pooling and ReLU, followed by global average pooling and a head."""
    body = nn.Sequential()
    for in_channels, out_channels in itertools.pairwise((task.channels, *STAGE_CHANNELS)):
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
        # Max pooling and ReLU commute, and pooling first is cheaper.
        body.append(nn.Sequential(convolution, nn.MaxPool2d(2), nn.ReLU()))
    stages = [Stage(str(index), channels) for index, channels in enumerate(STAGE_CHANNELS) if index > 0]
    body.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    return Network(task, body, default_head(STAGE_CHANNELS[-1], task.classes, options.dropout), stages)
