"""Adapt any torch module that maps images to logits to the `Network` interface."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from uqbench.config.plugin_options import TrainedOptions
from uqbench.nn.checkpoints import load_checkpoint, resize_end_layers
from uqbench.nn.dataflow import DataflowTracer
from uqbench.nn.dropout_adapter import DropoutCall, DropoutInterceptor
from uqbench.nn.extra_entries import ForwardPass
from uqbench.nn.network import Network, Stage
from uqbench.nn.output_layout import OutputLayout, select_output_layout
from uqbench.nn.stochastic import Dropout
from uqbench.task.axes import parse_axes
from uqbench.task.geometry import Task
from uqbench.util.errors import UqbenchError

_XYZ_LIBRARIES = ("monai", "nibabel", "torchio")
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_OUTPUT_ACTIVATIONS = (
    torch.clone,
    torch.sigmoid,
    lambda logits: logits.softmax(1),
    lambda logits: logits.log_softmax(1),
)
_TRACE_BATCH_SIZE = 2


def get_input_settings(module: nn.Module) -> dict[str, object]:
    """Return the settings of the input size and normalisation that a timm or transformers `module` declares."""
    if config := getattr(module, "pretrained_cfg", None):
        settings = timm_settings(config)
        built_size = getattr(getattr(module, "patch_embed", None), "img_size", None)
        if isinstance(built_size, tuple):
            settings["train.size"] = built_size[-1]
        return settings
    size = getattr(getattr(module, "config", None), "image_size", None)
    return {"train.size": size} if isinstance(size, int) else {}


def takes_volumes(module: nn.Module) -> bool:
    """Return whether `module` has a 3D convolution."""
    return any(isinstance(layer, nn.Conv3d) for layer in module.modules())


def timm_settings(config: Mapping[str, Any]) -> dict[str, object]:
    """Return the settings that reproduce a timm model's input size, normalisation and interpolation.

    config: the model's pretrained configuration, as `timm_config` returns it.
    """
    return {
        "train.size": config["input_size"][-1],
        "model.mean": config["mean"],
        "model.std": config["std"],
        "data.filter": config["interpolation"],
    }


@torch.no_grad()
def adopt(module: nn.Module, options: TrainedOptions, task: Task, *, new_head: bool = False) -> Network:
    """Convert a torch module to a `Network`.

    The linear layer that gives the logits becomes the head, with its rows in the task's order of classes, and the rest
    is the body.

    module: maps images to logits or probabilities. It is modified in place.
    options: its checkpoint, if any, and its classes, normalisation and axes.
    task: the task that the network is built for.
    new_head: replace that linear layer with a new one, whatever its number of outputs.
    """
    module = module.cpu().float().eval()
    warnings = []
    if options.checkpoint and not task.blank:
        warnings = load_checkpoint(module, options.checkpoint[task.member], options, lambda: _run_forward(module, task))
    body, trace = _trace_module(module, options, task)
    body.warnings = warnings + _list_input_warnings(module, options, task)
    layout = select_output_layout(task)
    last_layer_path, last_layer = trace.find_last_layer(module)
    if last_layer is None:
        last_layer = _configure_body_and_create_identity_head(body, trace, options, task, layout, new_head)
    else:
        body.recorder_path = last_layer_path
        module.set_submodule(last_layer_path, _FeatureRecorder(last_layer))

    body_dropouts = [call.layer for call in trace.dropout_calls]
    head_layers: list[nn.Module] = []
    if last_layer_path and trace.is_preceded_by_dropout(last_layer_path):
        head_layers.append(body_dropouts.pop())  # In the head, its passes do not run the body again.
    elif not body_dropouts and (options.dropout or not options.classes):
        head_layers.append(Dropout(options.dropout))
    body.dropouts.extend(body_dropouts)
    if len(body_dropouts) < len(trace.dropout_calls):  # The last call has moved to the head.
        body.dropouts.append(nn.Identity())
    # A trained model's head is about to be overwritten if the task is blank.
    reuses_head = not task.blank if options.classes else layout.reuses_untrained_head
    if new_head or not reuses_head:
        head_layers.append(nn.Linear(last_layer.weight.shape[1], task.classes))
    else:
        head_layers.append(_build_head_from_last_layer(last_layer, options.classes, layout))
    # Stages are drawn over the images, so their maps must have the images' axes.
    stages = [] if body.reorients_input else trace.find_stages(task)
    return Network(task, body, nn.Sequential(*head_layers), stages)


def uses_xyz_library(module: nn.Module) -> bool:
    """Return whether a layer of `module` comes from a library whose arrays are [x, y, z], or its file imports one."""
    module_names = {type(layer).__module__ for layer in module.modules()}
    for layer in module.modules():
        if not type(layer).__module__.startswith("torch."):
            global_values = getattr(type(layer).forward, "__globals__", {}).values()
            module_names |= {value.__name__ for value in global_values if isinstance(value, ModuleType)}
    return any(name.partition(".")[0] in _XYZ_LIBRARIES for name in module_names)


def _list_input_warnings(module: nn.Module, options: TrainedOptions, task: Task) -> list[str]:
    """Return a warning for each default about the input that depends on how `module` was trained."""
    warnings = []
    if options.checkpoint and options.transform_input and getattr(module, "transform_input", False):
        warnings.append(
            "The model runs with transform_input=True, which torchvision sets when it loads pretrained weights. If it "
            "was trained from scratch, pass --set model.transform_input=false."
        )
    is_monai = any(type(layer).__module__.startswith("monai.") for layer in module.modules())
    if is_monai and options.classes and not (options.axes or task.volume):
        warnings.append(
            "The model gets images as [rows, columns]. MONAI's LoadImage transposes them by default: if training used "
            "it, pass --set model.axes=xy, and otherwise model.axes=yx."
        )
    return warnings


def _configure_body_and_create_identity_head(
    body: "AdoptedBody",
    trace: "_ForwardTrace",
    options: TrainedOptions,
    task: Task,
    layout: OutputLayout,
    new_head: bool,
) -> nn.Linear:
    """Make `body` return logits, and return an identity layer as the head of a module with no final linear layer."""
    output = trace.output
    output_count = output.shape[1]
    is_binary = layout.accepts_single_logit and not new_head
    is_single_logit = is_binary and output_count == 1
    is_in_unit_interval = output.min() >= 0 and output.max() <= 1
    if is_in_unit_interval and not is_single_logit and (output.sum(1) - 1).abs().max() < 1e-5:
        body.distribution = "binary" if layout.has_independent_outputs and options.classes else "categorical"
    elif is_in_unit_interval and (options.classes or is_single_logit) and _ends_in_activation(body, trace.images):
        if layout.has_independent_outputs or is_single_logit:
            body.distribution = "binary"
        elif not task.blank:
            raise UqbenchError("The model's probabilities do not sum to 1. Have it return its logits.")
    body.expands_single_logit = is_binary
    if task.blank and options.classes:  # The output layer may yet take the shape of the stored one.
        output_count = len(options.classes)
    elif is_single_logit:
        output_count = 2
    if output_count != layout.get_expected_count(options.classes) and not new_head:
        raise layout.make_count_error(output_count, options.classes)
    identity = nn.Linear(output_count, output_count)
    identity.load_state_dict({"weight": torch.eye(output_count), "bias": torch.zeros(output_count)})
    return identity


def _ends_in_activation(body: "AdoptedBody", images: Tensor) -> bool:
    """Return whether the module applies a sigmoid or softmax after its last learned layer."""
    with DataflowTracer({}) as tracer:
        output = body.compute_output(images)
    return tracer.is_after_activation(output)


def _build_head_from_last_layer(last_layer: nn.Linear, class_names: Sequence[str], layout: OutputLayout) -> nn.Linear:
    """Return a layer that gives the task's logits from the input of `last_layer`, whose outputs are `class_names`."""
    output_indices = layout.find_output_indices(class_names)
    weight = last_layer.weight.data
    bias = weight.new_zeros(len(weight)) if last_layer.bias is None else last_layer.bias.data
    state = {"weight": weight, "bias": bias}
    if len(weight) == 1 and layout.accepts_single_logit:
        state = {name: torch.cat([-values, values]) / 2 for name, values in state.items()}
    if len(state["weight"]) != layout.get_expected_count(class_names):
        raise layout.make_count_error(len(weight), class_names)
    state = {name: layout.expand_to_logits(values[output_indices]) for name, values in state.items()}
    linear = nn.Linear(weight.shape[1], len(state["weight"]))
    linear.load_state_dict(state)
    return linear


class _FeatureRecorder(nn.Module):
    """Replaces the last linear layer: records its input as the features, and returns zeros of its output shape."""

    def __init__(self, last_layer: nn.Linear) -> None:
        super().__init__()
        self.output_count = len(last_layer.weight)
        self.recorded_inputs: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.recorded_inputs[:] = [x]
        return x.new_zeros(*x.shape[:-1], self.output_count)


class AdoptedBody(nn.Module):
    """Converts images to the channels, normalisation and axes that a module was trained on, and returns its features.

    recorder_path: the path of the `_FeatureRecorder` in the module. If it is empty, the features are the logits.
    distribution: the distribution whose probabilities the module returns, or "none" if it returns logits.
    expands_single_logit: whether a single output is converted to the logits of two classes.
    warnings: the assumptions that were made when its checkpoint was loaded.
    """

    requires_default_layout = True
    """Hand-written modules often call `view` on feature maps, which channels-last memory would break."""

    def __init__(self, module: nn.Module, channels: int, options: TrainedOptions, axis_count: int) -> None:
        super().__init__()
        self.module = module
        self.channels = channels
        self.dropouts = nn.ModuleList()
        self.recorder_path = ""
        self.distribution: Literal["none", "categorical", "binary"] = "none"
        self.expands_single_logit = False
        self.warnings: list[str] = []
        self.axes = options.axes
        self.permutation, self.reversed_axes = parse_axes(options.axes, axis_count)
        for name, values in (("mean", options.mean or (0.0,)), ("std", options.std or (1.0,))):
            self.register_buffer(name, torch.tensor(values).view(-1, *[1] * axis_count), persistent=False)

    @property
    def reorients_input(self) -> bool:
        """Whether the spatial axes are permuted or flipped for the module."""
        return bool(self.reversed_axes) or self.permutation != sorted(self.permutation)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        self.channels = resize_end_layers(self.module, state, f"{prefix}module.") or self.channels
        super()._load_from_state_dict(state, prefix, *args)

    def prepare_input(self, images: Tensor) -> Tensor:
        """Return `images` with the module's channels, axes and normalisation."""
        if images.shape[1] == 3 and self.channels == 1:
            luma_weights = images.new_tensor(_LUMA_WEIGHTS).view(-1, *[1] * (images.ndim - 2))
            images = (images * luma_weights).sum(1, keepdim=True)
        images = images.expand(-1, self.channels, *images.shape[2:])
        if self.reorients_input:
            images = images.permute(0, 1, *(axis + 2 for axis in self.permutation))
            images = images.flip([axis + 2 for axis in self.reversed_axes])
        return (images - self.get_buffer("mean")) / self.get_buffer("std")

    def compute_output(self, images: Tensor) -> Tensor:
        """Return the module's logits or probabilities, `[cases, outputs]`."""
        return _call_module(self.module, self.prepare_input(images))

    def forward(self, images: Tensor) -> Tensor:
        intercepts_dropout = len(self.dropouts) > 0 and not self.training
        with DropoutInterceptor(list(self.dropouts)) if intercepts_dropout else contextlib.nullcontext():
            output = self.compute_output(images)
        if self.recorder_path:
            recorder: Any = self.module.get_submodule(self.recorder_path)
            features: Tensor = recorder.recorded_inputs.pop().flatten(1)
            return features
        if self.distribution == "categorical":
            return output.clamp(min=1e-30).log()
        if self.distribution == "binary":
            output = output.float().logit(1e-7)
        if self.expands_single_logit and output.shape[1] == 1:
            return torch.cat([-output, output], 1) / 2
        return output


def _call_module(module: nn.Module, inputs: Tensor) -> Tensor:
    """Return the logits or probabilities `[cases, outputs]` of `module`, unwrapped from a mapping, tuple or object."""
    output = module(inputs.clone(memory_format=torch.contiguous_format))
    if isinstance(output, Mapping):
        tensors = {key: value for key, value in output.items() if isinstance(value, Tensor)}
        candidates = [value for key, value in tensors.items() if key in ("logits", "logit") or len(tensors) == 1]
        output = candidates[0] if candidates else output
    output = getattr(output, "logits", output[0] if isinstance(output, tuple | list) else output)
    if not isinstance(output, Tensor):
        raise UqbenchError("The model must return its logits: alone, first in a tuple, or under the key 'logits'.")
    return output.reshape(len(output), -1)


class _LayerCall(NamedTuple):
    """The first positional argument of one call of a submodule, or None, and what the call returned."""

    input: Any
    output: Any


@dataclass
class _ForwardTrace:
    """The record of one forward pass over `images`.

    calls: each submodule's calls, by path, in the order in which the submodules first returned.
    dropout_calls: the calls of dropout functions, in order.
    output: the module's logits or probabilities.
    """

    images: Tensor
    calls: dict[str, list[_LayerCall]] = field(default_factory=lambda: collections.defaultdict(list))
    dropout_calls: list[DropoutCall] = field(default_factory=list)
    output: Tensor = field(default_factory=Tensor)

    def record_call(self, path: str, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        """Record a call of the submodule at `path`. The other parameters are those of a forward hook."""
        self.calls[path].append(_LayerCall(inputs[0] if inputs else None, output))

    def is_preceded_by_dropout(self, path: str) -> bool:
        """Return whether the input of the submodule at `path` is the output of the last dropout call."""
        return bool(self.dropout_calls) and self.dropout_calls[-1].output is self.calls[path][0].input

    def find_last_layer(self, module: nn.Module) -> tuple[str, nn.Linear | None]:
        """Return the path and the linear layer whose output is that of `module`, up to a sigmoid or softmax."""
        for path, calls in reversed(self.calls.items()):
            layer = module.get_submodule(path)
            if not isinstance(layer, nn.Linear) or len(calls) > 1 or calls[0].input is None:
                continue
            logits = layer(calls[0].input).flatten(1)
            if logits.shape == self.output.shape and any(
                torch.allclose(activation(logits), self.output, equal_nan=True) for activation in _OUTPUT_ACTIVATIONS
            ):
                return path, layer
        return "", None

    def find_stages(self, task: Task) -> list[Stage]:
        """Return the stages of a transformer, or else those of a convolutional network."""
        outputs = {}
        for path, calls in self.calls.items():
            output = calls[0].output
            if len(calls) == 1 and isinstance(output, Tensor) and output.ndim > 2 and len(output) == _TRACE_BATCH_SIZE:
                outputs[path] = output
        return _find_transformer_stages(outputs) or _find_convolutional_stages(outputs, task)


def _find_transformer_stages(outputs: Mapping[str, Tensor]) -> list[Stage]:
    """Return about four evenly spaced blocks, ending with the last. `outputs` has each submodule's output by path."""
    paths = [path for path, output in outputs.items() if output.ndim == 3 and path.rpartition(".")[2].isdecimal()]
    min_depth = min((path.count(".") for path in paths), default=0)
    block_paths = [path for path in paths if path.count(".") == min_depth]
    step = max(1, len(block_paths) // 4)
    return [Stage(f"module.{path}", outputs[path].shape[2], -1) for path in reversed(block_paths[::-step])]


def _find_convolutional_stages(outputs: Mapping[str, Tensor], task: Task) -> list[Stage]:
    """Return the last submodule that gives each size of feature map. `outputs` has each submodule's output by path."""
    stage_by_size = {
        output.shape[2]: Stage(f"module.{path}", output.shape[1])
        for path, output in outputs.items()
        if output.ndim == 4 + task.volume and output.shape[2] == output.shape[3] > 1
    }
    return [stage for stage in stage_by_size.values() if stage.channels > max(3, task.channels)]


def _run_forward(module: nn.Module, task: Task) -> ForwardPass:
    body, trace = _trace_module(module, TrainedOptions(), task)
    outputs = {path: calls[-1].output for path, calls in trace.calls.items()}
    return ForwardPass(module, body.prepare_input(trace.images), trace.output, outputs, _call_module)


def _trace_module(module: nn.Module, options: TrainedOptions, task: Task) -> tuple[AdoptedBody, _ForwardTrace]:
    """Return `module` as a body with the first number of channels that it accepts, and the trace of that pass."""
    images = torch.rand(task.geometry.get_batch_shape(_TRACE_BATCH_SIZE), generator=torch.Generator().manual_seed(0))
    axis_count = images.ndim - 2
    error_messages = []
    for channels in _list_candidate_channels(options, task):
        trace = _ForwardTrace(images)
        with contextlib.ExitStack() as hooks, DropoutInterceptor() as interceptor:
            for path, layer in list(module.named_modules())[1:]:
                hooks.enter_context(layer.register_forward_hook(functools.partial(trace.record_call, path)))
            try:
                trace.output = AdoptedBody(module, channels, TrainedOptions(), axis_count).compute_output(images)
            except (RuntimeError, ValueError, AssertionError, IndexError) as error:
                error_messages.append(str(error).strip()[:200])
                continue
        trace.dropout_calls = interceptor.calls
        return AdoptedBody(module, channels, _resolve_normalisation(options, channels, task), axis_count), trace
    raise UqbenchError(
        f"The model cannot take images of {task.size} px: {error_messages[0]} Set its size with --set train.size=N."
    )


def _list_candidate_channels(options: TrainedOptions, task: Task) -> list[int]:
    """Return the numbers of input channels to try: that of the normalisation or of the data, and then 3 and 1."""
    if task.channels not in (1, 3):
        return [task.channels]
    preferred_channels = 3 if len(options.mean) == 3 else task.channels
    return list(dict.fromkeys((preferred_channels, 3, 1)))


def _resolve_normalisation(options: TrainedOptions, channels: int, task: Task) -> TrainedOptions:
    """Return `options` with a `mean` and `std` that apply to `channels` channels, or raise an error."""
    if len(set(options.mean)) == len(set(options.std)) == 1 and channels == 1:
        options = dataclasses.replace(options, mean=options.mean[:1], std=options.std[:1])
    invalid_lengths = {len(options.mean), len(options.std)} - {0, 1, channels}
    if invalid_lengths and not task.blank:
        noun = "channels" if channels > 1 else "channel"
        raise UqbenchError(
            f"The model takes {channels} {noun}, but model.mean or model.std has {min(invalid_lengths)} values. Pass "
            "the values that it was trained with, as in --set model.mean=0.5 --set model.std=0.5."
        )
    return options
