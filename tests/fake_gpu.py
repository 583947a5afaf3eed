"""A fake GPU: CPU tensors that report a cuda (or mps) device, and raise the errors that this device would raise.

A tensor's storage carries the device mark, so its views, `.data` and Parameters inherit it.
"""

import collections
import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_SYNCHRONISING_FUNCTIONS = {
    "item",
    "tolist",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "equal",
    "allclose",
    "nonzero",
    "unique",
    "bincount",
    "masked_select",
    "linalg_eigh",
    "linalg_svd",
}
_SHAPE_ONLY_FUNCTIONS = {"view_as", "reshape_as", "expand_as"}
_PASS_THROUGH_FUNCTIONS = {"_parse_to", "device", "_has_compatible_shallow_copy_type", "__set__", "is_same_size"}
_NONDETERMINISTIC_BACKWARD_PREFIXES = (
    "AdaptiveAvgPool2D",
    "AdaptiveMaxPool2D",
    "UpsampleBilinear",
    "UpsampleBicubic",
    "GridSampler",
    "ReflectionPad",
    "ScaledDotProduct",
    "NllLoss2D",
    "IndexSelect",
)


def _has_storage(tensor):
    return tensor.layout == torch.strided and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _is_on_device(tensor):
    return _has_storage(tensor) and getattr(tensor.untyped_storage(), "_is_on_fake_device", False)


def _mark_on_device(result):
    """Mark every tensor in `result`, which may be a nested structure, and return `result`."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor) and _has_storage(leaf):
            leaf.untyped_storage()._is_on_fake_device = True
    return result


def _find_call_site():
    """Return "directory/file.py:line" of the innermost caller outside torch and this module."""
    frame = sys._getframe(1)
    while frame and (frame.f_code.co_filename == __file__ or "/torch/" in frame.f_code.co_filename):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}" if frame else "?"


def _emulate_half_precision(func, args, kwargs):
    """Round the inputs and the output, and accumulate in fp32, as a GPU does. Half precision is slow on most CPUs."""
    half_dtype = torch.get_autocast_dtype("cpu")
    with torch.autocast("cpu", enabled=False):
        rounded_args = [arg.to(half_dtype).float() if isinstance(arg, Tensor) else arg for arg in args]
        return func(*rounded_args, **kwargs).to(half_dtype)


def _find_nondeterministic_nodes(loss):
    """Return the names of the nodes in the autograd graph of `loss` whose CUDA kernels use atomic additions."""
    pending_nodes = [loss.grad_fn]
    visited_nodes = set()
    while pending_nodes:
        node = pending_nodes.pop()
        if node is not None and node not in visited_nodes:
            visited_nodes.add(node)
            pending_nodes += [next_node for next_node, _ in node.next_functions]
    return {node.name() for node in visited_nodes if node.name().startswith(_NONDETERMINISTIC_BACKWARD_PREFIXES)}


class FakeDeviceMode(TorchFunctionMode):
    """Intercepts torch's functions to emulate a device of `device_type`.

    syncs: the number of transfers and synchronisations, by call site and operation.
    nondeterministic_nodes: the autograd nodes that ran, and would be nondeterministic on CUDA.
    calls: the number of calls on the device.
    """

    def __init__(self, device_type):
        super().__init__()
        self.device_type = device_type
        self.device = torch.device(device_type, 0)
        self.sync_counts = collections.Counter()
        self.nondeterministic_nodes = set()
        self.call_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return self._get_attribute(func, args[0])
        if name in _PASS_THROUGH_FUNCTIONS:
            return func(*args, **kwargs)
        if isinstance(func, torch._ops.OpOverload):  # An exported graph's operator.
            plain_tensors = [leaf for leaf in tree_leaves(args) if type(leaf) in (Tensor, torch.nn.Parameter)]
            is_on_device = any(map(_is_on_device, plain_tensors))
            result = func(*args, **kwargs)
            return self._accept_result(result) if is_on_device else result
        if name in ("to", "cpu", "cuda", "type_as") and isinstance(args[0], Tensor):
            return self._move(name, args, kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name in _SHAPE_ONLY_FUNCTIONS or name.startswith("new_") or name.endswith("_like"):
            tensors = tensors[:1]
        is_on_device = any(map(_is_on_device, tensors))
        if (requested_device := kwargs.get("device")) is not None:
            is_on_device = torch.device(requested_device).type == self.device_type
            tensors = []
            kwargs["device"] = "cpu" if is_on_device else requested_device
        if not is_on_device:
            return func(*args, **kwargs)
        self._check_call(name, args, kwargs, tensors)
        is_half_convolution = name in ("conv2d", "conv3d") and torch.is_autocast_enabled("cpu")
        result = _emulate_half_precision(func, args, kwargs) if is_half_convolution else func(*args, **kwargs)
        if name in ("copy_", "__setitem__", "untyped_storage", "__reduce_ex__"):
            return result
        if name == "as_tensor" and isinstance(args[0], Tensor) and not _is_on_device(args[0]):
            result = result.clone()
        return self._accept_result(result)

    def _get_attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cpu", "is_cuda", "is_mps") and _is_on_device(tensor):
            return self.device if name == "device" else name == f"is_{self.device_type}"
        return _mark_on_device(getter(tensor)) if name == "grad" and _is_on_device(tensor) else getter(tensor)

    def _move(self, name, args, kwargs):
        """Emulate the tensor method `name`, which is "to", "cpu", "cuda" or "type_as"."""
        tensor = args[0]
        dtype = None
        memory_format = None
        if name in ("cpu", "cuda"):
            ends_on_device = name == "cuda"
            memory_format = kwargs.get("memory_format")
        elif len(args) > 1 and isinstance(args[1], Tensor):
            ends_on_device = _is_on_device(args[1])
            dtype = args[1].dtype
        else:
            parser_kwargs = {key: value for key, value in kwargs.items() if key != "copy"}
            device, dtype, _, memory_format = torch._C._nn._parse_to(*args[1:], **parser_kwargs)
            if device is not None and device.type == "meta":
                return tensor.to(*args[1:], **kwargs)
            ends_on_device = _is_on_device(tensor) if device is None else device.type == self.device_type
        is_transfer = ends_on_device != _is_on_device(tensor)
        if is_transfer:
            self.sync_counts[_find_call_site(), "upload" if ends_on_device else "download"] += 1
        result = tensor.to(
            dtype or tensor.dtype,
            copy=is_transfer or kwargs.get("copy", False),
            memory_format=memory_format or torch.preserve_format,
        )
        return self._accept_result(result) if ends_on_device else result

    def _accept_result(self, result):
        """Mark `result` as on the device, or raise if the device does not support its dtype."""
        if self.device_type == "mps" and any(
            getattr(leaf, "dtype", None) is torch.float64 for leaf in tree_leaves(result)
        ):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype (fake device)")
        return _mark_on_device(result)

    def _check_call(self, name, args, kwargs, tensors):
        """Raise the error that the device would raise for this call, and record any synchronisation."""
        self.call_count += 1
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy (fake device)")
        if name == "to_mkldnn" or any(tensor.is_quantized for tensor in tensors) or name.startswith("quantize_per"):
            raise RuntimeError(f"{name} has no int8 or oneDNN path on {self.device_type} (fake device)")
        if kwargs.get("generator") is not None:
            raise RuntimeError(
                f"Expected a '{self.device_type}' device type for generator but found 'cpu' (fake device)"
            )
        has_host_tensor = any(not _is_on_device(tensor) and tensor.ndim for tensor in tensors)
        is_indexing = name in ("__getitem__", "__setitem__")
        is_in_place = name.endswith("_") and not name.startswith("_")
        if name == "copy_" or (is_indexing and _is_on_device(args[0])):
            if has_host_tensor or (is_indexing and any(tensor.dtype == torch.bool for tensor in tensors[1:])):
                self.sync_counts[_find_call_site(), name] += 1
        elif has_host_tensor or (is_in_place and isinstance(args[0], Tensor) and not _is_on_device(args[0])):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} found {self.device} and cpu (fake device)"
            )
        if name in _SYNCHRONISING_FUNCTIONS or name in ("tensor", "new_tensor", "as_tensor"):
            self.sync_counts[_find_call_site(), name] += 1
        if name == "backward":
            self.nondeterministic_nodes |= _find_nondeterministic_nodes(tensors[0])


def _make_cuda_patches(capability, free_bytes):
    """Return replacements, by dotted name, for the functions that query or control a CUDA device."""
    return_values = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": capability,
        "get_device_name": "Fake GPU",
        "mem_get_info": (free_bytes, free_bytes),
        "get_rng_state": torch.zeros(1),
        "set_rng_state": None,
        "manual_seed_all": None,
        "is_current_stream_capturing": False,
        "synchronize": None,
        "get_arch_list": ["sm_60", "sm_90"],
        "get_device_properties": SimpleNamespace(total_memory=free_bytes, major=capability[0], minor=capability[1]),
    }
    patches = {
        f"torch.cuda.{name}": lambda *args, value=value, **kwargs: value for name, value in return_values.items()
    }
    patches["torch.accelerator.is_available"] = lambda: False
    patches["torch.accelerator.current_accelerator"] = lambda check_available=False: (
        None if check_available else torch.device("cuda")
    )
    return patches


@contextlib.contextmanager
def fake_device(device_type="cuda", capability=(6, 0), free_bytes=16 << 30):
    """Make a fake "cuda" or "mps" device available, and yield its `FakeDeviceMode`.

    A `capability` of 6 gives fp32, 7 gives fp16 with a GradScaler, and 8 gives bf16. Autocast uses the CPU's operators.
    """
    import torch._dynamo

    initialise_autocast = torch.autocast.__init__
    group_tensors = torch.optim.Optimizer._group_tensors_by_device_and_dtype

    def initialise_cpu_autocast(self, device_type, *args, **kwargs):
        initialise_autocast(self, "cpu", *args, **kwargs)

    def group_tensors_by_fake_device(*args, **kwargs):
        return {(group[0][0][0].device, dtype): group for (_, dtype), group in group_tensors(*args, **kwargs).items()}

    patches = {
        "torch.autocast.__init__": initialise_cpu_autocast,
        "torch.optim.Optimizer._group_tensors_by_device_and_dtype": staticmethod(group_tensors_by_fake_device),
    }
    if device_type == "mps":
        patches["torch.backends.mps.is_available"] = lambda: True
        patches["torch.mps.recommended_max_memory"] = lambda: free_bytes
    else:
        patches |= _make_cuda_patches(capability, free_bytes)
    mode = FakeDeviceMode(device_type)
    with contextlib.ExitStack() as stack:
        for target, replacement in patches.items():
            stack.enter_context(mock.patch(target, replacement))
        yield stack.enter_context(mode)
