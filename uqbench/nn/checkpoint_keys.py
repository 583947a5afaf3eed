"""Match the keys of a checkpoint with those of a module."""

import collections
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

_WRAPPER_ATTRIBUTE = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_DOT_BEFORE_INDEX = re.compile(r"(?<=[a-z])\.(?=\d)")
_MAX_HEAD_INDEX = 4
_WEIGHT_NORM_SUFFIXES = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


@dataclass(frozen=True)
class KeyMatch:
    """The entries of a checkpoint under one prefix, matched with the keys of a module.

    prefix: the prefix of these entries' keys in the file.
    state: the entries that the module has, by the module's keys.
    extra: the other entries, by the file's keys without `prefix`.
    file_keys: the file's key without `prefix`, for each key of `state`.
    """

    prefix: str
    state: dict[str, Tensor]
    extra: dict[str, Tensor]
    file_keys: dict[str, str]


def get_state_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's persistent parameters and buffers without detaching them, so that tied ones are identical."""
    return {key: value for key, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def select_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the entries of `tensors` whose keys start with `prefix`, with that prefix removed."""
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def list_root_prefixes(module: nn.Module) -> list[str]:
    """Return "", and the prefix of each nested submodule that has all the weights, as in a wrapper."""
    prefixes = [""]
    for names in zip(*(key.split(".")[:-2] for key in get_state_tensors(module)), strict=False):
        if len(set(names)) > 1:
            break
        prefixes.append(f"{prefixes[-1]}{names[0]}.")
    return prefixes


def find_matches(module: nn.Module, tensors: Mapping[str, Tensor], prefix_filter: str = "") -> list[KeyMatch]:
    """Return a match for each prefix under which `tensors` has keys of `module`, the most complete first.

    `prefix_filter` keeps the prefixes that contain it; "." keeps only the empty prefix.
    """
    module_keys = set(_list_loadable_keys(module))
    aliases = {_normalise_key(alias): key for alias, key in _iterate_aliases(module)}
    tensors = _merge_pruning_masks(tensors, module)
    key_counts: collections.Counter[str] = collections.Counter()
    for key in tensors:
        offsets = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        key_counts.update(key[:offset] for offset in offsets if _normalise_key(key[offset:]) in aliases)
    prefixes = sorted(key_counts, key=len)
    if name := prefix_filter.strip("."):
        prefixes = [prefix for prefix in prefixes if f".{name}." in f".{prefix}"]
    elif prefix_filter:
        prefixes = [""]

    matches = []
    for prefix in prefixes or [prefix_filter]:
        entries = select_prefix(tensors, prefix)
        file_keys = {key: key for key in entries if key in module_keys}
        for key in sorted(entries.keys() - module_keys):
            if module_key := aliases.get(_normalise_key(key)):
                file_keys.setdefault(module_key, key)
        state = {module_key: entries.pop(file_key) for module_key, file_key in file_keys.items()}
        matches.append(KeyMatch(prefix, state, entries, file_keys))
    return sorted(matches, key=lambda match: -len(match.state))


def upgrade_timm_entries(module: nn.Module, tensors: Mapping[str, Tensor], match: KeyMatch) -> dict[str, Tensor] | None:
    """Convert the keys of an older timm version under `match.prefix`. Return None if no conversion applies."""
    is_timm = type(module).__module__.startswith("timm.")
    convert = getattr(sys.modules[type(module).__module__], "checkpoint_filter_fn", None) if is_timm else None
    module_tensors = get_state_tensors(module)
    if not convert or not match.extra or module_tensors.keys() <= match.state.keys():
        return None
    entries = {remove_wrapper_names(key): tensor for key, tensor in select_prefix(tensors, match.prefix).items()}
    try:
        converted = convert(entries, module)
    except Exception:  # The file is of another architecture, which the check of its keys reports.
        return None
    if not module_tensors.keys() <= converted.keys():
        return None
    other_tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(match.prefix)}
    return other_tensors | {match.prefix + key: tensor for key, tensor in converted.items()}


def _list_loadable_keys(module: nn.Module) -> list[str]:
    """Return the module's keys, and those of the biases that its layers are built without."""
    bias_keys = [
        f"{path}.bias".lstrip(".")
        for path, layer in module.named_modules()
        if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.Linear) and layer.bias is None
    ]
    return [*get_state_tensors(module), *bias_keys]


def remove_wrapper_names(key: str) -> str:
    """Remove what DataParallel, torch.compile, FSDP and activation checkpointing add to `key`."""
    return _WRAPPER_ATTRIBUTE.sub("", key)


def _normalise_key(key: str) -> str:
    """Remove wrapper names, and convert `norm.1`, which torch allowed before 0.4, to `norm1`."""
    return _DOT_BEFORE_INDEX.sub("", remove_wrapper_names(key))


def _iterate_aliases(module: nn.Module) -> Iterator[tuple[str, str]]:
    """Yield each name that a file may have for a key of `module`, with that key. Later pairs take precedence."""
    keys = _list_loadable_keys(module)
    pairs = [*_iterate_head_aliases(module), *_iterate_transformers_aliases(module)]
    for suffix, legacy_suffix in _WEIGHT_NORM_SUFFIXES.items():
        pairs += [(key.removesuffix(suffix) + legacy_suffix, key) for key in keys if key.endswith(suffix)]
    pairs += zip(keys, keys, strict=True)
    for root_prefix in reversed(list_root_prefixes(module)):
        yield from ((alias.removeprefix(root_prefix), key) for alias, key in pairs)


def _iterate_head_aliases(module: nn.Module) -> Iterator[tuple[str, str]]:
    """Yield aliases of the last linear layer, which fine-tuning often moves into or out of a Sequential."""
    paths = [path for path, layer in module.named_modules() if path and isinstance(layer, nn.Linear)]
    if not paths:
        return
    head_path = paths[-1]
    aliases = [f"{head_path}.{index}" for index in range(_MAX_HEAD_INDEX)]
    parent_path = head_path.rpartition(".")[0]
    if parent_path and all(isinstance(layer, nn.Dropout) for layer in _list_siblings(module, head_path)):
        aliases += [parent_path, *(f"{parent_path}.{index}" for index in range(_MAX_HEAD_INDEX))]
    for name, _ in module.get_submodule(head_path).named_parameters():
        yield from ((f"{alias}.{name}", f"{head_path}.{name}") for alias in aliases)


def _list_siblings(module: nn.Module, path: str) -> list[nn.Module]:
    parent_path, _, child_name = path.rpartition(".")
    return [layer for name, layer in module.get_submodule(parent_path).named_children() if name != child_name]


def _iterate_transformers_aliases(module: nn.Module) -> Iterator[tuple[str, str]]:
    """Yield the keys of transformers 4, which `save_pretrained` writes although later versions' modules differ."""
    modeling_utils = sys.modules.get("transformers.modeling_utils")
    revert_conversion = getattr(modeling_utils, "revert_weight_conversion", None)
    if not modeling_utils or not revert_conversion:
        return
    for path, submodule in module.named_modules():
        if isinstance(submodule, modeling_utils.PreTrainedModel):
            state = submodule.state_dict()
            keys_by_address = {tensor.data_ptr(): key for key, tensor in state.items()}
            for alias, tensor in revert_conversion(submodule, state).items():
                if key := keys_by_address.get(tensor.data_ptr()):
                    yield f"{path}.{alias}".lstrip("."), f"{path}.{key}".lstrip(".")


def _merge_pruning_masks(tensors: Mapping[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """Replace the pairs that `torch.nn.utils.prune` stores with their products, unless `module` is pruned too."""
    merged = dict(tensors)
    if not any(key.endswith("_orig") for key in get_state_tensors(module)):
        for key in [key.removesuffix("_orig") for key in tensors if key.endswith("_orig")]:
            if f"{key}_mask" in tensors:
                merged[key] = merged.pop(f"{key}_orig") * merged.pop(f"{key}_mask")
    return merged
