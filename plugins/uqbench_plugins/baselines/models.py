"""Standard backbones: with the default head, frozen, or with the classifier that they were trained with."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from uqbench import HeadOptions, UqbenchError, unknown
from uqbench.nn import (
    Body,
    Network,
    Stage,
    Task,
    adopt,
    default_head,
    freeze,
    load_weights,
    read_training_arguments,
    read_weights,
    timm_body,
    timm_config,
    timm_settings,
)
from uqbench_plugins.baselines import BackboneOptions


def build_linear_network(options: HeadOptions, task: Task) -> Network:
    """Build a network that applies the default head directly to precomputed features."""
    return Network(task, nn.Flatten(), default_head(task.channels, task.classes, options.dropout))


def get_timm_input_settings(name: str) -> dict[str, Any]:
    """Return the settings that describe the input which the timm model `name` expects."""
    return timm_settings(timm_config(name))


def read_timm_training_settings(checkpoint: Path, name: str) -> dict[str, Any]:
    """Return the settings that follow from the arguments of timm's train.py, if `checkpoint` stores them.

    `name` is the timm model whose configuration supplies the defaults.
    """
    arguments = read_training_arguments(checkpoint)
    if "gp" not in arguments:  # The arguments of another script may have other meanings.
        return {}
    if model_arguments := arguments.get("model_kwargs"):
        raise UqbenchError(
            f"{checkpoint} was trained with the model arguments {model_arguments}. Give a function that builds the "
            "model with them, as in --model FILE.py:build."
        )
    config = timm_config(name)
    input_size = arguments.get("input_size") or [arguments.get("img_size")]
    size = input_size[-1] or config["input_size"][-1]
    settings = {
        "model.pooling": arguments["gp"],
        "model.mean": arguments.get("mean"),
        "model.std": arguments.get("std"),
        "data.filter": arguments.get("interpolation"),
        "train.size": size,
    }
    if config["crop_mode"] == "center":  # Match the preprocessing of train.py's validation.
        crop_fraction = min(1, arguments.get("crop_pct") or config["crop_pct"])
        settings |= {"data.fit": "crop", "data.shorter": int(size / crop_fraction)}
    return {key: value for key, value in settings.items() if value}


def build_timm_network(options: BackboneOptions, task: Task) -> Network:
    """Build the timm model `options.name`. It keeps its classifier if `options.classes` is set."""
    if options.frozen:
        return _build_frozen_network(build_timm_network, options, task, get_timm_input_settings(options.name))
    if options.classes:
        return adopt(_create_timm_classifier(options, task), options, task)
    body, feature_count, stages = timm_body(options.name, options, task)
    return Network(task, body, default_head(feature_count, task.classes, options.dropout), stages)


def _build_frozen_network(
    build_network: Callable[[BackboneOptions, Task], Network],
    options: BackboneOptions,
    task: Task,
    input_settings: dict[str, Any],
) -> Network:
    unfrozen_options = dataclasses.replace(options, frozen=False)
    return freeze(build_network, unfrozen_options, task, input_settings["model.mean"], input_settings["model.std"])


def _create_timm_classifier(options: BackboneOptions, task: Task) -> nn.Module:
    """Create a timm model with its classifier. Without a checkpoint, load the pretrained weights of `options.name`."""
    import timm

    arguments: dict[str, Any] = {}
    if timm_config(options.name)["fixed_input_size"]:
        arguments["img_size"] = task.size
    if options.pooling:
        arguments["global_pool"] = options.pooling
    pretrained = not (options.checkpoint or task.blank)
    with load_weights(options.name, options):
        module: nn.Module = timm.create_model(options.name, pretrained=pretrained, **arguments)
    return module


class _BackboneLayout(NamedTuple):
    """The body of a torchvision classifier.

    layers: the modules from the input to the feature vector, in order.
    feature_count: the length of the feature vector.
    stage_channels: the output channel count of each stage, by its path within `layers`.
    min_input_size: the smallest supported image width, in pixels.
    """

    layers: list[nn.Module]
    feature_count: int
    stage_channels: dict[str, int]
    min_input_size: int


def _extract_alexnet_layout(model: Any) -> _BackboneLayout:
    dense_layers = [layer for layer in model.classifier[:-1] if not isinstance(layer, nn.Dropout)]
    layers = [model.features, model.avgpool, nn.Flatten(), *dense_layers]
    return _BackboneLayout(layers, 4096, {"0.5": 192, "0.7": 384, "0.12": 256}, min_input_size=64)


def _extract_squeezenet_layout(model: Any) -> _BackboneLayout:
    layers = [model.features, nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return _BackboneLayout(layers, 512, {"0.4": 128, "0.7": 256, "0.12": 512}, min_input_size=32)


def _extract_shufflenet_layout(model: Any) -> _BackboneLayout:
    layers = [model.conv1, model.maxpool, model.stage2, model.stage3, model.stage4, model.conv5]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return _BackboneLayout(layers, 1024, {"2": 116, "3": 232, "4": 464}, min_input_size=32)


_LAYOUT_EXTRACTORS = {
    "alexnet": _extract_alexnet_layout,
    "squeezenet1_1": _extract_squeezenet_layout,
    "shufflenet_v2_x1_0": _extract_shufflenet_layout,
}
_MODELS_WITH_TRANSFORM_INPUT = ("googlenet", "inception_v3")


def get_torchvision_input_settings(name: str) -> dict[str, Any]:
    """Return the settings that describe the input which the torchvision model `name` expects."""
    from torchvision import models

    valid_names = models.list_models(models)
    if name not in valid_names:
        raise unknown("torchvision model", name, valid_names)
    preset = models.get_model_weights(name).DEFAULT.transforms()
    return {
        "train.size": preset.crop_size[0],
        "model.mean": preset.mean,
        "model.std": preset.std,
        # torchvision enables it whenever it loads pretrained weights, so fine-tuned models were trained with it.
        "model.transform_input": name in _MODELS_WITH_TRANSFORM_INPUT,
    }


def _limit_transform_input_to_rgb(model: Any, incompatible_keys: object) -> None:
    """Disable `transform_input` unless the first layer takes three channels, which is the number that it outputs."""
    model.transform_input = model.transform_input and next(model.parameters()).shape[1] == 3


def _create_torchvision_classifier(options: BackboneOptions, task: Task) -> Any:
    """Create a torchvision model with its classifier, and load pretrained weights or `options.weights` if needed."""
    from torchvision import models

    if options.name in _MODELS_WITH_TRANSFORM_INPUT:
        model = models.get_model(
            options.name, transform_input=options.transform_input, init_weights=not options.classes
        )
        model.register_load_state_dict_post_hook(_limit_transform_input_to_rgb)
    else:
        model = models.get_model(options.name)
    if not (task.blank or options.checkpoint) and (options.pretrained or options.weights):
        with load_weights(options.name, options):
            if options.weights:
                state = read_weights(options.weights)
            else:
                state = models.get_model_weights(options.name).DEFAULT.get_state_dict(progress=False, check_hash=True)
            model.load_state_dict(state)
    return model


def _adapt_input_channels(model: nn.Module, channel_count: int) -> None:
    """Convert the first convolution of `model`, in place, to take `channel_count` channels."""
    from timm.models import adapt_input_conv

    convolution = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    if convolution.in_channels != channel_count:
        convolution.weight = nn.Parameter(adapt_input_conv(channel_count, convolution.weight.data))
        convolution.in_channels = channel_count


def build_torchvision_network(options: BackboneOptions, task: Task) -> Network:
    """Build the torchvision model `options.name`. It keeps its classifier if `options.classes` is set."""
    input_settings = get_torchvision_input_settings(options.name)
    if options.dropped_stages or options.fixed_stages or not options.stem_pool:
        raise UqbenchError(
            "Only timm's models support model.dropped_stages, model.fixed_stages and model.stem_pool, "
            f"but {options.name} is a torchvision model. Remove those settings, or use a timm model."
        )
    if options.frozen:
        return _build_frozen_network(build_torchvision_network, options, task, input_settings)
    model = _create_torchvision_classifier(options, task)
    if options.classes or options.name not in _LAYOUT_EXTRACTORS:
        return adopt(model, options, task, new_head=not options.classes)
    _adapt_input_channels(model, task.channels)
    layout = _LAYOUT_EXTRACTORS[options.name](model)
    stages = [Stage(f"backbone.{path}", channel_count) for path, channel_count in layout.stage_channels.items()]
    body = Body(nn.Sequential(*layout.layers), task, layout.min_input_size)
    return Network(task, body, default_head(layout.feature_count, task.classes, options.dropout), stages)
