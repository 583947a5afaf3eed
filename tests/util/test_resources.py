"""The limits of containers and Slurm jobs, on a simulated host of 64 cores and 512 GiB."""

import sys
import tomllib
from types import SimpleNamespace

import joblib
import psutil
import pytest
import torch
from packaging.specifiers import SpecifierSet
from support import ROOT

from uqbench.config import machine
from uqbench.pipeline import worker_allocation
from uqbench.training import device
from uqbench.util import parallel, resources

GIB = 1 << 30
SLURM_VARIABLES = ("CPUS_PER_TASK", "CPUS_ON_NODE", "GPUS_ON_NODE", "MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU")


@pytest.fixture
def set_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 64)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=512 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=GIB))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "cgroup" / "membership")
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", *(f"SLURM_{name}" for name in SLURM_VARIABLES)):
        monkeypatch.delenv(name, raising=False)

    def set_limits(limits):
        for name, value in limits.items():
            if name.isupper():
                monkeypatch.setenv(name, str(value))
            else:
                path = tmp_path / "cgroup" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"{value}\n")

    return set_limits


V1 = "3:cpu,cpuacct:/docker/a\n2:memory:/docker/a\n1:name=systemd:/"
CASES = {
    "no cgroups": ({}, 64, 512),
    "no limit in v2": ({"membership": "0::/", "cpu.max": "max 100000", "memory.max": "max"}, 64, 512),
    "no limit in v1": (
        {"membership": V1, "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
        | {"memory/memory.limit_in_bytes": 9223372036854771712, "memory/memory.usage_in_bytes": GIB},
        64,
        512,
    ),
    "container in v2, with a full page cache": (
        {"membership": "0::/", "cpu.max": "150000 100000", "memory.max": 8 * GIB, "memory.current": 8 * GIB}
        | {"memory.stat": f"anon {2 * GIB}\nactive_file {GIB}\ninactive_file {5 * GIB}"},
        2,
        6,
    ),
    "container in v1": (
        {"membership": V1, "cpu/cpu.cfs_quota_us": 800000, "cpu/cpu.cfs_period_us": 100000}
        | {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.usage_in_bytes": 2 * GIB}
        | {"memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}"},
        8,
        3,
    ),
    "limit on an ancestor": (
        {"membership": "0::/job/step", "job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}
        | {"job/memory.max": 16 * GIB, "job/memory.current": GIB, "job/step/memory.max": "max"}
        | {"other/memory.max": GIB},
        4,
        15,
    ),
    "Slurm, by node": ({"SLURM_CPUS_PER_TASK": 4, "SLURM_CPUS_ON_NODE": 8, "SLURM_MEM_PER_NODE": 4096}, 4, 3),
    "Slurm, by core": ({"SLURM_CPUS_ON_NODE": 8, "SLURM_MEM_PER_CPU": 2048}, 8, 15),
    "Slurm, by GPU": ({"SLURM_GPUS_ON_NODE": 2, "SLURM_MEM_PER_GPU": 8192}, 64, 15),
    "Slurm, all the memory": ({"SLURM_CPUS_ON_NODE": 16, "SLURM_MEM_PER_NODE": 0}, 16, 512),
    "more threads than cores": ({"SLURM_CPUS_PER_TASK": 2, "OMP_NUM_THREADS": 64}, 2, 512),
    "over the limit": ({"SLURM_MEM_PER_NODE": 512}, 64, 0),
}


@pytest.mark.parametrize(("limits", "core_count", "gibibytes"), CASES.values(), ids=CASES)
def test_workers_fit_the_limits(set_limits, monkeypatch, limits, core_count, gibibytes):
    set_limits(limits)
    assert (machine.count_cores(), resources.measure_available_memory()) == (core_count, gibibytes * GIB)
    allocation = worker_allocation.allocate_workers(
        device.DeviceConfig(torch.device("cpu"), thread_count=1), 1 << 18, 100, None
    )
    assert allocation.busy_count == max(1, min(core_count, int(gibibytes / 1.5)))
    assert len(allocation.environments) <= max(1, gibibytes / 1.5)
    with monkeypatch.context() as patch:  # A finished run is looked up without torch, and must have the same key.
        patch.delitem(sys.modules, "torch")
        assert machine.count_cores() == core_count


def test_threads_and_data_preparation_fit_the_limits(set_limits, monkeypatch):
    set_limits({"SLURM_CPUS_PER_TASK": 3})
    thread_counts = []
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    with device.select_device("cpu").use_seed(0):
        assert thread_counts == [3]
    assert thread_counts == [3, 64]
    process_counts = []
    monkeypatch.setattr(joblib, "Parallel", lambda count, **options: process_counts.append(count))
    for limit in (None, 2, 8):
        assert list(parallel.parallel_map(abs, [], "Reading", most=limit)) == []
    assert process_counts == [3, 2, 3]


def test_core_count_respects_joblib_limit(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert machine.count_cores() == 1


def test_requires_python_with_gdcm_wheel():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert list(SpecifierSet(project["requires-python"]).filter(["3.13.9", "3.14.2", "3.15.0"])) == ["3.14.2"]
