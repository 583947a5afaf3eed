"""The ATT-DenseNet architecture."""

from torch import nn
from torchvision.models import DenseNet

from uqbench import UqbenchError
from uqbench.nn import Body, Network, Stage, Task, default_head, timm_body
from uqbench_plugins.densenet import DenseNetOptions
from uqbench_plugins.densenet.attention import add_attention

GROWTH_RATE = 32
BLOCK_LAYER_COUNTS = (6, 12, 24, 16)


def build_network(options: DenseNetOptions, task: Task) -> Network:
    """Build DenseNet-121 with squeeze-and-excitation blocks, PReLU, and max pooling in the third transition."""
    layers = DenseNet(GROWTH_RATE, BLOCK_LAYER_COUNTS, options.filters).features
    layers.conv0 = nn.Conv2d(task.channels, options.filters, 7, stride=2, padding=3, bias=False)
    if options.pretrained or options.weights:
        if options.filters != 64:
            raise UqbenchError(
                f"model.filters is {options.filters}, but pretrained weights have 64 initial filters. "
                "Add --set model.pretrained=false."
            )
        if not task.blank:
            pretrained, _, _ = timm_body("densenet121.tv_in1k", options, task)
            layers.load_state_dict(pretrained.backbone.get_submodule("features").state_dict())
    layers.transition3.pool = nn.MaxPool2d(2)
    layers.relu5 = nn.ReLU()
    for path, layer in list(layers.named_modules()):
        if isinstance(layer, nn.ReLU):
            layers.set_submodule(path, nn.PReLU(init=0.0))  # With slope 0 it initially equals the ReLU.
    layers.pool5 = nn.AdaptiveAvgPool2d(1)
    layers.flatten = nn.Flatten()

    norm_paths = ("transition1.norm", "transition2.norm", "transition3.norm", "norm5")
    stage_channels = [layers.get_submodule(path).num_features for path in norm_paths]
    stages = [Stage(f"backbone.denseblock{number}", channels) for number, channels in enumerate(stage_channels, 1)]
    head = default_head(stage_channels[-1], task.classes, options.dropout)
    network = Network(task, Body(layers, task, least=32), head, stages)
    add_attention(network, options.reduction)
    return network
