"""Describe the machine's CPU and GPUs without importing torch, and diagnose a GPU that torch cannot use."""

import contextlib
import functools
import itertools
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from uqbench.util import resources

# The requirements of CUDA 13. No build of torch 2.15 or later supports an earlier CUDA.
_MIN_DRIVER = 580
_MIN_CAPABILITY = 7.5


@dataclass(frozen=True)
class GpuInfo:
    """An NVIDIA GPU's model name, driver version, and compute capability, which is None if the driver omits it."""

    name: str
    driver: str
    capability: float | None


def count_cores() -> int:
    """Return torch's number of threads, up to the cores that this process may use, without importing torch."""
    import psutil

    usable_count = resources.count_usable_cores()
    if torch := sys.modules.get("torch"):
        return min(usable_count, int(torch.get_num_threads()))
    thread_count = (
        resources.read_env_count("MKL_NUM_THREADS")
        or resources.read_env_count("OMP_NUM_THREADS")
        or psutil.cpu_count(logical=False)
    )
    return min(usable_count, thread_count or usable_count)


@functools.cache
def describe_cpu() -> str:
    """Return the CPU's model and the vector instructions that libraries may use, on which rounding depends."""
    features = [platform.machine()]
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as file:
        first_processor = "".join(itertools.takewhile(str.strip, file))
        features += re.findall(r"^(?:model name|CPU part)\s*: (.*)", first_processor, re.MULTILINE)
        features += re.findall(r"\b(?:avx|amx|sve|bf16)\w*", first_processor)
    instruction_limits = [
        os.environ.get(variable) for variable in ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_CBWR")
    ]
    return " ".join([*features, *filter(None, instruction_limits)])


def describe_gpus() -> str:
    """Return the models of the NVIDIA GPUs, and which of them are visible if they differ."""
    names = [gpu.name for gpu in list_gpus()]
    if len(set(names)) > 1:
        return str((names, os.environ.get("CUDA_VISIBLE_DEVICES")))
    return names[0] if names else ""


def are_gpus_hidden() -> bool:
    """Return whether `CUDA_VISIBLE_DEVICES` hides all GPUs."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")


def may_have_gpu() -> bool:
    """Return whether a GPU may be available.

    If not, the device "auto" is the CPU, and a finished run can be found without importing torch.
    """
    has_nvidia_driver = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()
    return bool(sys.platform == "darwin" or Path("/dev/kfd").exists() or (has_nvidia_driver and not are_gpus_hidden()))


@functools.cache
def _query_gpus(executable: str) -> list[GpuInfo]:
    """Return the GPUs that the nvidia-smi at `executable` reports, or an empty list if it fails."""
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):  # Older drivers reject compute_cap.
        command = [executable, f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            process = subprocess.run(command, capture_output=True, text=True, timeout=30)
        except (OSError, subprocess.TimeoutExpired):
            break
        lines = [line for line in process.stdout.splitlines() if "," in line]
        if lines and not process.returncode:
            return list(map(_parse_gpu_line, lines))
    return []


def _parse_gpu_line(line: str) -> GpuInfo:
    name, driver, *other_fields = map(str.strip, line.split(","))
    has_capability = other_fields and other_fields[0][:1].isdigit()
    return GpuInfo(name, driver, float(other_fields[0]) if has_capability else None)


def list_gpus() -> list[GpuInfo]:
    """Return the NVIDIA GPUs that the driver lists, or none if `CUDA_VISIBLE_DEVICES` hides them all."""
    executable = shutil.which("nvidia-smi")
    return _query_gpus(executable) if executable and not are_gpus_hidden() else []


def describe_cuda_remedy(driver: str | None, capability: float | None) -> str:
    """Return advice for running torch on a GPU with that `driver` version and compute `capability`, None if unknown."""
    if capability is not None and capability < _MIN_CAPABILITY:
        return f"The published builds of the torch that uqbench needs start at compute capability {_MIN_CAPABILITY}"
    if driver is not None and int(driver.partition(".")[0]) < _MIN_DRIVER:
        return f"Update the driver to {_MIN_DRIVER} or later"
    if sys.platform == "linux":
        return "Install PyPI's build, which has CUDA: pip install --force-reinstall torch torchvision"
    return "Uninstall torch and torchvision, and install a CUDA build from https://pytorch.org/get-started/locally/"
