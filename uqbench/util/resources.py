"""The cores and memory that this process may use, which in a container or a Slurm job are less than the host's."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
"""For cgroups v2 and v1: the limit's file, the usage's file, and the prefix of the totals in `memory.stat`."""


def count_usable_cores() -> int:
    """Return the number of logical cores that the CPU affinity, the cgroups' quotas and Slurm allow."""
    import joblib

    limits = [joblib.cpu_count(), *_list_cpu_quotas()]
    if slurm_core_count := read_env_count("SLURM_CPUS_PER_TASK") or read_env_count("SLURM_CPUS_ON_NODE"):
        limits.append(slurm_core_count)
    return min(limits)


def measure_available_memory() -> int:
    """Return how many more bytes this process and its children may use, within the cgroups' and Slurm's limits."""
    import psutil

    limits = [psutil.virtual_memory().available, *_list_unused_cgroup_memory()]
    slurm_mebibytes = (
        read_env_count("SLURM_MEM_PER_NODE")
        or read_env_count("SLURM_MEM_PER_CPU") * read_env_count("SLURM_CPUS_ON_NODE")
        or read_env_count("SLURM_MEM_PER_GPU") * read_env_count("SLURM_GPUS_ON_NODE")
    )
    if slurm_mebibytes:
        limits.append((slurm_mebibytes << 20) - psutil.Process().memory_info().rss)
    return max(0, min(limits))


def read_env_count(name: str) -> int:
    """Return the environment variable `name` as an integer, or 0 if it is unset or is no integer."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups for `controller`, and of their ancestors, whose limits apply too.

    Some do not exist: a container may have its cgroup mounted as the root, while the host's path is reported.
    """
    try:
        lines = CGROUP_MEMBERSHIP.read_text(encoding="utf-8").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount_directory = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            cgroup = PurePosixPath(name.lstrip("/"))
            yield from (mount_directory / path for path in (cgroup, *cgroup.parents))


def _list_cpu_quotas() -> Iterator[int]:
    """Yield each cgroup's quota, in cores. joblib reads only the root's, which is not that of a systemd unit."""
    for directory in _list_cgroup_directories("cpu"):
        for file_names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            with contextlib.suppress(OSError, ValueError):  # The quota "max" is no limit.
                quota, period = map(int, " ".join((directory / name).read_text() for name in file_names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _list_unused_cgroup_memory() -> Iterator[int]:
    """Yield each cgroup's limit less its usage, in bytes. The page cache counts as unused, since it is reclaimable."""
    for directory in _list_cgroup_directories("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # The limit "max" is no limit.
                unused_bytes = int((directory / limit_file).read_text())
                with contextlib.suppress(OSError):  # Some sandboxes report a limit and no statistics.
                    unused_bytes -= int((directory / usage_file).read_text())
                    statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
                    unused_bytes += sum(int(statistics.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                yield unused_bytes
