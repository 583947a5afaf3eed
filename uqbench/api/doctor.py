"""`uqbench doctor`: check that the device computes correct results, and measure its speed."""

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from uqbench.config import defaults, machine
from uqbench.data.store import PreparedDataset
from uqbench.pipeline import scheduler
from uqbench.pipeline.job import Job
from uqbench.pipeline.job_builder import JobBuilder
from uqbench.pipeline.request import Request
from uqbench.results.stored_run import StoredRun
from uqbench.util import cache, progress

MAX_CPU_DIFFERENCE = 0.02
"""The maximum mean absolute difference from the CPU's probabilities that half precision can explain."""
MIN_AUROC = 0.7
"""The minimum AUROC of a correctly trained network."""
_BASE_SETTINGS = {"split.folds": 1, "train.epochs": 4, "train.batch_size": 32}
_TIMING_SETTINGS = {
    "model.pretrained": False,
    "model.dropped_stages": 0,
    "model.fixed_stages": 0,
    "train.size": 64,
    "train.batch_size": 64,
}


def doctor(*, device: str = "auto", precision: str = "auto") -> dict[str, Any]:
    """Check the driver, train briefly with one method of each type, and compare the predictions with the CPU's in fp32.

    It needs no network connection, and leaves no files. It returns the device's description and throughput, and
    `checks`, each with a `status` and a `message`.

    device: "auto", "cpu", "cuda" or "mps".
    precision: the value of `train.precision` to check.
    """
    import torch

    from uqbench.training.device import select_device

    device_config = select_device(device, precision)
    job_builder = JobBuilder()
    checks: list[dict[str, str]] = []
    report: dict[str, Any] = {
        "device": device_config.name,
        "precision": device_config.precision,
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "gpus": list(map(dataclasses.asdict, machine.list_gpus())),
        "checks": checks,
    }
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        cache.use_cache_directory(Path(directory)),
    ):

        def build_job(model: str, uq: str, extra_settings: Mapping[str, object]) -> Job:
            settings = {**_BASE_SETTINGS, **extra_settings, "train.precision": precision}
            return job_builder.build_job(
                Request(model, uq, defaults.DEFAULT_DATA, settings, device=device, out=directory)
            )

        with progress.bar("Checking", len(defaults.DOCTOR_METHODS)) as advance, progress.quiet():
            for uq in defaults.DOCTOR_METHODS:
                method_settings = {
                    key: value for key, value in defaults.DOCTOR_SETTINGS.items() if key.startswith(f"{uq}.")
                }
                checks.append(_run_check(uq, build_job(defaults.CHECK_MODEL, uq, method_settings)))
                advance(uq)
            if checks[0]["status"] == "passed":
                timing_job = build_job(defaults.BENCHMARK_MODEL, defaults.BASELINE_METHOD, _TIMING_SETTINGS)
                report["images_a_second"] = _measure_throughput(timing_job)
    return report


def _measure_throughput(job: Job) -> dict[str, float]:
    """Return the images per second of training and of prediction."""
    from uqbench.sweeps.estimate import measure_seconds_per_case
    from uqbench.training.trainer import count_epochs

    training_seconds, prediction_seconds = measure_seconds_per_case(job)
    return {"training": count_epochs(job.plan.train, 1) / training_seconds, "predicting": 1 / prediction_seconds}


def _run_check(uq: str, job: Job) -> dict[str, str]:
    """Run `job` and return the result of the check of the method `uq`. Any exception fails the check."""
    try:
        has_passed, message = _run_and_verify_job(job)
    except Exception as error:
        has_passed = False
        message = f"{type(error).__name__}: {str(error).strip()[:300]}"
    return {"kind": "method", "name": uq, "status": "passed" if has_passed else "failed", "message": message}


def _run_and_verify_job(job: Job) -> tuple[bool, str]:
    """Run `job`, and return whether it is accurate and agrees with the CPU, and a message with both measurements."""
    result = scheduler.run_job(job, 1)
    difference = measure_cpu_difference(StoredRun.open(result), job.data)
    auroc = result.metrics["auroc"]["value"]
    message = f"AUROC {auroc:.2f}; probabilities differ from the CPU's in fp32 by {difference:.4f} on average"
    return difference <= MAX_CPU_DIFFERENCE and auroc >= MIN_AUROC, message


def measure_cpu_difference(run: StoredRun, data: PreparedDataset) -> float:
    """Return the mean absolute difference of a one-fold run's test probabilities from the CPU's, in fp32."""
    from uqbench.pipeline.stored_folds import StoredFolds

    cpu_folds = StoredFolds(run, "cpu", "fp32")
    row_indices = np.array([data.row_by_id[case_id] for case_id in run.cases.ids or []])
    images = cpu_folds.get_renderer(data).get_images(row_indices)
    cpu_probabilities = cpu_folds.load_predictor(0).predict(images).to_row_arrays()["probabilities"]
    return float(np.abs(cpu_probabilities - run.cases.rows.probabilities).mean())
