"""Compare every method and task on a device with the CPU in fp32: gpu_agreement.py DEVICE PRECISION..."""

import itertools
import multiprocessing
import os
import sys
import tempfile
import traceback
from typing import Any, NamedTuple

import numpy as np

import uqbench
from uqbench.api.doctor import MAX_CPU_DIFFERENCE, measure_cpu_difference
from uqbench.config import defaults, registry
from uqbench.results.stored_run import StoredRun
from uqbench.util import progress


class Check(NamedTuple):
    """A run on random data. `shape` is that of one case: channels first, or a feature vector."""

    uq: str
    model: str = defaults.CHECK_MODEL
    shape: tuple[int, ...] = (1, 28, 28)
    has_findings: bool = False
    settings: tuple[tuple[str, Any], ...] = ()


class Outcome(NamedTuple):
    name: str
    mean_difference: float
    traceback: str = ""


_TASK_CHECKS = (
    Check("mc-dropout+tta", shape=(1, 16, 16, 16), has_findings=True, settings=(("train.volumes", "3d"),)),
    Check("mixup+laplace+temperature", shape=(1, 16, 16, 16), settings=(("train.volumes", "planes"),)),
    Check("dropweak+conformal", shape=(3, 28, 28), has_findings=True),
    Check("dropweak+guard", "linear", (12,)),
    Check("softmax", settings=(("train.quantise", True),)),
    Check("softmax", "timm:test_vit", settings=(("model.pretrained", False), ("train.size", 32))),
)
_SETTINGS = {"train.epochs": 3, "train.batch_size": 32}


def run_check(device: str, precision: str, check: Check) -> Outcome:
    """Run `check`. Return the mean absolute difference from the CPU's probabilities, or a traceback if it raised."""
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=(300, 2))
    images = rng.random((300, *check.shape), np.float32) + 0.05 * labels[:, :1].reshape(-1, *[1] * len(check.shape))
    data = (images, labels if check.has_findings else labels[:, 0])
    settings = _SETTINGS | {"train.precision": precision, **dict(check.settings)}
    for method in check.uq.split("+"):
        settings |= registry.get_registry().get_entry("methods", method).spec.recipes.get("check", {})
    name = f"{precision} {check.model} {check.uq} {check.shape}"
    try:
        with tempfile.TemporaryDirectory() as directory, progress.quiet():
            result = uqbench.run(check.model, check.uq, data, settings=settings, folds=1, device=device, out=directory)
            run = StoredRun.open(result)
            return Outcome(name, measure_cpu_difference(run, run.load_dataset(None)))
    except Exception:
        return Outcome(name, float("nan"), traceback.format_exc(-4))


def main(device: str, *precisions: str) -> None:
    checks = [*_TASK_CHECKS, *(Check(method["name"]) for method in uqbench.catalogue("methods")["methods"])]
    with multiprocessing.get_context("spawn").Pool(min(10, os.cpu_count() or 1)) as pool:
        outcomes = pool.starmap(run_check, itertools.product([device], precisions, checks), chunksize=1)
    failures = [outcome for outcome in outcomes if not outcome.mean_difference <= MAX_CPU_DIFFERENCE]
    for name, mean_difference, error in failures:
        print(f"{name}: a mean gap of {mean_difference:.4f}\n{error}")
    completed = [outcome for outcome in outcomes if not outcome.traceback]
    largest = sorted(completed, key=lambda outcome: -outcome.mean_difference)[:4]
    print(f"{len(outcomes) - len(failures)} of {len(outcomes)} agree. The largest mean gaps:")
    print(*(f"{mean_difference:.4f} {name}" for name, mean_difference, _ in largest), sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
