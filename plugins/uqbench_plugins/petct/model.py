"""A frozen feature extractor, an autoencoder on its feature map, and a small classifier on the latent code."""

import collections
import itertools
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from uqbench import WeightOptions
from uqbench.nn import Body, Network, Stage, Task, default_head, timm_body
from uqbench_plugins.petct import NetOptions
from uqbench_plugins.petct.equalise import equalise_channel_scales

HIDDEN_CHANNELS = 256
CODE_CHANNELS = 48


def _make_pointwise_layers(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [nn.Conv2d(in_channels, out_channels, 1, bias=False), nn.BatchNorm2d(out_channels)]


def _truncate_densenet(features: Any, dropped_block_count: int) -> tuple[nn.Module, int]:
    """Return DenseNet's `features` up to the norm and ReLU after the last remaining block, and its channel count."""
    if not dropped_block_count:
        return features, features.norm5.num_features
    layers = dict(features.named_children())
    transition_name = f"transition{4 - dropped_block_count}"
    remaining_names = itertools.takewhile(lambda name: name != transition_name, layers)
    remaining_layers = collections.OrderedDict((name, layers[name]) for name in remaining_names)
    output_norm = layers[transition_name].norm
    remaining_layers["norm5"] = output_norm
    return nn.Sequential(remaining_layers), output_norm.num_features


class PetCtNet(Network):
    """DenseNet-121, a pointwise encoder and MobileNetV3-Small's last stages, with a decoder for the training loss."""

    def __init__(self, options: NetOptions, task: Task) -> None:
        densenet: Any = timm_body("densenet121.tv_in1k", options, task)[0].backbone
        equalise_channel_scales(densenet.features)
        mobilenet_options = WeightOptions(options.pretrained, options.mobilenet_weights)
        mobilenet_body, feature_count, _ = timm_body(
            "mobilenetv3_small_100.lamb_in1k", mobilenet_options, task, option="mobilenet_weights"
        )
        mobilenet: Any = mobilenet_body.backbone
        # Only pretrained weights are frozen. A randomly initialised backbone is trained.
        densenet.requires_grad_(not (options.pretrained or options.weights))
        mobilenet.requires_grad_(not (mobilenet_options.pretrained or mobilenet_options.weights))
        for layer in mobilenet.modules():  # Its batch norms must adapt to the statistics of the latent code.
            if isinstance(layer, nn.BatchNorm2d):
                layer.requires_grad_()
        extractor, extractor_channels = _truncate_densenet(densenet.features, options.dropped_stages)
        body_modules = collections.OrderedDict(
            extractor=Body(extractor, task, least=32),
            encoder=nn.Sequential(
                *_make_pointwise_layers(extractor_channels, HIDDEN_CHANNELS),
                nn.ReLU(),
                *_make_pointwise_layers(HIDDEN_CHANNELS, CODE_CHANNELS),
            ),
            unfrozen=mobilenet.blocks[4].requires_grad_(),  # Three inverted residual layers.
            top=nn.Sequential(
                mobilenet.blocks[5], nn.AdaptiveAvgPool2d(1), mobilenet.conv_head, mobilenet.act2, nn.Flatten()
            ),
        )
        stages = [Stage("encoder", CODE_CHANNELS), Stage("unfrozen", 96)]
        head = default_head(feature_count, task.classes, options.dropout)
        super().__init__(task, nn.Sequential(body_modules), head, stages)
        self.decoder = nn.Sequential(
            *_make_pointwise_layers(CODE_CHANNELS, HIDDEN_CHANNELS),
            nn.ReLU(),
            nn.Conv2d(HIDDEN_CHANNELS, extractor_channels, 1),
        )
        self.reconstruction_weight = options.reconstruction

    def logits_and_penalty(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of `images`, and the autoencoder's weighted reconstruction loss."""
        extractor, encoder, unfrozen, top = self.body.children()
        with self.entering(images) as standardised_images:
            feature_map = extractor(standardised_images)
            code = encoder(feature_map)
            features = top(unfrozen(code))
            reconstruction = self.decoder(code)
        reconstruction_loss = F.mse_loss(reconstruction.float(), feature_map.detach().float())
        return self.head(features.float()), self.reconstruction_weight * reconstruction_loss
