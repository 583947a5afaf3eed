"""Load weights that were saved elsewhere into a module, and verify that its predictions use no others."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from uqbench.config.plugin_options import TrainedOptions
from uqbench.nn.checkpoint_formats import read_tensors
from uqbench.nn.checkpoint_keys import (
    KeyMatch,
    find_matches,
    get_state_tensors,
    remove_wrapper_names,
    select_prefix,
    upgrade_timm_entries,
)
from uqbench.nn.dataflow import DataflowTracer
from uqbench.nn.extra_entries import ForwardPass, find_required_entries, find_required_siblings
from uqbench.util.errors import UqbenchError

_AVERAGED_COPY = re.compile(r"(?<![a-z])(ema|swa|averaged?|shadow)(?![a-z])", re.IGNORECASE)
_MAX_IMAGE_CHANNELS = 4
"""A convolution with at most this many input channels is assumed to take images."""
_PROFILER_COUNTERS = ("total_ops", "total_params")
"""The profiler thop leaves these buffers in every layer."""
_FACTORY_ADVICE = "If you changed the architecture, pass the function that builds it, as in --model FILE.py:build."


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the state dict in a checkpoint file, without running any code in the file.

    path: a file from torch.save, safetensors, TorchScript or torch.export.
    """
    tensors = {key.replace("_orig_mod.", ""): tensor for key, tensor in read_tensors(path).items()}
    return select_prefix(tensors, "state_dict.") or tensors


def load_checkpoint(
    module: nn.Module, path: Path, options: TrainedOptions, run_forward: Callable[[], ForwardPass]
) -> list[str]:
    """Load `path` into `module`, and return a warning for each assumption that the file could not confirm.

    Every weight that the logits of `run_forward()` depend on must be in the file, under one prefix.
    """
    tensors = read_tensors(path)
    matches = find_matches(module, tensors, options.prefix)
    if upgraded_tensors := upgrade_timm_entries(module, tensors, matches[0]):
        tensors = upgraded_tensors
        matches = find_matches(module, tensors, options.prefix)
    forward_pass, used_keys = _load_and_trace_state(module, matches[0].state, path, run_forward)
    copies = [match for match in matches if not _list_missing_keys(module, match.state, used_keys)]
    match, warnings = _choose_copy(copies, used_keys, path)
    if match is not matches[0]:
        forward_pass, used_keys = _load_and_trace_state(module, match.state, path, run_forward)
    invalid_keys = [key for key in used_keys & match.state.keys() if match.state[key].isnan().any()]
    if invalid_keys and forward_pass.predict(module, forward_pass.inputs).isnan().any():  # NaN may be a marker.
        raise UqbenchError(f"{path} has NaN in {_summarise_keys(invalid_keys)}. Its training probably diverged.")

    copy_keys = {other.prefix + key for other in copies for key in other.file_keys.values()}
    unloaded_entries = {
        key: tensor
        for key, tensor in tensors.items()
        if key not in copy_keys
        and tensor.is_floating_point()  # Integers are counters and indices.
        and not key.endswith(_PROFILER_COUNTERS)
        and not any(f".{name.strip('.')}." in f".{key}." for name in options.ignore)
    }
    return warnings + _check_unloaded_entries(unloaded_entries, match, forward_pass, path)


def _load_and_trace_state(
    module: nn.Module, state: Mapping[str, Tensor], path: Path, run_forward: Callable[[], ForwardPass]
) -> tuple[ForwardPass, set[str]]:
    """Load the entries of `state` that fit, and return a forward pass and the keys that its logits depend on."""
    resize_end_layers(module, state)
    module_tensors = get_state_tensors(module)
    state = {key: tensor for key, tensor in state.items() if key in module_tensors}
    mismatched_keys = [
        key for key in state if not is_lazy(module_tensors[key]) and state[key].shape != module_tensors[key].shape
    ]
    module.load_state_dict({key: state[key] for key in state.keys() - mismatched_keys}, strict=False)
    try:
        forward_pass = run_forward()
    except UqbenchError:
        _check_state_complete(module, state, mismatched_keys, module_tensors.keys(), path)
        raise
    with DataflowTracer(get_state_tensors(module)) as tracer:
        logits = forward_pass.predict(module, forward_pass.inputs)
    used_keys = tracer.get_sources(logits)
    _check_state_complete(module, state, mismatched_keys, used_keys, path)
    return forward_pass, used_keys


def _list_missing_keys(module: nn.Module, state: Mapping[str, Tensor], used_keys: Collection[str]) -> list[str]:
    """Return the used keys that `state` has under none of their names. A tied weight has several."""
    tensors = get_state_tensors(module)
    loaded_ids = {id(tensors[key]) for key in state.keys() & tensors.keys()}
    return [key for key in used_keys if id(tensors[key]) not in loaded_ids and not key.endswith("num_batches_tracked")]


def _check_state_complete(
    module: nn.Module,
    state: Mapping[str, Tensor],
    mismatched_keys: Sequence[str],
    used_keys: Collection[str],
    path: Path,
) -> None:
    """Raise an error if any of `used_keys` is missing from `state`, or is among the `mismatched_keys`."""
    if missing_keys := _list_missing_keys(module, state, used_keys):
        raise UqbenchError(
            f"{path} does not match the model: it lacks {_summarise_keys(missing_keys)}. {_FACTORY_ADVICE}"
        )
    for key, tensor in get_state_tensors(module).items():
        if key in mismatched_keys and key in used_keys:
            raise UqbenchError(
                f"{path} does not match the model: {key} has shape {list(state[key].shape)}; expected "
                f"{list(tensor.shape)}. A transformer may need the size that it was trained at, as --set "
                f"train.size=N. {_FACTORY_ADVICE}"
            )


def _choose_copy(copies: Sequence[KeyMatch], used_keys: set[str], path: Path) -> tuple[KeyMatch, list[str]]:
    """Return the copy of the model to score, and a warning if the file also has different, averaged weights."""

    def has_other_values(first: KeyMatch, second: KeyMatch) -> bool:
        keys = used_keys & first.state.keys() & second.state.keys()
        return not all(torch.equal(first.state[key].nan_to_num(), second.state[key].nan_to_num()) for key in keys)

    selected, *alternatives = [match for match in copies if not _AVERAGED_COPY.search(match.prefix)] or copies
    for alternative in alternatives:
        if has_other_values(selected, alternative):
            raise UqbenchError(
                f"{path} contains this model twice, under {selected.prefix!r} and {alternative.prefix!r}. Select one "
                f"with --set model.prefix={selected.prefix or '.'}"
            )
    averaged_copies = [match for match in copies if has_other_values(selected, match)]
    if not averaged_copies:
        return selected, []
    warning = (
        f"{path.name} also contains averaged weights, which are not used. To score them, pass "
        f"--set model.prefix={averaged_copies[0].prefix}"
    )
    return selected, [warning]


def _check_unloaded_entries(
    unloaded_entries: Mapping[str, Tensor], match: KeyMatch, forward_pass: ForwardPass, path: Path
) -> list[str]:
    """Raise an error if the predictions may depend on `unloaded_entries`. Otherwise return warnings that name them."""
    extra_entries = {key: tensor for key, tensor in match.extra.items() if match.prefix + key in unloaded_entries}
    required_keys = find_required_entries(extra_entries, forward_pass)
    siblings = {}
    if wrapped_name := remove_wrapper_names(match.prefix).rstrip(".").rpartition(".")[2]:
        wrapper_prefix = match.prefix[: match.prefix.rindex(wrapped_name)]
        outer_entries = {key: tensor for key, tensor in unloaded_entries.items() if not key.startswith(match.prefix)}
        siblings = select_prefix(outer_entries, wrapper_prefix)
        required_keys += find_required_siblings(siblings, forward_pass)
    if required_keys:
        raise UqbenchError(
            f"{path} does not match the model: it also has {_summarise_keys(required_keys)}, which its predictions "
            f"may depend on. {_FACTORY_ADVICE} If only training used them, name them with --set model.ignore=NAME."
        )
    warnings = []
    # An optimiser's state is indexed by the parameter's number.
    if ignored_keys := [key for key in (*extra_entries, *siblings) if not re.search(r"(^|\.)state\.\d+\.", key)]:
        warnings.append(f"The model does not use {_summarise_keys(ignored_keys)} of {path.name}.")
    for key, file_key in match.file_keys.items():
        layer_path = remove_wrapper_names(key).removesuffix(".weight")
        file_path = remove_wrapper_names(file_key).removesuffix(".weight")
        if re.fullmatch(rf"{re.escape(layer_path)}\.\d", file_path) and not file_path.endswith(".0"):
            warnings.append(f"{file_path} of {path.name} is loaded as {layer_path}, as if only dropout preceded it.")
    return warnings


def _summarise_keys(keys: Collection[str]) -> str:
    first_keys = ", ".join(sorted(keys)[:2])
    return f"{first_keys} and {len(keys) - 2} more" if len(keys) > 2 else first_keys


def resize_end_layers(module: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> int | None:
    """Resize the input and output layers of `module` to the shapes in `state`, whose keys start with `prefix`.

    Return the new number of input channels, or None if it does not change. A layer that differs only in its number of
    outputs must be an output layer, because the layer after any other would differ too.
    """
    layers = {
        f"{prefix}{path}.".lstrip("."): layer
        for path, layer in module.named_modules()
        if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.Linear) and isinstance(layer.weight, nn.Parameter)
    }
    new_channels = None
    for index, (layer_prefix, layer) in enumerate(layers.items()):
        weight = state.get(f"{layer_prefix}weight")
        if is_lazy(layer.weight) or weight is None or weight.ndim != layer.weight.ndim:
            continue
        changed_axes = [axis for axis in range(weight.ndim) if weight.shape[axis] != layer.weight.shape[axis]]
        has_image_channels = weight.ndim > 2 and max(weight.shape[1], layer.weight.shape[1]) <= _MAX_IMAGE_CHANNELS
        takes_images = index == 0 or has_image_channels
        if changed_axes == [0] or (changed_axes == [1] and takes_images):
            layer.weight = nn.Parameter(layer.weight.new_zeros(weight.shape))
            layer.bias = None
            if changed_axes == [1]:
                new_channels = weight.shape[1]
        if layer.bias is None and f"{layer_prefix}bias" in state:
            layer.bias = nn.Parameter(layer.weight.new_zeros(len(layer.weight)))
    return new_channels
