"""Worker processes: their allocation, their failures, and their lack of effect on results."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from fake_gpu import fake_device
from support import read_probabilities

import uqbench
from uqbench.pipeline import worker_allocation
from uqbench.pipeline.job import Job
from uqbench.pipeline.job_builder import JobBuilder
from uqbench.pipeline.process_executor import serialize_jobs
from uqbench.pipeline.request import Request
from uqbench.sweeps import slurm_options
from uqbench.training import device
from uqbench.util import resources, workers

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not worker_allocation.can_fork("cpu"), reason="the workers are forked"),
]
RUN_ARGUMENTS = {
    "model": "bnn-cnn",
    "data": "phantom",
    "folds": 2,
    "epochs": 1,
    "settings": {"data.patients": 40, "uq.members": 2},
}
SMALL_BATCH_PIXELS = 64 * 64**2
LARGE_BATCH_PIXELS = 64 * 224**2


@pytest.fixture
def set_core_count(monkeypatch):
    """Return a function that sets the core count that uqbench uses, which is the thread count of torch."""
    monkeypatch.setattr(resources, "count_usable_cores", lambda: 64)
    original_thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_thread_count)


@pytest.fixture
def large_machine(set_core_count, monkeypatch):
    """Simulate a machine with 32 cores and 1 TiB of memory."""
    monkeypatch.setattr(resources, "measure_available_memory", lambda: 1 << 40)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)


def forbid_training_in_this_process(monkeypatch):
    get_engine = Job._get_engine
    parent_pid = os.getpid()

    def get_engine_in_worker(job):
        assert os.getpid() != parent_pid, "The workers left work for the main process."
        return get_engine(job)

    monkeypatch.setattr(Job, "_get_engine", get_engine_in_worker)


@pytest.mark.parametrize(
    ("core_count", "worker_configurations"),
    [(2, [(1, True), (None, True), (3, True), (2, False)]), (4, [(1, True), (None, True)])],
    ids=["2-cores", "4-cores"],
)
def test_results_do_not_depend_on_workers(
    core_count, worker_configurations, set_core_count, monkeypatch, tmp_path, capfd
):
    set_core_count(core_count)
    torch.rand(300, 300) @ torch.rand(300, 300).exp()  # Start the OpenMP thread pool, which a fork then inherits.
    probabilities = []
    for index, (worker_count, use_fork) in enumerate(worker_configurations):
        monkeypatch.setenv("UQBENCH_CACHE", str(tmp_path / f"cache{index}"))
        monkeypatch.setattr(worker_allocation, "can_fork", lambda _, use_fork=use_fork: use_fork)
        with monkeypatch.context() as patch:
            if worker_count != 1:
                forbid_training_in_this_process(patch)
            result = uqbench.run(
                uq="ensemble+laplace", out=str(index), workers=worker_count, device="cpu", **RUN_ARGUMENTS
            )
        probabilities.append(read_probabilities(result))
    for actual in probabilities[1:]:
        np.testing.assert_array_equal(actual, probabilities[0])
    assert "2 networks at once" in capfd.readouterr().err
    for child in psutil.Process().children():
        command_line = " ".join(child.cmdline())
        assert "joblib" in command_line or "resource_tracker" in command_line


def test_tasks_of_a_failed_worker_are_reassigned(tmp_path):
    def run_task(task, send):
        time.sleep(0.01)
        (tmp_path / f"task{task}").touch()
        send(task + 100)

    def raise_cuda_error(task, send):
        raise RuntimeError("CUDA error: uncorrectable ECC error")

    def kill_worker(task, send):
        os.kill(os.getpid(), signal.SIGKILL)

    pool = [workers.Worker.fork(handler) for handler in (raise_cuda_error, run_task, kill_worker, run_task)]
    events = list(workers.dispatch_tasks(range(24), pool, 4))
    assert sorted(task_index for task_index, event in events if event is None) == list(range(24))
    assert sorted(event for _, event in events if event) == list(range(100, 124))
    assert len(list(tmp_path.glob("task*"))) == 24


def test_workers_exit_when_parent_is_killed():
    arguments = ["run", "--model", "bnn-cnn", "--uq", "softmax", "--epochs", "500", "--workers", "2"]
    with psutil.Popen([sys.executable, "-m", "uqbench", *arguments], stderr=subprocess.DEVNULL) as parent:
        while len(children := parent.children()) < 2:
            assert parent.poll() is None
            time.sleep(0.1)
        parent.kill()
    time.sleep(1)
    assert all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children)


@pytest.mark.parametrize(
    ("fold_count", "pixels_per_batch", "expected"),
    [(5, SMALL_BATCH_PIXELS, 6), (1, SMALL_BATCH_PIXELS, 8), (5, LARGE_BATCH_PIXELS, 32)],
)
def test_thread_count_depends_on_folds_and_batch(fold_count, pixels_per_batch, expected):
    assert worker_allocation.choose_thread_count(32, fold_count, pixels_per_batch) == expected


def test_cpu_workers_fill_the_cores(large_machine):
    hardware = device.DeviceConfig(torch.device("cpu"), thread_count=8)
    assert worker_allocation.allocate_workers(hardware, SMALL_BATCH_PIXELS, 12, None).busy_count == 4


@pytest.mark.parametrize(
    ("pixels_per_batch", "expected"), [(LARGE_BATCH_PIXELS, ["3", "5"]), (SMALL_BATCH_PIXELS, ["3", "5"] * 5)]
)
def test_workers_alternate_between_visible_gpus(large_machine, monkeypatch, pixels_per_batch, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with fake_device("cuda", (9, 0), 80 << 30), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 2)
        environments = worker_allocation.allocate_workers(
            device.select_device(), pixels_per_batch, 50, None
        ).environments
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == expected


def test_dry_run_does_not_use_the_gpu():
    with fake_device("cuda") as gpu:
        assert uqbench.sweep(model="toy", uq="softmax,dropweak", data="blobs", dry_run=True)["networks"] == 2
    assert gpu.call_count == 0
    assert gpu.sync_counts == {}


def test_parses_slurm_time_formats():
    expected = {"90": 90, "02:00:00": 120, "30:30": 31, "1-12": 2160, "1-00:30": 1470, "2-01:00:30": 2941}
    assert {text: slurm_options.parse_minutes(text) for text in expected} == expected


def test_slurm_options_reach_the_sbatch_script(tmp_path):
    from submitit.slurm.slurm import _make_sbatch_string

    options = {"time": "02:00:00", "setup": "module load cuda", "gres": "gpu:a100:1"}
    script = _make_sbatch_string("work", tmp_path, **slurm_options.build_parameters(options, needs_gpu=True))
    assert all(line in script for line in ("--time=120", "\nmodule load cuda\n", "--gres=gpu:a100:1", "--mem=16G"))
    assert "gpus-per-node" not in script


def test_slurm_requests_a_gpu_by_default():
    parameters = slurm_options.build_parameters({"mem-per-cpu": "4G"}, needs_gpu=True)
    assert parameters.keys() >= {"gpus_per_node", "mem_per_cpu"}


def test_serialized_jobs_request_no_download():
    job = JobBuilder().build_job(Request("toy", "softmax", "blobs"))
    job.request = Request("toy", "softmax", "blobs", download=True)
    assert serialize_jobs([job])["requests"][0]["download"] is False
