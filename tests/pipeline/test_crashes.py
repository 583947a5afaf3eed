"""A crash, a signal or a limit ends a command with one error, and leaves no process or temporary file."""

import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import uqbench
from uqbench.nn import Method
from uqbench.pipeline import worker_allocation
from uqbench.util import cache

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not worker_allocation.can_fork("cpu"), reason="the workers are forked"),
]
PLUGIN = """
import ctypes, os, re, sys
from pathlib import Path
import uqbench
from uqbench.nn import Method

class Segfault(Method):
    def calibrator(self, prediction, labels):
        ctypes.string_at(0)

class Exit(Method):
    def calibrator(self, prediction, labels):
        os._exit(3)

class Quit(Method):
    def sampler(self, fold):
        sys.exit()

class Hang(Method):
    def calibrator(self, prediction, labels):
        Path("started").touch()
        re.match(r"(a*)*b", "a" * 60)

@uqbench.hookimpl
def uqbench_methods():
    return [uqbench.MethodSpec(cls.__name__.lower(), "", cls) for cls in (Segfault, Exit, Quit, Hang)]
"""
COMMAND = [sys.executable, "-m", "uqbench", "run", "--plugin", "faulty.py", "--model", "bnn-cnn", "--epochs", "1"]
COMMAND += ["--folds", "2", "--set", "data.patients=30"]


@pytest.fixture(autouse=True)
def _write_plugin():
    Path("faulty.py").write_text(PLUGIN)


def list_temporary_paths():
    return [path for path in Path().rglob(".*") if path.suffix == ".part" or path.parent.name == "scratch"]


def test_sys_exit_in_a_method_is_an_error(toy):
    uqbench.add_plugin("faulty.py")
    with pytest.raises(uqbench.UqbenchError, match=r"faulty\.py, line \d+, called sys\.exit"):
        toy("quit", workers=1)
    sweep = uqbench.sweep(model="toy", uq="quit,softmax", data="blobs", folds=1, workers=1)
    assert {run["uq"]: bool(run["error"]) for run in sweep["cells"]} == {"quit": True, "softmax": False}


def test_crashing_method_fails_only_its_runs():
    uqbench.add_plugin("faulty.py")
    sweep = uqbench.sweep(model="toy", uq="segfault,softmax,exit", data="blobs", folds=2, seeds=2, workers=2)
    errors = {(run["uq"], run["seed"]): run["error"] for run in sweep["cells"]}
    for seed in range(2):
        assert re.search(r"Segmentation fault in .*faulty\.py, line 9", errors["segfault", seed])
        assert "exit status 3" in errors["exit", seed]
        assert errors["softmax", seed] is None
    assert not list_temporary_paths()


def test_crash_in_main_process_reports_the_line():
    completed = subprocess.run([*COMMAND, "--uq", "segfault", "--workers", "1"], capture_output=True, text=True)
    assert completed.returncode
    assert re.search(r'Segmentation fault.*faulty\.py", line 9', completed.stderr, re.DOTALL)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_holding_the_gil_exit_with_parent(signal_number):
    with psutil.Popen([*COMMAND, "--uq", "hang", "--workers", "2"], stderr=subprocess.PIPE, text=True) as parent:
        while not Path("started").exists():
            assert parent.poll() is None
            time.sleep(0.1)
        workers = parent.children()
        parent.send_signal(signal_number)
        stderr = parent.communicate(timeout=30)[1]  # It returns once no process holds the pipe.
    assert len(workers) >= 2
    if signal_number == signal.SIGTERM:
        assert parent.returncode == 143
        assert stderr.count("Error: Terminated by SIGTERM") == 1
        assert not list_temporary_paths()
    else:
        assert any(cache.get_cache_directory().glob("scratch/.*"))
        uqbench.cache_clear()
        assert not any(cache.get_cache_directory().rglob("*.part"))
        assert not any(cache.get_cache_directory().glob("scratch/.*"))


@pytest.mark.parametrize("limit", [2000, 100_000])
def test_file_size_error_names_the_file(cli, limit, monkeypatch):
    monkeypatch.setattr("uqbench.training.trainer.CHECKPOINT_SECONDS", -1)
    arguments = ["run", "--model", "ecg-cnn", "--uq", "softmax", "--data", "blobs", "--folds", 1, "--epochs", 2]
    arguments += ["--set", "data.patients=30"]
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, original_limits[1]))
    try:
        stderr = cli.error(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert f"File too large: '{os.getcwd()}" in stderr
    assert not list_temporary_paths()


class FineTuneOnEmptySet(Method):
    def sampler(self, fold):
        fold.fine_tune(fold.network, lambda: None, cases=fold.train.take(slice(0)))


def test_rejects_fine_tuning_on_zero_cases(toy):
    with pytest.raises(uqbench.UqbenchError, match="called fine_tune with 0 cases; the minimum is 2"):
        toy(FineTuneOnEmptySet)


FORK_AFTER_EXPORT_SCRIPT = """
import os, torch
from uqbench.nn import Network, Task, default_head
from uqbench.training import quantise

body = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 28), torch.nn.Flatten())
quantise.check_exportable(Network(Task(1, 2, 28), body, default_head(2, 2)).eval())
torch.ones((), requires_grad=True).backward()
if not os.fork():
    torch.ones((), requires_grad=True).backward()
    print("trained", flush=True)
    os._exit(0)
os.wait()
"""


def test_fork_can_train_after_an_int8_export():
    completed = subprocess.run([sys.executable, "-c", FORK_AFTER_EXPORT_SCRIPT], capture_output=True, text=True)
    assert completed.stdout == "trained\n", completed.stderr
