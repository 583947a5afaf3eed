"""Allocates a machine's cores, memory and GPUs to the networks that train in parallel."""

import itertools
import sys
from dataclasses import dataclass

import torch

from uqbench.config import machine
from uqbench.training import device
from uqbench.util import resources

_WORKER_BYTES = 1536 << 20
_WORKER_GPU_BYTES = 8 << 30
_MAX_WORKERS_PER_GPU = 5
_PIXELS_PER_THREAD = 1 << 15


def can_fork(device_name: str) -> bool:
    """Return whether workers can be forked, which is safe only on Linux without CUDA.

    A forked worker starts immediately, with the parent's imports and data.
    """
    return device_name == "cpu" and sys.platform == "linux" and not torch.cuda.is_available()


def choose_thread_count(core_count: int, fold_count: int, pixels_per_batch: int) -> int:
    """Return the thread count of one network. It affects rounding, so it must not depend on the worker count."""
    if pixels_per_batch > device.LARGE_BATCH_PIXELS or sys.platform != "linux":
        return core_count
    max_useful_count = max(4, pixels_per_batch // _PIXELS_PER_THREAD)
    return max(1, min(core_count // fold_count, max_useful_count))


@dataclass(frozen=True)
class WorkerAllocation:
    """`environments` has the variables of each worker to start. `busy_count` workers fill the machine."""

    environments: list[dict[str, str]]
    busy_count: int


def allocate_workers(
    hardware: device.DeviceConfig, pixels_per_batch: int, task_count: int, requested_count: int | None
) -> WorkerAllocation:
    """Return the workers for `task_count` tasks: the user's `requested_count`, or as many as cores and memory allow."""
    core_count = machine.count_cores()
    gpus = device.list_matching_gpu_ids() if hardware.device.type == "cuda" else []
    max_count = max(1, resources.measure_available_memory() // _WORKER_BYTES)
    if gpus:
        gpu_bytes = torch.cuda.get_device_properties().total_memory
        count_per_gpu = 1 if pixels_per_batch > device.LARGE_BATCH_PIXELS else gpu_bytes // _WORKER_GPU_BYTES
        busy_count = max(len(gpus), min(min(count_per_gpu, _MAX_WORKERS_PER_GPU) * len(gpus), core_count))
    else:
        busy_count = max(1, core_count // (hardware.thread_count or core_count))
    busy_count = min(requested_count or min(busy_count, max_count), task_count)
    worker_count = busy_count
    if not (requested_count or gpus) and busy_count > 1:
        # Extra workers run the remaining tasks in the first round: 5 tasks on 2 cores run as 3 + 2, not 2 + 2 + 1.
        worker_count = min(busy_count + task_count % busy_count, max_count)
    environments = [{"OMP_NUM_THREADS": str(core_count)} for _ in range(worker_count)]
    for environment, gpu in zip(environments, itertools.cycle(gpus)):
        environment["CUDA_VISIBLE_DEVICES"] = gpu
    return WorkerAllocation(environments, busy_count)
