"""Trace which tensors a module's output depends on, at the level of torch's operators."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ACTIVATION = object()
_PROBABILITY_OPERATORS = frozenset({"sigmoid", "sigmoid_", "_softmax"})
_LAYER_OPERATORS = frozenset({"addmm", "mm", "bmm", "convolution", "native_batch_norm", "native_layer_norm"})


class DataflowTracer(TorchDispatchMode):
    """While active, propagates the names of `sources` from each operator's inputs to its outputs.

    Names are attached to storages, so that they follow views and in-place writes.
    """

    def __init__(self, sources: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._tags: dict[torch.UntypedStorage, set[Hashable]] = {}
        self._control_tags: set[Hashable] = set()
        for name, tensor in sources.items():
            if tensor.layout == torch.strided:
                self._tags.setdefault(tensor.untyped_storage(), set()).add(name)
            else:  # A sparse tensor has no storage to follow, so it counts as used.
                self._control_tags.add(name)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        tags = set().union(*(self._tags.get(storage, ()) for storage in _list_storages((args, kwargs))))
        operator_name = func.overloadpacket.__name__
        if operator_name in _PROBABILITY_OPERATORS:
            tags.add(_ACTIVATION)
        elif operator_name in _LAYER_OPERATORS:
            tags.discard(_ACTIVATION)
        if isinstance(output, bool | int | float):  # A Python number may decide a branch, or enter any later operator.
            self._control_tags |= tags
        for storage in _list_storages(output):
            if tags:
                self._tags.setdefault(storage, set()).update(tags)
        return output

    def get_sources(self, output: Tensor) -> set[str]:
        """Return the names of the sources that `output` depends on."""
        tags = self._tags.get(output.untyped_storage(), set()) | self._control_tags
        return {tag for tag in tags if isinstance(tag, str)}

    def is_after_activation(self, output: Tensor) -> bool:
        """Return whether a sigmoid or softmax lies between the last learned layer and `output`."""
        return _ACTIVATION in self._tags.get(output.untyped_storage(), ())


def _list_storages(values: Any) -> list[torch.UntypedStorage]:
    tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
