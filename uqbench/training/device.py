"""Selects the device and its precision. No other module distinguishes CUDA, MPS and the CPU."""

import contextlib
import math
import os
import platform
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from uqbench.config import machine
from uqbench.util import files, progress
from uqbench.util.errors import UqbenchError

LARGE_BATCH_PIXELS = 1 << 20
"""A pixel count. A larger training batch saturates every core, or a GPU, by itself."""
_CPU_PREDICTION_BATCH_PIXELS = 1 << 18
_GPU_PREDICTION_BATCH_PIXELS = 1 << 21
_MIN_BF16_CAPABILITY_MAJOR = 8
_MIN_FP16_CAPABILITY_MAJOR = 7
_MAX_HALVINGS = 8
_OUT_OF_MEMORY_MESSAGE = re.compile(r"out of memory|Invalid buffer size|_STATUS_ALLOC_FAILED|DefaultCPUAllocator")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation. Only CUDA's caching allocator raises a dedicated type for one."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY_MESSAGE.search(str(error)))


@dataclass
class DeviceConfig:
    """The device that a run computes on, and its numerical settings.

    half_dtype: the dtype that a network's body computes in, or None for fp32.
    thread_count: the number of CPU threads, on which rounding depends; 0 means `machine.count_cores()`.
    is_shared: whether other workers use the device, so that running out of memory does not imply too large a batch.
    """

    device: torch.device
    half_dtype: torch.dtype | None = None
    thread_count: int = 0
    is_shared: bool = False
    _halving_count: int = field(default=0, init=False)

    @property
    def precision(self) -> str:
        return {None: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[self.half_dtype]

    @property
    def fingerprint(self) -> str:
        """A description, for cache keys, of every property that rounding depends on."""
        return f"{self.name}, {self.precision}, host {files.digest(machine.describe_cpu())[:6]}"

    @property
    def name(self) -> str:
        """The GPU's model, or else the architecture and the thread count."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        thread_count = self.thread_count or machine.count_cores()
        unit = "threads" if thread_count > 1 else "thread"
        return f"{platform.machine()} {self.device.type.upper()}, {thread_count} {unit}"

    @property
    def image_memory_budget(self) -> int:
        """The bytes that stored images may occupy on the device. It is 0 on the CPU, which reads their memory map."""
        if self.device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(self.device)
            return free_bytes // (12 if self.is_shared else 3)
        if self.device.type == "mps":
            return torch.mps.recommended_max_memory() // 4
        return 0

    @property
    def prediction_batch_pixels(self) -> int:
        """The number of pixels in a prediction batch."""
        initial_count = _CPU_PREDICTION_BATCH_PIXELS if self.device.type == "cpu" else _GPU_PREDICTION_BATCH_PIXELS
        return initial_count >> self._halving_count

    def count_micro_batches(self, pixel_count: int) -> int:
        """Return the initial number of micro-batches for a training batch of `pixel_count` pixels.

        A GPU starts with 1, since it raises an error when it runs out of memory. On a CPU the process would be killed.
        """
        return math.ceil(pixel_count / LARGE_BATCH_PIXELS) if self.device.type == "cpu" else 1

    def retry_on_out_of_memory[T](self, function: Callable[[], T]) -> T:
        """Return `function()`. Each time that it runs out of memory, halve the prediction batch size and retry."""
        while True:
            try:
                return function()
            except RuntimeError as error:
                if self.is_shared or not is_out_of_memory(error):
                    raise
                if self._halving_count == _MAX_HALVINGS:
                    raise UqbenchError("The device ran out of memory. Lower train.size or train.batch_size.") from None
            self._halving_count += 1
            progress.warn("Out of memory; retrying with half the prediction batch size.")

    @contextlib.contextmanager
    def use_seed(self, seed: int) -> Iterator[None]:
        """Seed torch and fix every setting that rounding depends on. Restore the caller's state on exit."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), contextlib.ExitStack() as exit_stack:
            _disable_reduced_precision(exit_stack, with_cudnn=bool(gpus))
            if gpus:
                _make_cudnn_deterministic(exit_stack)
            thread_count = self.thread_count or machine.count_cores()
            if thread_count != torch.get_num_threads():
                exit_stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(thread_count)
            torch.manual_seed(seed)
            yield


class RandomStream:
    """A private state of torch's global generators, which plugins draw from. It starts from `seed`.

    Code under `activate` gets the same draws whatever else runs between the activations.
    """

    def __init__(self, hardware: DeviceConfig, seed: int) -> None:
        self._hardware = hardware
        self._seed = seed
        self._is_active = False
        self._cpu_state: torch.Tensor | None = None
        self._device_state: torch.Tensor | None = None

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Act as `DeviceConfig.use_seed`, but continue from the last activation. A nested call does nothing."""
        if self._is_active:
            yield
            return
        device = self._hardware.device
        has_device_generator = device.type == "cuda" or (device.type == "mps" and torch.backends.mps.is_built())
        backend = getattr(torch, device.type) if has_device_generator else None
        with self._hardware.use_seed(self._seed):
            if self._cpu_state is not None:
                torch.set_rng_state(self._cpu_state)
                if backend:
                    backend.set_rng_state(self._device_state, device)
            self._is_active = True
            try:
                yield
            finally:
                self._is_active = False
            self._cpu_state = torch.get_rng_state()
            if backend:
                self._device_state = backend.get_rng_state(device)


def _disable_reduced_precision(exit_stack: contextlib.ExitStack, *, with_cudnn: bool) -> None:
    """Compute fp32 in full precision, even if the caller has enabled TF32 or bf16. `exit_stack` restores the settings.

    An operator's `fp32_precision` overrides its backend's and the global one. torch's older flags must agree with it,
    or reading them raises, as torch.export does.
    """
    backends: Any = torch.backends
    operators = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    if with_cudnn:
        operators += [backends.cudnn.conv, backends.cudnn.rnn]
    for operator in operators:
        exit_stack.callback(_restore_precision, operator, operator.fp32_precision)
    with contextlib.suppress(RuntimeError):  # It already disagrees, so the caller uses `fp32_precision` instead.
        exit_stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
    if with_cudnn:
        exit_stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.conv.fp32_precision == "tf32")
        backends.cudnn.allow_tf32 = False
    for operator in operators:
        operator.fp32_precision = "ieee"


def _restore_precision(operator: Any, precision: str) -> None:
    """Set the `precision` of `operator`, by inheritance if possible, so that it follows the caller's later settings."""
    operator.fp32_precision = "none"
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision


def _make_cudnn_deterministic(exit_stack: contextlib.ExitStack) -> None:
    """Exclude the kernels whose summation order varies. `exit_stack` restores the settings."""
    for name, value in (("deterministic", True), ("benchmark", False)):
        exit_stack.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
        setattr(torch.backends.cudnn, name, value)


def resolve_device_name(device_name: str) -> str:
    """Return `device_name`, with "auto" replaced by the first available of "cuda", "mps" and "cpu".

    A GPU that is present but unusable raises UqbenchError, so that a run never falls back to the CPU silently.
    """
    if device_name == "cpu":
        return device_name
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device_name != "mps":
        if is_available["cuda"]:
            problem = _describe_unsupported_capability()
        else:
            problem = _describe_unavailable_gpu([str(warning.message) for warning in caught_warnings])
        if problem:
            raise UqbenchError(f"{problem}. To use the CPU, pass --device cpu.")
    if device_name == "auto":
        return next(name for name in is_available if is_available[name])
    if not is_available[device_name]:
        raise UqbenchError(f"torch finds no {device_name} device. Use --device auto or --device cpu.")
    return device_name


def _describe_unsupported_capability() -> str:
    """Return the cause and remedy if the CUDA device is too old for this build of torch; otherwise ""."""
    gpu = next(iter(machine.list_gpus()), None)
    major, minor = torch.cuda.get_device_capability()
    if torch.version.hip:
        return ""
    built_capabilities = [int(name.rpartition("_")[2].rstrip("af")) for name in torch.cuda.get_arch_list()]
    if not built_capabilities or 10 * major + minor >= min(built_capabilities):
        return ""
    cause = f"has compute capability {major}.{minor}, and this torch needs {min(built_capabilities) / 10}"
    remedy = machine.describe_cuda_remedy(gpu.driver if gpu else None, major + minor / 10)
    return f"{torch.cuda.get_device_name()} {cause}. {remedy}"


def _describe_unavailable_gpu(warning_messages: list[str]) -> str:
    """Return the cause and remedy if an NVIDIA GPU is present although CUDA is unavailable; otherwise "".

    `warning_messages` are those that `torch.cuda.is_available` emitted.
    """
    gpu = next(iter(machine.list_gpus()), None)
    if not gpu:
        driver_messages = [message for message in warning_messages if "driver" in message]
        if not driver_messages or machine.are_gpus_hidden():
            return ""
        first_sentence = driver_messages[0].partition(". ")[0]
        remedy = machine.describe_cuda_remedy(driver="0", capability=None)  # Version 0 stands for any outdated driver.
        return f"{first_sentence}. {remedy}"
    cause = "this torch was built without CUDA"
    if torch.version.cuda:
        cause = f"this torch, built for CUDA {torch.version.cuda}, cannot use it with driver {gpu.driver}"
    return f"{gpu.name} is present, and {cause}. {machine.describe_cuda_remedy(gpu.driver, gpu.capability)}"


def select_device(device_name: str = "auto", precision: str = "auto") -> DeviceConfig:
    """Return the configuration for `device_name`, as in `--device`, and `precision`, as in `train.precision`."""
    device_name = resolve_device_name(device_name)
    if precision == "fp16" and device_name != "cuda":
        raise UqbenchError(f"train.precision=fp16 needs CUDA, and the device is {device_name}. Use auto or fp32.")
    half_dtypes = {"auto": _select_half_dtype(device_name), "fp16": torch.float16}
    return DeviceConfig(torch.device(device_name), half_dtypes.get(precision))


def list_matching_gpu_ids() -> list[str]:
    """Return the visible GPUs of the same model as the first, as values of CUDA_VISIBLE_DEVICES for another process."""
    gpu_count = torch.cuda.device_count()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = visible_devices.split(",")[:gpu_count] if visible_devices else list(map(str, range(gpu_count)))
    first_model = torch.cuda.get_device_name()
    return [gpu_id for index, gpu_id in enumerate(gpu_ids) if torch.cuda.get_device_name(index) == first_model]


def _select_half_dtype(device_name: str) -> torch.dtype | None:
    """Return the half-precision dtype that the device accelerates, or None."""
    if device_name == "cuda":
        major, _ = torch.cuda.get_device_capability()
        if major >= _MIN_BF16_CAPABILITY_MAJOR:
            return torch.bfloat16
        return torch.float16 if major >= _MIN_FP16_CAPABILITY_MAJOR else None
    if device_name == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return None
