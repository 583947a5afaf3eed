"""Time whole commands from a cold cache against torch-uncertainty: a run, a sweep of eight methods, the headline."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from common import print_comparison, time_call

from uqbench.pipeline.job_builder import JobBuilder
from uqbench.pipeline.request import Request

EPOCH_COUNT = 6
EIGHT_METHODS = "softmax,temperature,conformal,mc-dropout,laplace,tta,swag,ensemble"
PEER_MODES = ("as documented", "tuned")
_SETTINGS = {"split.folds": 1, "train.epochs": EPOCH_COUNT, "train.size": 64}
_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()


def time_command(*arguments: object) -> tuple[float, dict]:
    """Return the seconds and the JSON output of a Python command, in an empty directory with an empty cache."""
    environment = os.environ | {"UQBENCH_CACHE": tempfile.mkdtemp(dir=_TEMPORARY_DIRECTORY.name)}
    command = [sys.executable, *map(str, arguments)]
    directory = tempfile.mkdtemp(dir=_TEMPORARY_DIRECTORY.name)
    seconds, process = time_call(
        lambda: subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return seconds, json.loads(process.stdout[process.stdout.index("{") :])


def time_uqbench(command: str, settings: dict[str, object], *arguments: object) -> tuple[float, dict]:
    options = [f"--set={name}={value}" for name, value in settings.items()]
    return time_command("-m", "uqbench", command, "--json", *options, *arguments)


def time_peer(request: Request, mode: str, methods: str, seed_count: int = 1) -> tuple[float, dict]:
    """Return the peer's seconds and NLL by method on the folds of `request`. Rendering its arrays is not timed."""
    job = JobBuilder().build_job(request)
    engine = job.make_engine(on_cpu=True)
    paths = []
    for fold_index, fold_rows in enumerate(job.split.folds):
        arrays = {}
        for split_name in ("train", "stop", "calibration", "test"):
            rows = getattr(fold_rows, split_name)
            arrays[f"{split_name}_x"] = engine.get_images(rows).batch(torch.arange(len(rows)))
            arrays[f"{split_name}_y"] = job.data.labels[rows]
        paths.append(Path(_TEMPORARY_DIRECTORY.name, f"{request.data}{fold_index}.npz"))
        np.savez(paths[-1], **arrays)
    peer_script = Path(__file__).with_name("whole_peer.py")
    return time_command(peer_script, request.model, job.plan.train.epochs, mode, methods, *paths * seed_count)


def compare_run() -> None:
    seconds, run = time_uqbench("run", _SETTINGS, "--model=resnet18", "--uq=mc-dropout")
    for mode in PEER_MODES:
        peer_seconds, peer_nll = time_peer(Request("resnet18", "softmax", "phantom", _SETTINGS), mode, "mc-dropout")
        agreement = f"NLL {run['metrics']['nll']['value']:.2f} and {peer_nll['mc-dropout']:.2f}"
        print_comparison("A whole run", f"torch-uncertainty's routine, {mode}", seconds, peer_seconds, agreement)


def compare_sweep(seed_count: int = 1, modes: Sequence[str] = PEER_MODES) -> None:
    settings = _SETTINGS | {"ensemble.members": 3, "swag.epochs": 3, "swag.samples": 5}
    arguments = ["--model=resnet18", f"--uq={EIGHT_METHODS}", f"--seeds={seed_count}"]
    seconds, sweep = time_uqbench("sweep", settings, *arguments)
    print(f"Eight methods, {seed_count} seeds: {seconds:.1f} s", flush=True)
    median_nll = np.median([entry["metrics"]["nll"]["value"] for entry in sweep["leaderboards"][0]["rows"]])
    request = Request("resnet18", "softmax", "phantom", _SETTINGS)
    for mode in modes:
        peer_seconds, peer_nll = time_peer(request, mode, EIGHT_METHODS, seed_count)
        agreement = f"median NLL {median_nll:.2f} and {np.median(list(peer_nll.values())):.2f}"
        print_comparison(
            "Eight methods", f"torch-uncertainty and laplace-torch, {mode}", seconds, peer_seconds, agreement
        )


def time_headline(crops_directory: str, *arguments: str) -> tuple[float, dict[str, float]]:
    seconds, run = time_uqbench("run", {}, "--data=lidc", f"--data-root={crops_directory}", *arguments)
    metrics = {name: estimate["value"] for name, estimate in run["metrics"].items()}
    summary = ", ".join(f"{name} {metrics[name]:.3f}" for name in ("accuracy", "auroc", "ece", "uncertainty_auc"))
    print(f"The LIDC headline {' '.join(arguments)}: {seconds:.1f} s; {summary}", flush=True)
    return seconds, metrics


def compare_headline(crops_directory: str) -> dict[str, float]:
    """Time the LIDC headline against the peer, and return uqbench's metrics."""
    seconds, metrics = time_headline(crops_directory)
    peer_seconds, peer_nll = time_peer(
        Request("baresnet", "softmax", "lidc", data_root=crops_directory), "tuned", "mc-dropout"
    )
    agreement = f"NLL {metrics['nll']:.2f} and {peer_nll['mc-dropout']:.2f}"
    print_comparison("The LIDC headline", "torch-uncertainty's routine, tuned", seconds, peer_seconds, agreement)
    return metrics


if __name__ == "__main__":
    compare_run()
    compare_sweep()
