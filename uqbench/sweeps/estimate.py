"""Estimate a sweep's duration from a few timed steps."""

import time
from collections.abc import Callable

import numpy as np
import torch

from uqbench.pipeline import worker_allocation
from uqbench.pipeline.executor import Families, find_largest_job, list_tasks
from uqbench.pipeline.job import Job
from uqbench.training.trainer import Trainer

# The time to score and store results, which is nearly independent of the model.
_SECONDS_PER_JOB = 1.0
_SECONDS_PER_FOLD = 0.4
_SECONDS_PER_SET = 0.1
_TRAINING_OVERHEAD_FACTOR = 1.1


def estimate_sweep_seconds(families: Families, worker_count: int | None) -> float:
    """Estimate the duration of `families` with the user's `worker_count`, assuming an empty network cache."""
    task_count = len(list_tasks(families))
    case_seconds_by_body: dict[tuple[str, str], tuple[float, float]] = {}
    total_seconds = 0.0
    for family in families:
        job = family[0]
        body_key = (job.plan.model.name, job.data.input_digest)
        is_new_body = body_key not in case_seconds_by_body
        if is_new_body:
            case_seconds_by_body[body_key] = measure_seconds_per_case(job)
        training_seconds, prediction_seconds = case_seconds_by_body[body_key]
        training_count = sum(len(fold.train) for fold in job.split.folds)
        prediction_count = len(job.data.images) + sum(
            len(rows) for extra_set in job.extra_sets for rows in extra_set.fold_rows
        )
        if job.make_engine(on_cpu=True).factory.get_source().shares_body:
            body_count = int(is_new_body)
        else:
            body_count = find_largest_job(family).plan.member_count
            prediction_count += training_count
        network_seconds = body_count * (training_count * training_seconds + prediction_count * prediction_seconds)
        if job.device == "cpu":
            allocation = worker_allocation.allocate_workers(
                job.hardware, job.training_batch_pixel_count, task_count, worker_count
            )
            network_seconds /= allocation.busy_count
        job_seconds = (
            _SECONDS_PER_JOB + _SECONDS_PER_FOLD * len(job.split.folds) + _SECONDS_PER_SET * len(job.extra_sets)
        )
        total_seconds += network_seconds + len(family) * job_seconds
    return total_seconds


def measure_seconds_per_case(job: Job) -> tuple[float, float]:
    """Measure the seconds that one case of `job` takes over all epochs of training, and in one prediction pass."""
    with job.hardware.use_seed(0), torch.enable_grad():
        engine = job.make_engine()
        network = engine.factory.build(0, skip_pretrained=True)
        images = engine.get_images(np.arange(min(len(job.data.images), job.plan.train.batch_size)))
        prediction_seconds = _measure_seconds(lambda: images.map(network)) / len(images)
        if not engine.factory.get_source(network).trains_body:
            return 0.0, prediction_seconds
        data = engine.make_train_spec(0).data
        trainer = Trainer(network.train(), data, job.plan.train, engine.hardware, 0)
        batch = images.batch(torch.arange(len(images)))
        labels = data.train.labels.new_zeros(len(images), *data.train.labels.shape[1:])
        step_seconds = _measure_seconds(lambda: trainer.train_on_batch(batch, labels, 0.0, 0.0))
        return _TRAINING_OVERHEAD_FACTOR * trainer.epochs * step_seconds / len(images), prediction_seconds


def _measure_seconds(compute: Callable[[], torch.Tensor]) -> float:
    """Return the duration of `compute()`, including the device's work, after two warm-up calls."""
    for _ in range(2):
        compute().cpu()
    start_time = time.perf_counter()
    compute().cpu()
    return time.perf_counter() - start_time
