"""Squeeze-and-excitation (Hu et al. 2018): each channel is scaled by a gate on the means of all channels."""

from torch import Tensor, nn

from uqbench import UqbenchError
from uqbench.nn import Method, Network, Stage
from uqbench_plugins.densenet import AttentionOptions


class SqueezeExcitation(nn.Module):
    """A channel attention block. The gate ranges from 0 to 2 and starts at exactly 1, preserving pretrained outputs."""

    def __init__(self, stage: Stage, reduction: int) -> None:
        super().__init__()
        self.channel_axis = stage.axis
        hidden_size = max(8, stage.channels // reduction)
        output_layer = nn.Linear(hidden_size, stage.channels)
        nn.init.zeros_(output_layer.weight)
        nn.init.zeros_(output_layer.bias)
        self.gate = nn.Sequential(nn.Linear(stage.channels, hidden_size), nn.ReLU(), output_layer, nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        if self.channel_axis == 1:
            means = x.mean(list(range(2, x.ndim)), keepdim=True)
            return x * (2 * self.gate(means.flatten(1))).view_as(means)
        tokens = x.flatten(1, -2)
        return (tokens * (2 * self.gate(tokens.mean(1, keepdim=True)))).view_as(x)


def add_attention(network: Network, reduction: int) -> None:
    """Insert a block after each stage of `network`, with a hidden layer `reduction` times narrower than the stage."""
    if not network.stages:
        raise UqbenchError("se-attention needs a model that declares its stages.")
    if any(isinstance(layer, SqueezeExcitation) for layer in network.modules()):
        raise UqbenchError("The model already has squeeze-and-excitation attention blocks. Remove se-attention.")
    for stage in network.stages:
        network.insert_after(stage, SqueezeExcitation(stage, reduction))


class Attention(Method):
    """Add squeeze-and-excitation blocks to any backbone that declares its stages."""

    options: AttentionOptions

    def adapt(self, network: Network) -> None:
        add_attention(network, self.options.reduction)
