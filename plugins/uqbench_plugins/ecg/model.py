"""The ECG paper's CNN: 488,229 parameters for 70 px grey leads and five classes."""

import itertools
import math

from torch import nn

from uqbench import HeadOptions
from uqbench.nn import Network, Stage, Task, default_head

BLOCK_CHANNELS = (16, 32, 128, 128, 128, 128)


def build_network(options: HeadOptions, task: Task) -> Network:
    """Build the CNN for `task`. Each block halves the image size."""
    blocks = [
        nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
            nn.BatchNorm2d(out_channels),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.ReLU(),
        )
        for in_channels, out_channels in itertools.pairwise((task.channels, *BLOCK_CHANNELS))
    ]
    feature_count = BLOCK_CHANNELS[-1] * math.ceil(task.size / 2 ** len(BLOCK_CHANNELS)) ** 2
    stages = [Stage(str(index), channel_count) for index, channel_count in enumerate(BLOCK_CHANNELS) if index > 0]
    head = default_head(feature_count, task.classes, options.dropout)
    return Network(task, nn.Sequential(*blocks, nn.Flatten()), head, stages)
