"""Decide whether the saved model's predictions depended on the entries of a checkpoint that a module lacks.

The code of the saved model is unknown, so the evidence is where an entry lies in the module, and its shape.
"""

import collections
import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from uqbench.nn.checkpoint_keys import list_root_prefixes, remove_wrapper_names


@dataclass(frozen=True)
class ForwardPass:
    """One pass of `module` over `inputs`.

    logits: the result of the pass.
    outputs: the output of each submodule that ran, by path.
    predict: a function from a module and inputs to logits.
    """

    module: nn.Module
    inputs: Tensor
    logits: Tensor
    outputs: Mapping[str, Any]
    predict: Callable[[nn.Module, Tensor], Tensor]


class _FailingLayer(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("The forward pass calls this layer.")


def find_required_entries(entries: Mapping[str, Tensor], forward_pass: ForwardPass) -> list[str]:
    """Return the keys of `entries`, relative to the module, whose absence from it may change the logits."""
    root_prefixes = list_root_prefixes(forward_pass.module)
    groups: dict[tuple[str, str], dict[str, Tensor]] = collections.defaultdict(dict)
    for key, tensor in entries.items():
        paths = [prefix + name for prefix in root_prefixes for name in (key, remove_wrapper_names(key))]
        locations = [_locate_attribute(forward_pass.module, path) for path in paths]
        groups[max(locations, key=lambda location: _rank_location(forward_pass.module, *location))][key] = tensor

    required_keys: list[str] = []
    for (owner_prefix, name), group in groups.items():
        owner = forward_pass.module.get_submodule(owner_prefix.rstrip("."))
        attribute = getattr(owner, name, NotImplemented)
        first_key, first_tensor = next(iter(group.items()))
        if isinstance(attribute, Tensor):  # The module computes it, and an earlier version stored it.
            is_required = attribute.shape != first_tensor.shape or not torch.allclose(
                attribute.float(), first_tensor.float(), rtol=1e-2
            )
        elif attribute is None:
            is_tensor = first_key.rpartition(".")[2] == name
            placeholder = nn.Parameter(first_tensor.float()) if is_tensor else _FailingLayer()
            is_required = _is_attribute_used(forward_pass, owner_prefix, name, placeholder)
        elif owner_prefix in root_prefixes and not name.isdecimal():
            is_required = _can_be_in_series(group, _list_channel_counts(forward_pass, owner_prefix), forward_pass)
        else:
            is_required = any(f"{path}.".startswith(owner_prefix) for path in forward_pass.outputs)
        if is_required:
            required_keys += group
    return required_keys


def find_required_siblings(entries: Mapping[str, Tensor], forward_pass: ForwardPass) -> list[str]:
    """Return the keys of those layers of a saved wrapper that could precede or follow the module in it."""
    groups: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for key, tensor in entries.items():
        groups[key.partition(".")[0]][key] = tensor
    channel_counts = {forward_pass.inputs.shape[1], forward_pass.logits.shape[1]}
    return [key for group in groups.values() if _can_be_in_series(group, channel_counts, forward_pass) for key in group]


def _locate_attribute(module: nn.Module, key: str) -> tuple[str, str]:
    """Return the prefix of the innermost submodule on the path `key`, and the next name on that path."""
    prefix = ""
    for name in key.split("."):
        if not isinstance(child := getattr(module, name, None), nn.Module):
            break
        module = child
        prefix += f"{name}."
    return prefix, name


def _rank_location(module: nn.Module, owner_prefix: str, name: str) -> tuple[int, bool]:
    """Return a sort key that prefers deeper submodules, and then those that have the attribute `name`."""
    return owner_prefix.count("."), hasattr(module.get_submodule(owner_prefix.rstrip(".")), name)


def _is_attribute_used(
    forward_pass: ForwardPass, owner_prefix: str, name: str, placeholder: nn.Module | Tensor
) -> bool:
    """Return whether the logits change if the optional attribute `name` is set to `placeholder` in a copy."""
    module = copy.deepcopy(forward_pass.module)
    setattr(module.get_submodule(owner_prefix.rstrip(".")), name, placeholder)
    try:
        logits = forward_pass.predict(module, forward_pass.inputs)
        return not torch.allclose(logits, forward_pass.logits, rtol=1e-6, atol=0)
    except Exception:  # Any failure shows that the attribute is read.
        return True


def _list_channel_counts(forward_pass: ForwardPass, owner_prefix: str) -> set[int]:
    """Return the channel counts of the tensors that pass between the children of the submodule at `owner_prefix`."""
    tensors = [forward_pass.inputs, forward_pass.logits]
    for path, output in forward_pass.outputs.items():
        if path.startswith(owner_prefix) and "." not in path.removeprefix(owner_prefix):
            tensors.append(output)
    tensors = [tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.ndim > 1]
    return {tensor.shape[-1 if tensor.ndim == 3 else 1] for tensor in tensors}


def _can_be_in_series(group: Mapping[str, Tensor], channel_counts: Collection[int], forward_pass: ForwardPass) -> bool:
    """Return whether the layers of `group` could lie on the path from the images to the logits.

    All weights of the module match the file, so such layers must preserve one of `channel_counts`, produce the input,
    or take the logits. An auxiliary head does none of these, and the class weights of a loss are not a layer.
    """
    weights = [tensor for key, tensor in group.items() if key.endswith(".weight") and tensor.ndim]
    matrices = [weight for weight in weights if weight.ndim > 1]
    if not matrices:  # A normalisation layer has a bias or running statistics too.
        vectors = [tensor for key, tensor in group.items() if key.endswith((".bias", ".running_mean"))]
        return any(tensor.numel() in channel_counts for tensor in vectors)
    input_width = matrices[0].shape[1]
    output_width = len(matrices[-1])
    starts_with_convolution = matrices[0].ndim > 2
    ends_with_convolution = matrices[-1].ndim > 2
    takes_images = input_width <= 4  # An image has at most 4 channels, as in RGBA.
    if ends_with_convolution and takes_images and output_width == forward_pass.inputs.shape[1]:
        return True
    if not starts_with_convolution and input_width == forward_pass.logits.shape[1]:
        return True
    preserves_width = input_width == output_width and output_width in channel_counts
    return preserves_width and starts_with_convolution == ends_with_convolution
